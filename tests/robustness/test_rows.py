"""Rows that no tokenizer makes get the right batch or an ordinary exception."""

import functools
import itertools
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np
import pytest

from robustness.capped import capped
from robustness.collators import NAMES, as_lists, make, row_for


@functools.cache
def _used(name):
    collate, good = make(name), [row_for(name, [7, 8, 9, 10])] * 2
    return collate, good, as_lists(collate(good))


def attempt(name, batch, errors):
    """The batch as lists, or `None` after one of `errors`. The collator must work afterwards."""
    collate, good, before = _used(name)
    try:
        found = as_lists(collate(batch))
    except errors:
        found = None
    except BaseException as error:
        raise AssertionError(f"{name} raised {type(error).__name__}") from error
    assert as_lists(collate(good)) == before, name
    return found


def itself():
    ids = []
    ids.append(ids)
    return ids


def itself_after_a_token():
    ids = [7]
    ids.append(ids)
    return ids


def array_of_itself():
    ids = np.empty(1, object)
    ids[0] = ids
    return ids


def very_deep():
    ids = [7]
    for _ in range(5000):
        ids = [ids]
    return ids


def shared_at_every_level():
    """10**14 numbers, in seven lists."""
    ids = [7] * 100
    for _ in range(6):
        ids = [ids] * 100
    return ids


def nothing_at_every_level():
    return [[[[[]] * 1000] * 1000] * 1000] * 1000


class Unending(Sequence):
    def __len__(self):
        return 2

    def __getitem__(self, at):
        return Unending()


REFUSED = {
    **{
        maker.__name__: maker
        for maker in (itself, itself_after_a_token, array_of_itself, very_deep, Unending)
    },
    "shared": shared_at_every_level,
    "shared and empty": nothing_at_every_level,
    "many dimensions": lambda: np.ones([1] * 32, int),
    "past uint64": lambda: [7, 2**64],
    "below int64": lambda: [7, -(2**63) - 1],
    "no dtype for both": lambda: [-1, 2**63],
    "thousands of digits": lambda: [7, 10**5000],
    "text": lambda: [7, "8"],
    "a lone surrogate": lambda: [7, "\ud800"],
    "bytes": lambda: [7, b"8"],
    "none": lambda: [7, None],
    "broadcast": lambda: np.broadcast_to(np.int8(7), 2**40),
    "broadcast to no elements": lambda: np.broadcast_to(np.int8(7), (2**40, 0)),
    "a huge range": lambda: range(2**40),
    "an endless token": lambda: [7, itertools.count()],
}


@capped(*REFUSED)
def test_ids_that_make_no_array_are_refused(case):
    for name in NAMES:
        assert attempt(name, [row_for(name, REFUSED[case]())] * 2, ValueError) is None, name


@pytest.mark.slow
@capped(*REFUSED)
def test_such_values_in_another_column_are_refused_or_left_out(case):
    for name, key in itertools.product(NAMES, ("labels", "attention_mask", "word_ids", "other")):
        if (case, key) == ("none", "word_ids"):
            continue
        value = REFUSED[case]()
        batch = attempt(name, [{**row_for(name, [7, 8]), key: value}], ValueError)
        assert batch in (None, attempt(name, [row_for(name, [7, 8])], ())) or (
            # The column's place is kept for the labels that the collator makes.
            key == "labels" and name in ("masked", "replies")
        ), (name, key)


TOO_LARGE = {
    "broadcast": lambda name: [row_for(name, np.broadcast_to(np.int8(7), 2**29))],
    "a range too long to count": lambda name: [row_for(name, range(2**70))],
    "a long range": lambda name: [row_for(name, range(2**31 - 1))],
    "one long row among many": lambda name: (
        [row_for(name, np.broadcast_to(np.int8(7), 2**29))] + [row_for(name, [7])] * 1000
    ),
    "a range of rows": lambda _: range(2**40),
    "a range as a column": lambda _: {"input_ids": range(2**40)},
    "endless rows": lambda name: itertools.repeat(row_for(name, [7])),
}


@pytest.mark.exhausts_memory
@capped(*TOO_LARGE)
def test_a_batch_past_the_memory_is_refused(case):
    # Filling the memory takes a moment, and every collator does it in the same reader.
    fills = case in ("a long range", "endless rows")
    for name in ("padding", "flattening") if fills else NAMES:
        errors = (
            ValueError,
            MemoryError,
            OverflowError,
            TypeError if name == "pad" else ValueError,
        )
        assert attempt(name, TOO_LARGE[case](name), errors) is None, name


@capped([], (), {}, {"input_ids": []}, None, 7, "text", [None], [7], ["text"], [{}], [{}, {}])
def test_a_batch_without_rows_or_ids_is_refused(batch):
    # transformers stacks rows that have no columns, and `tokenizer.pad` returns a dict of no rows.
    allowed = {"default": [{}], "pad_batch": [{"input_ids": []}]}
    for name in set(NAMES) - {"pad"}:
        assert attempt(name, batch, ValueError) in [None, *allowed.get(name, [])], name


@capped([], (), np.array([]), np.zeros(0, np.uint8), range(0), deque())
def test_empty_rows_are_padding_or_refused(empty):
    for name in NAMES:
        for others in ([], [[7, 8]]):
            rows, plain = ([row_for(name, ids) for ids in [e, *others]] for e in (empty, []))
            assert attempt(name, rows, ValueError) == attempt(name, plain, ValueError), name
    assert attempt("padding", [{"input_ids": empty}, {"input_ids": [7]}], ()) == {
        "input_ids": [[0], [7]],
        "attention_mask": [[0], [1]],
    }


