"""Masked and causal language modelling."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from fastcollate import _native, frameworks
from fastcollate.base.protocols import Array, Column, Columns, Framework, PadValues, Rows, Tokenizer
from fastcollate.collators.shared import causal_labels, joining
from fastcollate.collators.shared.masking import WORD_COLUMNS, Masking, masking_of, replacement
from fastcollate.collators.shared.objective import RandomCollator, widen
from fastcollate.collators.shared.packed import Packed, checked
from fastcollate.collators.shared.pad_options import Task
from fastcollate.collators.shared.padder import place
from fastcollate.collators.shared.spec import CollatorSpec

# transformers 4.57 masks in int64 for TensorFlow, and leaves the other columns in int32.
_MASKING = Task("replaced", has_objective=True, widens_ids=True)
# The task for causal labels, keyed by `keep_labels` and by whether the layout is packed.
_CAUSAL = {
    (keeps, is_packed): task._replace(has_objective=True, widens_ids=is_packed)
    for keeps, task in {
        None: Task("compared"),
        True: Task("per token"),
        False: Task("replaced"),
    }.items()
    for is_packed in (False, True)
}

# The batch that an override of `*_mask_tokens` is working on. The override's call to `super()` has
# no argument for the attention mask or the word ids, so they are looked up here.
_hooked: ContextVar[_native.Placed | None] = ContextVar("hooked", default=None)


@dataclass
class DataCollatorForLanguageModeling(RandomCollator):
    """Pads the rows and labels them: masked tokens or words, or with `mlm=False` every token.

    >>> collator = DataCollatorForLanguageModeling(tokenizer, mlm=False, return_tensors="np")
    >>> collator([{"input_ids": [7, 8]}, {"input_ids": [9]}]).labels.tolist()
    [[7, 8], [9, -100]]
    """

    tokenizer: Tokenizer
    mlm: bool = True
    whole_word_mask: bool = False
    mlm_probability: float | None = 0.15
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    _: KW_ONLY
    per_example: bool = False
    min_masked: int = 0
    keep_eos: bool = False
    keep_labels: bool | None = None
    loss_mask: str | None = None
    pad_to_buckets: Sequence[int] | None = None
    pad_values: PadValues | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    concatenate: Sequence[str] = ()
    layout: Packed | None = None
    # Accepted for transformers 4. The masks are never made by TensorFlow, so it has no effect.
    tf_experimental_compile: bool = False

    def __post_init__(self) -> None:
        if self.whole_word_mask and not self.mlm:
            raise ValueError("whole_word_mask=True needs mlm=True")
        replacement(self.mask_replace_prob, self.random_replace_prob)
        if self.whole_word_mask and self.mask_replace_prob < 1:
            warnings.warn(
                "whole_word_mask=True replaces every target with the mask token, as transformers "
                "does. Pass mask_replace_prob=1, random_replace_prob=0 to silence this, or use "
                "DataCollatorForWholeWordMask to keep those probabilities",
                stacklevel=3,
            )
            self.mask_replace_prob, self.random_replace_prob = 1.0, 0.0
        if self.mlm:
            self._masking("tokens")

    def _masking(self, words: str) -> Masking:
        if self.keep_labels or self.loss_mask is not None:
            raise ValueError("keep_labels and loss_mask are for causal training; pass mlm=False")
        return masking_of(self, words)

    def _packed_layout(self) -> Packed | None:
        return None if self.layout is None else checked(self.layout)

    def _collator_spec(self) -> CollatorSpec:
        if self.mlm:
            reads = ("special_tokens_mask", *(WORD_COLUMNS if self.whole_word_mask else ()))
            return replace(super()._collator_spec(), reads=reads, objective="masked")
        spec = replace(super()._collator_spec(), objective="causal")
        if self.loss_mask is not None:
            return replace(spec, reads=(self.loss_mask,))
        return replace(spec, trains_on_prompt="unless labelled" if self.keep_labels else "always")

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        options, layout = self._pad_options(self.pad_values, self.loss_mask), self.layout
        keeps = None if self.keep_labels is None else bool(self.keep_labels)
        task = _MASKING if self.mlm else _CAUSAL[keeps, layout is not None]
        placed = place(self.tokenizer, rows, options, framework, self, task)
        columns = placed.columns
        narrow = widen(columns, framework)
        if not self.mlm:
            pad_id = None if self.keep_eos else options.pad_id
            causal_labels.label(placed, pad_id, keeps, self.loss_mask, self)
        elif hook := self._overridden_hook(
            framework, DataCollatorForLanguageModeling, self.whole_word_mask
        ):
            self._call_hook(hook, placed, framework)
            narrow = None
        else:
            self._mask_placed(placed, framework)
        if layout is not None:
            joining.add_boundaries(placed, layout, framework)
        columns.pop("special_tokens_mask", None)
        columns.pop("offset_mapping", None)
        if narrow is not None and narrow.kind == "i":
            self._restore(columns, narrow, framework)
        return columns

    def _restore(self, columns: Columns, dtype: np.dtype[Any], framework: Framework) -> None:
        """Casts ids and labels back to the rows' narrow dtype, unless masking could overflow it."""
        if not self.mlm or len(self._vocabulary(False).flags) - 1 <= np.iinfo(dtype).max:
            for name in ("input_ids", "labels"):
                columns[name] = _native.cast(name, columns[name], framework, dtype)

    def _words(self, columns: Columns) -> str:
        if not self.whole_word_mask:
            return "tokens"
        return next((name for name in WORD_COLUMNS if name in columns), "markers")

    def _mask_placed(self, placed: _native.Placed, framework: Framework) -> None:
        masking = self._masking(self._words(placed.columns))
        known = self._vocabulary(masking.words == "markers")
        self._with_rng(framework, lambda draws: _native.mask_tokens(placed, masking, known, draws))
        if masking.words == "word_ids":
            del placed.columns["word_ids"]

    def torch_mask_tokens(
        self, inputs: Column, special_tokens_mask: Column = None, offset_mapping: Column = None
    ) -> tuple[Column, Column]:
        """Masks padded ids in place, and returns them with their labels. May be overridden."""
        ids, labels = self._mask_array(inputs, special_tokens_mask, offset_mapping, "pt")
        wrap = frameworks.wrapper("pt")
        return inputs.copy_(wrap(ids)), wrap(labels).to(inputs)

    def numpy_mask_tokens(
        self, inputs: Column, special_tokens_mask: Column = None, offset_mapping: Column = None
    ) -> tuple[Column, Column]:
        """`torch_mask_tokens` for NumPy."""
        ids, labels = self._mask_array(inputs, special_tokens_mask, offset_mapping, "np")
        inputs[...] = ids
        return inputs, labels.astype(inputs.dtype, copy=False)

    def _mask_array(
        self, ids: Column, special: Column, offsets: Column, framework: Framework
    ) -> tuple[Array, Array]:
        given = _native.cast("input_ids", ids, framework)
        if given.dtype.kind != "i" or np.iinfo(given.dtype).max < len(
            self._vocabulary(False).flags
        ):
            raise ValueError(
                f"input_ids of {given.dtype} can't hold -100 and every token; use int64"
            )
        columns = {"input_ids": given.reshape(-1, given.shape[-1] if given.size else 1)}
        widen(columns, framework)
        optional = {"special_tokens_mask": special, "offset_mapping": offsets}
        columns |= {name: column for name, column in optional.items() if column is not None}
        batch = _hooked.get()
        if batch is None or batch.columns["input_ids"].shape != given.shape:
            self._mask_placed(_native.Placed(columns), framework)
        else:
            for name in batch.columns.keys() & {"attention_mask", "word_ids"}:
                columns[name] = batch.columns[name]
            self._mask_placed(batch.with_columns(columns), framework)
        return columns["input_ids"].reshape(given.shape), columns["labels"].reshape(given.shape)

    def _call_hook(
        self,
        hook: Callable[..., tuple[Column, Column]],
        placed: _native.Placed,
        framework: Framework,
    ) -> None:
        wrap, columns = frameworks.wrapper(framework), placed.columns
        options = {
            name: wrap(columns[name]) if name in columns else None
            for name in ("special_tokens_mask", "offset_mapping")
        }
        # Overrides written for transformers 4 don't take the offsets.
        parameters = inspect.signature(hook).parameters
        if not any(
            p.name == "offset_mapping" or p.kind is p.VAR_KEYWORD for p in parameters.values()
        ):
            del options["offset_mapping"]
        token = _hooked.set(placed)
        try:
            columns["input_ids"], columns["labels"] = hook(wrap(columns["input_ids"]), **options)
        finally:
            _hooked.reset(token)
        if self.whole_word_mask:
            columns.pop("word_ids", None)
