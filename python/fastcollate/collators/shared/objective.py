"""What the collators with a training objective share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from fastcollate import _native, frameworks
from fastcollate.base.protocols import Columns, Framework, PadValues, Tokenizer
from fastcollate.collators.shared import hooks, vocabulary
from fastcollate.collators.shared.draws import Draws
from fastcollate.collators.shared.mask_stream import MaskStream
from fastcollate.collators.shared.pad_options import PadOptions, pad_options_of
from fastcollate.collators.shared.padder import TokenizerCollator
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.collators.shared.tokenizer_fields import eos_id_of, pad_roles

T = TypeVar("T")

# These attributes are rebuilt when they are needed.
_NOT_PICKLED = ("_cache", "generator")
_HOOKS = {"pt": "torch_mask_tokens", "np": "numpy_mask_tokens"}


class ObjectiveCollator(TokenizerCollator):
    """The base of collators whose labels a kernel makes. Subclasses add fields and `_columns`."""

    _follows_device = True

    def _pad_options(
        self, pad_values: PadValues | None = None, loss_mask: str | None = None
    ) -> PadOptions:
        return pad_options_of(
            self.tokenizer,
            self._warn_once,
            multiple_of=self.pad_to_multiple_of,
            buckets=self.pad_to_buckets,
            pad_values=pad_values,
            fields=self.columns,
            loss_mask=loss_mask,
            removes_padding=self.remove_padding,
            join=None if (layout := self._packed_layout()) is None else layout._joining,
            concatenate=self.concatenate,
        )

    def _collator_spec(self) -> CollatorSpec:
        return replace(super()._collator_spec(), reads_packs=True)

    def _warn_of_no_mask(self, placed: _native.Placed, advice: str) -> None:
        """Warns of padding, in a collator that returns no attention mask (as in transformers)."""
        notes, name = placed.notes, type(self).__name__
        if placed.shares_lines:
            return
        if placed.has_padding or (notes is not None and notes.came_padded):
            self._warn_once(
                "attention_mask",
                f"{name} returns no attention_mask, so the model attends to the padding. {advice}",
            )

    def _cached(
        self,
        name: str,
        key: object,
        build: Callable[[], T],
        is_outdated: Callable[[T], bool] | None = None,
    ) -> T:
        """Caches `build()` until `key` changes, or `is_outdated` is true of the cached value."""
        cache: dict[str, tuple[object, T]] = vars(self).setdefault("_cache", {})
        entry = cache.get(name)
        if entry is None or entry[0] != key or (is_outdated and is_outdated(entry[1])):
            entry = cache[name] = (key, build())
        return entry[1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}


def trimmed(placed: _native.Placed, tokenizer: Tokenizer, pad_id: float | None) -> _native.Placed:
    """Treats pad ids at a document's ends as padding, in rows that have no attention mask.

    Nothing is trimmed if the pad token is also the EOS.
    """
    notes = placed.notes
    is_clean = notes is None or notes.attended is None
    if is_clean or placed.rows_have_mask or pad_id is None or pad_id == eos_id_of(tokenizer):
        return placed
    return _native.trim(placed, int(pad_id), pad_roles(tokenizer).is_bos)


def widest_int_dtype(framework: Framework) -> np.dtype[Any]:
    """The widest integers that the framework takes."""
    return np.dtype(np.int32 if framework == "jax" else np.int64)


def widen(columns: Columns, framework: Framework) -> np.dtype[Any] | None:
    """Casts the ids to a dtype that kernels support. Returns their old dtype if it changed."""
    ids = columns["input_ids"]
    if ids.dtype.kind == "i" and ids.itemsize >= 4:
        return None
    columns["input_ids"] = _native.cast("input_ids", ids, framework, widest_int_dtype(framework))
    dtype: np.dtype[Any] = ids.dtype
    return dtype


class RandomCollator(ObjectiveCollator):
    """A collator that draws masks, with the methods that make them reproducible."""

    seed: int | None
    per_example: bool
    # Subclasses written for transformers draw from this generator. Our masking does not use it.
    generator: Any = None

    @property
    def _stream(self) -> MaskStream:
        stream = vars(self).get("_stream")
        if stream is None:  # A subclass's own `__init__` has set no seed.
            stream = vars(self)["_stream"] = MaskStream(getattr(self, "seed", None))
        elif isinstance(stream, dict):  # As it comes out of a pickle.
            stream = vars(self)["_stream"] = MaskStream.unpickled(stream)
        return stream

    @_stream.setter
    def _stream(self, stream: MaskStream) -> None:
        vars(self)["_stream"] = stream

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        # Rebuilds the stream now, so that workers that are forked later share its memory.
        self._stream = self._stream

    def __setattr__(self, name: str, value: Any) -> None:
        # The stream must exist before workers start, even if a subclass skips `__post_init__`.
        if name == "seed":
            self._stream = MaskStream(value)
        super().__setattr__(name, value)

    def set_epoch(self, epoch: int) -> None:
        """Starts an epoch's masks from their beginning, here and in this collator's workers.

        >>> collator = DataCollatorForLanguageModeling(tokenizer, return_tensors="np", seed=0)
        >>> first = collator([[2000] * 50]).labels
        >>> collator.set_epoch(0)
        >>> bool((collator([[2000] * 50]).labels == first).all())
        True
        """
        self._stream.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The collator's random state, as plain values that JSON can hold.

        >>> DataCollatorForLanguageModeling(tokenizer, seed=7).state_dict()
        {'version': 1, 'seed': 7, 'epoch': 0, 'streams': []}
        """
        return self._stream.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues from a `state_dict()` of a collator with the same seed."""
        self._stream.load_state_dict(state)

    def _with_rng(self, framework: Framework, kernel: Callable[[Draws], None]) -> None:
        """Calls `kernel` with the next batch's seed, and rewinds the seeded stream if it raises."""
        self._stream.spend(framework, self.per_example, kernel)

    def _vocabulary(self, with_words: bool) -> vocabulary.Vocabulary:
        return self._cached(
            "words" if with_words else "tokens",
            vocabulary.signature(self.tokenizer),
            lambda: vocabulary.describe(self.tokenizer, with_words),
        )

    def _overridden_hook(
        self, framework: Framework, base: type, has_words: bool = False
    ) -> Callable[..., Any] | None:
        """A subclass's own `torch_mask_tokens` or `numpy_mask_tokens`, if it has one.

        The caller is about to run that override, so this also seeds `generator` for it.
        """
        if type(self) is not base:
            self._warn_of_ignored_hooks(has_words, framework == "tf")
        if framework not in _HOOKS:
            return None
        hook: Callable[..., Any] = getattr(self, _HOOKS[framework])
        if getattr(hook, "__func__", None) is getattr(base, _HOOKS[framework]):
            return None
        if self.seed is not None:
            self.create_rng(framework)
        return hook

    def _warn_of_ignored_hooks(self, has_words: bool, is_tensorflow: bool) -> None:
        cls: type = type(self)
        for name in hooks.ignored_overrides(cls, has_words, is_tensorflow):
            instead = "tf_call" if is_tensorflow else "torch_mask_tokens or numpy_mask_tokens"
            self._warn_once(
                f"hook {name}",
                f"{cls.__name__} overrides {name}, which fastcollate never calls; "
                f"override {instead} instead",
            )

    def get_generator(self, seed: int, return_tensors: str | None = None) -> Any:
        """The framework's own generator for a seed: torch's for `"pt"`, and else NumPy's."""
        if (return_tensors or self.return_tensors) != "pt":
            return np.random.default_rng(seed)
        import torch

        return torch.Generator().manual_seed(seed)

    def create_rng(self, return_tensors: str | None = None) -> None:
        """Sets `generator` from the seeded stream, for subclasses that draw their own masks."""
        framework = frameworks.name_of(return_tensors or self.return_tensors)

        def create(draws: Draws) -> None:
            self.generator = self.get_generator((draws[0] + (draws[2] or 0)) % 2**63, framework)

        self._stream.spend(framework, False, create)
