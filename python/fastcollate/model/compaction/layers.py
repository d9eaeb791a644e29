"""Gives a stack's layers each unique token once. This is the engine of "join" and "prefix".

Each layer is handed the unique tokens, and its output is put back into the batch's shape. So all
that the stack does before, between and after its layers sees the padded batch.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from fastcollate.base import private_api
from fastcollate.model.compaction import attention, caches
from fastcollate.model.compaction.calls import StackBatch, is_cache
from fastcollate.model.compaction.compact_options import Method, Unsupported
from fastcollate.model.compaction.kernels import CompactMask
from fastcollate.model.compaction.mask_rules import MaskRecorder, MaskRule
from fastcollate.model.compaction.sharing import Sharing, shifted_positions, shifts, unique_tokens
from fastcollate.model.compaction.unique_tokens import UniqueTokens, token_axis
from fastcollate.model.intercept import Call, Steps, intercepting
from fastcollate.model.structure import layer_parameters
from fastcollate.model.tensors import map_tensors, to_device


def require_support(batch: StackBatch) -> None:
    """Raises `Unsupported` for what rules out "join" and "prefix" before any layer has run."""
    info, implementation = batch.info, private_api.attention_of(batch.stack)
    if not attention.has_attention_interface():
        raise Unsupported("this version of transformers has no hook for attention; upgrade it")
    if info.join_obstacle:
        raise Unsupported(info.join_obstacle)
    if implementation not in ("sdpa", "eager") and not batch.is_flash:
        raise Unsupported(
            f"the model uses {implementation}, and not SDPA, eager or flash attention"
        )
    if batch.has_context:
        raise Unsupported("the model's decoder attends to an encoder")


class CompactLayers:
    """Compacts one call of a stack. Afterwards, `tokens` is `None` if no layer was compacted."""

    def __init__(
        self,
        batch: StackBatch,
        masks: MaskRecorder,
        sharing: Sharing,
        least_saving: float,
        is_sharded: bool,
    ) -> None:
        self._batch, self._masks, self._sharing = batch, masks, sharing
        self._least_saving, self._is_sharded = least_saving, is_sharded
        self.tokens: UniqueTokens | None = None
        self.obstacle: Unsupported | None = None
        self._by_documents = self._is_shifted = False
        # All layers get the same masks and RoPE tables, so each is converted once. The key is its
        # `id`, and the entry holds the original so that the `id` is not reused.
        self._converted: dict[int, tuple[object, Any]] = {}
        # The latest layer's output: the padded tensor, its `_version` then, and the unique tokens.
        self._latest: tuple[Tensor, int, Tensor] | None = None

    @property
    def method(self) -> Method | None:
        if self.tokens is None:
            return None
        return "prefix" if self.tokens.shared else "join"

    @property
    def count(self) -> int:
        return self._batch.size if self.tokens is None else self.tokens.count

    def steps(self, call: Call) -> Steps:
        batch = self._batch
        arguments = batch.arguments_to_use(batch.returns_cache)
        if (by_row := shifts(batch, self._sharing)) is not None:
            self._is_shifted = True
            arguments["position_ids"] = to_device(shifted_positions(batch, by_row), batch.device)
        attention.install()
        layers = map(batch.stack.get_submodule, batch.info.layers)
        self._masks.avoids_reads = not (batch.is_flash and batch.documents is not None)
        try:
            with intercepting({layer: partial(self._on_layer, layer) for layer in layers}):
                output = yield call.with_keywords(arguments)
        finally:
            self._masks.avoids_reads, self._converted, self._latest = False, {}, None
        return output if self.tokens is None else self._with_recorded_outputs_padded(output)

    def _on_layer(self, layer: Module, call: Call) -> Steps:
        if self._is_shifted:
            call = caches.with_unshifted_keys(layer, call)
        if self.obstacle is not None:
            return (yield call)
        try:
            compact = self._compact_call(layer, call)
        except Unsupported as why:
            # This layer and the later ones can take the padded batch: the real tokens have their
            # usual hidden states, and the model's attention mask hides the other positions.
            self.obstacle = why.with_traceback(None)
            if self.tokens is not None:
                caches.pad_shared_keys(call, self.tokens)
            return (yield call)
        output = yield compact
        padded = map_tensors(self._scatter, output)
        first, scattered = (output[0], padded[0]) if isinstance(output, tuple) else (output, padded)
        # FSDP must see the gradient of what each layer returns.
        if isinstance(scattered, Tensor) and scattered.requires_grad and not self._is_sharded:
            self._latest = scattered, scattered._version, first
        return padded

    def _compact_call(self, layer: Module, call: Call) -> Call:
        parameters = layer_parameters(layer)
        if not parameters or len(call.args) > len(parameters):
            raise Unsupported("one of the model's layers takes no attention mask")
        positional = dict(zip(parameters, call.args, strict=False))
        given = {"attention_mask": None} | positional | call.kwargs
        states = given.get(parameters[0])
        if not isinstance(states, Tensor) or token_axis(states, *self._batch.shape) is None:
            raise Unsupported("the model's layers get other tokens than its embeddings")
        tokens = self.tokens or self._plan(given["attention_mask"])
        compact = {
            name: self._compact_argument(tokens, name, value, name in parameters)
            for name, value in given.items()
            if name != parameters[0]
        }
        compact[parameters[0]] = self._compact_states(tokens, states)
        self.tokens = tokens
        args = tuple(compact.pop(name) for name in positional)
        return Call(call.function, args, compact)

    def _plan(self, first_mask: object) -> UniqueTokens:
        """Chooses the unique tokens. This waits for the first layer, when the masks exist.

        The masks say whether the model is causal.
        """
        batch = self._batch
        rules = [rule for mask, rule in self._masks.records if mask is not None]
        rules.append(self._masks.rule(first_mask))
        if batch.is_flash and (batch.documents is not None or "cu_seq_lens_q" in batch.arguments):
            raise Unsupported("flash attention already keeps packed documents apart at no cost")
        is_packed = all(rule and rule.is_packed for rule in rules)
        self._by_documents = is_packed and batch.documents is not None
        is_causal = all(self._fits_segments(rule) and rule and rule.is_causal for rule in rules)
        sharing = self._sharing if is_causal else Sharing.NONE
        tokens = unique_tokens(batch, sharing, self._by_documents, self._least_saving)
        if batch.info.most_tokens and max(tokens.count, tokens.width) >= batch.info.most_tokens:
            raise Unsupported("the model scales attention by position in a batch this large")
        if (batch.kept & ~batch.real).any() and not self._can_compute_padding(rules):
            raise Unsupported("the head uses outputs at padding that attends to no token")
        return tokens

    def _fits_segments(self, rule: MaskRule | None) -> bool:
        return rule is not None and rule.is_packed == self._by_documents

    def _can_compute_padding(self, rules: list[MaskRule | None]) -> bool:
        """Whether the padding that the head uses would get the same outputs as in a padded call.

        A query with no key gets zeros from SDPA on a CPU. Other kernels give other values.
        """
        batch = self._batch
        if private_api.attention_of(batch.stack) == "sdpa" and batch.device.type == "cpu":
            return True
        if batch.is_flash or not all(rule and rule.left is None for rule in rules):
            return False
        return not batch.has_blind_padding(any(rule and rule.is_causal for rule in rules))

    def _compact_states(self, tokens: UniqueTokens, states: Tensor) -> Tensor:
        """Gathers the unique tokens' hidden states.

        States that come unchanged from the layer before need no gather, nor its backward pass.
        """
        if self._latest and self._latest[0] is states and self._latest[1] == states._version:
            return self._latest[2]
        return tokens.gather(states, token_axis(states, *self._batch.shape) or 0)

    def _compact_argument(self, tokens: UniqueTokens, name: str, value: Any, is_named: bool) -> Any:
        if name == "attention_mask":
            return self._once(value, lambda: self._compact_mask(tokens, value))
        if is_cache(value):
            return caches.for_unique_tokens(value, tokens)
        if type(value) in (tuple, list):
            return type(value)(self._compact_argument(tokens, "", x, is_named) for x in value)
        if not isinstance(value, Tensor) or value.ndim == 0:
            return value
        if value.shape == (tokens.width,) and not value.is_floating_point():
            return self._once(value, lambda: tokens.gather(value[None])[0])
        if (axis := token_axis(value, *self._batch.shape, broadcasts=True)) is not None:
            return self._once(value, lambda: tokens.gather(value, axis))
        if is_named:
            raise Unsupported(
                f"the model's layers get {name or 'a tensor'}, which is not per token"
            )
        # A column for the loss, such as a reward's margin, which `**kwargs` swallows.
        return value

    def _once(self, value: object, convert: Any) -> Any:
        if id(value) not in self._converted:
            self._converted[id(value)] = value, convert()
        return self._converted[id(value)][1]

    def _compact_mask(self, tokens: UniqueTokens, mask: object) -> CompactMask:
        batch, rule = self._batch, self._masks.rule(mask)
        if mask is not None and not batch.is_flash:
            shape: tuple[int, ...] = getattr(mask, "shape", ())
            if len(shape) != 4 or shape[-1] != tokens.width:
                raise Unsupported("the model's layers get no 4-D attention mask")
        if not self._fits_segments(rule):
            rule = None
        if (tokens.shared and not (rule and rule.is_causal)) or (self._by_documents and not rule):
            raise Unsupported("a layer's mask follows another rule than the first layer's")
        # A kernel that takes a rule measures windows in tokens, not columns, and attends to every
        # kept position. So padding that is kept, or lies within a window, needs the dense mask.
        has_window = rule is not None and rule.left is not None
        if (batch.kept != batch.real).any() or (has_window and batch.holes.any()):
            rule = None
        return CompactMask(tokens, mask, rule)

    def _scatter(self, tensor: Tensor) -> Tensor:
        assert self.tokens is not None
        axis = token_axis(tensor, 1, self.tokens.count)
        return tensor if axis is None else self.tokens.scatter(tensor, axis)

    def _with_recorded_outputs_padded(self, output: Any) -> Any:
        """Scatters the outputs that transformers records inside the layers to the padded batch.

        Those are the router logits, and sometimes the hidden states.
        """
        tokens = self.tokens
        assert tokens is not None

        def by_position(logits: Tensor) -> Tensor:
            if logits.ndim == 2 and len(logits) == tokens.count:
                return tokens.scatter(logits[None]).flatten(0, 1)
            return self._scatter(logits)

        for name, restore in (("hidden_states", self._scatter), ("router_logits", by_position)):
            if output.get(name) is not None:
                output[name] = map_tensors(restore, output[name])
        return output
