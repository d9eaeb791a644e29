"""Arrow tables in every layout, sound or corrupt, against the lists that they stand for."""

from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from fastcollate import _native
from fastcollate.data.packing.pack_settings import PackSettings
from fastcollate.data.packing.packs import Packs
from fastcollate.data.packing.unpacked_rows import UnpackedRows
from robustness import naive
from robustness.collators import make
from robustness.containers import dtype_for, laid_out, leaves
from robustness.fuzzed_rows import outcome, rows_of, tokens

_COLLATORS = [make(name) for name in ("padding", "default", "flattening", "masked", "seq2seq")]


def check(choices):
    choices.pick(padding, nulls, bad_offsets, packing, packing, transfer)(choices)


def _type_of(choices, cells):
    cells = [cell for cell in cells if cell is not None]
    if not any(type(cell) is list for cell in cells):
        if cells and all(type(cell) is str for cell in cells):
            return choices.pick(pa.string(), pa.large_string(), pa.string_view())
        if set(cells) <= {0, 1} and choices.one_in(8):
            return pa.bool_()
        return pa.from_numpy_dtype(np.dtype(dtype_for(choices, cells)))
    item = _type_of(choices, [item for cell in cells for item in cell])
    if len(set(map(len, cells))) == 1 and cells[0] and choices.one_in(2):
        return pa.list_(item, len(cells[0]))
    return choices.pick(pa.list_, pa.large_list)(item)


def _array(choices, cells, kind):
    """A slice of a longer array, at every level."""
    extra = choices.pick(0, 0, 1, 9) if cells else 0
    all_cells = [choices.pick(cells[0], None)] * extra + cells + cells[:extra] if extra else cells
    mask = pa.array([cell is None for cell in all_cells], pa.bool_())
    if pa.types.is_fixed_size_list(kind):
        items = [item for cell in all_cells for item in cell or [None] * kind.list_size]
        child = _array(choices, items, kind.value_type)
        array = pa.FixedSizeListArray.from_arrays(child, type=kind, mask=mask)
    elif pa.types.is_nested(kind):
        child = _array(choices, [i for cell in all_cells for i in cell or []], kind.value_type)
        offsets = [0, *accumulate(len(cell or []) for cell in all_cells)]
        lists = pa.ListArray if pa.types.is_list(kind) else pa.LargeListArray
        array = lists.from_arrays(offsets, child, mask=mask)
    elif pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        array = pa.array(all_cells, pa.float64()).cast(kind)
    else:
        array = pa.array(all_cells, kind)
        if pa.types.is_integer(kind) and len(array) and choices.one_in(4):
            validity, data = array.buffers()
            misaligned = pa.py_buffer(b"x" + data.to_pybytes()).slice(1)
            array = pa.Array.from_buffers(kind, len(array), [validity, misaligned])
    return array.slice(extra, len(cells))


def _table(choices, rows):
    """Each column is in chunks of its own, of which some are empty."""
    columns = {}
    for name, cells in naive.stack(rows).items():
        kind = _type_of(choices, cells)
        cuts = sorted(choices.up_to(len(cells)) for _ in range(choices.up_to(2)))
        parts = [cells[start:end] for start, end in pairwise([0, *cuts, len(cells)])]
        columns[name] = pa.chunked_array([_array(choices, part, kind) for part in parts], kind)
    return pa.table(columns)


def padding(choices):
    rows = rows_of(choices)
    table = _table(choices, rows)
    assert outcome(_COLLATORS[0], table) == naive.Naive().padding(rows), table


def nulls(choices):
    rows = rows_of(choices)
    for _ in range(choices.up_to(2)):
        holder = choices.pick(*rows)
        key = choices.pick(*holder)
        while type(holder[key]) is list and holder[key] and not choices.one_in(4):
            holder, key = holder[key], choices.up_to(len(holder[key]) - 1)
        holder[key] = None
    table, collate = _table(choices, rows), choices.pick(*_COLLATORS)
    assert outcome(collate, table) == outcome(collate, table.to_pylist()), table


def bad_offsets(choices):
    """Offsets are refused unless they are in order and in bounds; then they are followed."""
    values = tokens(choices)
    dtype, lists = choices.pick((np.int32, pa.ListArray), (np.int64, pa.LargeListArray))
    ends = sorted(choices.up_to(len(values)) for _ in range(2 + choices.up_to(4)))
    offsets, limits = np.array(ends, dtype), np.iinfo(dtype)
    table = pa.table({"input_ids": lists.from_arrays(offsets, pa.array(values, pa.int64()))})
    for _ in range(choices.up_to(2)):
        wrong = choices.pick(0, 1, -1, len(values), len(values) + 1, limits.max, limits.min)
        offsets[choices.up_to(len(ends) - 1)] = wrong
    ends, expected = offsets.tolist(), ValueError
    if ends == sorted(ends) and ends[0] >= 0 and ends[-1] <= len(values):
        expected = naive.Naive().padding([{"input_ids": values[a:b]} for a, b in pairwise(ends)])
    assert outcome(_COLLATORS[0], table) == expected, (ends, len(values))


def packing(choices):
    """Each token comes out once, beside the values that it went in with."""
    rows = rows_of(choices, without=["score"])
    for number, row in enumerate(rows):
        row |= {"number": number, "text": choices.pick("a", "", None, "é" * 20)}
    rows[0]["text"] = "first"
    capacity, strategy = 1 + choices.up_to(70), choices.pick("bfd", "bfd_split", "wrapped")
    source = UnpackedRows(_table(choices, rows))
    batches = Packs(source, PackSettings(capacity, strategy, False)).batches()
    packs = [pack for batch in batches for pack in batch.to_pylist()]
    names = [name for name in rows[0] if name not in ("number", "text")]
    for pack in packs:
        assert 0 < len(pack["input_ids"]) <= capacity
        assert pack["text"] == [rows[number]["text"] for number in pack["number"]]
    if strategy == "wrapped":
        for name in names:
            assert leaves([pack[name] for pack in packs]) == leaves([row[name] for row in rows])
        return
    found = [
        (number, [pack[name][start:end] for name in names])
        for pack in packs
        for number, (start, end) in zip(
            pack["number"], pairwise([0, *accumulate(pack["seq_lengths"])]), strict=True
        )
    ]
    expected = [
        (row["number"], [row[name][start : start + capacity] for name in names])
        for row in rows
        for start in range(0, len(row["input_ids"]), capacity)[: 1 if strategy == "bfd" else None]
    ]
    assert sorted(found) == sorted(expected), (rows, capacity, strategy)


def transfer(choices):
    """What a worker sends arrives equal, and is refused if it has lost or gained a byte."""
    values = np.array([tokens(choices, choices.up_to(70))] * (1 + choices.up_to(2)), np.int64)
    array = values.astype(choices.pick("i8", "i8", "i8", "i4", "u1", "?", "f4"))
    data, code = _native.shrink(laid_out(choices, array))
    found = _native.unshrink(data, code, array.dtype.char, array.shape)
    assert (found.dtype, found.shape, found.tolist()) == (array.dtype, array.shape, array.tolist())
    damaged = choices.pick(data + b"x", data[1:] if data else b"x")
    try:
        _native.unshrink(damaged, code, array.dtype.char, array.shape)
    except ValueError:
        return
    raise AssertionError(f"{len(damaged)} bytes were taken for {len(data)}")
