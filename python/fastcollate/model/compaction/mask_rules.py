"""Learns the rule behind each attention mask that a model makes, without reading the mask."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import masking_utils

from fastcollate.base import private_api
from fastcollate.model.intercept import Call, Steps, replacing


class MaskRule(NamedTuple):
    """How many columns a query sees to either side. `None` is all of them."""

    left: int | None = None
    right: int | None = None
    # Whether a query attends only within its document of a pack.
    is_packed: bool = False

    @property
    def is_causal(self) -> bool:
        return self.right == 0

    def __and__(self, other: MaskRule) -> MaskRule:
        def narrower(*sides: int | None) -> int | None:
            return min((side for side in sides if side is not None), default=None)

        left, right = narrower(self.left, other.left), narrower(self.right, other.right)
        return MaskRule(left, right, self.is_packed or other.is_packed)


CAUSAL = MaskRule(right=0)


def rule_of(function: Callable[..., Any], width: int) -> MaskRule | None:
    """The rule of a mask function; `None` unless transformers composed it of parts that we know."""
    if function is masking_utils.causal_mask_function:
        return CAUSAL
    if function is masking_utils.bidirectional_mask_function:
        return MaskRule()
    if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
        return None
    given = inspect.getclosurevars(function).nonlocals
    match function.__qualname__.partition(".")[0]:
        case "and_masks":
            whole = MaskRule()
            for part in given["mask_functions"]:
                if (rule := rule_of(part, width)) is None:
                    return None
                whole &= rule
            return whole
        case "sliding_window_overlay":
            window = given["sliding_window"]
            return MaskRule(left=window - 1 if window < width else None)
        case "sliding_window_bidirectional_overlay":
            side = given["sliding_window"] if given["sliding_window"] < width - 1 else None
            return MaskRule(side, side)
        case "chunked_overlay" if given["chunk_size"] >= width:
            return MaskRule()
        case "packed_sequence_mask_function":
            return MaskRule(is_packed=True)
        case "remap_positions_for_packed_sequence":
            # Within a document, positions lie as far apart as columns do.
            return rule_of(given["mask_function"], 2**63)
    return None


class MaskRecorder:
    """Records the masks of one call of a model, each with its rule.

    The masks are still made as usual, so any layer can use them.
    """

    def __init__(self) -> None:
        self.records: list[tuple[object, MaskRule | None]] = []
        # Whether to make the mask unconditionally. Otherwise transformers reads the padding from
        # the device, to see whether it can do without a mask.
        self.avoids_reads = False

    @contextmanager
    def recording(self, implementations: set[str]) -> Iterator[None]:
        makers = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
        with ExitStack() as installed:
            for name in implementations & makers.keys():
                handler = partial(self._record, "flash" in name)
                installed.enter_context(
                    replacing(
                        private_api.LOCAL_MASK_FUNCTIONS.of(makers), name, makers[name], handler
                    )
                )
            yield

    def rule(self, mask: object) -> MaskRule | None:
        """The rule of a recorded mask, or `None` if it is unknown.

        Masks that are one object, such as `None`, can't be told apart, so their rules must agree.
        """
        rules = {rule for made, rule in self.records if _is_same(made, mask)}
        return rules.pop() if len(rules) == 1 else None

    def _record(self, is_flash: bool, call: Call) -> Steps:
        given = call.kwargs
        if not self.avoids_reads or given.get("attention_mask") is None:
            mask = yield call
        elif is_flash:
            mask = given["attention_mask"]
        else:
            never = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
            mask = yield call._replace(kwargs=given | never)
        rule = None
        if "mask_function" in given and given.get("q_length") == given.get("kv_length"):
            rule = rule_of(given["mask_function"], given["kv_length"])
        if rule is not None and is_flash:  # Flash takes its window as an argument, not a mask.
            rule = MaskRule(None, 0 if rule.is_causal else None, rule.is_packed)
        self.records.append((mask, rule))
        return mask


def _is_same(one: object, other: object) -> bool:
    """Whether two masks are the same. A slice of a mask that leaves nothing out counts too."""
    if isinstance(one, Tensor) and isinstance(other, Tensor) and one is not other:
        return bool(
            one.device == other.device and one.shape == other.shape and one.is_set_to(other)
        )
    return one is other
