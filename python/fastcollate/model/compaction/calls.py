"""Finds in a call's arguments which tokens are real, which are needed, and which are equal."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from fastcollate.base import private_api
from fastcollate.model.compaction.compact_options import Caller, NoWaste, Unsupported
from fastcollate.model.foreign_code import ForeignCode
from fastcollate.model.intercept import Call
from fastcollate.model.structure import ModelInfo, StackInfo, parameters_of
from fastcollate.model.tensors import HostCopies

IGNORED = -100
_LABELS = ("labels", "shift_labels")
# Arguments that `StackBatch.identity` ignores, or handles separately, in comparing tokens.
_NOT_IDENTITY = ("attention_mask", "position_ids", "cache_position", "logits_to_keep", *_LABELS)


def named_arguments(module: Module, call: Call) -> dict[str, Any]:
    return dict(zip(parameters_of(module), call.args, strict=False)) | call.kwargs


def is_token_column(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point()


class ModelCall:
    """One call of an outermost model of transformers."""

    def __init__(
        self,
        model: Module,
        info: ModelInfo,
        call: Call,
        caller: Caller,
        has_unknown_head: bool = False,
    ) -> None:
        self.model, self.info, self.caller = model, info, caller
        self.is_read_by_unknown = caller.has_own_loss or has_unknown_head
        self.arguments = named_arguments(model, call)
        given = [self.arguments.get(name) for name in _LABELS]
        self.labels = list(filter(is_token_column, given)) or [caller.labels]

    @cached_property
    def host(self) -> HostCopies:
        """CPU copies of the call's ids, masks and labels, read from the device in one transfer."""
        host, named = HostCopies(), parameters_of(self.model)
        columns = [value for name, value in self.arguments.items() if name in named]
        columns += [self.arguments.get(name) for name in ("attention_mask", "position_ids")]
        host.read(filter(is_token_column, [*columns, *self.labels]))
        return host

    @cached_property
    def foreign_code(self) -> ForeignCode:
        return ForeignCode.of(self.model)

    @property
    def reads_last_column(self) -> bool:
        """Whether the caller uses the last column's logits, as `generate` does even at padding."""
        if "logits_to_keep" in parameters_of(self.model):
            kept = self.arguments.get("logits_to_keep")
            return isinstance(kept, int) and kept == 1
        return (
            self.info.has_lm_head
            and "use_cache" in self.arguments
            and "labels" not in self.arguments
        )

    def labelled(self, rows: int, width: int) -> NDArray[np.bool_]:
        """Marks the positions that have a label.

        Labels are aligned at the right, since prompt tuning puts its virtual tokens before the
        tokens that a trainer has labels for.
        """
        found = np.zeros((rows, width), bool)
        for labels in filter(is_token_column, self.labels):
            marks = self.host[labels] != IGNORED
            if len(marks) == rows and 0 < marks.shape[1] <= width:
                found[:, -marks.shape[1] :] |= marks
        return found


