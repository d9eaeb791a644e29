"""Reads the attributes of a tokenizer that every batch depends on.

transformers computes them through several Python methods, which takes a fifth of a short batch's
time. If a class overrides none of those methods, this module reads the underlying fields directly.
Like transformers, it reads them on every call.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from fastcollate import _native
from fastcollate.base import private_api
from fastcollate.base.protocols import Tokenizer

BASE = "transformers.tokenization_utils_base"
# The base module, and those that define tokenizers with a Rust backend in transformers 4 and 5.
_HOMES = (
    BASE,
    "transformers.tokenization_utils_fast",
    "transformers.tokenization_utils_tokenizers",
)
_CONVERTERS = "convert_tokens_to_ids", private_api.CONVERT_ONE_TOKEN.name
PAD_METHODS = "pad", private_api.PAD_ONE_ROW.name
_IDS = [f"{role}_token_id" for role in ("pad", "eos", "mask")]
_PROPERTIES = ("pad_token_type_id", "all_special_ids", "all_special_tokens")

# The name of the ids, `pad_token_id`, `pad_token_type_id`, `padding_side`, and whether the model
# takes an attention mask.
Traits = tuple[str, int | None, int, str, bool]


class PrivateNames(NamedTuple):
    """Keys in a tokenizer's `__dict__`, for the extension."""

    special_tokens: str = private_api.SPECIAL_TOKENS.name
    backend: str = private_api.BACKEND_TOKENIZER.name
    pad_type_id: str = private_api.PAD_TOKEN_TYPE_ID.name
    # A tokenizer that has one of these keys was patched, so its public attributes must be used.
    patchable: Sequence[str] = (*_CONVERTERS, *PAD_METHODS, *_IDS)


def ask_traits(tokenizer: Tokenizer) -> Traits:
    """Reads any tokenizer's traits from its attributes. `STOCK.traits_of` is the fast path."""
    names = getattr(tokenizer, "model_input_names", ("input_ids", "attention_mask"))
    pad_id = _pad_id(tokenizer)
    pad_type_id = getattr(tokenizer, "pad_token_type_id", 0)
    side = getattr(tokenizer, "padding_side", "right")
    return names[0], pad_id, pad_type_id, side, "attention_mask" in names


def pad_id_of(tokenizer: Tokenizer) -> int | None:
    pad_id = STOCK.id_of(tokenizer, "pad_token")
    return _pad_id(tokenizer) if pad_id is None else pad_id


def eos_id_of(tokenizer: Tokenizer) -> int | None:
    eos_id = STOCK.id_of(tokenizer, "eos_token")
    return getattr(tokenizer, "eos_token_id", None) if eos_id is None else eos_id


def mask_id_of(tokenizer: Tokenizer) -> int | None:
    mask_id = STOCK.id_of(tokenizer, "mask_token")
    return getattr(tokenizer, "mask_token_id", None) if mask_id is None else mask_id


def special_tokens_of(tokenizer: Tokenizer) -> tuple[object, ...]:
    """A cache key that changes whenever `all_special_ids` does, given the same vocabulary."""
    named, extra = private_api.SPECIAL_TOKENS.name, private_api.EXTRA_SPECIAL_TOKENS.name
    if STOCK.includes(tokenizer) and extra in (own := vars(tokenizer)):
        return *own[named].values(), *own[extra]
    return tuple(getattr(tokenizer, "all_special_ids", ()))


class PadRoles(NamedTuple):
    """Whether the pad token also begins texts, and whether it also ends them."""

    is_bos: bool
    is_eos: bool


def pad_roles(tokenizer: Tokenizer) -> PadRoles:
    def is_pad(*roles: str) -> bool:
        return pad_id in [getattr(tokenizer, f"{role}_token_id", None) for role in roles]

    pad_id = pad_id_of(tokenizer)
    return PadRoles(is_pad("bos", "cls"), is_pad("eos", "sep"))


def has_other_role(tokenizer: Tokenizer) -> bool:
    """Whether a row that was never padded may begin or end with the pad token."""
    pad_id = pad_id_of(tokenizer)
    return (
        pad_id == eos_id_of(tokenizer)
        or pad_id == getattr(tokenizer, "unk_token_id", None)
        or any(pad_roles(tokenizer))
    )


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
def _is_stock_class(cls: type, _version: int) -> bool:
    """Whether `cls` keeps transformers' stock methods for padding and special tokens.

    `_version` changes when the class is patched, which invalidates the cached answer.
    """

    def found(name: str) -> object:
        return getattr(cls, name, None)

    return (
        all(home_of(found(name)) in _HOMES for name in ("__getattr__", *_CONVERTERS))
        and all(home_of(found(name)) == BASE for name in PAD_METHODS)
        and home_of(cls.__getattribute__) is None
        and all(home_of(getattr(found(name), "fget", None)) == BASE for name in _PROPERTIES)
        and not any(hasattr(cls, name) or hasattr(cls, name.removesuffix("_id")) for name in _IDS)
        and not any(
            hasattr(found(name), "__get__") for name in ("padding_side", "model_input_names")
        )
    )


# The tokenizers that behave just as transformers' own class does.
STOCK = _native.StockTokenizers(_is_stock_class, PrivateNames())
