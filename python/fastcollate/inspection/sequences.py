"""Finds the sequences of tokens in any library's batch, with their padding and labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from fastcollate import _native
from fastcollate.base.known_columns import IGNORE
from fastcollate.base.protocols import Array, Column

# What the labels are. "causal": the ids, which the model shifts. "shifted": the next ids. "masked":
# the ids under masks. "classes": a class for each token. "text": a decoder's target sequence.
LabelKind = Literal["causal", "shifted", "masked", "classes", "text"]

# The indices of the fields in each entry of `Contents.documents`.
TOKENS, LABELLED, LAST_LABEL, LINE, START, END = range(6)

# Labels that are all below this, and are not the ids, are taken for classes.
_MOST_CLASSES = 512


class TokenLines(NamedTuple):
    """One column of ids, with the columns that go with it. All have the shape (lines, width)."""

    # `input_ids`, `anchor_input_ids`, `passage.input_ids`, or `labels` for a decoder.
    name: str
    ids: Array
    # 0 for padding. Tokens have 1, or the number of their document.
    mask: Array | None
    labels: Array | None
    token_types: Column
    # `None` if no token has a label.
    kind: LabelKind | None
    # More than 1 for multiple choice and for hard negatives.
    choices: int
    contents: _native.Contents


class Totals(NamedTuple):
    """Counts, which add up over batches."""

    positions: int = 0
    tokens: int = 0
    # The tokens in sequences with per-token labels, and how many of those have a label.
    may_be_labelled: int = 0
    labelled: int = 0
    shared: int = 0

    def plus(self, sequences: list[TokenLines]) -> Totals:
        positions, tokens, may_be_labelled, labelled, shared = self
        for one in sequences:
            found = one.contents
            positions += one.ids.size
            tokens += found.tokens
            may_be_labelled += 0 if one.labels is None else found.tokens
            labelled += found.labelled
            shared += 0 if one.kind == "text" else found.shared
        return Totals(positions, tokens, may_be_labelled, labelled, shared)

    @property
    def padding(self) -> float:
        return 1 - self.tokens / self.positions if self.positions else 0.0

    @property
    def labelled_share(self) -> float | None:
        return self.labelled / self.may_be_labelled if self.may_be_labelled else None


def special_ids(tokenizer: Any, pad_id: int | None = None) -> _native.SpecialIds:
    """The pad, mask and whitespace ids of `tokenizer`, which may be `None`.

    `pad_id` overrides the tokenizer's.
    """
    blank = set()
    for text in ("\n", "\n\n", " ", " \n", "\r\n") if hasattr(tokenizer, "tokenize") else ():
        blank.update(tokenizer.encode(text, add_special_tokens=False))
    blank.difference_update(getattr(tokenizer, "all_special_ids", ()))
    pad_id = getattr(tokenizer, "pad_token_id", None) if pad_id is None else pad_id
    # Asking some tokenizers for a token that they lack logs an error.
    has_mask = "mask_token" in getattr(tokenizer, "special_tokens_map", ("mask_token",))
    mask_id = getattr(tokenizer, "mask_token_id", None) if has_mask else None
    return _native.SpecialIds(pad=pad_id, mask=mask_id, blank=sorted(blank))


def as_array(column: Column) -> Array:
    """Converts lists, or a tensor of any framework on any device, to NumPy."""
    if hasattr(column, "detach"):
        column = column.detach().cpu()
        # NumPy has no bfloat16.
        column = column.float() if column.is_floating_point() else column
    return np.asarray(column)


def sequences_of(
    batch: Mapping[str, Column], special: _native.SpecialIds, has_decoder: bool = False
) -> list[TokenLines]:
    """Finds the batch's token sequences, with `input_ids` first.

    `has_decoder` says that the labels are a decoder's target, and so a separate sequence.
    """
    found: list[TokenLines] = []
    for name, column in batch.items():
        if not isinstance(name, str) or column is None:
            continue
        if name == "input_ids":
            found[:0] = _with_prefix(batch, "", special, has_decoder)
        elif name.endswith("_input_ids") and name != "decoder_input_ids":
            found += _with_prefix(batch, name.removesuffix("input_ids"), special, has_decoder)
        elif isinstance(column, Mapping) and "input_ids" in column:
            nested = sequences_of(column, special, has_decoder)
            found += [one._replace(name=f"{name}.{one.name}") for one in nested]
    # Speech, and images with a caption.
    if not found and (labels := _integers(batch.get("labels"))) is not None:
        found += _decoder_text(batch, "", labels, special)
    return found


def _integers(column: Column) -> Array | None:
    """The column as int64; `None` unless it holds integers or bools."""
    if type(column) is not np.ndarray:
        if column is None or isinstance(column, Mapping):
            return None
        column = as_array(column)
    return np.ascontiguousarray(column, np.int64) if column.dtype.kind in "iub" else None


def _beside(ids: Array, column: Column) -> Array | None:
    """The column as int64 of shape (lines, width); `None` unless it has the shape of `ids`."""
    if type(column) is not np.ndarray:
        if column is None or isinstance(column, Mapping) or np.shape(column) != ids.shape:
            return None
        column = as_array(column)
    return _as_lines(np.ascontiguousarray(column, np.int64)) if column.shape == ids.shape else None


def _as_lines(array: Array) -> Array:
    if array.ndim == 2:
        return array
    return array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1])


def _with_prefix(
    batch: Mapping[str, Column], prefix: str, special: _native.SpecialIds, has_decoder: bool
) -> Iterator[TokenLines]:
    name = f"{prefix}input_ids"
    if (given := _integers(batch[name])) is None:
        given = as_array(batch[name])
        if given.dtype.kind != "f":
            raise ValueError(f"column {name!r} holds {given.dtype}, not token ids")
        given = given.astype(np.int64, order="C")
    ids, choices = _as_lines(given), given.shape[1] if given.ndim == 3 else 1
    positions = text_positions(batch.get(f"{prefix}position_ids"), given.ndim)
    positions = _beside(given, positions)
    mask = _document_mask(batch, prefix, given, has_positions=positions is not None)
    own = _integers(batch.get(f"{prefix}labels"))
    has_decoder = has_decoder or batch.get(f"{prefix}decoder_input_ids") is not None
    labels = None if has_decoder else _beside(given, own)
    if (
        own is None
        and (trained := _beside(given, batch.get(f"{prefix}completion_mask"))) is not None
    ):
        labels = np.where(trained, ids, IGNORE)
    # transformers' losses prefer these to the labels.
    if (shifted := _beside(given, batch.get(f"{prefix}shift_labels"))) is not None:
        labels = shifted
    contents = _native.contents_of(ids, mask, positions, labels, special)
    kind = None if labels is None else _label_kind(ids, labels, contents)
    if kind == "text":
        labels, kind = None, None
        contents = _native.contents_of(ids, mask, positions, None, special)
    elif kind is not None and shifted is not None:
        kind = "shifted"
    types = batch.get(f"{prefix}token_type_ids")
    yield TokenLines(name, ids, mask, labels, types, kind, choices, contents)
    if labels is None and own is not None:
        yield from _decoder_text(batch, prefix, own, special)


def text_positions(positions: Column, axes: int) -> Column:
    """The text's positions. Qwen's packed ones have a leading axis: text, then three for images."""
    has_grids = getattr(positions, "ndim", 0) == axes + 1 and positions.shape[0] == 4
    return positions[0] if has_grids else positions


def _document_mask(
    batch: Mapping[str, Column], prefix: str, ids: Array, has_positions: bool
) -> Array | None:
    """A mask with 0 for padding, which numbers a line's documents if some column marks them."""
    attention = batch.get(f"{prefix}attention_mask")
    if (mask := _beside(ids, attention)) is not None:
        return mask
    if (mask := _beside(ids, batch.get(f"{prefix}segment_ids"))) is not None or has_positions:
        return mask
    if (numbers := _beside(ids, batch.get(f"{prefix}seq_idx"))) is not None:
        return numbers + 1
    if (offsets := batch.get("cu_seq_lens_q")) is not None:
        starts = np.searchsorted(as_array(offsets), np.arange(ids.size), "right")
        return _beside(ids, starts.reshape(ids.shape))
    width = ids.shape[-1]
    if ids.ndim != 2 or getattr(attention, "shape", ())[-2:] != (width, width) or not width:
        return None
    square = as_array(attention).reshape(len(ids), -1, width, width)[:, 0]
    itself, before = (square.diagonal(offset, 1, 2) for offset in (0, -1))
    if square.dtype.kind == "f" and (itself <= 0).all():  # An additive mask.
        itself, before = itself == 0, before == 0
    starts = np.concatenate([np.ones((len(ids), 1), bool), before == 0], axis=1)
    return _beside(ids, starts.cumsum(1) * (itself != 0))


