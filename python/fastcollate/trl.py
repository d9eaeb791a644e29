"""The collators of trl's trainers, with their arguments and their batches. trl is not imported.

>>> from fastcollate.trl import DataCollatorForReward
>>> collator = DataCollatorForReward(pad_token_id=0, return_tensors="np")
>>> collator([{"chosen_ids": [7], "rejected_ids": [8]}]).input_ids.tolist()
[[7], [8]]
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fastcollate import _native
from fastcollate.collation.base import Collator
from fastcollate.collation.needs import Needs
from fastcollate.options import count

__all__ = ["DataCollatorForLanguageModeling", "DataCollatorForPreference", "DataCollatorForReward"]


@dataclass
class DataCollatorForLanguageModeling(Collator):
    """`SFTTrainer`'s collator. The labels are the rows' own, or else their ids.

    >>> collator = DataCollatorForLanguageModeling(pad_token_id=0, return_tensors="np")
    >>> collator([{"input_ids": [7, 8]}, {"input_ids": [9]}]).labels.tolist()
    [[7, 8], [9, -100]]

    With `padding_free`, the rows are joined on one line. Then, and for packs, the batch has
    positions and flash attention's offsets in place of an `attention_mask`:

    >>> collator([{"input_ids": [7, 8, 9], "seq_lengths": [2, 1]}]).position_ids.tolist()
    [[0, 1, 0]]
    """

    pad_token_id: int
    padding_free: bool = False
    return_position_ids: bool = False
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def _needs(self) -> Needs:
        width = (True, None, None, _multiple(self.pad_to_multiple_of))
        return Needs(
            "packed" if self.padding_free else "padded",
            reads=("seq_lengths",),
            width=width,
            objective="causal",
        )

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        flags = bool(self.padding_free), bool(self.return_position_ids)
        multiple = _multiple(self.pad_to_multiple_of)
        return _native.pad_sft(rows, framework, self.pad_token_id, multiple, *flags)


@dataclass
class DataCollatorForPreference(Collator):
    """`DPOTrainer`'s collator: each prompt with its chosen answer, then each with its rejected one.

    >>> row = {"prompt_ids": [5, 6], "chosen_ids": [7, 8], "rejected_ids": [9]}
    >>> batch = DataCollatorForPreference(pad_token_id=0, return_tensors="np")([row])
    >>> batch.input_ids.tolist(), batch.completion_mask.tolist()
    ([[5, 6, 7, 8], [5, 6, 9, 0]], [[0, 0, 1, 1], [0, 0, 1, 0]])

    A line longer than `max_length` is cut, by `truncation_mode`: `"keep_start"` or `"keep_end"`.
    """

    pad_token_id: int
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def _needs(self) -> Needs:
        return Needs("padded", width=(True, None, None, _multiple(self.pad_to_multiple_of)))

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        cut = None
        if self.max_length is not None:
            if (mode := self.truncation_mode) not in ("keep_start", "keep_end"):
                raise ValueError(
                    f"truncation_mode must be 'keep_start' or 'keep_end', not {mode!r}"
                )
            cut = count("max_length", self.max_length), mode == "keep_end"
        multiple = _multiple(self.pad_to_multiple_of)
        return _native.pad_pairs(rows, framework, self.pad_token_id, multiple, True, cut)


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

    def _needs(self) -> Needs:
        return Needs("padded", width=(True, None, None, _multiple(self.pad_to_multiple_of)))

    def _columns(self, rows: Any, framework: str) -> dict[str, Any]:
        multiple = _multiple(self.pad_to_multiple_of)
        return _native.pad_pairs(rows, framework, self.pad_token_id, multiple, False, None)


def _multiple(pad_to_multiple_of: int | None) -> int:
    return 1 if pad_to_multiple_of is None else count("pad_to_multiple_of", pad_to_multiple_of)
