"""Fill-in-the-middle, for models of code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

from fastcollate import _native
from fastcollate.base.arguments import bounded
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Columns, Framework, Rows, TextTokenizer
from fastcollate.collators.shared import causal_labels, joining
from fastcollate.collators.shared.draws import Draws
from fastcollate.collators.shared.objective import RandomCollator, trimmed, widen
from fastcollate.collators.shared.packed import Packed, checked
from fastcollate.collators.shared.pad_options import LONGEST, Joining, Task
from fastcollate.collators.shared.reporter import PROMPT_MASKS, REMOVE_PADDING
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.collators.shared.tokenizer_fields import eos_id_of
from fastcollate.collators.shared.vocabulary import id_of

_TASK = Task(
    "per token", has_objective=True, only=("labels",), widens_ids=True, reports_dropped=True
)
_CODE_LLAMA, _CODE_LLAMA_END = ("▁<PRE>", "▁<SUF>", "▁<MID>"), "▁<EOT>"
# Each model family's sentinel tokens for the prefix, the suffix and the middle.
_SPELLINGS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    _CODE_LLAMA,
    tuple(f"<\uff5cfim▁{name}\uff5c>" for name in ("begin", "hole", "end")),
)
# What each family of models ends a middle with. A chat model's EOS is often another token.
_ENDS_OF_MIDDLES = (
    _CODE_LLAMA_END,
    "<|file_separator|>",  # CodeGemma
    "<\uff5cend▁of▁sentence\uff5c>",  # DeepSeek
    "<|endoftext|>",  # StarCoder, SantaCoder and Qwen
    "<|end_of_text|>",  # Granite
)
# These end a file or a turn. "</s>" is left out, since some vocabularies have it as HTML.
_OTHER_TERMINATORS = (
    "<file_sep>",
    "<|file_sep|>",
    "<|im_end|>",
    "<|EOT|>",
    "<|eot_id|>",
    "<end_of_turn>",
    "<eos>",
)
_REPOSITORY_HEADERS = ("<repo_name>", "<|repo_name|>", "<reponame>")
_SENTINEL_OPTIONS = ("prefix_token", "suffix_token", "middle_token")


class Infilling(NamedTuple):
    """The kernel's options. `Infilling` in the core explains each."""

    rate: float
    suffix_first_rate: float
    sentinels: list[int]
    bos_id: int | None
    terminators: list[int]
    stops: list[int]
    end_id: int | None
    has_files: bool
    headers: list[int]


