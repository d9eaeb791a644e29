"""Reads the attributes of a tokenizer that every batch depends on.

transformers computes them through several Python methods, which takes a fifth of a short batch's
time. Where a class overrides none of those, this reads what they read, on every call as they do.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from fastcollate._native import class_version
from fastcollate.base import private_api
from fastcollate.base.protocols import Tokenizer

BASE = "transformers.tokenization_utils_base"
# With the homes of tokenizers that have a Rust backend, in transformers 4 and in 5.
_HOMES = (
    BASE,
    "transformers.tokenization_utils_fast",
    "transformers.tokenization_utils_tokenizers",
)
_CONVERT, _CONVERT_ONE = "convert_tokens_to_ids", private_api.CONVERT_ONE_TOKEN.name
_PAD_TYPE, _BACKEND = private_api.PAD_TOKEN_TYPE_ID.name, private_api.BACKEND_TOKENIZER.name
_SPECIAL_TOKENS = private_api.SPECIAL_TOKENS.name
_EXTRA_TOKENS = private_api.EXTRA_SPECIAL_TOKENS.name
_TOKEN_ATTRIBUTES = [f"{role}_token{end}" for role in ("pad", "eos", "mask") for end in ("", "_id")]
_PROPERTIES = ("pad_token_type_id", "all_special_ids", "all_special_tokens")


def traits_of(tokenizer: Tokenizer) -> tuple[int | None, int, str, Sequence[str]]:
    """`pad_token_id`, `pad_token_type_id`, `padding_side` and `model_input_names`."""
    pad_id = _stock_id(tokenizer, "pad_token", "pad_token_id")
    if pad_id is not None:
        own = tokenizer.__dict__
        try:
            return pad_id, own[_PAD_TYPE], own["padding_side"], own["model_input_names"]
        except KeyError:
            pass
    return (
        _pad_id(tokenizer),
        getattr(tokenizer, "pad_token_type_id", 0),
        getattr(tokenizer, "padding_side", "right"),
        getattr(tokenizer, "model_input_names", ("input_ids", "attention_mask")),
    )


def eos_id_of(tokenizer: Tokenizer) -> int | None:
    eos_id = _stock_id(tokenizer, "eos_token", "eos_token_id")
    return getattr(tokenizer, "eos_token_id", None) if eos_id is None else eos_id


def mask_id_of(tokenizer: Tokenizer) -> int | None:
    mask_id = _stock_id(tokenizer, "mask_token", "mask_token_id")
    return getattr(tokenizer, "mask_token_id", None) if mask_id is None else mask_id


def special_tokens_of(tokenizer: Tokenizer) -> tuple[object, ...]:
    """Something that changes whenever `all_special_ids` does, if the vocabulary stays the same."""
    cls: type = type(tokenizer)
    if _is_stock(cls, class_version(cls)) and _EXTRA_TOKENS in (own := vars(tokenizer)):
        return *own[_SPECIAL_TOKENS].values(), *own[_EXTRA_TOKENS]
    return tuple(getattr(tokenizer, "all_special_ids", ()))


def pad_roles(tokenizer: Tokenizer) -> tuple[bool, bool]:
    """Whether the pad token also begins texts, and whether it also ends them."""

    def is_pad(*roles: str) -> bool:
        return pad_id in [getattr(tokenizer, f"{role}_token_id", None) for role in roles]

    pad_id = traits_of(tokenizer)[0]
    return is_pad("bos", "cls"), is_pad("eos", "sep")


def has_other_role(tokenizer: Tokenizer) -> bool:
    """Whether a row that was never padded may begin or end with the pad token."""
    pad_id = traits_of(tokenizer)[0]
    return (
        pad_id == eos_id_of(tokenizer)
        or pad_id == getattr(tokenizer, "unk_token_id", None)
        or any(pad_roles(tokenizer))
    )


def _stock_id(tokenizer: Tokenizer, name: str, id_name: str) -> int | None:
    """A special token's id, or `None` where the tokenizer must be asked."""
    cls: type = type(tokenizer)
    if _is_stock(cls, class_version(cls)):
        own = tokenizer.__dict__
        try:
            token = own[_SPECIAL_TOKENS][name]
            is_patched = id_name in own or _CONVERT in own or _CONVERT_ONE in own
            if token and not is_patched:
                index: int | None = own[_BACKEND].token_to_id(str(token))
                return index
        except KeyError:
            pass
    return None


def _pad_id(tokenizer: Tokenizer) -> int | None:
    try:
        pad_id = tokenizer.pad_token_id
    except AttributeError:
        if callable(getattr(tokenizer, "pad", None)):
            return None
        raise ValueError(
            f"a {type(tokenizer).__name__} has no pad_token_id; pass a tokenizer, "
            "such as processor.tokenizer"
        ) from None
    return None if pad_id is None or pad_id < 0 else pad_id


def home_of(method: object) -> str | None:
    """The module that defines a function. A wrapper copies `__module__`, but not the globals."""
    name: str | None = getattr(method, "__globals__", {}).get("__name__")
    return name


@lru_cache(maxsize=64)
def _is_stock(cls: type, version: int) -> bool:
    """`version` makes a class that was patched a new key. A class may have none, which is 0."""

    def found(name: str) -> object:
        return getattr(cls, name, None)

    return (
        version != 0
        and all(home_of(found(name)) in _HOMES for name in ("__getattr__", _CONVERT, _CONVERT_ONE))
        and home_of(cls.__getattribute__) is None
        and all(home_of(getattr(found(name), "fget", None)) == BASE for name in _PROPERTIES)
        and not any(hasattr(cls, name) for name in _TOKEN_ATTRIBUTES)
        and not any(
            hasattr(found(name), "__get__") for name in ("padding_side", "model_input_names")
        )
    )
