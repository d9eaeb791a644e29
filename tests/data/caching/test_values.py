"""What goes into a cache comes back whole, or is refused by name."""

import dataclasses
import pickle
import tempfile
import weakref
from collections import namedtuple
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastcollate import RowError, cached


def through(result, directory):
    cached(directory, lambda: result, "key")
    return cached(directory, lambda: pytest.fail("built twice"), "key")


def containers(children):
    """From strategies of one kind of value each, to strategies of one kind of container each."""
    keys = st.sampled_from([st.integers(-5, 5), st.sampled_from(["a", "b", ""])])
    return st.one_of(
        children.map(lambda item: st.none() | item),
        children.map(lambda item: st.lists(item, max_size=3)),
        children.map(lambda item: st.lists(item, max_size=3).map(tuple)),
        st.builds(lambda key, item: st.dictionaries(key, item, max_size=3), keys, children),
        st.builds(lambda a, b: st.fixed_dictionaries({"a": a, "b": b}), children, children),
    )


SCALARS = [
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.binary(max_size=3),
]
columns = st.recursive(st.sampled_from(SCALARS), containers, max_leaves=4).flatmap(
    lambda cell: st.lists(cell, max_size=5)
)


@pytest.mark.slow
@given(columns)
def test_nested_values_come_back_equal(cells):
    rows = [{"cell": cell, "n": n} for n, cell in enumerate(cells)]
    with tempfile.TemporaryDirectory() as directory:
        stored = through(rows, directory)
        assert list(stored) == [stored[n] for n in range(len(stored))] == rows
        assert stored[::-2] == rows[::-2]


def test_question_answering_features_come_back_whole(tmp_path):
    features = [
        SimpleNamespace(
            input_ids=[101, 7 + n, 102],
            unique_id=10**12 + n,
            token_is_max_context={1: True, 2: n == 0},
            tokens=["[CLS]", "é", "[SEP]"],
            token_to_orig_map={2: n, 1: 0},
            offset_mapping=[None, (0, 1), None],
            is_impossible=False,
            qas_id=f"q{n}",
            encoding=None,
        )
        for n in range(3)
    ]
    stored = through(features, tmp_path)
    assert repr(list(stored)) == repr([vars(feature) for feature in features])
    assert stored[-1].token_to_orig_map[2] == 2
    assert list(pickle.loads(pickle.dumps(stored))) == list(stored)


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    input_ids: list


@pytest.mark.parametrize(
    "result",
    [
        [Slotted([7]), Slotted([8, 9])],
        [namedtuple("Named", "input_ids")(ids) for ids in ([7], [8, 9])],
        (SimpleNamespace(input_ids=ids) for ids in ([7], [8, 9])),
        {"input_ids": [[7], [8, 9]]},
        [{"input_ids": np.array([7], ">u2")}, {"input_ids": (np.int8(8), 9)}],
    ],
)
def test_other_kinds_of_rows_come_back_as_dicts(result, tmp_path):
    assert list(through(result, tmp_path)) == [{"input_ids": [7]}, {"input_ids": [8, 9]}]


def test_a_generator_may_reuse_its_buffer(tmp_path):
    def rows():
        row = {"input_ids": []}
        for token in (7, 8):
            row["input_ids"].append(token)
            yield row

    assert list(through(rows(), tmp_path)) == [{"input_ids": [7]}, {"input_ids": [7, 8]}]


def test_bare_rows_stay_bare(tmp_path):
    stored = through([[7], [], [8, 9]], tmp_path)
    assert list(stored) == [[7], [], [8, 9]]
    with pytest.raises(IndexError):
        stored[3]


@pytest.mark.parametrize("dtype", ["bool", "uint64", "float16", ">i4"])
def test_arrays_keep_their_shape_and_type(dtype, tmp_path):
    arrays = [
        np.arange(12).astype(dtype).reshape(3, 4).T,
        np.zeros((0, 2), dtype),
        np.ones(2, dtype),
    ]
    stored = through([{"x": array} for array in [*arrays, None]], tmp_path)
    assert stored[3].x is None
    for row, array in zip(stored[:3], arrays, strict=True):
        np.testing.assert_array_equal(row.x, array.astype(array.dtype.name), strict=True)


def test_tensors_come_back_as_arrays(tmp_path):
    torch = pytest.importorskip("torch")
    stored = through(torch.utils.data.TensorDataset(torch.eye(2), torch.eye(2)), tmp_path)
    assert np.array(list(stored)).tolist() == [[[1, 0], [1, 0]], [[0, 1], [0, 1]]]


def test_whole_numbers_among_floats_keep_their_value(tmp_path):
    assert list(through([{"y": 2}, {"y": 0.5}], tmp_path)) == [{"y": 2}, {"y": 0.5}]