@dataclass
class DataCollatorForFillInTheMiddle(RandomCollator):
    """Cuts documents at two random tokens, moves the middle to the end, and gives causal labels.

    >>> tokens = {"prefix_token": 1, "suffix_token": 2, "middle_token": 3, "end_token": 4}
    >>> collator = DataCollatorForFillInTheMiddle(tokenizer, 1, 0, seed=1, **tokens)
    >>> collator([{"input_ids": [10, 11, 12, 13]}], "np").input_ids.tolist()
    [[1, 10, 2, 13, 3, 11, 12, 4]]

    A leading BOS and a final EOS, or other terminator, stay in place. A reordered document is
    three tokens longer, or four if it gets `end_token`.

    Args:
        fim_rate: The share of documents that are reordered, as `<prefix> p <suffix> s <middle> m`.
        spm_rate: The share of those that become `<prefix> <suffix> s <middle> p m` instead.
        prefix_token: The sentinel, as text or as an id, like `suffix_token` and `middle_token`.
            The common tokenizers for code need none of the three: theirs are detected.
        end_token: Added after a middle that the document's own terminator doesn't end, so that
            the model learns to stop. Without it such a middle gets a warning.
        file_token: The token between the files of a repository. Only one file of a document is
            then reordered, and never the repository's name.
    """

    tokenizer: TextTokenizer
    fim_rate: float = 0.5
    spm_rate: float = 0.5
    _: KW_ONLY
    prefix_token: str | int | None = None
    suffix_token: str | int | None = None
    middle_token: str | int | None = None
    end_token: str | int | None = None
    file_token: str | int | None = None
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
        given = self.fim_rate, self.spm_rate, self.prefix_token, self.suffix_token
        tokenizer, others = self.tokenizer, (self.middle_token, self.end_token, self.file_token)
        bos_id, eos_id = getattr(tokenizer, "bos_token_id", None), eos_id_of(tokenizer)
        key = tokenizer, bos_id, eos_id, given, others
        return self._cached("infilling", key, lambda: self._read_options(bos_id, eos_id))

    def _read_options(self, bos_id: int | None, eos_id: int | None) -> Infilling:
        for name, rate in (("fim_rate", self.fim_rate), ("spm_rate", self.spm_rate)):
            if not 0 <= rate <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {rate}")
        sentinels = self._sentinels()
        end_id, file_id = (self._optional_id(one, sentinels) for one in ("end_token", "file_token"))
        terminators = self._known_ids(_ENDS_OF_MIDDLES + _OTHER_TERMINATORS)
        terminators += [index for index in (eos_id, file_id) if index is not None]
        stops = terminators = [index for index in terminators if index not in sentinels]
        if self._known_ids(_CODE_LLAMA) == sentinels:
            # Code Llama stops generating a middle only at `<EOT>`, and continues past an EOS.
            stops = self._known_ids([_CODE_LLAMA_END]) or stops
        if end_id is not None and end_id not in stops:
            stops, terminators = [end_id], [*terminators, end_id]
        return Infilling(
            rate=self.fim_rate,
            suffix_first_rate=self.spm_rate,
            sentinels=sentinels,
            bos_id=bos_id,
            terminators=sorted(set(terminators)),
            stops=stops,
            end_id=end_id,
            has_files=file_id is not None,
            headers=self._known_ids(_REPOSITORY_HEADERS),
        )

    def _sentinels(self) -> list[int]:
        usual = next((one for one in _SPELLINGS if self._known_ids(one[:1])), _SPELLINGS[0])
        ids = []
        for name, default in zip(_SENTINEL_OPTIONS, usual, strict=True):
            token = default if getattr(self, name) is None else getattr(self, name)
            ids.append(self._id(name, token, "the three sentinels"))
        if len(set(ids)) < len(ids):
            raise ValueError(f"the three sentinels must differ, but their ids are {ids}")
        return ids

    def _optional_id(self, name: str, sentinels: list[int]) -> int | None:
        if (token := getattr(self, name)) is None:
            return None
        if (index := self._id(name, token, "it")) in sentinels:
            raise ValueError(f"{name} must differ from the three sentinels, but is {token!r}")
        return index

    def _id(self, name: str, token: str | int, missing: str) -> int:
        index = id_of(self.tokenizer, token) if isinstance(token, str) else bounded(name, token)
        if index is None:
            raise ValueError(
                f"the tokenizer has no {token!r}; name its own in {name}=, or add {missing} "
                "with add_tokens(..., special_tokens=True)"
            )
        return index

    def _known_ids(self, tokens: Iterable[str]) -> list[int]:
        """The ids of those `tokens` that the tokenizer has."""
        ids = (id_of(self.tokenizer, token) for token in tokens)
        return [index for index in ids if index is not None]

    def _packed_layout(self) -> Packed | None:
        return checked(self.layout)

    def _collator_spec(self) -> CollatorSpec:
        added = 3 + (self.end_token is not None) if self.fim_rate else 0
        spec = replace(super()._collator_spec(), added_tokens=added, objective="causal")
        return replace(spec, trains_on_prompt="unless labelled")

    def _columns(self, rows: Rows, framework: Framework) -> Columns:
        infilling, layout = self._infilling(), self._pad_options()
        # First joins the documents on one line. Only the reordered ones get the final layout.
        one_line = layout._replace(width=LONGEST, joining=Joining())
        read = _native.place(rows, one_line, framework, _TASK)
        widen(read.columns, framework)
        self._refuse_labels(read, layout.pad_id)
        read, made = trimmed(read, self.tokenizer, layout.pad_id), []

        def reorder(draws: Draws) -> None:
            placed, row_with_endless_middle = _native.infill(read, infilling, layout, draws)
            # Warns inside `_with_rng`, which rewinds the random state if the warning is an error.
            if row_with_endless_middle is not None:
                self._warn_of_endless_middle(row_with_endless_middle, infilling)
            made.append(placed)

        self._with_rng(framework, reorder)
        causal_labels.label_joined(made[0], None if self.layout is None else -100)
        if self.layout is not None:
            joining.add_boundaries(made[0], self.layout, framework)
        return made[0].columns

    def _warn_of_endless_middle(self, row: int, infilling: Infilling) -> None:
        if self._has_warned("end_token"):
            return
        ends = [*self._known_ids(_ENDS_OF_MIDDLES), eos_id_of(self.tokenizer)]
        remedy = "Name the token that should end it in end_token="
        if (end := next((index for index in ends if index in infilling.stops), None)) is not None:
            to_text = getattr(self.tokenizer, "convert_ids_to_tokens", int)
            remedy = f"Pass end_token={to_text(end)!r} to add that token"
        self._warn_once(
            "end_token",
            f"in row {row}, no stop token follows the middle, so the model won't learn to stop "
            f"filling a gap. {remedy}",
        )

    def _refuse_labels(self, read: _native.Placed, pad_id: float | None) -> None:
        """Raises if the rows have custom labels or a loss mask, which reordering would misalign."""
        labels, notes = read.columns.get("labels"), read.notes
        lost = [name for name in (notes.dropped if notes else ()) if name in PROMPT_MASKS]
        if labels is not None and (labels != read.columns["input_ids"]).any():
            lost.append("labels")
        if lost:
            problem = "fill-in-the-middle reorders the tokens and trains on all; remove the column"
            raise RowError(problem, column=lost[0])
        if notes is not None:
            self._report_dropped(notes.dropped, "Remove it")
            if pad_id == eos_id_of(self.tokenizer):
                self._report_padding(notes, REMOVE_PADDING)
