"""Files that megatron-core and datatrove wrote, whole and damaged."""

import pickle
import shutil
from pathlib import Path

import pytest

from fastcollate import TokenRows

FILES = Path(__file__).with_name("megatron")
SEQUENCES = [[11, 12, 13], [14], [21, 22], [31], [32, 33, 34, 35], [127]]
DTYPES = {name: name for name in ("uint8", "int8", "int16", "uint16", "int32", "int64")}
DTYPES |= {"datatrove-2": "uint16", "datatrove-4": "int32"}


@pytest.mark.parametrize("name", DTYPES)
def test_each_sequence_is_a_row(name):
    rows = TokenRows.from_megatron(FILES / name)
    assert rows.values.dtype == DTYPES[name]
    for one in (rows, pickle.loads(pickle.dumps(rows))):
        assert [row["input_ids"].tolist() for row in one] == SEQUENCES


@pytest.fixture
def prefix(tmp_path):
    for suffix in ("bin", "idx"):
        shutil.copy(FILES / f"uint16.{suffix}", tmp_path / f"text.v1.{suffix}")
    return tmp_path / "text.v1"


@pytest.mark.parametrize("suffix", ["bin", "idx"])
def test_a_file_that_is_cut_anywhere_is_refused(prefix, suffix):
    path = Path(f"{prefix}.{suffix}")
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"{suffix} is cut short"):
            TokenRows.from_megatron(prefix)


@pytest.mark.parametrize(
    ("at", "byte", "message"),
    [
        (0, 0, "not a Megatron index"),
        (9, 2, "has version 2"),
        (17, 9, "dtype code 9"),
        (17, 4, "is damaged: sequence 1"),
        (25, 127, "cut short"),
        (34 + 3, 128, "is damaged: sequence 0"),
        (34 + 4 * 5, 0, "belongs to another index"),
        (34 + 4 * 6 + 8 * 2, 0, "is damaged: sequence 2"),
    ],
)
def test_a_damaged_index_is_refused(prefix, at, byte, message):
    path = Path(f"{prefix}.idx")
    index = bytearray(path.read_bytes())
    index[at] = byte
    path.write_bytes(index)
    with pytest.raises(ValueError, match=message):
        TokenRows.from_megatron(prefix)


def test_floats_are_no_tokens():
    with pytest.raises(ValueError, match="dtype code 7"):
        TokenRows.from_megatron(FILES / "float32")
