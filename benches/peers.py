"""Padding without a collator: as a careful user would write it, and at the machine's limit."""

import functools
import importlib.util
import subprocess
import sysconfig
import tempfile
from itertools import chain
from pathlib import Path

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


@functools.cache
def limit():
    """`limit.c` as a collator, compiled for this very CPU."""
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("limit.c"), Path(folder, "limit.so")
        flags = ["-O3", "-march=native", "-DNDEBUG", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, *includes, source, "-o", library], check=True)
        module = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("limit", library)
        )
    pad, wrap = module.pad, torch.from_numpy
    return lambda rows: pad(rows, wrap)
