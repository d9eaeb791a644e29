"""Every container of the same rows gives the same batches."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pytest

import fastcollate as fc
from fastcollate import Loader

TOKENIZER = SimpleNamespace(pad_token_id=0)
PADDER = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
ROWS = [{"input_ids": [n + 1] * (1 + n * 7 % 11), "label": n, "id": f"r{n}"} for n in range(30)]


def with_ids(convert):
    return [row | {"input_ids": convert(row["input_ids"])} for row in ROWS]


def shuffled_dataset():
    order = np.random.default_rng(0).permutation(len(ROWS))
    stored = datasets.Dataset.from_list([ROWS[n] for n in order])
    return stored.select(np.argsort(order))


CONTAINERS = {
    "tuple": lambda _: tuple(ROWS),
    "arrays": lambda _: with_ids(lambda ids: np.array(ids, ">u2")),
    "shape (1, n)": lambda _: with_ids(lambda ids: np.array([ids])),
    "table": lambda _: pa.Table.from_pylist(ROWS),
    "table of (1, n)": lambda _: pa.Table.from_pylist(with_ids(lambda ids: [ids])),
    "record batch": lambda _: pa.RecordBatch.from_pylist(ROWS),
    "sliced chunks": lambda _: pa.concat_tables([pa.Table.from_pylist(ROWS)] * 3).slice(30, 30),
    "dataset": lambda _: datasets.Dataset.from_list(ROWS),
    "shuffled dataset": lambda _: shuffled_dataset(),
    "numpy dataset": lambda _: shuffled_dataset().with_format("numpy"),
    "transformed dataset": lambda _: datasets.Dataset.from_dict({"n": range(30)}).with_transform(
        lambda batch: {name: [ROWS[n][name] for n in batch["n"]] for name in ROWS[0]}
    ),
    "cached rows": lambda path: fc.cached(path, lambda: ROWS, 0),
    "cached arrays": lambda path: fc.cached(path, lambda: with_ids(np.array), 0),
    "cached dataset": lambda path: fc.cached(path, shuffled_dataset, 0),
}


def plain(batches):
    return [{name: np.asarray(cells).tolist() for name, cells in one.items()} for one in batches]


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers_give_the_batches_of_a_list(container, tmp_path):
    data = CONTAINERS[container](tmp_path)
    for collator, limit in [
        (PADDER, {"batch_size": 4}),
        (PADDER, {"max_tokens": 24}),
        (fc.DataCollatorWithFlattening("np"), {"pack": 16}),
    ]:
        ours, expected = (Loader(one, collator, shuffle=True, **limit) for one in (data, ROWS))
        assert plain(ours) == plain(expected)


@pytest.mark.parametrize("container", ["table", "shuffled dataset", "numpy dataset", "cached rows"])
def test_a_state_moves_between_containers_and_a_loader_pickles(container, tmp_path):
    loader = Loader(ROWS, PADDER, max_tokens=24, shuffle=True)
    batches = iter(loader)
    next(batches)
    resumed = Loader(CONTAINERS[container](tmp_path), PADDER, max_tokens=24, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert plain(pickle.loads(pickle.dumps(resumed))) == plain(batches)


def test_any_function_gets_ordinary_rows():
    assert list(Loader(shuffled_dataset(), list, batch_size=30)) == [ROWS]


def test_cached_dicts_reach_the_collator_as_dicts(tmp_path):
    rows = [row | {"to_word": {0: row["label"]}} for row in ROWS]
    loader = Loader(fc.cached(tmp_path, lambda: rows, 0), PADDER, max_tokens=400)
    (batch,) = loader
    assert batch.to_word == [{0: label} for label in batch.labels.tolist()]


def test_rows_that_are_bare_or_tuples_are_measured():
    collator = fc.DataCollatorWithPadding(
        TOKENIZER, return_tensors="np", columns=("y", "input_ids")
    )
    loader = Loader([(0, [7] * 4), (1, [8]), (0, [9] * 2)], collator, max_tokens=4)
    assert [batch.input_ids.shape for batch in loader] == [(1, 4), (2, 2)]
    assert list(Loader([[7], [8] * 4, [9] * 2], len, max_tokens=4)) == [1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({(7,), (8,)}, "has no numbered rows"),
        ("text", "has no numbered rows"),
        ({"input_ids": [[7], [8]]}, "for a dict of columns"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "pass one split"),
        ([{"text": "a"}], "row 0, column 'input_ids': no value"),
        ([{"input_ids": [7]}, {"input_ids": "text"}], "row 1, column 'input_ids': a str"),
        (pa.table({"input_ids": [[7], None]}), "row 1, column 'input_ids'"),
        (pa.table({"input_ids": ["text"]}), "row 0, column 'input_ids': a str"),
    ],
)
def test_data_that_cannot_be_batched_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        Loader(data, PADDER, max_tokens=8)


def test_rows_added_later_are_not_skipped_silently():
    rows = list(ROWS)
    loader = Loader(rows, PADDER, batch_size=4)
    rows.append(ROWS[0])
    with pytest.raises(ValueError, match="had 30 rows"):
        list(loader)


@pytest.mark.parametrize("container", [list, pa.Table.from_pylist])
def test_a_collators_error_names_the_row_of_the_data(container):
    rows = container([*ROWS[:5], ROWS[5] | {"label": None}])
    with pytest.raises(ValueError, match=r"^row 2, column 'label'[^(]*\(row 5 of the dataset\)$"):
        list(Loader(rows, PADDER, batch_size=3))


def test_a_loader_over_a_list_imports_only_numpy():
    script = """