def endless():
    cell = []
    cell.append(cell)
    return cell


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([None, object()], "row 1, column 'x': can't be stored: it holds a object"),
        ([[1], [2, {3}]], "row 1, column 'x'.*a set"),
        ([{"y": 1}, {"y": len}], "row 1, column 'x.y'"),
        (["a", b"a"], "row 1, column 'x'.*bytes where earlier values are text"),
        ([{1: 2}, {"1": 2}], "row 1, column 'x'.*text where earlier values are a number"),
        ([1, 2**64], "row 1, column 'x'.*int64"),
        ([0.5, 2**53 + 1], "row 1, column 'x'.*double"),
        (["a", "\ud800"], "row 1, column 'x'"),
        ([np.ones(1, complex)], "row 0, column 'x'.*complex"),
        ([endless()], "row 0, column 'x'.*nests more than"),
    ],
)
def test_a_field_that_cannot_be_stored_is_named(cells, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        cached(tmp_path, lambda: [{"x": cell} for cell in cells], 0)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}


DATASET = datasets.Dataset.from_dict({"input_ids": [[7], [8, 9], [5]], "label": [0, 1, 0]})


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned a NoneType"),
        ([{"a": 1}, {"a": 1, "b": 2}], "row 1, column 'b'"),
        ({"a": [1], "b": [1, 2]}, "differ in their number of rows"),
        ({"a": 1}, "not a value for each row"),
        (datasets.DatasetDict(train=DATASET), "cache each by itself"),
        (DATASET.with_transform(dict), "transform"),
    ],
)
def test_a_result_that_cannot_be_stored_is_refused(result, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        cached(tmp_path, lambda: result, 0)


def test_a_dataset_keeps_its_order_features_and_format(tmp_path):
    labelled = DATASET.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    dataset = labelled.select([2, 1]).with_format("numpy", ["input_ids"])
    stored = through(dataset, tmp_path)
    assert (stored.features, stored.format) == (dataset.features, dataset.format)
    assert stored.to_dict() == {"input_ids": [[5], [8, 9]], "label": [0, 1]}
    assert pickle.loads(pickle.dumps(stored)).to_dict() == stored.to_dict()
    assert len(through(DATASET.select([]), tmp_path / "empty")) == 0


def test_a_table_comes_back_mapped_and_not_copied(tmp_path):
    table = pa.table({"x": np.arange(100_000)}, metadata={"mine": "kept"})
    before = pa.total_allocated_bytes()
    stored = through(table, tmp_path)
    assert pa.total_allocated_bytes() - before < 10_000
    assert stored.equals(table, check_metadata=True)


class Refilling:
    """Makes every row in the same buffers."""

    def __init__(self):
        self.row = {"flat": [0], "deep": {"pair": ([0], [0])}, "arrays": [np.zeros(1)]}

    def fill(self, n):
        self.row["flat"][0] = self.row["deep"]["pair"][1][0] = self.row["arrays"][0][0] = n
        return self.row


class Iterated(Refilling):
    def __iter__(self):
        return map(self.fill, range(3))


class Indexed(Refilling):
    __getitem__ = Refilling.fill

    def __len__(self):
        return 3


@pytest.mark.parametrize("make", [Iterated, Indexed, lambda: iter(Iterated())])
def test_buffers_may_be_reused_at_any_depth_by_any_source(make, tmp_path):
    found = [(r.flat, r.deep, r.arrays[0].tolist()) for r in through(make(), tmp_path)]
    assert found == [([n], {"pair": ([0], [n])}, [n]) for n in range(3)]


def test_a_generator_may_reuse_a_tensor(tmp_path):
    counter = pytest.importorskip("torch").zeros(1)
    rows = through(({"n": counter.add_(1)} for _ in range(3)), tmp_path)
    assert [row.n.tolist() for row in rows] == [[1], [2], [3]]


def test_a_generated_row_that_holds_itself_is_refused(tmp_path):
    with pytest.raises(ValueError, match="nests more than 16 deep"):
        through(iter([{"x": endless()}]), tmp_path)


def test_a_first_row_of_none_does_not_become_a_row_of_nones(tmp_path):
    with pytest.raises(ValueError, match="row 0: a NoneType, but later rows have fields"):
        through([None, {"x": 1}], tmp_path)


def test_a_dataset_with_its_own_way_of_fetching_is_not_stored_without_it(tmp_path):
    class Doubling(datasets.Dataset):
        def __getitem__(self, number):
            return {"x": 2 * super().__getitem__(number)["x"]}

    with pytest.raises(ValueError, match="a Doubling, whose way of fetching rows is code"):
        through(Doubling(pa.table({"x": [1]})), tmp_path)


def test_rows_of_a_data_frame_keep_their_names(tmp_path):
    rows = [{"input_ids": [7, 8], "label": 1}, {"input_ids": [9], "label": 0}]
    frame = pytest.importorskip("pandas").DataFrame(rows)
    assert list(through([frame.iloc[0], frame.iloc[1]], tmp_path)) == rows
    assert list(through((frame.iloc[n] for n in (0, 1)), tmp_path / "generated")) == rows


class Negating(dict):
    def __getitem__(self, name):
        return [-number for number in super().__getitem__(name)]


@pytest.mark.parametrize("container", [list, iter])
def test_a_dict_subclass_gives_its_values_in_its_own_way(container, tmp_path):
    assert list(through(container([Negating(x=[1])]), tmp_path / "rows")) == [{"x": [-1]}]
    nested = [{"record": Negating(x=[1]), "dict": Negating({0: [2]})}]
    assert list(through(container(nested), tmp_path)) == [
        {"record": {"x": [-1]}, "dict": {0: [-2]}}
    ]
    assert list(through(Negating(x=[1]), tmp_path / "columns")) == [{"x": -1}]


def test_inherited_slots_are_stored(tmp_path):
    class Base:
        __slots__ = ("input_ids", "unset")

    class Feature(Base):
        def __init__(self):
            self.input_ids, self.label = [7], 1

    assert list(through([Feature()], tmp_path)) == [{"input_ids": [7], "label": 1}]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_a_dataset_is_copied_a_few_bytes_at_a_time(is_shuffled, tmp_path, monkeypatch):
    monkeypatch.setattr("fastcollate.data.caching.results.BYTES_AT_ONCE", 50_000)
    rows = [{"x": [n] * (20_000 if n == 7 else 1000)} for n in range(40)]
    order = list(range(40))[:: -1 if is_shuffled else 1]
    dataset = datasets.Dataset(pa.concat_tables(pa.Table.from_pylist([row]) for row in rows))
    stored = through(dataset.select(order), tmp_path)
    assert stored.to_list() == [rows[n] for n in order]
    parts = stored.data.table.to_batches()
    assert all(part.nbytes <= 50_000 or len(part) == 1 for part in parts)
    assert len(parts) < 20


def test_a_field_that_some_rows_lack_may_be_none_there(tmp_path):
    with pytest.raises(RowError, match="as None where it has no value") as caught:
        through([{"a": 1}, {"a": 1, "b": 2}], tmp_path)
    assert (caught.value.row, caught.value.column) == (1, "b")
    rows = [{"a": 1, "b": None}, {"a": 1, "b": 2}]
    assert list(through(rows, tmp_path)) == rows


def in_parts(rows, directory, most_bytes=1):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastcollate.data.caching.tabulating.BYTES_AT_ONCE", most_bytes)
        return through(rows, directory)


def assert_windows_change_nothing(rows, most_bytes=1):
    with tempfile.TemporaryDirectory() as whole, tempfile.TemporaryDirectory() as parts:
        expected, stored = through(rows, whole), in_parts(rows, parts, most_bytes)
        assert stored.table.schema == expected.table.schema
        np.testing.assert_equal(list(stored), list(expected))
        np.testing.assert_equal(stored[::-1], list(expected)[::-1])
        return stored.table.column(0).num_chunks


@pytest.mark.slow
@given(columns, st.integers(1, 300))
def test_rows_that_are_written_in_windows_get_the_types_of_the_whole(cells, most_bytes):
    assert_windows_change_nothing([{"cell": cell} for cell in cells], most_bytes)


@pytest.mark.parametrize(
    "cells",
    [
        [None, True, 1, 300, 2**40, 0.5],
        [(), (1,), [300], None],
        [{"a": 1}, {"a": 300}, {"b": None}, {}],
        [np.ones((2, 2), "float32"), np.ones((1, 3), "float32"), None],
        [np.ones((2, 2), "float16"), np.full((1, 3), 300, "int32"), []],
        [np.ones((2, 2), bool), []],
    ],
)
def test_a_later_window_may_widen_a_type(cells):
    for order in (cells, cells[::-1]):
        assert assert_windows_change_nothing([{"cell": cell} for cell in order]) > 1


@pytest.mark.parametrize(
    ("cells", "row"), [([1, None, "a"], 2), ([1, 2**53 + 1, 0.5], 1), ([[1], [], [[1]]], 2)]
)
def test_a_clash_between_windows_names_its_row(cells, row, tmp_path):
    with pytest.raises(RowError) as caught:
        in_parts([{"x": cell} for cell in cells], tmp_path)
    assert (caught.value.row, caught.value.column) == (row, "x")
    assert [path.suffix for path in tmp_path.iterdir() if path.suffix != ".lock"] == []


def test_generated_rows_are_let_go_of_as_they_are_written(tmp_path):
    class Text(str):
        pass

    alive, held = weakref.WeakValueDictionary(), []

    def rows():
        for n in range(200):
            held.append(len(alive))
            yield {"text": alive.setdefault(n, Text(n)), "frames": np.full((80, 3000), n, "uint8")}

    stored = through(rows(), tmp_path)
    assert max(held) < 10
    assert [(row.text, row.frames[-1, -1]) for row in stored.__getitems__([-1, 0, 77])] == [
        ("199", 199),
        ("0", 0),
        ("77", 77),
    ]
    with pytest.raises(IndexError, match="row 200 of 200"):
        stored.__getitems__([0, 200])
