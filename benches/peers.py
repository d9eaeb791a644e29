"""Padding as a careful user would write it by hand, and the floor of any collator's time."""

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


def by_the_processor(processor, rows):
    name = processor.feature_extractor.model_input_names[0]
    audio = [{name: row[name]} for row in rows]
    batch = processor.feature_extractor.pad(audio, return_tensors="pt")
    text = processor.tokenizer.pad([{"input_ids": r["labels"]} for r in rows], return_tensors="pt")
    batch["labels"] = text.input_ids.masked_fill(text.attention_mask == 0, -100)
    return batch


def floor(batch, *, by_memset=False):
    """A call that fills buffers of the batch's size and hands them to torch, reading nothing.

    NumPy fills them value by value. `memset` is faster, but can only repeat one byte.
    """
    buffers = {}
    for name, column in batch.items():
        if isinstance(column, torch.Tensor):
            # torch aligns its memory.
            array = torch.empty_like(column).numpy()
            buffers[name] = (array.view(np.uint8) if by_memset else array).fill, array

    def fill_all():
        columns = {}
        for name, (fill, array) in buffers.items():
            fill(1)
            columns[name] = torch.from_numpy(array)
        return columns

    return fill_all