def _label_kind(ids: Array, labels: Array, contents: _native.Contents) -> LabelKind | None:
    if contents.labelled == 0:
        return None
    if contents.labels_equal_to_id == contents.labelled:
        return "causal"
    if contents.labels_on_mask_token:
        return "masked"
    # The line with the most labels is taken as typical of all.
    line = contents.documents[contents.documents[:, LABELLED].argmax(), LINE]
    has_label = labels[line] >= 0
    is_next = (labels[line, :-1] == ids[line, 1:])[has_label[:-1]]
    if len(is_next) and is_next.all():
        return "shifted"
    if 2 * contents.labels_equal_to_id > contents.labelled:
        return "causal"
    if contents.largest_label < _MOST_CLASSES:
        return "classes"
    # A decoder's labels may be padded to the width of the ids. They begin at an edge of each line.
    is_at_edge = (labels[:, 0] >= 0).all() or (labels[:, -1] >= 0).all()
    return "text" if is_at_edge else "masked"


def _decoder_text(
    batch: Mapping[str, Column], prefix: str, labels: Array, special: _native.SpecialIds
) -> Iterator[TokenLines]:
    """Yields the labels as a decoder's target sequence, unless they are classes or multi-hot."""
    if labels.ndim != 2 or (labels.size and labels.min() >= 0 and labels.max() <= 1):
        return
    mask = _beside(labels, batch.get(f"{prefix}decoder_attention_mask"))
    mask = (labels >= 0).astype(np.int64) if mask is None else mask
    contents = _native.contents_of(labels, mask, None, labels, special)
    yield TokenLines(f"{prefix}labels", labels, mask, labels, None, "text", 1, contents)
