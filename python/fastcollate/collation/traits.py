"""Reads the attributes of a tokenizer that every batch depends on.

transformers computes them through several Python methods, which takes a fifth of a short batch's
time. Where a class overrides none of those, this reads what they read, on every call as they do.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from fastcollate._native import class_version

BASE = "transformers.tokenization_utils_base"
# With the homes of tokenizers that have a Rust backend, in transformers 4 and in 5.
_HOMES = (
    BASE,
    "transformers.tokenization_utils_fast",
    "transformers.tokenization_utils_tokenizers",
)
_CONVERT, _CONVERT_ONE = "convert_tokens_to_ids", "_convert_token_to_id_with_added_voc"
_SPECIAL = ("pad_token", "pad_token_id", "eos_token", "eos_token_id")


def traits_of(tokenizer: Any) -> tuple[Any, Any, Any, Sequence[str]]:
    """`pad_token_id`, `pad_token_type_id`, `padding_side` and `model_input_names`."""
    pad_id = _stock_id(tokenizer, "pad_token", "pad_token_id")
    if pad_id is not None:
        own = tokenizer.__dict__
        try:
            return pad_id, own["_pad_token_type_id"], own["padding_side"], own["model_input_names"]
        except KeyError:
            pass
    return (
        _pad_id(tokenizer),
        getattr(tokenizer, "pad_token_type_id", 0),
        getattr(tokenizer, "padding_side", "right"),
        getattr(tokenizer, "model_input_names", ("input_ids", "attention_mask")),
    )


def eos_id_of(tokenizer: Any) -> Any:
    eos_id = _stock_id(tokenizer, "eos_token", "eos_token_id")
    return getattr(tokenizer, "eos_token_id", None) if eos_id is None else eos_id


def _stock_id(tokenizer: Any, name: str, id_name: str) -> Any:
    """A special token's id, or `None` where the tokenizer must be asked."""
    cls: type = type(tokenizer)
    if _is_stock(cls, class_version(cls)):
        own = tokenizer.__dict__
        try:
            token = own["_special_tokens_map"][name]
            is_patched = id_name in own or _CONVERT in own or _CONVERT_ONE in own
            if token and not is_patched:
                return own["_tokenizer"].token_to_id(str(token))
        except KeyError:
            pass
    return None


def _pad_id(tokenizer: Any) -> Any:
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


def home_of(method: Any) -> str | None:
    """The module that defines a function. A wrapper copies `__module__`, but not the globals."""
    name: str | None = getattr(method, "__globals__", {}).get("__name__")
    return name


@lru_cache(maxsize=64)
def _is_stock(cls: type, version: int) -> bool:
    """`version` makes a class that was patched a new key. A class may have none, which is 0."""

    def found(name: str) -> Any:
        return getattr(cls, name, None)

    return (
        version != 0
        and all(home_of(found(name)) in _HOMES for name in ("__getattr__", _CONVERT, _CONVERT_ONE))
        and home_of(cls.__getattribute__) is None
        and home_of(getattr(found("pad_token_type_id"), "fget", None)) == BASE
        and not any(hasattr(cls, name) for name in _SPECIAL)
        and not any(
            hasattr(found(name), "__get__") for name in ("padding_side", "model_input_names")
        )
    )
