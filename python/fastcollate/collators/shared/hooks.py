"""Finds a subclass's overrides of methods that transformers calls, and we don't."""

from __future__ import annotations

import inspect
from functools import lru_cache

from fastcollate.base import private_api
from fastcollate.base.module_names import is_ours

_FOR_TENSORFLOW = ("tf_mask_tokens", "tf_bernoulli")


@lru_cache(maxsize=64)
def ignored_overrides(cls: type, has_words: bool, is_tensorflow: bool) -> tuple[str, ...]:
    """The hooks that `cls` overrides and transformers would call, but that nothing calls here.

    A hook is left out if one of the subclass's other methods calls it.
    """
    own = [kind for kind in cls.__mro__ if not is_ours(kind)]
    methods = [(name, value) for kind in own for name, value in vars(kind).items()]

    def is_called(hook: str) -> bool:
        others = (inspect.unwrap(value) for name, value in methods if name != hook)
        return any(inspect.isfunction(one) and _mentions(one.__code__, hook) for one in others)

    hooks = private_api.WHOLE_WORD_HOOKS * has_words + _FOR_TENSORFLOW * is_tensorflow
    return tuple(hook for hook in hooks if hasattr(cls, hook) and not is_called(hook))


def _mentions(code: object, name: str) -> bool:
    """Whether `code` uses `name`, including in its comprehensions and inner functions."""
    return inspect.iscode(code) and (
        name in code.co_names or any(_mentions(inner, name) for inner in code.co_consts)
    )