class Meddler:
    """Stands for the token 7, or for a row of it, and calls `meddle` when it is read."""

    def __init__(self, meddle):
        self.meddle = meddle


class ByIndex(Meddler):
    def __index__(self):
        self.meddle()
        return 7


class ByArray(Meddler):
    def __array__(self, dtype=None, copy=None):
        self.meddle()
        return np.array(7)


class ByLength(Meddler, Sequence):
    def __len__(self):
        self.meddle()
        return 40

    def __getitem__(self, at):
        return [7][at // 40]


class Mortal(Meddler):
    def __index__(self):
        return 7

    def __del__(self):
        self.meddle()


class ByDying(Meddler, Sequence):
    def __len__(self):
        return 40

    def __getitem__(self, at):
        return [Mortal][at // 40](self.meddle)


def _meddlers(meddle):
    return [
        [ByIndex(meddle), *[7] * 39],
        [*[7] * 20, ByIndex(meddle), *[7] * 19],
        [*[7] * 39, ByArray(meddle)],
        ByLength(meddle),
        ByDying(meddle),
    ]


def _resize(array, size):
    array.resize(size, refcheck=False)
    array[...] = 1007


# Each leaves only the tokens 7 and 1007, and the pad id, for a batch to hold.
CHANGES = {
    "empties the lists": lambda rows, lists, array: [ids.clear() for ids in lists],
    "grows the lists": lambda rows, lists, array: [ids.extend([7] * 100) for ids in lists],
    "replaces the tokens": lambda rows, lists, array: [
        ids.__setitem__(slice(None), [int("1007") for _ in ids]) for ids in lists
    ],
    "empties the batch": lambda rows, lists, array: rows.clear(),
    "empties the rows": lambda rows, lists, array: [row.clear() for row in rows],
    "shrinks an array": lambda rows, lists, array: _resize(array, 1),
    "grows an array": lambda rows, lists, array: _resize(array, 100_000),
    "reshapes an array": lambda rows, lists, array: _resize(array, (2, 20)),
    "retypes an array": lambda rows, lists, array: array.__setstate__(
        np.full(40, 1007, np.int16).__reduce__()[2]
    ),
}


@pytest.mark.slow
@capped(*CHANGES)
def test_a_token_that_changes_the_batch_gets_no_stray_memory_read(case):
    places_and_delays = ((0, 0), (0, 1), (2, 1))
    for name, kind, (place, delay) in itertools.product(NAMES, range(5), places_and_delays):
        rows, lists, array = [], [[int("1007") for _ in range(40)]], np.full(40, 1007)
        calls = itertools.count()

        def meddle(rows=rows, lists=lists, array=array, calls=calls, delay=delay):
            if next(calls) == delay:
                CHANGES[case](rows, lists, array)

        cells = [lists[0], array]
        cells.insert(place, _meddlers(meddle)[kind])
        lists += [cells[place]] if kind < 3 else []
        rows += [row_for(name, ids) for ids in cells]
        batch = attempt(name, rows, (ValueError, KeyError) if name == "pad" else ValueError)
        if batch and name not in ("masked", "words", "spans", "permutation"):
            assert set(np.ravel(batch["input_ids"])) <= {0, 5, 6, 7, 997, 998, 999, 1007}, (
                name,
                kind,
            )
        # `meddle` is in a cycle, and without a GIL the collector runs too seldom for the cap.
        array.resize(0, refcheck=False)


@capped("__hash__", "__eq__", "__str__")
def test_a_key_that_changes_the_batch_is_survived(method):
    for name, delay in itertools.product(NAMES, range(6)):
        rows, calls = [], itertools.count()

        class Key:
            __hash__, __eq__, __str__ = lambda _: 1, lambda *_: True, lambda _: "key"

        def meddle(*args, rows=rows, calls=calls, delay=delay, usual=getattr(Key, method)):  # noqa: B008
            if next(calls) == delay:
                [row.clear() for row in rows]
                rows.clear()
            return usual(*args)

        rows += [{Key(): 1, **row_for(name, [7, 8]), f"own{n // 2}": None} for n in range(3)]
        setattr(Key, method, meddle)
        batch = attempt(name, rows, ValueError)
        if batch and "input_ids" in batch and name in ("padding", "default", "causal"):
            assert batch["input_ids"] == [[7, 8]] * 3, name


class Failure(Exception):
    pass


def _fail(*_args, **_options):
    raise Failure


@capped("__index__", "__array__", "__len__", "__iter__", "keys")
def test_an_objects_own_exception_reaches_the_caller(method):
    base = {"__len__": Unending, "__iter__": Unending, "keys": Mapping}.get(method, object)
    abstract = (
        {"__getitem__": _fail, "__iter__": _fail, "__len__": _fail} if base is Mapping else {}
    )
    failing = type("Failing", (base,), {**abstract, method: _fail})()
    for name in NAMES:
        row = failing if base is Mapping else row_for(name, [7, failing])
        assert attempt(name, [row], Failure) is None, name


@capped(1.5, float("inf"), 1e30)
def test_word_ids_that_are_not_whole_are_refused_or_kept(value):
    rows = [{"input_ids": [7, 8], "word_ids": np.array([np.nan, value])}]
    batch = attempt("padding", rows, ValueError)
    assert batch is None or batch["word_ids"] == [[-1, value]]
