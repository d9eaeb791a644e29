"""How many tokens an epoch computes with each way of batching, and which way to advise."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastcollate.base.module_names import pickled_from_package
from fastcollate.base.protocols import CollateFn
from fastcollate.collators.shared.inferred_spec import joining_advice
from fastcollate.collators.shared.spec import CollatorSpec
from fastcollate.data.loader.grouping import group
from fastcollate.data.loader.settings import Settings
from fastcollate.data.loader.sizes import padded_widths
from fastcollate.data.sources.source import Numbers
from fastcollate.inspection.sequences import TOKENS
from fastcollate.inspection.survey import GIVEN, LINES, Survey

# Different batches are advised only if they compute less than this share of the tokens.
_WORTHWHILE = 0.95


@pickled_from_package
class Cost(NamedTuple):
    # The argument that chooses this way, such as `max_tokens=4096`.
    argument: str
    tokens: int
    steps: int


def costs_of(
    survey: Survey, collator: CollateFn, spec: CollatorSpec, batch_size: int, is_causal: bool
) -> dict[str, Cost]:
    """An epoch's cost under "plain", "max_tokens", "pack" and "compact", where each is usable."""
    totals, steps = survey.totals, survey.steps
    costs = {"plain": Cost(f"batch_size={batch_size}", totals.positions, steps)}
    tables = [table[~survey.is_bad] for table in survey.sequences.values()]
    if not totals.tokens or not tables:
        return costs
    # With this budget, a batch has about as many real tokens as now.
    usual = -(-int(max((one[:, TOKENS] * one[:, LINES]).sum() for one in tables)) // steps)
    splits_packs = spec.layout == "padded" and spec.reads_packs and survey.has_packs
    if (
        spec.layout != "packed"
        and not splits_packs
        and not spec.audio
        and tables[0][:, GIVEN].any()
    ):
        costs["max_tokens"] = _under_budget(tables, collator, spec, usual)
    can_join = spec.layout == "packed" or (joining_advice(collator) and survey.kinds)
    if can_join and len(tables) == 1 and tables[0][:, LINES].max() == 1:
        costs["pack"] = _packed(tables[0], spec, usual, totals.tokens)
    costs["compact"] = Cost("compact=True", totals.tokens - is_causal * totals.shared, steps)
    return costs


def _shuffled(max_tokens: int | None, pack: int | None) -> Settings:
    return Settings(None, max_tokens, pack, shuffle=True, seed=0, world_size=1, drop_last=False)


def _round_up(tokens: int) -> int:
    """Rounds up to a number with three leading bits, such as 640, 768, 896 or 1024."""
    step = 1 << max(tokens.bit_length() - 3, 0)
    return -(-tokens // step) * step


def _under_budget(
    tables: list[Numbers], collator: CollateFn, spec: CollatorSpec, usual: int
) -> Cost:
    def sizes(table: Numbers, keeps_own_padding: bool) -> Numbers:
        lengths = table[:, TOKENS]
        if keeps_own_padding:
            lengths = np.maximum(table[:, GIVEN] + spec.added_tokens, lengths)
        return table[:, LINES] * padded_widths(spec, lengths)

    planned = np.max([sizes(table, True) for table in tables], axis=0)
    budget = _round_up(max(usual, int(planned.max())))
    batches = group(len(planned), planned, _shuffled(budget, None), epoch=0)
    keeps = not (spec.shortens or spec.added_tokens or getattr(collator, "remove_padding", False))
    widths = sum(batches.reduced(np.maximum, sizes(table, keeps)) for table in tables)
    return Cost(
        f"max_tokens={budget}", int((widths * np.diff(batches.offsets)).sum()), len(batches)
    )


def _packed(table: Numbers, spec: CollatorSpec, usual: int, tokens: int) -> Cost:
    lengths = np.maximum(table[:, GIVEN] + spec.added_tokens, table[:, TOKENS])
    capacity = spec.width.fixed if spec.layout == "packed" else None
    pack = max(capacity or _round_up(usual), capacity or _round_up(int(lengths.max())))
    packs = group(len(lengths), lengths.clip(max=pack), _shuffled(None, pack), epoch=0)
    return Cost(f"pack={pack}", tokens if capacity is None else len(packs) * pack, len(packs))


def calls(costs: dict[str, Cost], collator: CollateFn, spec: CollatorSpec) -> dict[str, str]:
    """The lines to paste, by what they are for. The last is the one that saves most."""
    method = "pack" if spec.layout == "packed" else "max_tokens"
    is_cheaper = method in costs and costs[method].tokens < _WORTHWHILE * costs["plain"].tokens
    argument = costs[method if is_cheaper else "plain"].argument
    found = {"a loop of your own": f"fastcollate.Loader(rows, collator, {argument}, shuffle=True)"}
    if getattr(collator, "return_tensors", "pt") not in ("np", "tf", "jax"):
        found["a Trainer"] = "fastcollate.attach(trainer, compact=True)"
    return found
