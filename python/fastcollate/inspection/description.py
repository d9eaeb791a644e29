"""What `describe` returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fastcollate.base.module_names import pickled_from_package
from fastcollate.base.protocols import Row
from fastcollate.inspection import description_text
from fastcollate.inspection.costs import Cost

_KINDS = {
    "truncated": "truncated",
    "without_labels": "no label at all",
    "without_eos_label": "no label on the EOS",
    "bad": "refused by the collator",
}


@pickled_from_package
@dataclass(frozen=True, repr=False)
class Description:
    """What `describe` found. The reference page on looking at batches explains each field."""

    rows: int
    # The data's rows in an epoch, or `None` for a stream that was not read to its end.
    total_rows: int | None
    truncated: int
    without_labels: int
    without_eos_label: int
    bad: int
    examples: Mapping[str, Mapping[int, Row]]
    errors: Mapping[int, str]
    warnings: tuple[str, ...]
    percentiles: Mapping[int, int]
    # Each bar's least length, and its rows. The last bar has no upper limit.
    histogram: Mapping[int, int]
    # For each likely `max_length`, the rows and the tokens that it would cut.
    cuts: Mapping[int, tuple[int, int]]
    padding: float
    labelled: float | None
    shared: float
    # The rest is only printed.
    _costs: Mapping[str, Cost] = field(compare=False)
    _calls: Mapping[str, str] = field(compare=False)
    _all_tokens: int = field(compare=False)
    _is_stream: bool = field(compare=False)
    _notes: tuple[str, ...] = field(compare=False)

    @property
    def tokens(self) -> dict[str, int]:
        """The tokens that an epoch computes under "plain", "max_tokens", "pack" and "compact"."""
        return {method: cost.tokens for method, cost in self._costs.items()}

    @property
    def call(self) -> str:
        """The recommended call, as a line of code to paste."""
        return list(self._calls.values())[-1]

    def __repr__(self) -> str:
        return description_text.as_text(self._sections(), self.histogram)

    def _repr_html_(self) -> str:
        return description_text.as_html(self._sections(), self.histogram)

    def _sections(self) -> list[description_text.Section]:
        section, counted = description_text.Section, description_text.counted
        is_sample = self.rows != self.total_rows
        scope = f"the first {self.rows:,}" if self._is_stream else f"a sample of {self.rows:,}"
        scope = f", in {scope} rows" if is_sample else ""
        title = counted(self.rows, "row")
        if is_sample:
            whole = "a stream" if self._is_stream else f"{self.total_rows:,}"
            title = f"{scope.removeprefix(', in ').capitalize()} of {whole}"
        percentiles = ", ".join(
            f"{description_text.PERCENTILES[percent]} {length:,}"
            for percent, length in self.percentiles.items()
        )
        sections = [
            section(title, self._count_table(), self._notes),
            section("Bad rows", lines=[f"row {n}: {why}" for n, why in self.errors.items()]),
            section("Warnings", lines=self.warnings),
        ]
        if self.percentiles:
            sections += [
                section(f"Lengths{scope}", lines=[percentiles], has_histogram=True),
                section(f"What max_length would cut{scope}", self._cut_table()),
                section(f"Batches{scope}", self._share_table()),
                section(f"What an epoch computes{scope}", self._cost_table()),
                *(section(f"For {use}", code=call) for use, call in self._calls.items()),
            ]
        return [one for one in sections if one.table or one.lines or one.code]

    def _named_rows(self, kind: str) -> str:
        count, numbers = getattr(self, kind), ", ".join(map(str, self.examples[kind]))
        more = ", …" if count > len(self.examples[kind]) else ""
        return f"{'row' if count == 1 else 'rows'} {numbers}{more}" if count else ""

    def _count_table(self) -> description_text.Table:
        counts = {kind: getattr(self, kind) for kind in _KINDS if kind != "bad" or self.bad}
        return [
            [
                _KINDS[kind],
                f"{count:,}",
                description_text.share(count, self.rows),
                self._named_rows(kind),
            ]
            for kind, count in counts.items()
        ]

    def _faults(self) -> Iterator[tuple[str, str]]:
        """For `profile`: a title and a line for each kind of row that was found."""
        whole = f"{self.rows:,} {'rows' if self.rows == self.total_rows else 'sampled rows'}"
        for kind, title in _KINDS.items():
            if count := getattr(self, kind):
                yield (
                    title[0].upper() + title[1:],
                    f"{count:,} of {whole}: {self._named_rows(kind)}",
                )

    def _cut_table(self) -> description_text.Table:
        return [
            [
                f"max_length={length}",
                f"{description_text.share(rows, self.rows - self.bad)} of the rows",
                f"{description_text.share(tokens, self._all_tokens)} of the tokens",
            ]
            for length, (rows, tokens) in self.cuts.items()
        ]

    def _share_table(self) -> description_text.Table:
        shares = [
            ("padding", self.padding, "of the positions"),
            ("with a label", self.labelled, "of the tokens"),
            ("in shared prefixes", self.shared, "of the tokens"),
        ]
        return [
            [name, description_text.share(part, 1), of]
            for name, part, of in shares
            if part is not None
        ]

    def _cost_table(self) -> description_text.Table:
        plain = self._costs["plain"].tokens
        return [
            [
                cost.argument,
                description_text.counted(cost.tokens, "token"),
                description_text.share(cost.tokens, plain),
                description_text.counted(cost.steps, "step"),
            ]
            for cost in self._costs.values()
        ]