class StackBatch:
    """One call of a stack: an encoder or a decoder, without a head.

    The constructor and the properties raise `Unsupported` if the padding is unclear.
    """

    def __init__(self, stack: Module, info: StackInfo, call: Call, outer: ModelCall) -> None:
        self.stack, self.info, self.outer = stack, info, outer
        self.arguments = arguments = named_arguments(stack, call)
        ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
        main, axes = (embeds, 3) if ids is None else (ids, 2)
        if not isinstance(main, Tensor) or main.ndim != axes or not main.numel():
            raise Unsupported("the model gets no rows of tokens")
        self.shape, self.device = (main.shape[0], main.shape[1]), main.device
        self.size = main.shape[0] * main.shape[1]
        self._refuse_unusual_arguments()
        self.has_context = arguments.get("encoder_hidden_states") is not None

    def setting(self, name: str) -> Any:
        given = self.arguments.get(name)
        return getattr(self.stack.config, name, None) if given is None else given

    @property
    def is_flash(self) -> bool:
        return "flash" in str(private_api.attention_of(self.stack))

    @property
    def has_router_loss(self) -> bool:
        """Whether a mixture of experts returns its router logits, for a load-balancing loss.

        Such a loss couples the rows, and in some models it counts the padding.
        """
        return bool(self.setting("output_router_logits"))

    @cached_property
    def positions(self) -> NDArray[np.int64] | None:
        return self._column(self.arguments.get("position_ids"))

    @cached_property
    def documents(self) -> NDArray[np.bool_] | None:
        """Marks where `position_ids` restart within a row; `None` if the rows are not packs."""
        if self.positions is None:
            return None
        starts = np.zeros(self.shape, bool)
        starts[:, 1:] = (np.diff(self.positions) != 1) & self.real[:, 1:] & self.real[:, :-1]
        return starts if starts.any() else None

    @cached_property
    def before_first(self) -> NDArray[np.bool_]:
        """The padding on the left."""
        return ~np.logical_or.accumulate(self.real, 1)

    @cached_property
    def after_last(self) -> NDArray[np.bool_]:
        return _after_last(self.real)

    @cached_property
    def holes(self) -> NDArray[np.bool_]:
        """The padding between tokens."""
        return ~self.real & ~self.before_first & ~self.after_last

    def has_blind_padding(self, is_causal: bool) -> bool:
        """Whether a kept position has no real token to attend to, ignoring sliding windows."""
        is_blind = self.before_first if is_causal else ~self.real.any(1, keepdims=True)
        return bool((self.kept & is_blind).any())

    @cached_property
    def needs_cache(self) -> bool:
        """Whether the call must fill a cache."""
        if any(map(is_cache, self.arguments.values())):
            return True
        is_wanted = self.outer.caller.reads_cache or self.outer.arguments.get("use_cache")
        # Without a mask, transformers looks for packs only if there is no cache.
        has_positions = self.arguments.get("position_ids") is not None
        is_needed = has_positions and self.arguments.get("attention_mask") is None
        return self._makes_cache and bool(is_wanted or is_needed)

    @property
    def returns_cache(self) -> bool:
        """Whether the call needs a cache, or unknown code may use the one that it makes anyway."""
        return self.needs_cache or (self._makes_cache and self.outer.is_read_by_unknown)

    @property
    def _makes_cache(self) -> bool:
        return "use_cache" in parameters_of(self.stack) and bool(self.setting("use_cache"))

    def arguments_to_use(self, has_cache: bool) -> dict[str, Any]:
        is_waste = "use_cache" in parameters_of(self.stack) and not has_cache
        return self.arguments | ({"use_cache": False} if is_waste else {})

    @cached_property
    def identity(self) -> list[NDArray[np.int64]] | None:
        """The columns that determine the embeddings, or `None` if another input affects them.

        A vision-language model embeds the ids itself, so its columns come from the outer call.
        """
        has_ids = self.arguments.get("input_ids") is not None
        module, arguments = (self.stack, self.arguments) if has_ids else self._outer
        ids = self._column(arguments.get("input_ids"))
        if ids is None or self.has_context:
            return None
        # Some embeddings look at earlier ids, whatever the mask says.
        if len(np.unique(ids[~self.real & ~self.after_last])) > 1:
            return None
        given = [arguments.get("position_ids")]
        given += [
            value
            for name, value in arguments.items()
            if name not in _NOT_IDENTITY
            and (name in parameters_of(module) or getattr(value, "ndim", 0) > 2)
        ]
        others = [one for one in given if not _is_setting(one)]
        columns = [column for one in others if (column := self._column(one)) is not None]
        if len(columns) < len(others):
            return None
        # The stack's `position_ids` are compared separately, since they may be shifted.
        return columns[1:] if has_ids and given[0] is not None else columns

    @property
    def _outer(self) -> tuple[Module, dict[str, Any]]:
        return self.outer.model, self.outer.arguments

    def _column(self, value: Any) -> NDArray[np.int64] | None:
        if not is_token_column(value) or value.shape not in (self.shape, (1, self.shape[1])):
            return None
        return np.broadcast_to(self.outer.host[value], self.shape)

    def _refuse_unusual_arguments(self) -> None:
        if self.setting("output_attentions"):
            raise Unsupported("the model is asked for its attention weights")
        if self.setting("return_dict") is False:
            raise Unsupported("the model is asked for a tuple")
        for cache in filter(is_cache, self.arguments.values()):
            if type(cache).__name__ != "DynamicCache":
                raise NoWaste(f"the model is given a {type(cache).__name__}")
            if cache.get_seq_length():
                raise NoWaste("past_key_values already holds tokens")

    @cached_property
    def real(self) -> NDArray[np.bool_]:
        """Marks the tokens that are not padding, according to the attention mask."""
        mask = self.arguments.get("attention_mask")
        is_prepared = isinstance(mask, Mapping) or getattr(mask, "ndim", 0) == 4
        if is_prepared and not self.outer.info.is_encoder_decoder:
            # A vision-language model makes the masks before it calls its stack.
            mask = self.outer.arguments.get("attention_mask")
        if mask is None:
            return np.ones(self.shape, bool)
        if not isinstance(mask, Tensor) or mask.shape != self.shape:
            raise Unsupported("the attention mask does not have one value for each token")
        values = self.outer.host[mask]
        if not ((values == 0) | (values == 1)).all():
            raise Unsupported("the attention mask has other values than 0 and 1")
        return values.astype(bool)

    @cached_property
    def kept(self) -> NDArray[np.bool_]:
        """Marks the positions to compute: real tokens, and padding whose output the head uses."""
        model, kept = self.outer.info, self.real.copy()
        if model.head == "all" and not kept.all():
            raise Unsupported("the head takes a softmax over all positions, padding included")
        is_last = self.info is model.stacks[-1]
        scores_last_token = model.head == "pooled" and "score" in self.outer.model._modules
        pools_first = model.head == "pooled" and not scores_last_token
        if pools_first or self.info.has_pooler or not self.info.is_causal:
            kept[:, 0] = True
        if is_last and model.head == "pooled":
            kept |= self._pooled_by_id(scores_last_token)
        if is_last and self.outer.reads_last_column:
            kept[:, -1] = True
        if is_last:
            labelled = self.outer.labelled(*self.shape)
            # A causal model predicts each label from the position before it.
            kept |= labelled | np.roll(labelled & (np.arange(self.shape[1]) > 0), -1, 1)
            caller = self.outer.caller
            is_loss_only = caller.reads_only_loss and not caller.has_own_loss
            if self.has_context and is_loss_only and model.head == "tokens" and labelled.any():
                # A decoder seldom gets a mask. Its padding is what follows its last label.
                kept[:, 1:] &= ~_after_last(labelled)[:, 1:]
        return kept

    def _pooled_by_id(self, scores_last_token: bool) -> NDArray[np.bool_]:
        """Marks the tokens that a decoder's classifier pools, which it finds by id, not by mask."""
        config, found = self.outer.model.config.get_text_config(), np.zeros(self.shape, bool)
        ids = self._column(self.outer.arguments.get("input_ids"))
        if scores_last_token:
            pad = getattr(config, "pad_token_id", None)
            is_token = ~found if ids is None or pad is None else ids != pad
            found[np.arange(len(found)), (is_token * np.arange(self.shape[1])).argmax(1)] = True
        elif ids is not None and self.outer.info.is_encoder_decoder:
            found = np.isin(ids, getattr(config, "eos_token_id", None) or -1)
        return found


def is_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


def _is_setting(value: object) -> bool:
    is_scalar = isinstance(value, Tensor) and value.ndim == 0
    return value is None or is_scalar or is_cache(value) or isinstance(value, int | float | str)


def _after_last(marks: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return ~np.logical_or.accumulate(marks[:, ::-1], 1)[:, ::-1]