import sys, types, fastcollate as fc
collator = fc.DataCollatorWithPadding(types.SimpleNamespace(pad_token_id=0), return_tensors="np")
loader = fc.Loader([{"input_ids": [7]}], collator, max_tokens=4, shuffle=True)
loader.load_state_dict(loader.state_dict())
heavy = {"torch", "tensorflow", "jax", "transformers", "datasets", "pyarrow", "filelock"}
print(len(list(loader)), heavy & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 set()\n"


class WithStart(datasets.Dataset):
    def __getitem__(self, numbers):
        return {"input_ids": [[101, *ids] for ids in super().__getitem__(numbers)["input_ids"]]}


def test_a_subclass_of_dataset_fetches_and_is_measured_in_its_own_way():
    data = WithStart(pa.table({"input_ids": [[7], [8, 9]]}))
    batches = [batch.input_ids.tolist() for batch in Loader(data, PADDER, max_tokens=4)]
    assert batches == [[[101, 8, 9]], [[101, 7]]]


def test_a_transform_that_is_set_after_the_loader_was_made_is_applied():
    data = datasets.Dataset.from_dict({"input_ids": [[7], [8]]})
    loader = Loader(data, PADDER, batch_size=2)
    assert [batch.input_ids.tolist() for batch in loader] == [[[7], [8]]]
    data.set_transform(lambda rows: {"input_ids": [[-ids[0]] for ids in rows["input_ids"]]})
    assert [batch.input_ids.tolist() for batch in loader] == [[[-7], [-8]]]


def test_any_function_gets_the_rows_that_a_cache_gives(tmp_path):
    rows = fc.cached(tmp_path, lambda: [{"span": (1, 2)}, {"span": (3, 4)}], 0)
    loader = Loader(rows, lambda batch: [row.span for row in batch], batch_size=2)
    assert list(loader) == [[(1, 2), (3, 4)]]


class Prefixing(dict):
    def __getitem__(self, name):
        cell = super().__getitem__(name)
        return [99, *cell] if name == "input_ids" else cell

    def items(self):
        return [(name, self[name]) for name in self]


@pytest.mark.parametrize("kind", ["pandas", "dict subclass"])
@pytest.mark.parametrize("container", ["list", "stream", "cache"])
def test_rows_that_give_cells_in_their_own_way_are_measured_and_packed(kind, container, tmp_path):
    expected = with_ids(lambda ids: [99, *ids])
    frame = pytest.importorskip("pandas").DataFrame(expected)
    rows = [frame.iloc[n] if kind == "pandas" else Prefixing(row) for n, row in enumerate(ROWS)]
    if container == "cache":
        rows = fc.cached(tmp_path, rows.__iter__, 0)
    opened = iter if container == "stream" else lambda rows: rows
    for collator, limit in [
        (PADDER, {"max_tokens": 24}),
        (fc.DataCollatorWithFlattening("np"), {"pack": 16}),
    ]:
        ours, wanted = (Loader(opened(one), collator, **limit) for one in (rows, expected))
        assert plain(ours) == plain(wanted)
