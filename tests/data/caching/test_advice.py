"""Each error that names a remedy is followed here, and the remedy stores the right rows."""

from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pytest
import tokenizers

from fastcollate import cached, fingerprint
from fastcollate.data.caching import cache_format

ROWS = [{"x": 1}, {"x": 2}]
DATASET = datasets.Dataset.from_list(ROWS)
HALVES = datasets.Dataset.from_dict({"x": [0.5, 1]})


def doubled(columns):
    return {"x": [2 * x for x in columns["x"]]}


class Doubling(datasets.Dataset):
    def __getitem__(self, number):
        return {"x": 2 * super().__getitem__(number)["x"]}


DOUBLING = Doubling(pa.table({"x": [0.5, 1]}))


@pytest.mark.parametrize(
    ("advice", "wrong", "right"),
    [
        ("cache each by itself", datasets.DatasetDict(train=DATASET), DATASET),
        ("apply it with map", HALVES.with_transform(doubled), HALVES.map(doubled, batched=True)),
        ("return its rows", DOUBLING, [DOUBLING[0], DOUBLING[1]]),
        ("or a dict of columns", {"x": 1}, {"x": [1, 2]}),
        ("return rows", "text", ROWS),
        ("convert it", [{"x": 1}, {"x": "2"}], [{"x": 1}, {"x": int("2")}]),
        ("leave it out", [row | {"y": {3}} for row in ROWS], ROWS),
    ],
)
def test_another_result(advice, wrong, right, tmp_path):
    with pytest.raises(ValueError, match=advice):
        cached(tmp_path, lambda: wrong, 0)
    assert list(cached(tmp_path, lambda: right, 0)) == ROWS


def test_a_transform_or_a_format_is_set_on_what_comes_back(tmp_path):
    with pytest.raises(ValueError, match="set it on what cached"):
        cached(tmp_path, lambda: HALVES.with_transform(doubled), 0)
    with pytest.raises(ValueError, match="set the format on what cached"):
        cached(tmp_path, lambda: HALVES.with_format("numpy", dtype=np.float16), 0)
    stored = cached(tmp_path, lambda: HALVES, 0)
    assert list(stored.with_transform(doubled)) == ROWS
    assert stored.with_format("numpy", dtype=np.float16)[:]["x"].dtype == np.float16


def test_build_is_a_function(tmp_path):
    with pytest.raises(ValueError, match="pass a function that returns it"):
        cached(tmp_path, ROWS, 0)
    assert list(cached(tmp_path, lambda: ROWS, 0)) == ROWS


def test_a_file_of_a_later_version_may_be_deleted(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(cache_format, "VERSION", 2)
        cached(tmp_path, lambda: [0], 0)
    with pytest.raises(ValueError, match="delete the file") as caught:
        cached(tmp_path, lambda: ROWS, 0)
    (path,) = tmp_path.glob("*.arrow")
    assert str(path) in str(caught.value)
    path.unlink()
    assert list(cached(tmp_path, lambda: ROWS, 0)) == ROWS


def test_a_processor_stands_in_a_key_by_its_tokenizer(bert):
    processor = SimpleNamespace(tokenizer=bert)
    with pytest.raises(ValueError, match=r"such as processor\.tokenizer"):
        fingerprint(processor)
    assert len(fingerprint(processor.tokenizer)) == 32


def test_a_tokenizer_with_python_code_is_stood_for_by_a_version(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    tokenizer.normalizer = tokenizers.normalizers.Normalizer.custom(object())
    with pytest.raises(ValueError, match="a version of your own"):
        cached(tmp_path, lambda: ROWS, [tokenizer])
    assert list(cached(tmp_path, lambda: ROWS, ["my tokenizer, version 1"])) == ROWS
