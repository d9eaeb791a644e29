"""XLNet's permutation language modelling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

from fastcollate import _native, frameworks
from fastcollate.base.arguments import count, probability
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Column, Columns, Framework, Rows, Tokenizer
from fastcollate.collators.shared.masking import mask_id
from fastcollate.collators.shared.objective import RandomCollator, widest_int_dtype
from fastcollate.collators.shared.packed import refuse
from fastcollate.collators.shared.pad_options import Task
from fastcollate.collators.shared.padder import place
from fastcollate.collators.shared.spec import CollatorSpec

_COLUMNS = ("input_ids", "perm_mask", "target_mapping", "labels")
_TASK = Task(has_objective=True, only=(), widens_ids=True)


@dataclass
class DataCollatorForPermutationLanguageModeling(RandomCollator):
    """Masks spans, and draws the order in which the model predicts them. The width must be even.

    >>> collator = DataCollatorForPermutationLanguageModeling(tokenizer, return_tensors="np")
    >>> collator([[7, 8, 9, 10]]).perm_mask.shape
    (1, 4, 4)
    """

    tokenizer: Tokenizer
    plm_probability: float = 1 / 6
    max_span_length: int = 5
    return_tensors: str = "pt"
    _: KW_ONLY
    seed: int | None = None
    per_example: bool = False
    pad_to_multiple_of: int | None = None
    pad_to_buckets: Sequence[int] | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    layout: None = None

    def __post_init__(self) -> None:
        self._packed_layout()

    def _packed_layout(self) -> None:
        """XLNet can't be packed, so this raises for any layout."""
        refuse(self.layout, "XLNet takes no boundaries between documents")

    def _collator_spec(self) -> CollatorSpec:
        return replace(super()._collator_spec(), objective="masked")

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        placed = place(self.tokenizer, rows, self._pad_options(), framework, self, _TASK)
        # Like transformers' collator, this one returns no attention mask, and no option adds one.
        # So it warns only of padding that the rows came with, which the user can remove.
        if (notes := placed.notes) is not None and notes.came_padded:
            self._warn_of_no_mask(placed, "Pass remove_padding=True to strip the rows' own padding")
        if hook := self._overridden_hook(framework, DataCollatorForPermutationLanguageModeling):
            ids = frameworks.wrapper(framework)(placed.columns["input_ids"])
            return dict(zip(_COLUMNS, hook(ids), strict=True))
        return self._permute(placed, framework)

    def _permute(self, placed: _native.Placed, framework: Framework) -> Columns:
        columns = placed.columns
        ids = columns["input_ids"]
        if ids.shape[-1] % 2:
            raise RowError(
                f"the width is {ids.shape[-1]}, but XLNet applies one permutation to both halves "
                "of a row, so it has to be even; pass pad_to_multiple_of=2",
                column="input_ids",
            )
        if probability("plm_probability", self.plm_probability) == 0:
            raise ValueError("plm_probability must be above 0")
        if ids.dtype != widest_int_dtype(framework):
            columns["input_ids"] = _native.cast(
                "input_ids", ids, framework, widest_int_dtype(framework)
            )
        span = count("max_span_length", self.max_span_length)
        options = (mask_id(self.tokenizer), float(self.plm_probability), span)
        vocabulary = self._vocabulary(with_words=False)
        self._with_rng(framework, lambda draws: _native.permute(placed, options, vocabulary, draws))
        return {name: columns[name] for name in _COLUMNS}

    def torch_mask_tokens(self, inputs: Column) -> tuple[Column, ...]:
        """Returns `(input_ids, perm_mask, target_mapping, labels)`. May be overridden."""
        return tuple(tensor.to(inputs.device) for tensor in self._permute_array(inputs, "pt"))

    def numpy_mask_tokens(self, inputs: Column) -> tuple[Column, ...]:
        """`torch_mask_tokens` for NumPy."""
        return self._permute_array(inputs, "np")

    def _permute_array(self, ids: Column, framework: Framework) -> tuple[Column, ...]:
        placed = _native.Placed({"input_ids": _native.cast("input_ids", ids, framework)})
        return tuple(frameworks.deliver(self._permute(placed, framework), framework).values())
