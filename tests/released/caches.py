"""The keys and values that the release cached, and the dataset that it packed."""

import enum
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, List, Value

import fastcollate as fc
from released.inputs import ids_of


class Split(enum.Enum):
    TRAIN = "train"


@dataclass
class Example:
    input_ids: list
    label: int


def _dataset():
    features = Features(input_ids=List(Value("int32")), label=ClassLabel(names=["no", "yes"]))
    columns = {"input_ids": [[7, 8], [9]], "label": [1, 0]}
    return Dataset.from_dict(columns, features).with_format("numpy", ["input_ids"])


_SCALARS = [
    {
        "none": None,
        "flag": True,
        "small": -3,
        "large": 2**40,
        "real": 0.25,
        "text": "é",
        "raw": b"\0",
    }
]
_NESTED = [{"spans": [(0, 1), (2, 5)], "words": {3: "a"}, "meta": {"tags": [["x"], []]}}]
_ARRAYS = [{"frames": np.array([[0.5, 1], [2, 3]], "float32"), "ids": np.array([7], "uint16")}]

# The key, and the rows that are both built and read.
ROWS = {
    "none": (None, _SCALARS),
    "integer": (1, _NESTED),
    "float": (1.0, _ARRAYS),
    "boolean": (True, [[7, 8], [], [70000]]),
    "string": ("1", [(7, 8), (9,)]),
    "bytes": (b"\xff1", [np.array([7, 8], "int32"), np.array([9], "int32")]),
    "path": (PurePosixPath("data/é.txt"), [{"input_ids": [1]}]),
    "enum": (Split.TRAIN, [{"input_ids": [2]}]),
    "numpy": ([np.int16(4), np.float32(0.5), 2**70, 1e-7], [{"input_ids": [3]}]),
    "nested": ({"b": ({"y", "x"}, frozenset([2, 10])), 1: {"a": [None]}}, [{"input_ids": [4]}]),
}
# The key, and what builds the value.
VALUES = {name: (key, rows.copy) for name, (key, rows) in ROWS.items()} | {
    "dataclasses": ("dataclasses", lambda: [Example([7, 8], 1), Example([9], 0)]),
    "columns": ("columns", lambda: {"input_ids": [[7, 8], [9]], "label": [1, 0]}),
    "table": ("table", lambda: pa.table({"input_ids": [[7, 8], [9]]})),
    "dataset": ("dataset", _dataset),
}


def tokenizer():
    import tokenizers

    return tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "é": 2}, "?"))


PACKINGS = {"bfd": 40, "bfd_split": 16, "wrapped": 40}


def pack(strategy, file=None):
    """The fingerprint is given, since `datasets` derives it differently in each version."""
    table = pa.table({"input_ids": [ids_of(number) for number in range(12)], "id": range(12)})
    options = {"cache_file_name": str(file)} if file else None
    dataset = Dataset(table, fingerprint="released")
    return fc.pack_dataset(dataset, PACKINGS[strategy], strategy, options, position_ids=True)
