"""A batch to experiment on, and where each document lies in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcollate import _native
from fastcollate.collators.flattening import DataCollatorWithFlattening
from fastcollate.sources.arrow import is_dataset

_BOUNDARY_COLUMNS = ("input_ids", "attention_mask", "seq_lengths", "position_ids")
# How many of a trainer's rows are searched for packs, and how many are run.
_ROWS_READ, _ROWS_RUN = 128, 4


class Document(NamedTuple):
    line: int
    tokens: slice


class Sample(NamedTuple):
    batch: Mapping[str, Any]
    documents: list[Document]
    # Whether the rows had `seq_lengths`, and no boundaries reached the collator.
    lost_lengths: bool = False

    @property
    def is_packed(self) -> bool:
        return len({document.line for document in self.documents}) < len(self.documents)


def of_rows(collator: Callable[[Any], Any], rows: Any) -> Sample:
    rows = list(rows) if isinstance(rows, Iterator) else rows
    # First, since a collator may pop the boundaries from its rows.
    given = _as_dicts(rows)
    batch = collator(rows)
    return Sample(batch, _locate(batch, given))


def of_made_up_rows(collator: Callable[[Any], Any], ids: Sequence[int]) -> Sample:
    """Plain rows if the collator joins them, and else packs. Neither needs padding."""
    rng = np.random.default_rng(0)
    sample = of_rows(collator, [{"input_ids": rng.choice(ids, 6).tolist()} for _ in range(3)])
    if sample.is_packed:
        return sample
    packs = [
        {"input_ids": rng.choice(ids, 12).tolist(), "seq_lengths": [n, 12 - n]} for n in (7, 4)
    ]
    return of_rows(collator, packs)


def of_trainer(trainer: Any) -> Sample:
    """The stored rows say where the documents are. The collator gets what the trainer leaves."""
    loader = trainer.get_train_dataloader()
    dataset = trainer.train_dataset
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        stored = [dataset[at] for at in range(min(len(dataset), _ROWS_READ))]
    else:
        stored = list(islice(dataset, _ROWS_READ))
    whole = _as_dicts(stored)
    packs_first = sorted(range(len(whole)), key=lambda at: len(_split(whole[at])[1]) <= 2)
    chosen = packs_first[: min(trainer.args.train_batch_size, _ROWS_RUN)]
    # Columns are dropped from a `datasets.Dataset` itself, and else by a wrapper of the collator.
    batch = loader.collate_fn(
        [(loader.dataset if is_dataset(dataset) else stored)[at] for at in chosen]
    )
    given = set(whole[0])
    kept = given
    if trainer.args.remove_unused_columns:
        kept = given & set(trainer._signature_columns or given)
    lost_lengths = "seq_lengths" in given and not kept & {"seq_lengths", "position_ids"}
    return Sample(batch, _locate(batch, [whole[at] for at in chosen]), lost_lengths)


def _as_dicts(rows: Any) -> list[dict[str, Any]]:
    columns = _native.columns(rows, None, "input_ids")
    if "input_ids" not in columns:
        raise ValueError(f"check_packing needs rows with 'input_ids', but found {list(columns)}")
    names = [name for name in _BOUNDARY_COLUMNS if name in columns]
    return [
        dict(zip(names, cells, strict=True)) for cells in zip(*map(columns.get, names), strict=True)
    ]


def _split(row: dict[str, Any]) -> tuple[NDArray[np.int64], list[int]]:
    """A row's real tokens, and the offsets of its documents."""
    if len(row["input_ids"]) == 0:
        return np.zeros(0, np.int64), [0]
    flat = DataCollatorWithFlattening("np", return_flash_attn_kwargs=True)([row])
    return flat["input_ids"][0], flat["cu_seq_lens_q"].tolist()


def _locate(batch: Mapping[str, Any], rows: list[dict[str, Any]]) -> list[Document]:
    ids = np.asarray(batch["input_ids"])
    if ids.ndim != 2:
        raise ValueError(f"the batch's input_ids have shape {ids.shape}, not (lines, width)")
    return list(_documents(ids, rows))


def _documents(ids: NDArray[Any], rows: list[dict[str, Any]]) -> Iterator[Document]:
    """Searches for each row's tokens, since the batch's own boundaries are what is in doubt.

    The best match is enough: a collator may have masked some tokens.
    """
    is_free = np.ones(ids.shape, bool)
    for number, row in enumerate(rows):
        tokens, offsets = _split(row)
        if len(tokens) == 0:
            continue
        starts = max(ids.shape[1] - len(tokens) + 1, 0)
        probes = range(0, len(tokens), 1 + len(tokens) // 256)
        hits = np.zeros((len(ids), starts))
        for at in probes:
            window = np.s_[:, at : at + starts]
            hits += (ids[window] == tokens[at]) & is_free[window]
        if 2 * hits.max(initial=0) < len(probes):
            raise ValueError(
                f"row {number}, column 'input_ids': its {len(tokens)} tokens are not in the batch; "
                "check_packing needs a collator that keeps each row whole"
            )
        line, start = divmod(int(hits.argmax()), starts)
        is_free[line, start : start + len(tokens)] = False
        for first, end in pairwise(offsets):
            yield Document(line, slice(start + first, start + end))
