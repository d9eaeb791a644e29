"""Pads a feature extractor's input, and its attention mask."""

from __future__ import annotations

from typing import Final

import numpy as np

from fastcollate import _native
from fastcollate.base import private_api
from fastcollate.base.errors import RowError
from fastcollate.base.protocols import Cell, Columns, Tokenizer
from fastcollate.collators.shared import custom_pad
from fastcollate.collators.shared.pad_options import ANY, LONGEST, PadOptions
from fastcollate.collators.shared.parts import Parts, depth
from fastcollate.collators.shared.tokenizer_fields import home_of

_MASK = "attention_mask"
# Feature extractors return float32 and an int32 mask in every framework, which are JAX's dtypes.
_DTYPES: Final = "jax"


def pad_audio(extractor: Tokenizer, parts: Parts, options: PadOptions) -> Columns:
    main = options.ids
    given = {name: parts.columns[name] for name in (main, _MASK) if name in parts.columns}
    if _pads_in_its_own_way(extractor):
        padded = custom_pad.pad_rows(extractor, parts.batch(given), options, _DTYPES).columns
    elif hasattr(extractor, "nb_max_frames"):
        padded = _stack_spectrograms(parts, given, options)
    elif getattr(extractor, "feature_size", 1) > 1:
        padded = _pad_frames(parts, given, options)
    else:
        padded = _native.place(parts.batch(given), options, _DTYPES, ANY).columns
    for name, dtype in ((main, np.dtype(np.float32)), (_MASK, np.dtype(np.int32))):
        if name in padded and getattr(padded[name], "dtype", None) != dtype:
            padded[name] = _native.cast(name, padded[name], _DTYPES, dtype)
    return padded


def _pads_in_its_own_way(extractor: Tokenizer) -> bool:
    names = "pad", private_api.PAD_ONE_CLIP.name, private_api.TRUNCATE_ONE_CLIP.name
    methods = (getattr(extractor, name, None) for name in names)
    stock = "transformers.feature_extraction_sequence_utils"
    return any(method is not None and home_of(method) != stock for method in methods)


def _unwrapped(cells: list[Cell] | int, axes: int) -> list[Cell] | int:
    """Removes each cell's batch axis, since a processor returns one clip as a batch of one."""
    if not isinstance(cells, list):
        return cells
    return [cell[0] if depth(cell) == axes + 1 and len(cell) == 1 else cell for cell in cells]


def _stack_spectrograms(parts: Parts, given: Columns, options: PadOptions) -> Columns:
    """Stacks Whisper's (bins, frames) spectrograms, whose audio was padded before extraction.

    They can't be padded here, since silence is not a constant in a spectrogram.
    """
    if options.width._replace(pads=True) != LONGEST or options.cut is not None:
        raise ValueError(
            f"{options.ids} of this model have one shape, whose first axis is not time; leave "
            "out max_length, pad_to_multiple_of, pad_to_buckets and truncation"
        )
    axes = {options.ids: 2, _MASK: 1}
    batch = parts.batch({name: _unwrapped(cells, axes[name]) for name, cells in given.items()})
    advice = "extract the features with padding='max_length'"
    stacked = _native.stack(batch, None, _DTYPES, True, advice).columns
    for name, column in stacked.items():
        if getattr(column, "ndim", 0) == axes[name] + 2 and column.shape[1] == 1:
            stacked[name] = column[:, 0]
    if getattr(stacked.get(options.ids), "ndim", 0) != 3:
        problem = "expected numbers of shape (bins, frames); run the processor on each clip"
        raise RowError(problem, 0, options.ids)
    return stacked


def _pad_frames(parts: Parts, given: Columns, options: PadOptions) -> Columns:
    for row, cell in enumerate(parts.cells(options.ids)):
        axes = depth(cell)
        if (axes, len(cell) if axes else None) not in ((3, 1), (1, 0)) and axes != 2:
            problem = f"{axes} axes, not (frames, features); run the processor on each clip"
            raise RowError(problem, row, options.ids)
    options = options._replace(has_features=True)
    return _native.place(parts.batch(given), options, _DTYPES, ANY).columns
