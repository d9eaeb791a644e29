"""A batch to experiment on, and where each document lies in it."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastcollate import _native
from fastcollate.base import private_api
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Array, Cell, CollateFn, Column, Rows
from fastcollate.collators.flattening import DataCollatorWithFlattening
from fastcollate.collators.infilling import DataCollatorForFillInTheMiddle
from fastcollate.collators.inputs.arrow_tables import is_dataset
from fastcollate.collators.shared.draws import BatchSeed
from fastcollate.data.sources.kinds import is_stream

if TYPE_CHECKING:
    from transformers import Trainer

_BOUNDARY_COLUMNS = ("input_ids", "attention_mask", "seq_lengths", "position_ids")
# How many of a trainer's rows are searched for packs, and how many are run.
_ROWS_READ, _ROWS_RUN = 128, 4


class Document(NamedTuple):
    line: int
    tokens: slice


# A row's real tokens, and the offsets of its documents.
SplitRow = tuple[NDArray[np.int64], list[int]]
# A row's best match in a batch: the share of its tokens that agree, and its documents.
Match = tuple[float, list[Document]]


class Sample(NamedTuple):
    batch: Mapping[str, Column]
    documents: list[Document]
    # Whether the collator hid tokens, which its labels hold.
    is_masked: bool
    # Whether the rows had `seq_lengths`, and no boundaries reached the collator.
    lost_lengths: bool = False
    # The columns in which the rows had values.
    given: frozenset[str] = frozenset()

    @property
    def is_packed(self) -> bool:
        return len({document.line for document in self.documents}) < len(self.documents)

    @property
    def has_unmasked_padding(self) -> bool:
        tokens = sum(one.tokens.stop - one.tokens.start for one in self.documents)
        return tokens < self.ids.size and getattr(self.batch.get("attention_mask"), "ndim", 0) != 2

    @property
    def ids(self) -> Array:
        return np.asarray(self.batch["input_ids"])

    def labels_copy_ids(self) -> bool:
        """Whether the labels are a causal LM's: each equals the id at its position, or is -100."""
        labels = np.asarray(self.batch.get("labels"))
        if labels.shape != self.ids.shape:
            return False
        copies = (labels == self.ids)[labels != -100]
        return bool(copies.size and copies.all())


def of_rows(collator: CollateFn, rows: Rows) -> Sample:
    rows = list(rows) if isinstance(rows, Iterator) else rows
    # First, since a collator may pop the boundaries from its rows.
    given, names = _as_dicts(rows), _names(rows)
    return _locate(_collate(collator, rows), given)._replace(given=names)


def of_made_up_rows(collator: CollateFn, ids: Sequence[int], packs: list[list[int]]) -> Sample:
    """A sample of random documents: from plain rows if the collator joins them, else from packs.

    `packs` has the lengths of each pack's documents.
    """
    rng = np.random.default_rng(0)
    # Some collators only stack, so the first try has rows of one length if that is short.
    lengths = [6] * 3 if len(packs) > 1 else packs[0]
    with warnings.catch_warnings():
        # The collator's warnings would be about rows that the user never wrote.
        warnings.simplefilter("ignore", UserWarning)
        sample = of_rows(collator, [{"input_ids": rng.choice(ids, n).tolist()} for n in lengths])
        if sample.is_packed:
            return sample
        rows = [{"input_ids": rng.choice(ids, sum(n)).tolist(), "seq_lengths": n} for n in packs]
        return of_rows(collator, rows)


def of_trainer(trainer: Trainer) -> Sample:
    """A sample of the trainer's rows, collated as in training.

    The stored rows say where the documents are. The collator gets only the columns that the trainer
    keeps.
    """
    loader = trainer.get_train_dataloader()
    dataset = trainer.train_dataset
    if hasattr(dataset, "_first_rows"):  # A mixture has no row numbers.
        stored = list(dataset._first_rows(_ROWS_READ))
    elif not is_stream(dataset):
        stored = [dataset[at] for at in range(min(len(dataset), _ROWS_READ))]
    else:
        stored = list(islice(dataset, _ROWS_READ))
    whole = _as_dicts(stored)
    lengths = [np.diff(_split(row)[1]) for row in whole]
    order = sorted(range(len(whole)), key=lambda at: len(lengths[at]) < 2)
    # A model's window shows only on a document that is longer.
    order.insert(1, max(order, key=lambda at: lengths[at].max(initial=0)))
    # Likewise, a dropped image shows only on a row that has one.
    order.insert(2, max(order, key=lambda at: len(_names(stored[at : at + 1]))))
    chosen = list(dict.fromkeys(order))[: min(trainer.args.train_batch_size, _ROWS_RUN)]
    # Columns are dropped from a `datasets.Dataset` itself, and else by a wrapper of the collator.
    source = loader.dataset if is_dataset(dataset) else stored
    # These rows are no batch that an attached trainer planned, so they may exceed its budget.
    collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)
    if hasattr(type(collator), "_check_batch"):
        collator._check_batch, collator.collator = None, keeping_order(collator.collator)
    elif collator is loader.collate_fn:
        loader.collate_fn = keeping_order(collator)
    else:
        loader.collate_fn.data_collator = keeping_order(collator)
    names = _names([stored[at] for at in chosen])
    batch = _collate(loader.collate_fn, [source[at] for at in chosen])
    given = set(whole[0])
    kept = given
    if trainer.args.remove_unused_columns:
        kept = given & set(private_api.SIGNATURE_COLUMNS.of(trainer) or given)
    lost_lengths = "seq_lengths" in given and not kept & {"seq_lengths", "position_ids"}
    found = _locate(batch, [whole[at] for at in chosen])
    return found._replace(lost_lengths=lost_lengths, given=names)


