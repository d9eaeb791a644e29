"""The public `show`, which chooses the rows of a batch to look at."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fastcollate.base.arguments import count
from fastcollate.base.protocols import Column, Columns
from fastcollate.inspection.detokenizer import Decoder, tokenizer_in
from fastcollate.inspection.marked_line import MarkedLine
from fastcollate.inspection.markup import counted
from fastcollate.inspection.sequences import (
    LabelKind,
    TokenLines,
    as_array,
    sequences_of,
    special_ids,
    text_positions,
)
from fastcollate.inspection.view import BatchView, Passage

_MOST_CHOICES, _MOST_LABELS = 8, 16
# The suffixes of the names of the columns that `sequences_of` reads.
_READ = (
    *("input_ids", "position_ids", "token_type_ids", "attention_mask", "labels"),
    *("completion_mask", "segment_ids", "seq_idx", "seq_lengths"),
)
_ROW_LABELS = ("labels", "label", "start_positions", "end_positions", "margin")


def show(batch: Any, tokenizer: Any, *, max_rows: int = 8, max_tokens: int = 512) -> BatchView:
    """A batch as text, marked with what the model will learn from it. Print the result.

    In a terminal it is in colour, and in a notebook it is a page.

    >>> batch = {"input_ids": [[7201, 2024, 103, 10880]], "labels": [[-100, -100, 14163, -100]]}
    >>> print(show(batch, tokenizer))
    A batch of 1 row  ⟦input→label⟧
    <BLANKLINE>
    row 0: 4 tokens, 1 with a label
      lists are ⟦[MASK]→mu⟧table

    Args:
        batch: A batch from any library, as lists, arrays or tensors. One row, or just ids, will do.
        tokenizer: The batch's tokenizer, or its processor.
        max_rows: How many rows to show.
        max_tokens: How many tokens to show of each row, half from its start and half from its end.
    """
    max_rows, max_tokens = count("max_rows", max_rows), count("max_tokens", max_tokens)
    tokenizer = tokenizer_in(tokenizer)
    decoder, special, columns = Decoder(tokenizer), special_ids(tokenizer), _as_columns(batch)
    size = len(_first_sequence(columns))
    titles = _titles(columns, size, max_rows)
    rows = {row: sequences_of(_row(columns, row, size), special) for row in titles}
    if size and not any(rows.values()):
        raise _no_tokens(columns)
    kinds, passages, is_shortened = _usual_kinds(list(rows.values())), [], False
    for row, sequences in rows.items():
        lines = [(one, at) for one in sequences for at in range(min(len(one.ids), _MOST_CHOICES))]
        for one, at in lines:
            line = MarkedLine(one, at, kinds.get(one.name))
            title = ", ".join([titles[row], *_part_names(one, at, len(sequences))])
            facts = ", ".join([*_facts(line, one), *_row_labels(columns, row, size, sequences)])
            spans = line.spans(decoder, max(max_tokens // len(lines), min(max_tokens, 32)))
            passages.append(Passage(f"{title}: {facts}", list(spans)))
            is_shortened |= line.is_shortened
    has_many_choices = any(len(one.ids) > _MOST_CHOICES for row in rows.values() for one in row)
    labels = _document_labels(columns, size)
    notes = {
        f"The documents' labels: {labels}": labels is not None,
        "The labels are shifted already. Each is shown on the token that it predicts.": (
            "shifted" in kinds.values()
        ),
        f"{counted(size - len(rows), 'more row')} not shown; raise max_rows.": len(rows) < size,
        f"Only the first {_MOST_CHOICES} choices of a row are shown.": has_many_choices,
        "Long rows are cut in the middle; raise max_tokens.": is_shortened,
    }
    heading = f"A batch of {counted(size, 'row')}"
    return BatchView(heading, passages, [note for note, applies in notes.items() if applies])


def _as_columns(batch: Any) -> Columns:
    """A dict whose columns each have an item for every row."""
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping):
        return {name: [row.get(name) for row in batch] for name in batch[0]}
    if isinstance(batch, str | bytes) or not hasattr(batch, "__len__"):
        raise ValueError(f"show takes a batch of token ids, not a {type(batch).__name__}")
    columns = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    first = _first_sequence(columns)
    if len(first) and not (getattr(first[0], "ndim", hasattr(first[0], "__len__"))):
        return _with_row_axis(columns)
    columns["position_ids"] = text_positions(columns.get("position_ids"), 2)
    return columns


def _with_row_axis(columns: Mapping[str, Column]) -> Columns:
    return {
        name: _with_row_axis(column) if isinstance(column, Mapping) else [column]
        for name, column in columns.items()
    }


def _first_sequence(columns: Mapping[str, Column]) -> Column:
    nested = (one.get("input_ids") for one in columns.values() if isinstance(one, Mapping))
    prefixed = (column for name, column in columns.items() if str(name).endswith("input_ids"))
    for column in (columns.get("input_ids"), *prefixed, *nested, columns.get("labels")):
        if column is not None and getattr(column, "ndim", hasattr(column, "__len__")):
            return column
    raise _no_tokens(columns)


def _no_tokens(columns: Mapping[str, Column]) -> ValueError:
    names = [name for name, column in columns.items() if column is not None]
    return ValueError(f"found no input_ids among the columns {names}; pass a batch of token ids")


def _row(columns: Mapping[str, Column], row: int, size: int) -> Columns:
    """A batch of this row alone. No other row is converted, so a huge batch costs no more."""
    found: Columns = {}
    for name, column in columns.items():
        if isinstance(column, Mapping):
            found[name] = _row(column, row, size)
        elif str(name).endswith(_READ) and _length(column) == size and column[row] is not None:
            cell = column[row]
            try:
                array = as_array(cell)
            except ValueError:
                raise ValueError(
                    f"row {row} of {name!r} is ragged; collate the rows first"
                ) from None
            found[name] = (array if array.size else array.astype(np.int64))[None]
    lengths = found.pop("seq_lengths", None)
    if lengths is not None and lengths.sum() == np.size(found.get("input_ids", ())):
        found.setdefault("seq_idx", np.repeat(np.arange(lengths.size), lengths.ravel())[None])
    if (offsets := columns.get("cu_seq_lens_q")) is not None and "input_ids" in found:
        found["cu_seq_lens_q"] = as_array(offsets).ravel() - row * found["input_ids"].size
    return found


def _length(column: Column) -> int | None:
    return len(column) if getattr(column, "ndim", hasattr(column, "__len__")) else None


def _titles(columns: Columns, size: int, most: int) -> dict[int, str]:
    """The title of each row to show, by its index.

    DPO's batch has all the chosen answers and then all the rejected ones, and is shown in pairs.
    """
    has_pairs = columns.keys() & {"completion_mask", "labels", "label"} == {"completion_mask"}
    pairs = [(row, row + size // 2) for row in range(min(size, max(most, 2)) // 2)]
    if has_pairs and size % 2 == 0 and all(_have_one_prompt(columns, *pair) for pair in pairs):
        return {
            row: f"row {row}, {answer} answer of pair {pair[0]}"
            for pair in pairs
            for row, answer in zip(pair, ("chosen", "rejected"), strict=True)
        }
    return {row: f"row {row}" for row in range(min(size, most))}


def _have_one_prompt(columns: Columns, *rows: int) -> bool:
    ids, masks = _first_sequence(columns), columns["completion_mask"]
    first, second = (as_array(ids[row])[: as_array(masks[row]).argmax()] for row in rows)
    return len(first) > 0 and np.array_equal(first, second)


def _usual_kinds(rows: list[list[TokenLines]]) -> dict[str, LabelKind]:
    """Each sequence's kind of labels, by a vote over the rows.

    One row may mislead, as when masked LM leaves its only target unchanged.
    """
    votes: dict[str, Counter[LabelKind]] = {}
    for one in (one for sequences in rows for one in sequences if one.kind):
        assert one.kind is not None
        votes.setdefault(one.name, Counter())[one.kind] += one.contents.labelled
    return {
        name: "masked" if "masked" in kinds else kinds.most_common(1)[0][0]
        for name, kinds in votes.items()
    }


def _part_names(sequence: TokenLines, line: int, sequences: int) -> Iterator[str]:
    if sequences > 1 or sequence.name != "input_ids":
        yield sequence.name
    if len(sequence.ids) > 1:
        yield f"choice {line}"


def _facts(line: MarkedLine, sequence: TokenLines) -> Iterator[str]:
    plain, labelled, targets, *_ = np.bincount(line.marks, minlength=3).tolist()
    documents = f" in {len(line.documents):,} documents" if len(line.documents) > 1 else ""
    yield counted(plain + labelled + targets, "token") + documents
    if sequence.labels is not None and sequence.kind != "text":
        yield f"{labelled + targets:,} with a label" if labelled + targets else "NONE with a label"


def _row_labels(columns: Columns, row: int, size: int, found: list[TokenLines]) -> Iterator[str]:
    """Yields the row's classes and scores as text. They belong to no token."""
    has_token_labels = any(one.labels is not None for one in found)
    for name in _ROW_LABELS:
        if _length(columns.get(name)) == size and not (name == "labels" and has_token_labels):
            yield f"{name} = {_shortened(columns[name][row])}"


def _document_labels(columns: Columns, size: int) -> str | None:
    """The labels as text if they are not one for each row, as with a class for each document."""
    labels = columns.get("labels")
    return None if _length(labels) in (None, size) else _shortened(labels)


def _shortened(values: Column) -> str:
    return np.array2string(as_array(values), threshold=_MOST_LABELS, max_line_width=2**20)
