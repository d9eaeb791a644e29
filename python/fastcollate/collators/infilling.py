"""Fill-in-the-middle, for models of code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

from fastcollate import _native
from fastcollate.collation import causal, joining
from fastcollate.collation.draws import Draws
from fastcollate.collation.needs import Needs
from fastcollate.collation.notices import PROMPT_MASKS, REMOVE_PADDING
from fastcollate.collation.objective import RandomCollator, trimmed, widen
from fastcollate.collation.packed import Packed, checked
from fastcollate.collation.pad_options import LONGEST, Task
from fastcollate.collation.traits import eos_id_of
from fastcollate.collation.vocabulary import id_of
from fastcollate.errors import RowError
from fastcollate.options import count
from fastcollate.protocols import Columns, Framework, Rows, TextTokenizer

_TASK = Task("per token", has_objective=True, only=("labels",), is_long=True, reports_dropped=True)
# For the prefix, the suffix and the middle.
_SPELLINGS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    tuple(f"<\uff5cfim▁{name}\uff5c>" for name in ("begin", "hole", "end")),
)
_OPTIONS = ("prefix_token", "suffix_token", "middle_token")


class Infilling(NamedTuple):
    rate: float
    suffix_first_rate: float
    sentinels: list[int]
    bos_id: int | None
    eos_id: int | None


@dataclass
class DataCollatorForFillInTheMiddle(RandomCollator):
    """Cuts documents at two random tokens, moves the middle to the end, and gives causal labels.

    >>> sentinels = {"prefix_token": 1, "suffix_token": 2, "middle_token": 3}
    >>> collator = DataCollatorForFillInTheMiddle(tokenizer, 1, 0, seed=1, **sentinels)
    >>> collator([{"input_ids": [10, 11, 12, 13]}], "np").input_ids.tolist()
    [[1, 10, 2, 13, 3, 11, 12]]

    A leading BOS and a final EOS stay in place. A reordered document is three tokens longer.

    Args:
        fim_rate: The share of documents that are reordered, as `<prefix> p <suffix> s <middle> m`.
        spm_rate: The share of those that become `<prefix> <suffix> s <middle> p m` instead.
        prefix_token: The sentinel, as text or as an id, like `suffix_token` and `middle_token`.
            Those of the usual tokenizers for code are found without.
    """

    tokenizer: TextTokenizer
    fim_rate: float = 0.5
    spm_rate: float = 0.5
    _: KW_ONLY
    prefix_token: str | int | None = None
    suffix_token: str | int | None = None
    middle_token: str | int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    per_example: bool = False
    pad_to_buckets: Sequence[int] | None = None
    columns: Sequence[str] | None = None
    remove_padding: bool = False
    layout: Packed | None = None

    def __post_init__(self) -> None:
        self._infilling()

    def _infilling(self) -> Infilling:
        for name, rate in (("fim_rate", self.fim_rate), ("spm_rate", self.spm_rate)):
            if not 0 <= rate <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {rate}")
        given = self.prefix_token, self.suffix_token, self.middle_token
        sentinels = self._cached("sentinels", (self.tokenizer, given), self._sentinels)
        bos_id, eos_id = getattr(self.tokenizer, "bos_token_id", None), eos_id_of(self.tokenizer)
        return Infilling(self.fim_rate, self.spm_rate, sentinels, bos_id, eos_id)

    def _sentinels(self) -> list[int]:
        usual = next(
            (one for one in _SPELLINGS if id_of(self.tokenizer, one[0]) is not None), _SPELLINGS[0]
        )
        ids = []
        for name, default in zip(_OPTIONS, usual, strict=True):
            token = default if getattr(self, name) is None else getattr(self, name)
            index = (
                id_of(self.tokenizer, token)
                if isinstance(token, str)
                else count(name, token, least=0)
            )
            if index is None:
                raise ValueError(
                    f"the tokenizer has no {token!r}; name its own in {name}=, or add the three "
                    "sentinels with add_tokens(..., special_tokens=True)"
                )
            ids.append(index)
        if len(set(ids)) < len(ids):
            raise ValueError(f"the three sentinels must differ, but their ids are {ids}")
        return ids

    def _packed(self) -> Packed | None:
        return checked(self.layout)

    def _needs(self) -> Needs:
        added = 3 if self.fim_rate else 0
        needs = replace(super()._needs(), added_tokens=added, objective="causal")
        return replace(needs, trains_on_prompt="unless labelled")

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        infilling, layout = self._infilling(), self._pad_options()
        # The documents are read end to end, since only what they become is placed.
        one_line = layout._replace(width=LONGEST, joining=(None, False, False, 0))
        read = _native.place(rows, one_line, framework, _TASK)
        widen(read.columns, framework)
        self._refuse_labels(read, layout.pad_id == infilling.eos_id)
        read, made = trimmed(read, self.tokenizer, layout.pad_id), []

        def reorder(draws: Draws) -> None:
            made.append(_native.infill(read, infilling, layout, draws))

        self._with_draws(framework, reorder)
        causal.label_joined(made[0], None if self.layout is None else -100)
        if self.layout is not None:
            joining.add_boundaries(made[0], self.layout, framework)
        return made[0].columns

    def _refuse_labels(self, read: _native.Placed, pads_with_eos: bool) -> None:
        """Whatever has a value for each token would no longer line up."""
        labels, notes = read.columns.get("labels"), read.notes
        lost = [name for name in (notes.dropped if notes else ()) if name in PROMPT_MASKS]
        if labels is not None and (labels != read.columns["input_ids"]).any():
            lost.append("labels")
        if lost:
            problem = "fill-in-the-middle reorders the tokens and trains on all; remove the column"
            raise RowError(problem, column=lost[0])
        if notes is not None:
            self._report_dropped(notes.dropped, "Remove it")
            if pads_with_eos:
                self._report_padding(notes, REMOVE_PADDING)
