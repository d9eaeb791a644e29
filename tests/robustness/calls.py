"""A round of calls that covers every collator, container and kind of failure."""

import warnings
from collections import UserDict, deque
from itertools import chain, repeat

import numpy as np

from robustness.collators import NAMES, make, row_for
from robustness.containers import ArrayLike, Index


class Failing:
    def __index__(self):
        raise ZeroDivisionError


class Calls:
    """`watched` is what the calls touch, and must let go of."""

    def __init__(self):
        token, text, array = int("1007"), "".join(["te", "xt"]), np.arange(7, 15)
        good = [[7, token], (7, np.int16(8)), array, array[::2].astype(">i4"), deque([7, 8])]
        good += [[Index(7), 8], ArrayLike(array)]
        bad = [[7, text], [7, 2**70], [7, None], [7, Failing()], [[[[[[[[[[7]]]]]]]]]]]
        self._calls, rows = [], []
        for name in NAMES:
            collate = make(name)
            for ids in good + bad:
                rows.append(row := row_for(name, ids) | {"text": text})
                self._calls.append((collate, [row, UserDict(row)], any(ids is b for b in bad)))
        self.watched = [token, text, *good, *bad, *rows, *(batch for _, batch, _ in self._calls)]
        self.watched += [None, True, False, "input_ids", "labels", "attention_mask", ValueError]
        self.watched += [np.dtype(code) for code in ("i8", "i4", "i2", "f4")]
        self.watched += [np.ndarray, type(make("pad")([{"input_ids": [7]}])["input_ids"].base)]

    def run(self, rounds):
        """Returns the count of calls, and of those that failed."""
        failed = 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for collate, batch, is_bad in chain.from_iterable(repeat(self._calls, rounds)):
                try:
                    collate(batch)
                except (ValueError, ZeroDivisionError):
                    failed += 1
                    assert is_bad
                else:
                    assert not is_bad
        return rounds * len(self._calls), failed
