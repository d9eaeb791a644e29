"""Checks that an encoder or decoder gives the same outputs when its batch is compacted."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from fastcollate.base import private_api
from fastcollate.model.compaction.calls import ModelCall, StackBatch, is_cache
from fastcollate.model.compaction.checking import NOISES, Verdict, attempt, flags, made_up_ids
from fastcollate.model.compaction.compact_options import Caller, Unsupported
from fastcollate.model.compaction.layers import CompactLayers
from fastcollate.model.compaction.mask_rules import MaskRecorder
from fastcollate.model.compaction.readers import DroppedOutputs
from fastcollate.model.compaction.sharing import Sharing, possible_sharing
from fastcollate.model.compaction.split import Split
from fastcollate.model.compare import relative_difference, rounding_error
from fastcollate.model.intercept import Call, Steps, intercepting, run
from fastcollate.model.tensors import tensors_in

# Each letter is a token, and a dot is padding. The rows have padding on the right, within and on
# the left, and a prefix in common. X is embedded as NaN, which nothing may carry to other rows.
_ROWS = ("abcdefg...", "XXXXXXXXXX", "abch..ij..", "...abcdk..", "lm........")
_POISONED = 1


class StackCheck:
    """Compares each real token's outputs with the plain batch's. Use within `without_effects`."""

    def __init__(self, batch: StackBatch, forward: Callable[..., Any], is_sharded: bool) -> None:
        self._real_batch, self._forward, self._is_sharded = batch, forward, is_sharded
        self._stack, self._noise = batch.stack, 0.0

    def engine(self) -> Verdict:
        """Checks "join" and "prefix", with the most sharing first and less until it passes."""

        def compact(sharing: Sharing) -> Verdict:
            masks = MaskRecorder()
            layers = CompactLayers(self._batch, masks, sharing, 0.0, self._is_sharded)
            with masks.recording({private_api.attention_of(self._stack)}):
                difference, _ = self._compare(layers.steps(self._call))
            if layers.tokens is None or layers.obstacle:
                raise layers.obstacle or Unsupported("the model does not call its list of layers")
            return Verdict(None, difference, sharing if layers.tokens.shared else Sharing.NONE)

        try:
            with self._prepared(self._real_batch.returns_cache):
                for sharing in range(possible_sharing(self._batch), Sharing.NONE, -1):
                    with suppress(Unsupported):
                        return attempt(partial(compact, Sharing(sharing)), self._is_sharded)
                return attempt(lambda: compact(Sharing.NONE), self._is_sharded)
        except Unsupported as why:
            return Verdict(str(why))

    def split(self) -> Verdict:
        def compare() -> Verdict:
            split = Split(self._batch, is_one_part=False, is_forced=True)
            difference, output = self._compare(split.steps(self._call))
            is_kept = self._difference(output, self._batch.holes) <= NOISES * self._noise
            return Verdict(None, difference, keeps_padding=is_kept)

        try:
            with self._prepared(has_cache=False):
                return attempt(compare, self._is_sharded)
        except Unsupported as why:
            return Verdict(str(why))

    @contextmanager
    def _prepared(self, has_cache: bool) -> Iterator[None]:
        """Runs a made-up batch without compacting, and measures how far rounding moves it."""
        stack, kind = self._stack, self._real_batch.device.type
        # Rounding in half precision would hide small errors. Flash attention needs it, though.
        is_exact = all(weight.dtype == torch.float32 for weight in stack.parameters())
        is_exact = is_exact and not self._real_batch.is_flash and not self._is_sharded
        with ExitStack() as scope:
            if is_exact and torch.amp.is_autocast_available(kind):
                scope.enter_context(torch.autocast(kind, enabled=False))
            # The real call's recorder must not get the sample's masks.
            scope.enter_context(MaskRecorder().recording({private_api.attention_of(stack)}))
            scope.enter_context(intercepting(dict.fromkeys(self._norms(), _with_uneven_weights)))
            attempt(lambda: self._make_sample(has_cache), self._is_sharded)
            self._plain = attempt(self._call.run, self._is_sharded)
            self._noise = attempt(self._measure_noise, self._is_sharded)
            yield

    def _norms(self) -> list[Module]:
        layers = map(self._stack.get_submodule, self._real_batch.info.layers)
        leaves = (part for one in layers for part in one.modules() if not part._modules)
        return [part for part in leaves if "Norm" in type(part).__name__]

    def _make_sample(self, has_cache: bool) -> None:
        real, words = self._real_batch, made_up_ids(self._stack, 128).tolist()
        # A tiny vocabulary may give two letters one id, but none that of the poisoned row.
        self._poisoned_id = words[0]
        words = [word for word in words if word != self._poisoned_id]
        ids = torch.tensor([[words[ord(letter) % 32] for letter in row] for row in _ROWS])
        ids[_POISONED] = self._poisoned_id
        mask = torch.tensor([[int(letter != ".") for letter in row] for row in _ROWS])
        arguments: dict[str, Any] = flags(real.arguments_to_use(has_cache))
        arguments |= {"input_ids": ids.to(real.device), "attention_mask": mask.to(real.device)}
        if has_cache:
            arguments["use_cache"] = True
        if real.has_context:
            context = real.arguments["encoder_hidden_states"]
            states = torch.randn(len(ids), 7, context.shape[-1]).to(context)
            arguments["encoder_hidden_states"] = states
            arguments["encoder_attention_mask"] = arguments["attention_mask"][:, :7]
        self._call = Call(self._forward, (), arguments)
        alone = replace(real.outer.info, stacks=(real.info,), head="tokens")
        outer = ModelCall(self._stack, alone, self._call, Caller())
        self._batch = StackBatch(self._stack, real.info, self._call, outer)
        self._batch.kept = self._batch.real

    def _measure_noise(self) -> float:
        # Quantized weights are multiplied in half precision.
        dtypes = {weight.dtype for weight in self._stack.parameters()}
        halves = [
            one if one == torch.float16 else torch.bfloat16 for one in dtypes if one.itemsize < 4
        ]
        error = max((torch.finfo(dtype).eps / 2 for dtype in halves), default=0.0)

        def round_again(call: Call) -> Steps:
            nonlocal error
            vectors = yield call
            error = max(error, rounding_error(vectors))
            factors = 1 + 2 * error * torch.randn_like(vectors, dtype=torch.float32)
            return vectors * factors.to(vectors)

        with intercepting({self._stack.get_input_embeddings(): round_again}):
            noise = self._difference(self._call.run(), self._batch.real)
        if noise == float("inf"):
            raise Unsupported("the model's outputs are not finite")
        return max(noise, 2 * error)

    def _compare(self, steps: Steps) -> tuple[float, Any]:
        def poison(call: Call) -> Steps:
            vectors, (ids, *_) = (yield call), tensors_in([call.args, call.kwargs])
            return vectors.masked_fill((ids == self._poisoned_id)[..., None], float("nan"))

        with intercepting({self._stack.get_input_embeddings(): poison}):
            output = run(steps)
        difference = self._difference(output, self._batch.real)
        if difference == float("inf") or self._keeps_poison():
            raise Unsupported("the model's layers mix tokens outside of attention")
        if difference > NOISES * self._noise:
            raise Unsupported(
                f"a token's output differs from the plain batch's by {difference:.0e}, where "
                f"rounding makes {self._noise:.0e}"
            )
        return difference, output

    def _keeps_poison(self) -> bool:
        """Whether a module has kept a NaN, in running statistics or in a loss that it stores."""
        held = (value for part in self._stack.modules() for value in vars(part).values())
        values = [value for value in held if isinstance(value, Tensor | list)]
        tensors = (*tensors_in(values), *self._stack.buffers())
        return any(one.is_floating_point() and one.isnan().any() for one in tensors)

    def _difference(self, output: Any, positions: NDArray[np.bool_]) -> float:
        """The largest relative difference from the plain batch, over all of the stack's outputs.

        Only `positions` count, and the row of NaN is left out.
        """
        real = positions.copy()
        real[_POISONED] = False
        dropped = DroppedOutputs(real, self._batch.device)
        # A pooler reads the first column, which a real batch would have computed.
        rows = np.flatnonzero(real[:, 0] if self._batch.info.has_pooler else real.any(1)).tolist()
        found, expected = _outputs(output), _outputs(self._plain)
        if [one.shape for one in found] != [one.shape for one in expected]:
            raise Unsupported("the model returns tensors that can't be put back into its rows")
        differences = []
        for one, plain in zip(found, expected, strict=True):
            if (marks := dropped.marks(plain)) is not None:
                is_real = ~marks.expand_as(plain)[..., 0]
                one, plain = one[is_real], plain[is_real]
            elif plain.ndim > 2:  # The last few tokens, in a sliding window's cache.
                is_real = torch.from_numpy(real[:, -plain.shape[1] :])
                one, plain = one[is_real], plain[is_real]
            elif plain.shape[:1] == real.shape[:1]:
                one, plain = one[rows], plain[rows]
            differences.append(relative_difference(one, plain))
        return max(differences)


def _with_uneven_weights(call: Call) -> Steps:
    """Scales a norm's features unevenly, as trained weights would.

    A norm after RoPE makes positions absolute, which a new model's equal weights would hide.
    """
    output = yield call
    if not isinstance(output, Tensor):
        return output
    return output * (1 + torch.arange(output.shape[-1], device=output.device).sin() / 4).to(output)


def _outputs(output: Any) -> list[Tensor]:
    """The output's float tensors, and its cached keys and values with their heads flattened."""
    found = [one for one in tensors_in(output) if one.is_floating_point()]
    layers = (layer for one in output.values() if is_cache(one) for layer in one.layers)
    cached = tensors_in([[layer.keys, layer.values] for layer in layers])
    return found + [one.transpose(1, 2).flatten(2) for one in cached if one.ndim == 4]
