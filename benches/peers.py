"""Padding as a careful user would write it without a collator."""

from itertools import chain

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence


def by_pad_sequence(rows):
    return {
        name: pad_sequence([torch.as_tensor(row[name]) for row in rows], batch_first=True)
        for name in rows[0]
    }


def numpy_by_mask(rows):
    """One `fromiter` for each column, scattered through a mask."""
    lengths = np.array([len(row["input_ids"]) for row in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    batch = {}
    for name in rows[0]:
        values = chain.from_iterable([row[name] for row in rows])
        column = np.zeros(is_real.shape, np.int64)
        column[is_real] = np.fromiter(values, np.int64, lengths.sum())
        batch[name] = torch.from_numpy(column)
    return batch


def numpy_by_row(rows):
    """One slice assignment for each cell."""
    shape = len(rows), max(len(row["input_ids"]) for row in rows)
    batch = {}
    for name in rows[0]:
        column = np.zeros(shape, np.int64)
        for line, row in zip(column, rows, strict=True):
            cell = row[name]
            line[: len(cell)] = cell
        batch[name] = torch.from_numpy(column)
    return batch
