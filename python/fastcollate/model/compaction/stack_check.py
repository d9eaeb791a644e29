"""Tries a stack or a head on a few made-up tokens, before a method is first used for it.

The methods are exact for models that are built as transformers' are. This is for the others. It
runs no loss but the model's own, makes no gradient and leaves the model as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from fastcollate.base import ranks
from fastcollate.model.compaction.calls import IGNORED, ModelCall, StackBatch, is_cache
from fastcollate.model.compaction.compact_options import Caller, Unsupported
from fastcollate.model.compaction.kernels import CompactMask
from fastcollate.model.compaction.layers import CompactLayers
from fastcollate.model.compaction.mask_rules import MaskRecorder
from fastcollate.model.compaction.readers import DroppedOutputs
from fastcollate.model.compaction.sharing import Sharing, possible_sharing
from fastcollate.model.compaction.sparse import Selection
from fastcollate.model.compaction.split import Split
from fastcollate.model.dry_run import dry_run
from fastcollate.model.intercept import Call, Steps, intercepting, run, unchanged
from fastcollate.model.tensors import (
    compute_dtype,
    relative_difference,
    rounding_error,
    tensors_in,
)

T = TypeVar("T")

# Each letter is a token, and a dot is padding. The rows have padding on the right, within and on
# the left, and a prefix in common. X is embedded as NaN, which nothing may carry to other rows.
_ROWS = ("abcdefg...", "XXXXXXXXXX", "abch..ij..", "...abcdk..", "lm........")
_POISONED = 1
# A difference may be so many times what one more rounding of the embeddings changes.
_NOISES = 4


@dataclass(frozen=True)
class Verdict:
    # Why the method fails, if it does.
    problem: str | None = None
    # The largest relative difference of a token's output from the plain batch's.
    difference: float = 0.0
    # For the engine, the most that it may share. For a head, how far its loss shifts the labels.
    sharing: Sharing = Sharing.NONE
    shift: int = 0
    # For a split, whether the padding within a part comes out as in the plain batch too.
    keeps_padding: bool = False


def settings_of(module: Module, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """All that may change what a check finds, and is the same on every rank."""
    weight = next(module.parameters())
    attention = module.config._attn_implementation
    precision = weight.dtype, compute_dtype(weight)
    return weight.device, precision, attention, module.training, *_flags(arguments).items()


def _flags(arguments: dict[str, Any]) -> dict[str, bool]:
    return {name: value for name, value in arguments.items() if isinstance(value, bool)}


@contextmanager
def without_effects(model: Module, is_compiled: bool) -> Iterator[None]:
    with ExitStack() as scope:
        scope.enter_context(dry_run([model]))
        scope.enter_context(torch.no_grad())
        # Autocast would give the real call the weights that it has cast without a gradient.
        scope.callback(torch.clear_autocast_cache)
        if is_compiled:
            scope.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _attempt(trial: Callable[[], T], is_sharded: bool) -> T:
    """Raises `Unsupported` if it fails. Sharded ranks call each layer together, so they agree."""
    problem = None
    try:
        result = trial()
    except Unsupported as why:
        problem = str(why)
    except Exception as error:  # A model may raise anything at what it doesn't expect.
        problem = f"the check raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        if CompactMask.__name__ in str(error):
            problem = "the model's layers compute attention without transformers' interface"
    if is_sharded and (distributed := ranks.joined()):
        problems = [problem] * distributed.get_world_size()
        distributed.all_gather_object(problems, problem)
        problem = next(filter(None, problems), None)
    if problem:
        raise Unsupported(problem)
    return result


def _made_up_ids(module: Module, count: int) -> Tensor:
    """Special tokens lie at either end of a vocabulary."""
    table = module.get_input_embeddings()
    size = getattr(table, "num_embeddings", None) or module.config.vocab_size
    return (size // 4 + torch.arange(count)) % size


class StackCheck:
    """Compares each real token's outputs with the plain batch's. Use it `without_effects`."""

    def __init__(self, batch: StackBatch, forward: Callable[..., Any], is_sharded: bool) -> None:
        self._real_batch, self._forward, self._is_sharded = batch, forward, is_sharded
        self._stack, self._noise = batch.stack, 0.0

    def engine(self) -> Verdict:
        """Tries the most sharing first, and less for as long as it fails."""

        def compact(sharing: Sharing) -> Verdict:
            masks = MaskRecorder()
            layers = CompactLayers(self._batch, masks, sharing, 0.0, self._is_sharded)
            with masks.recording({self._stack.config._attn_implementation}):
                difference, _ = self._compare(layers.steps(self._call))
            if layers.tokens is None or layers.obstacle:
                raise layers.obstacle or Unsupported("the model does not call its list of layers")
            return Verdict(None, difference, sharing if layers.tokens.shared else Sharing.NONE)

        try:
            with self._prepared(self._real_batch.returns_cache):
                for sharing in range(possible_sharing(self._batch), Sharing.NONE, -1):
                    with suppress(Unsupported):
                        return _attempt(partial(compact, Sharing(sharing)), self._is_sharded)
                return _attempt(lambda: compact(Sharing.NONE), self._is_sharded)
        except Unsupported as why:
            return Verdict(str(why))

    def split(self) -> Verdict:
        def compare() -> Verdict:
            split = Split(self._batch, is_one_part=False, is_forced=True)
            difference, output = self._compare(split.steps(self._call))
            is_kept = self._difference(output, self._batch.holes) <= _NOISES * self._noise
            return Verdict(None, difference, keeps_padding=is_kept)

        try:
            with self._prepared(has_cache=False):
                return _attempt(compare, self._is_sharded)
        except Unsupported as why:
            return Verdict(str(why))

    @contextmanager
    def _prepared(self, has_cache: bool) -> Iterator[None]:
        """Makes the sample, runs it as it is, and measures how much rounding moves its outputs."""
        stack, kind = self._stack, self._real_batch.device.type
        # Rounding in half precision would hide small errors. Flash attention needs it, though.
        is_exact = all(weight.dtype == torch.float32 for weight in stack.parameters())
        is_exact = is_exact and not self._real_batch.is_flash and not self._is_sharded
        with ExitStack() as scope:
            if is_exact and torch.amp.is_autocast_available(kind):
                scope.enter_context(torch.autocast(kind, enabled=False))
            # The real call's recorder must not get the sample's masks.
            scope.enter_context(MaskRecorder().recording({stack.config._attn_implementation}))
            scope.enter_context(intercepting(dict.fromkeys(self._norms(), _with_uneven_weights)))
            _attempt(lambda: self._make_sample(has_cache), self._is_sharded)
            self._plain = _attempt(self._call.run, self._is_sharded)
            self._noise = _attempt(self._measure_noise, self._is_sharded)
            yield

    def _norms(self) -> list[Module]:
        layers = map(self._stack.get_submodule, self._real_batch.info.layers)
        leaves = (part for one in layers for part in one.modules() if not part._modules)
        return [part for part in leaves if "Norm" in type(part).__name__]

    def _make_sample(self, has_cache: bool) -> None:
        real, words = self._real_batch, _made_up_ids(self._stack, 128).tolist()
        # A tiny vocabulary may give two letters one id, but none that of the poisoned row.
        self._poisoned_id = words[0]
        words = [word for word in words if word != self._poisoned_id]
        ids = torch.tensor([[words[ord(letter) % 32] for letter in row] for row in _ROWS])
        ids[_POISONED] = self._poisoned_id
        mask = torch.tensor([[int(letter != ".") for letter in row] for row in _ROWS])
        arguments: dict[str, Any] = _flags(real.arguments_to_use(has_cache))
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
        if difference > _NOISES * self._noise:
            raise Unsupported(
                f"a token's output differs from the plain batch's by {difference:.0e}, where "
                f"rounding makes {self._noise:.0e}"
            )
        return difference, output

    def _keeps_poison(self) -> bool:
        """As running statistics do, or a loss that a layer stores for the training loop."""
        held = (value for part in self._stack.modules() for value in vars(part).values())
        values = [value for value in held if isinstance(value, Tensor | list)]
        tensors = (*tensors_in(values), *self._stack.buffers())
        return any(one.is_floating_point() and one.isnan().any() for one in tensors)

    def _difference(self, output: Any, positions: NDArray[np.bool_]) -> float:
        """At these positions of the clean rows, in all that the stack returns."""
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
    """A norm after RoPE makes positions absolute, which a new model's even weights would hide."""
    output = yield call
    if not isinstance(output, Tensor):
        return output
    return output * (1 + torch.arange(output.shape[-1], device=output.device).sin() / 4).to(output)


