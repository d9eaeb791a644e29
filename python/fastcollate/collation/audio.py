"""Pads a feature extractor's input, and its attention mask."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastcollate import _native
from fastcollate.collation import own_pad
from fastcollate.collation.pad_options import PadOptions
from fastcollate.collation.parts import Parts, depth
from fastcollate.collation.traits import home_of

_MASK = "attention_mask"
# Feature extractors give float32 and an int32 mask to every framework. Those are JAX's types.
_DTYPES = "jax"
# Stands in for the ids, which frames are padded beside. Errors quote it.
_FRAMES = "frames"


def pad_audio(extractor: Any, parts: Parts, layout: PadOptions) -> dict[str, Any]:
    main = layout.main
    given = {name: parts.columns[name] for name in (main, _MASK) if name in parts.columns}
    if _pads_in_its_own_way(extractor):
        padded = own_pad.pad_rows(extractor, parts.batch(given), layout, _DTYPES, "any").columns
    elif hasattr(extractor, "nb_max_frames"):
        padded = _stack_spectrograms(parts, given, layout)
    elif getattr(extractor, "feature_size", 1) > 1:
        padded = _pad_frames(parts, given, layout)
    else:
        padded = _native.pad_columns(parts.batch(given), layout, _DTYPES, "any").columns
    for name, dtype in ((main, np.dtype(np.float32)), (_MASK, np.dtype(np.int32))):
        if name in padded and getattr(padded[name], "dtype", None) != dtype:
            padded[name] = _native.cast(name, padded[name], _DTYPES, dtype)
    return padded


def _pads_in_its_own_way(extractor: Any) -> bool:
    methods = (getattr(extractor, name, None) for name in ("pad", "_pad", "_truncate"))
    stock = "transformers.feature_extraction_sequence_utils"
    return any(method is not None and home_of(method) != stock for method in methods)


def _unwrapped(cells: Any, axes: int) -> Any:
    """A processor gives one clip as a batch of one."""
    if not isinstance(cells, list):
        return cells
    return [cell[0] if depth(cell) == axes + 1 and len(cell) == 1 else cell for cell in cells]


def _stack_spectrograms(parts: Parts, given: dict[str, Any], layout: PadOptions) -> dict[str, Any]:
    """Whisper's are (bins, frames), and were padded as audio: silence is no constant here."""
    if layout.width[1:] != (None, None, 1) or layout.cut is not None:
        raise ValueError(
            f"{layout.main} of this model have one shape, whose first axis is not time; leave "
            "out max_length, pad_to_multiple_of, pad_to_buckets and truncation"
        )
    axes = {layout.main: 2, _MASK: 1}
    batch = parts.batch({name: _unwrapped(cells, axes[name]) for name, cells in given.items()})
    try:
        stacked = _native.stack(batch, None, _DTYPES, True)
    except ValueError as error:
        advice = "extract the features with padding='max_length'"
        error.args = (str(error).replace("pad the rows, or use DataCollatorWithPadding", advice),)
        raise
    for name, column in stacked.items():
        if getattr(column, "ndim", 0) == axes[name] + 2 and column.shape[1] == 1:
            stacked[name] = column[:, 0]
    if getattr(stacked.get(layout.main), "ndim", 0) != 3:
        raise ValueError(
            f"row 0, column {layout.main!r}: expected numbers of shape (bins, frames); run the "
            "processor on each clip"
        )
    return stacked


def _pad_frames(parts: Parts, given: dict[str, Any], layout: PadOptions) -> dict[str, Any]:
    """(frames, features) is padded as a column with one item for each of some blank ids."""
    main = layout.main
    cells = _unwrapped(parts.cells(main), 2)
    for row, cell in enumerate(cells):
        if depth(cell) != 2 and (depth(cell) != 1 or len(cell) > 0):
            raise ValueError(
                f"row {row}, column {main!r}: {depth(cell)} axes, not (frames, features); run the "
                "processor on each clip"
            )
    blanks = [np.zeros(len(cell), bool) for cell in cells]
    pad_values = {main: layout.pad_id} | (layout.pad_values or {})
    layout = layout._replace(main=_FRAMES, pad_id=0, pad_values=pad_values)
    batch = parts.batch({_FRAMES: blanks} | given | {main: cells})
    try:
        padded = _native.pad_columns(batch, layout, _DTYPES, "any").columns
    except ValueError as error:
        error.args = (str(error).replace(f"column {_FRAMES!r}", f"column {main!r}"),)
        raise
    del padded[_FRAMES]
    if isinstance(padded[main], list):
        raise ValueError(f"row 0, column {main!r}: expected numbers; run the processor on it")
    return padded
