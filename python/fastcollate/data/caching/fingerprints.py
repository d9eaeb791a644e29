"""A digest of everything in a tokenizer that decides its output."""

from __future__ import annotations

import hashlib
import inspect
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

# What transformers keeps beside the vocabulary, and reads when it encodes.
_SETTINGS = (
    "padding_side",
    "truncation_side",
    "model_max_length",
    "model_input_names",
    "pad_token_type_id",
    "split_special_tokens",
    "chat_template",
    "src_lang",
    "tgt_lang",
)
# Arguments of a constructor that say where the content came from, or that hold it.
_NOT_OPTIONS = ("self", "vocab", "merges", "name_or_path")


def fingerprint(tokenizer: PreTrainedTokenizerBase | Tokenizer) -> str:
    """A string that changes when the tokenizer's content does, and only then.

    It covers the vocabulary, merges, normalizer, added and special tokens, padding and truncation
    sides, maximum length and chat template. It ignores the tokenizer's name and path, and the
    padding and truncation settings left over from the last call.

    Args:
        tokenizer: One of transformers' tokenizers, or a `tokenizers.Tokenizer`.

    Example:
        >>> import copy
        >>> other = copy.deepcopy(tokenizer)
        >>> _ = other("some text", truncation=True, max_length=3)
        >>> fingerprint(other) == fingerprint(tokenizer)
        True
        >>> _ = other.add_tokens(["<new>"])
        >>> fingerprint(other) == fingerprint(tokenizer)
        False
    """
    if not is_tokenizer(tokenizer):
        raise ValueError(
            f"a {type(tokenizer).__name__} is not a tokenizer; pass one of transformers or "
            "tokenizers, such as processor.tokenizer"
        )
    content = _bare_content(tokenizer) if hasattr(tokenizer, "to_str") else _content(tokenizer)
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def is_tokenizer(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "get_vocab") and (
        hasattr(kind, "to_str") or hasattr(kind, "save_vocabulary")
    )


def _bare_content(backend: Tokenizer) -> dict[str, Any]:
    content = _pipeline(backend)
    # `to_str` omits this flag. It is added only when set, so that stored caches keep their names.
    if getattr(backend, "encode_special_tokens", False):
        content["encode_special_tokens"] = True
    return content


def _content(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    content = {name: getattr(tokenizer, name, None) for name in _SETTINGS}
    roles = tokenizer.special_tokens_map.items()
    content["roles"] = {role: token for role, token in roles if isinstance(token, str)}
    # A reload may move a special token between these two.
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    content["special"] = sorted({*tokenizer.all_special_tokens, *added})
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return content | _python_content(tokenizer)
    pipeline = _pipeline(backend)
    # transformers sets both on every call, from that call's arguments.
    del pipeline["truncation"], pipeline["padding"]
    return content | {"pipeline": pipeline, "options": _options(tokenizer, type(tokenizer), {})}


def _pipeline(backend: Tokenizer) -> dict[str, Any]:
    try:
        pipeline: dict[str, Any] = json.loads(backend.to_str())
    except Exception as error:  # tokenizers raises nothing narrower.
        raise ValueError(
            f"the tokenizer's content can't be read ({error}); in a cache's key, stand for it "
            "with a version of your own"
        ) from error
    return pipeline


def _python_content(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """The content of a slow tokenizer, which has no Rust backend.

    Each class holds its merges or its model differently, but all can save them to files.
    """
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_vocabulary(directory)
        files = {
            path.name: hashlib.sha256(path.read_bytes()).hexdigest()
            for path in Path(directory).iterdir()
            if path.is_file()
        }
    flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    return {
        "class": type(tokenizer).__name__,
        "files": files,
        "vocabulary": tokenizer.get_vocab(),
        "added": {
            str(index): [getattr(token, flag) for flag in flags]
            for index, token in tokenizer.added_tokens_decoder.items()
        },
        "options": _python_options(tokenizer),
    }


def _python_options(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    """A slow tokenizer's options, inherited ones included, since no pipeline shows their effect."""
    options: dict[str, Any] = {}
    kind: Any
    for kind in type(tokenizer).__mro__:
        if hasattr(kind, "vocab_files_names"):
            options |= _options(tokenizer, kind, tokenizer.init_kwargs)
            # Flags such as `add_bos_token` are named like the tokens, which `_options` leaves out.
            for name, parameter in inspect.signature(kind.__init__).parameters.items():
                value = getattr(tokenizer, name, None) if name.startswith("add_") else None
                if isinstance(value, bool) and value != parameter.default:
                    options[name] = value
    return options


def _options(
    tokenizer: PreTrainedTokenizerBase, kind: Any, given: dict[str, Any]
) -> dict[str, Any]:
    """The present values of the options that the constructor of `kind` names."""
    options = {}
    for name in inspect.signature(kind.__init__).parameters:
        if name in _NOT_OPTIONS or name.endswith(("_file", "_token", "_tokens")):
            continue
        if name not in tokenizer.vocab_files_names:
            value = getattr(tokenizer, name, given.get(name))
            if value is not None and not callable(value):
                options[name] = json.loads(json.dumps(value, default=_unordered))
    return options


def _unordered(value: object) -> list[str] | str:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else type(value).__name__