def _outputs(output: Any) -> list[Tensor]:
    """Those of a cache too, with each token's heads as its features."""
    found = [one for one in tensors_in(output) if one.is_floating_point()]
    layers = (layer for one in output.values() if is_cache(one) for layer in one.layers)
    cached = tensors_in([[layer.keys, layer.values] for layer in layers])
    return found + [one.transpose(1, 2).flatten(2) for one in cached if one.ndim == 4]


def check_head(real: ModelCall, forward: Callable[..., Any], is_sharded: bool) -> Verdict:
    """Finds which outputs the model's loss reads, and tries it on those. Use it `without_effects`.

    The loss is finite although all other outputs are NaN only if it reads none of them. So the
    answer does not depend on precision.
    """
    *others, stack = (real.model.get_submodule(one.name) for one in real.info.stacks)

    def loss(arguments: dict[str, Any], change: Callable[[Any], Any]) -> Any:
        def changing(call: Call) -> Steps:
            return change((yield call))

        with intercepting({**dict.fromkeys(others, unchanged), stack: changing}):
            return forward(**arguments)

    def compare(shift: int) -> Verdict:
        sample = ModelCall(real.model, real.info, _head_sample(real, forward), Caller())
        is_read = (sample.arguments["labels"] != IGNORED).roll(-shift, 1)
        is_read[:, is_read.shape[1] - shift :] = False

        def poison(output: Any) -> Any:
            states = output["last_hidden_state"]
            is_unread = ~is_read[..., None].to(states.device)
            output["last_hidden_state"] = states.masked_fill(is_unread, float("nan"))
            return output

        expected = loss(sample.arguments, poison)["loss"]
        if not expected.isfinite().all():
            raise Unsupported("the model's loss reads positions that have no label")
        selection = Selection(sample, shift)
        found = selection.restore(loss(selection.arguments, selection.select))["loss"]
        difference = relative_difference(found, expected)
        weight = real.model.get_output_embeddings().weight
        if difference > _NOISES * max(rounding_error(expected), rounding_error(weight)):
            raise Unsupported(f"the loss differs from the plain batch's by {difference:.0e}")
        return Verdict(None, difference, shift=shift)

    likely = int(real.info.stacks[-1].is_causal and not real.info.is_encoder_decoder)
    try:
        return _attempt(lambda: compare(likely), is_sharded)
    except Unsupported as why:
        problem = str(why)
    try:
        return _attempt(lambda: compare(1 - likely), is_sharded)
    except Unsupported:
        return Verdict(problem)


def _head_sample(real: ModelCall, forward: Callable[..., Any]) -> Call:
    """Two rows with different numbers of labels, one of them in the first column."""
    labels = real.arguments["labels"]
    is_labelled = torch.tensor([[1, 0, 1, 1, 0, 0], [0, 0, 0, 1, 0, 1]], dtype=torch.bool)
    ids = _made_up_ids(real.model.get_submodule(real.info.stacks[-1].name), 12).view(2, 6)
    arguments: dict[str, Any] = _flags(real.arguments)
    arguments["labels"] = ids.flip(1).masked_fill(~is_labelled, IGNORED).to(labels)
    ids, name = ids.to(labels.device), real.model.main_input_name
    if name != "input_ids" and isinstance(real.arguments.get(name), Tensor):  # Such as audio.
        arguments[name] = real.arguments[name][[0, 0]]
    else:
        arguments |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        types = (name for name in real.arguments if name.endswith("token_type_ids"))
        arguments |= dict.fromkeys(types, torch.zeros_like(ids))
    return Call(forward, (), arguments)
