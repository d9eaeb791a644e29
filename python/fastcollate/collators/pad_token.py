"""Reads `tokenizer.pad_token_id`.

transformers passes that through four Python methods, which takes a fifth of a short batch's time.
Where a class overrides none of them, this asks the vocabulary itself, on every call as they do.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

_BASE = "transformers.tokenization_utils_base"
# The home of tokenizers with a Rust backend, in transformers 4 and in 5.
_FAST = ("transformers.tokenization_utils_fast", "transformers.tokenization_utils_tokenizers")
_CONVERTERS = ("convert_tokens_to_ids", "_convert_token_to_id_with_added_voc")


def pad_id_of(tokenizer: Any) -> Any:
    if _is_stock(type(tokenizer)):  # type: ignore[arg-type]
        try:
            own = tokenizer.__dict__
            token = own["_special_tokens_map"]["pad_token"]
            if token is not None and "pad_token_id" not in own and _CONVERTERS[0] not in own:
                found = own["_tokenizer"].token_to_id(str(token))
                if found is not None:
                    return found
        except KeyError:
            pass
    try:
        return tokenizer.pad_token_id
    except AttributeError:
        if callable(getattr(tokenizer, "pad", None)):
            return None
        raise ValueError(
            f"a {type(tokenizer).__name__} has no pad_token_id; pass a tokenizer, "
            "such as processor.tokenizer"
        ) from None


def home_of(method: Any) -> str | None:
    """The module that defines a function. A wrapper copies `__module__`, but not the globals."""
    name: str | None = getattr(method, "__globals__", {}).get("__name__")
    return name


@lru_cache(maxsize=64)
def _is_stock(cls: type) -> bool:
    return (
        home_of(getattr(cls, "__getattr__", None)) == _BASE
        and all(home_of(getattr(cls, name, None)) in (_BASE, *_FAST) for name in _CONVERTERS)
        and home_of(cls.__getattribute__) is None
        and not (hasattr(cls, "pad_token_id") or hasattr(cls, "pad_token"))
    )