def keeping_order(collator: CollateFn) -> CollateFn:
    """The collator, or a copy that does not reorder tokens, so rows can be found in its batches."""
    if isinstance(collator, DataCollatorForFillInTheMiddle):
        collator = copy.copy(collator)
        collator.fim_rate = 0
    return collator


def _collate(collator: CollateFn, rows: Rows) -> Mapping[str, Column]:
    """Collates with a fixed seed, so that the collator's later random masks are unaffected."""
    batch: Mapping[str, Column] = BatchSeed(seed=0, epoch=0, batch=0).collate(collator, rows)
    return batch


def _names(rows: Rows) -> frozenset[str]:
    """The columns in which the rows have values. Token types that are all 0 don't count."""
    names, types = _native.some_columns(rows, "input_ids", [])[0], "token_type_ids"
    with suppress(RowError):
        cells = _native.some_columns(rows, "input_ids", [types])[1].get(types, ())
        if not any(np.any(np.asarray(cell)) for cell in cells):
            return frozenset(names) - {types}
    return frozenset(names)


def _as_dicts(rows: Rows) -> list[dict[str, Cell]]:
    names, columns = _native.some_columns(rows, "input_ids", _BOUNDARY_COLUMNS)
    if "input_ids" not in columns:
        raise ValueError(f"check_packing needs rows with 'input_ids', but found {names}")
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _split(row: dict[str, Cell]) -> SplitRow:
    if len(row["input_ids"]) == 0:
        return np.zeros(0, np.int64), [0]
    flat = DataCollatorWithFlattening("np", return_flash_attn_kwargs=True)([row])
    return flat["input_ids"][0], flat["cu_seq_lens_q"].tolist()


def _locate(batch: Mapping[str, Column], rows: list[dict[str, Cell]]) -> Sample:
    ids = np.asarray(batch["input_ids"])
    if ids.ndim != 2:
        raise ValueError(f"the batch's input_ids have shape {ids.shape}, not (lines, width)")
    split = list(map(_split, rows))
    matches, is_masked = _best_matches(ids, batch, split)
    if min(share for share, _ in matches) < 1:
        # An objective that pads gives each document of a pack a line of its own.
        apart = [(row[a:b], [0, b - a]) for row, ends in split for a, b in pairwise(ends)]
        if len(split) < len(apart) == len(ids):
            found, is_masked = _best_matches(ids, batch, apart)
            return Sample(batch, [one for _, documents in found for one in documents], is_masked)
    for number, (share, _) in enumerate(matches):
        if share < 0.5:
            problem = (
                f"its {len(split[number][0])} tokens are not in the batch; the check for leaks "
                "needs a collator that keeps each row whole, so truncate the rows beforehand"
            )
            raise RowError(problem, number, "input_ids")
    return Sample(batch, [one for _, documents in matches for one in documents], is_masked)


def _best_matches(
    ids: Array, batch: Mapping[str, Column], rows: list[SplitRow]
) -> tuple[list[Match], bool]:
    """Each row's best match in the batch, and whether the batch is a masked LM's.

    A masked LM's labels hold the tokens that were replaced, so the search puts those back.
    """
    matches, labels = _matches(ids, rows), np.asarray(batch.get("labels"))
    if min(share for share, _ in matches) < 1 and labels.shape == ids.shape:
        restored = _matches(np.where(labels == -100, ids, labels), rows)
        if sum(share for share, _ in restored) > sum(share for share, _ in matches):
            return restored, True
    return matches, False


def _matches(ids: Array, rows: list[SplitRow]) -> list[Match]:
    """Finds each row in `ids` by its tokens, since the batch's boundaries are what is in doubt."""
    is_free = np.ones(ids.shape, bool)
    found: list[Match] = []
    for tokens, offsets in rows:
        starts = ids.shape[1] - len(tokens) + 1
        if len(tokens) == 0 or starts < 1:
            found.append((float(len(tokens) == 0), []))
            continue
        compared = range(0, len(tokens), 1 + len(tokens) // 256)
        hits = np.zeros((len(ids), starts), np.int16)
        for at in compared:
            window = np.s_[:, at : at + starts]
            hits += (ids[window] == tokens[at]) & is_free[window]
        line, start = divmod(int(hits.argmax()), starts)
        is_free[line, start : start + len(tokens)] = False
        documents = [Document(line, slice(start + a, start + b)) for a, b in pairwise(offsets)]
        found.append((int(hits.max()) / len(compared), documents))
    return found
