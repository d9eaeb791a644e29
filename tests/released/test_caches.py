"""The files that the first release cached are found under the same keys, and read."""

import json
import shutil

import numpy as np
import pytest

pytest.importorskip("datasets")

import pyarrow as pa
from datasets import Dataset

from fastcollate import cached
from released import caches
from released.stored import FOLDER, read

PACKS = read("packs")


@pytest.fixture
def find(tmp_path):
    def build():
        pytest.fail("the released file was not used")

    shutil.copytree(FOLDER / "cached", tmp_path, dirs_exist_ok=True)
    return lambda key: cached(tmp_path, build, key)


def typed(value):
    """Equal only if the containers, the types and the dtypes are too."""
    if isinstance(value, dict):
        return [(name, typed(item)) for name, item in value.items()]
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, list | tuple):
        return type(value), [typed(item) for item in value]
    return type(value), value


@pytest.mark.parametrize("name", caches.ROWS)
def test_released_rows_are_found_by_their_key_and_come_back_as_they_were(name, find):
    key, rows = caches.ROWS[name]
    assert typed(list(find(key))) == typed(rows)


@pytest.mark.parametrize("key", ["dataclasses", "columns"])
def test_released_records_have_their_fields_as_keys_and_attributes(key, find):
    rows = find(key)
    assert list(rows) == [{"input_ids": [7, 8], "label": 1}, {"input_ids": [9], "label": 0}]
    assert rows[1].input_ids == [9]


def test_a_released_table_comes_back_as_a_table(find):
    table = find("table")
    assert isinstance(table, pa.Table)
    assert table.to_pydict() == {"input_ids": [[7, 8], [9]]}


def test_a_released_dataset_keeps_its_rows_features_and_format(find):
    found, built = find("dataset"), caches.VALUES["dataset"][1]()
    assert isinstance(found, Dataset)
    assert found.to_dict() == {"input_ids": [[7, 8], [9]], "label": [1, 0]}
    assert (found.features, found.format) == (built.features, built.format)


def test_a_tokenizer_in_a_key_finds_the_released_file(find):
    pytest.importorskip("tokenizers")
    tokenizer = caches.tokenizer()
    if json.loads(tokenizer.to_str()) != read("tokenizer"):
        pytest.skip("this version of tokenizers describes it differently, which costs a rebuild")
    assert list(find({"tokenizer": tokenizer})) == [[1, 2]]


@pytest.mark.parametrize("strategy", caches.PACKINGS)
def test_a_dataset_is_packed_as_the_release_packed_it(strategy):
    assert list(caches.pack(strategy).to_dict().items()) == list(PACKS[strategy].items())


def test_a_released_file_of_packs_is_used_and_not_written_again(tmp_path):
    file = tmp_path / "packed.arrow"
    shutil.copy2(FOLDER / "packed.arrow", file)
    written = file.stat().st_mtime_ns
    packed = caches.pack("bfd", file)
    assert packed.to_dict() == PACKS["bfd"]
    assert packed.cache_files == [{"filename": str(file)}]
    assert file.stat().st_mtime_ns == written
