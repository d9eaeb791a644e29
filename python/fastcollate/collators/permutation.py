"""XLNet's permutation language modelling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from fastcollate import _native, frameworks
from fastcollate.collation.masking import mask_id
from fastcollate.collation.needs import Needs
from fastcollate.collation.objective import RandomCollator, long_of
from fastcollate.options import count, probability

_COLUMNS = ("input_ids", "perm_mask", "target_mapping", "labels")


@dataclass
class DataCollatorForPermutationLanguageModeling(RandomCollator):
    """Masks spans, and draws the order in which the model predicts them. The width must be even.

    >>> collator = DataCollatorForPermutationLanguageModeling(tokenizer, return_tensors="np")
    >>> collator([[7, 8, 9, 10]]).perm_mask.shape
    (1, 4, 4)
    """

    tokenizer: Any
    plm_probability: float = 1 / 6
    max_span_length: int = 5
    return_tensors: str = "pt"
    _: KW_ONLY
    seed: int | None = None
    per_example: bool = False
    pad_to_multiple_of: int | None = None
    pad_to_buckets: Sequence[int] | None = None
    columns: Sequence[str] | None = None

    def _needs(self) -> Needs:
        return replace(super()._needs(), objective="masked")

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        layout = self._layout_with()
        padded = self._padded_rows(rows, layout, framework, "ids_only", is_long=True)
        if hook := self._overridden_hook(framework, DataCollatorForPermutationLanguageModeling):
            ids = frameworks.wrapper(framework)(padded.columns["input_ids"])
            return dict(zip(_COLUMNS, hook(ids), strict=True))
        return self._permute(padded, framework)

    def _permute(self, padded: _native.Padded, framework: str) -> dict[str, Any]:
        columns = padded.columns
        ids = columns["input_ids"]
        if ids.shape[-1] % 2:
            raise ValueError(
                f"column 'input_ids': the width is {ids.shape[-1]}, but each half of a row must "
                "get the same order, so it has to be even; pass pad_to_multiple_of=2"
            )
        if probability("plm_probability", self.plm_probability) == 0:
            raise ValueError("plm_probability must be above 0")
        if ids.dtype != long_of(framework):
            columns["input_ids"] = _native.cast("input_ids", ids, framework, long_of(framework))
        span = count("max_span_length", self.max_span_length)
        options = (mask_id(self.tokenizer), float(self.plm_probability), span)
        known = self._vocabulary(with_words=False)
        self._with_draws(framework, lambda draws: _native.permute(padded, options, known, draws))
        return {name: columns[name] for name in _COLUMNS}

    def torch_mask_tokens(self, inputs: Any) -> tuple[Any, ...]:
        """The batch's four columns for padded ids. Override it to change how they are made."""
        return tuple(tensor.to(inputs.device) for tensor in self._permute_array(inputs, "pt"))

    def numpy_mask_tokens(self, inputs: Any) -> tuple[Any, ...]:
        """`torch_mask_tokens` for NumPy."""
        return self._permute_array(inputs, "np")

    def _permute_array(self, ids: Any, framework: str) -> tuple[Any, ...]:
        padded = _native.Padded({"input_ids": _native.cast("input_ids", ids, framework)})
        return tuple(frameworks.deliver(self._permute(padded, framework), framework).values())
