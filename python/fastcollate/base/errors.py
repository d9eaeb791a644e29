"""The error and the warning that bad data gets."""

from __future__ import annotations

import ast
import inspect
import re
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# The last line of a traceback that ends in a `RowError`.
_IN_TRACEBACK = re.compile(
    r"^[\w.]*RowError: (?:row (\d+))?(?:, )?(?:column ('(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\"))?: "
    r"(.*?)(?: \(row (\d+) of the dataset\))?$",
    re.MULTILINE,
)


class RowError(ValueError):
    """Bad data, and where it is.

    >>> try:
    ...     DataCollatorWithPadding(tokenizer, return_tensors="np")([[7, 8], [9, None]])
    ... except RowError as error:
    ...     print(error.row, error.column)
    1 input_ids

    Attributes:
        row: The row's number among those given, or `None` if no one row is at fault.
        column: The column's name, or `None` if the row as a whole is at fault.
        dataset_row: The row's number in its dataset, if a batch was read from one; else `None`.
    """

    def __init__(self, problem: str, row: int | None = None, column: str | None = None) -> None:
        super().__init__(problem)
        self.row, self.column, self._problem = None if row is None else int(row), column, problem
        self.dataset_row: int | None = None
        if row is not None or column is not None:
            self._write_message()
        # A DataLoader rebuilds a worker's error from its traceback's text, so the fields are parsed
        # back out of that.
        elif found := _IN_TRACEBACK.findall(problem):
            number, name, self._problem, stored = found[-1]
            self.row = int(number) if number else None
            self.column = ast.literal_eval(name) if name else None
            self.dataset_row = int(stored) if stored else None

    def _write_message(self) -> None:
        place = [] if self.row is None else [f"row {self.row}"]
        place += [] if self.column is None else [f"column {self.column!r}"]
        stored = "" if self.dataset_row is None else f" (row {self.dataset_row} of the dataset)"
        self.args = (f"{', '.join(place)}: {self._problem}{stored}",)


class BatchWarning(UserWarning):
    """The data will not train as it was probably meant to. One filter makes all of these errors:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", BatchWarning)
    ...     DataCollatorWithFlattening("np")([{"input_ids": [7, 8], "completion_mask": [0, 1]}])
    Traceback (most recent call last):
    fastcollate.BatchWarning: column 'completion_mask' does not affect the labels, so the \
loss covers the prompt too. Pass loss_mask='completion_mask' to train only where it is 1, or \
remove the column
    """


def name_dataset_row(error: RowError, numbers: Sequence[int] | NDArray[np.int64]) -> None:
    """Sets `error.dataset_row`, if unset. `numbers` are the batch's indices in the dataset."""
    if error.row is not None and error.row < len(numbers) and error.dataset_row is None:
        error.dataset_row = int(numbers[error.row])
        error._write_message()


def relocate(error: RowError, *, first_row: int = 0, prefix: str = "") -> None:
    """Adds `first_row` to the error's row, and puts `prefix` before its column's name."""
    error.row = None if error.row is None else first_row + error.row
    error.column = None if error.column is None else prefix + error.column
    error._write_message()


def within_part(error: RowError, part: int) -> None:
    """Adds to the error's message which part of a mixture its row number refers to."""
    error._problem += f" (in part {part} of the mixture)"
    error._write_message()


def warn(message: str) -> None:
    """Issues a `BatchWarning`, attributed to the first caller outside fastcollate and datasets."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("fastcollate.", "datasets.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, BatchWarning, stacklevel=level)
