"""The collators of trl's trainers, with their arguments and their batches. trl is not imported.

>>> from fastcollate.trl import DataCollatorForReward
>>> collator = DataCollatorForReward(pad_token_id=0, return_tensors="np")
>>> collator([{"chosen_ids": [7], "rejected_ids": [8]}]).input_ids.tolist()
[[7], [8]]
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fastcollate import _native, frameworks
from fastcollate.base.arguments import count
from fastcollate.base.errors import RowError
from fastcollate.base.memoize import memoized
from fastcollate.base.protocols import Column, Columns, Framework, Rows
from fastcollate.collators.shared import causal_labels
from fastcollate.collators.shared.collator import Collator, move_last
from fastcollate.collators.shared.joining import Boundaries
from fastcollate.collators.shared.pad_options import Joining, PadOptions, Task, Truncation, Width
from fastcollate.collators.shared.reporter import MASK_THE_PADDING, PROMPT_MASKS, TOKENIZE_AGAIN
from fastcollate.collators.shared.spec import PREFERENCE, REWARD, UNPAIRED, Answers, CollatorSpec

__all__ = [
    "DataCollatorForLanguageModeling",
    "DataCollatorForPreference",
    "DataCollatorForReward",
    "DataCollatorForUnpairedPreference",
]

_SFT = Task("sequence", only=("labels",), widens_ids=True, reports_dropped=True)
# trl rounds the count of flash attention's offsets up, so that a compiled model sees few shapes.
_BETWEEN_DOCUMENTS = Boundaries(0, "counted", seq_idx=True, offsets_multiple=16)
_PADDING = Boundaries(None, mask="padding")
_PADDING_AND_POSITIONS = Boundaries(0, "zero", mask="padding")
_KEEP_IT = "Use DataCollatorWithFlattening(keep_columns=[NAME]), or remove it"


@dataclass
class DataCollatorForLanguageModeling(Collator):
    """`SFTTrainer`'s collator. It uses the rows' `labels`, or their ids if they have none.

    >>> collator = DataCollatorForLanguageModeling(pad_token_id=0, return_tensors="np")
    >>> collator([{"input_ids": [7, 8]}, {"input_ids": [9]}]).labels.tolist()
    [[7, 8], [9, -100]]

    With `padding_free`, the rows are joined on one line. In that case, or if the rows are packs,
    the batch has `position_ids` and flash attention's offsets in place of an `attention_mask`:

    >>> collator([{"input_ids": [7, 8, 9], "seq_lengths": [2, 1]}]).position_ids.tolist()
    [[0, 1, 0]]
    """

    pad_token_id: int
    padding_free: bool = False
    return_position_ids: bool = False
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def _collator_spec(self) -> CollatorSpec:
        width = Width(multiple=_multiple(self.pad_to_multiple_of))
        return CollatorSpec(
            "packed" if self.padding_free else "padded",
            reads=("seq_lengths",),
            width=width,
            reads_packs=bool(self.padding_free),
            objective="causal",
        )

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        options = _sft_options(self.pad_token_id, self.padding_free, self.pad_to_multiple_of)
        placed = _native.place(rows, options, framework, _SFT)
        columns = placed.columns
        if (notes := placed.notes) is not None:
            self._report(notes, has_labels=columns.get("labels") is not None)
        has_boundaries = self.padding_free or placed.has_packs
        causal_labels.label_joined(placed, -100 if has_boundaries else None)
        move_last(columns, "labels")
        padding = _PADDING_AND_POSITIONS if self.return_position_ids else _PADDING
        _native.add_boundaries(placed, _BETWEEN_DOCUMENTS if has_boundaries else padding, framework)
        move_last(columns, "seq_idx")
        return columns

    def _report(self, notes: _native.Notes, has_labels: bool) -> None:
        for name in notes.dropped:
            if name in PROMPT_MASKS and not has_labels:
                raise RowError(
                    "the rows have this mask but no 'labels', so the loss would cover the prompt "
                    "too; add labels that are -100 where it is 0, or remove it",
                    column=name,
                )
        self._report_padding(notes, MASK_THE_PADDING)
        self._report_dropped(notes.dropped, _KEEP_IT)
        self._report_boundaries(notes)

    @staticmethod
    def get_position_ids_from_packed_seq_lengths(
        batch_seq_lengths: Iterable[Sequence[int]],
    ) -> list[Column]:
        """Returns a torch tensor of position ids for each pack, restarting at 0 in each document.

        >>> import torch
        >>> DataCollatorForLanguageModeling.get_position_ids_from_packed_seq_lengths([[2, 1], [3]])
        [tensor([0, 1, 0]), tensor([0, 1, 2])]
        """
        wrap, positions = frameworks.wrapper("pt"), []
        for pack in batch_seq_lengths:
            lengths = np.array([count("each length", n, least=0) for n in pack], np.int64)
            starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
            positions.append(wrap(np.arange(len(starts)) - starts))
        return positions


@dataclass
class DataCollatorForPreference(Collator):
    """`DPOTrainer`'s collator: each prompt with its chosen answer, then each with its rejected one.

    >>> row = {"prompt_ids": [5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]}
    >>> batch = DataCollatorForPreference(pad_token_id=0, return_tensors="np")([row])
    >>> batch.input_ids.tolist(), batch.completion_mask.tolist()
    ([[5, 6, 7, 8], [5, 6, 9, 0]], [[0, 0, 1, 1], [0, 0, 1, 0]])

    A prompt and answer that together exceed `max_length` are truncated as `truncation_mode` says:
    `"keep_start"` or `"keep_end"`.
    """

    pad_token_id: int
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def _collator_spec(self) -> CollatorSpec:
        return _preference_spec(PREFERENCE, self.pad_to_multiple_of, self.max_length)

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        cut = None
        if self.max_length is not None:
            if (mode := self.truncation_mode) not in ("keep_start", "keep_end"):
                raise ValueError(
                    f"truncation_mode must be 'keep_start' or 'keep_end', not {mode!r}"
                )
            cut = Truncation(count("max_length", self.max_length), is_left=mode == "keep_end")
        multiple = _multiple(self.pad_to_multiple_of)
        return _reported(
            _native.place_pairs(rows, framework, self.pad_token_id, multiple, True, cut), self
        )


@dataclass
class DataCollatorForReward(Collator):
    """`RewardTrainer`'s collator: the chosen sequences, then the rejected ones.

    trl names it `DataCollatorForPreference` too.

    >>> row = {"chosen_ids": [7, 8], "rejected_ids": [9], "margin": 0.5}
    >>> batch = DataCollatorForReward(pad_token_id=0, return_tensors="np")([row])
    >>> batch.input_ids.tolist(), batch.margin.tolist()
    ([[7, 8], [9, 0]], [0.5])
    """

    pad_token_id: int
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def _collator_spec(self) -> CollatorSpec:
        return _preference_spec(REWARD, self.pad_to_multiple_of, None)

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        multiple = _multiple(self.pad_to_multiple_of)
        return _reported(
            _native.place_pairs(rows, framework, self.pad_token_id, multiple, False, None), self
        )


@dataclass
class DataCollatorForUnpairedPreference(Collator):
    """`KTOTrainer`'s collator: each prompt with its answer, and a `label` that says if it is good.

    >>> row = {"prompt_ids": [5], "completion_ids": [7, 8], "KL_completion_ids": [9], "label": True}
    >>> batch = DataCollatorForUnpairedPreference(pad_token_id=0, return_tensors="np")([row])
    >>> batch.input_ids.tolist(), batch.completion_mask.tolist(), batch.KL_input_ids.tolist()
    ([[5, 7, 8]], [[0, 1, 1]], [[5, 9]])

    A prompt and answer that together exceed `max_length` are truncated on the right.
    """

    pad_token_id: int
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def _collator_spec(self) -> CollatorSpec:
        return _preference_spec(UNPAIRED, self.pad_to_multiple_of, self.max_length)

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        cut = None if self.max_length is None else Truncation(count("max_length", self.max_length))
        multiple = _multiple(self.pad_to_multiple_of)
        return _reported(
            _native.place_unpaired(rows, framework, self.pad_token_id, multiple, cut), self
        )


@memoized
def _sft_options(pad_id: int, is_padding_free: bool, multiple: int | None) -> PadOptions:
    joining = Joining(is_per_row=not is_padding_free, pad_id=pad_id)
    return PadOptions(
        "input_ids", pad_id, width=Width(multiple=_multiple(multiple)), joining=joining
    )


def _preference_spec(
    answers: Answers, multiple: int | None, max_length: int | None
) -> CollatorSpec:
    cut = None if max_length is None else count("max_length", max_length)
    return CollatorSpec(
        "padded", width=Width(multiple=_multiple(multiple)), cut=cut, answers=answers
    )


def _reported(placed: _native.Placed, collator: Collator) -> Columns:
    if (notes := placed.notes) is not None:
        collator._report_padding(notes, TOKENIZE_AGAIN)
        collator._report_unlabelled(notes.unlabelled_rows)
    return placed.columns


def _multiple(pad_to_multiple_of: int | None) -> int:
    return 1 if pad_to_multiple_of is None else count("pad_to_multiple_of", pad_to_multiple_of)
