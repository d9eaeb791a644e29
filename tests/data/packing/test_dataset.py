import pickle
import warnings
from itertools import accumulate, islice, pairwise
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st

from fastcollate import pack_dataset
from fastcollate.data.packing import packs

STRATEGIES = ["bfd", "bfd_split", "wrapped"]
allow_losses = pytest.mark.filterwarnings("ignore:pack_dataset")


def numbered(lengths):
    """Rows in which no token occurs twice."""
    ids = [list(range(a, b)) for a, b in pairwise(accumulate(lengths, initial=0))]
    return {"input_ids": ids, "labels": [[-token for token in row] for row in ids]}


def some_rows(count=40):
    lengths = np.random.default_rng(0).integers(1, 12, count).tolist()
    return numbered(lengths) | {"name": [f"row {row}" for row in range(count)]}


def unpacked(packed, column="input_ids"):
    """The pieces in the packs, sorted."""
    return sorted(
        pack[column][start:end]
        for pack in packed
        for start, end in pairwise(accumulate(pack["seq_lengths"], initial=0))
    )


def on_disk(rows, directory):
    Dataset.from_dict(rows).save_to_disk(directory, num_shards=3)
    return datasets.load_from_disk(directory)


@pytest.mark.slow
@allow_losses
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=30), st.integers(1, 12))
def test_each_strategy_holds_the_tokens_that_it_should(lengths, width):
    rows = numbered(lengths)
    ids, dataset = rows["input_ids"], Dataset.from_dict(rows)
    cut, split, wrapped = (
        pack_dataset(dataset, width, strategy, position_ids=True).to_list()
        for strategy in STRATEGIES
    )
    assert unpacked(cut) == [row[:width] for row in ids if row]
    assert unpacked(split) == [r[at : at + width] for r in ids for at in range(0, len(r), width)]
    tokens = list(range(sum(lengths)))
    assert [p["input_ids"] for p in wrapped] == [tokens[at : at + width] for at in tokens[::width]]

    for pack in cut + split + wrapped:
        assert 0 < len(pack["input_ids"]) <= width
        assert pack["labels"] == [-token for token in pack["input_ids"]]
    for pack in cut + split:
        assert pack["position_ids"] == [at for n in pack["seq_lengths"] for at in range(n)]


def test_wrapped_positions_restart_with_each_row_and_each_pack():
    packed = pack_dataset(Dataset.from_dict(numbered([3, 3])), 4, "wrapped", position_ids=True)
    assert packed.to_dict()["position_ids"] == [[0, 1, 2, 0], [0, 1]]


@allow_losses
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", [datasets.List, datasets.LargeList])
def test_columns_types_and_pieces_are_those_of_trl(strategy, kind):
    trl = pytest.importorskip("trl.data_utils")
    dataset = Dataset.from_dict(some_rows(200)).remove_columns("name")
    types = {"input_ids": kind(datasets.Value("int32")), "labels": kind(datasets.Value("int64"))}
    dataset = dataset.cast(datasets.Features(types))
    ours, theirs = pack_dataset(dataset, 8, strategy), trl.pack_dataset(dataset, 8, strategy)
    assert list(ours.features.items()) == list(theirs.features.items())
    assert len(ours) <= len(theirs)
    if strategy == "wrapped":
        assert ours.to_dict() == theirs.to_dict()
    else:
        assert unpacked(ours) == unpacked(theirs)
        assert unpacked(ours, "labels") == unpacked(theirs, "labels")


@pytest.mark.filterwarnings("error:pack_dataset")
def test_the_whole_dataset_is_planned_at_once():
    packed = pack_dataset(Dataset.from_dict(numbered([3] * 2000 + [1] * 2000)), 4)
    assert packed.to_dict()["seq_lengths"] == [[3, 1]] * 2000


LAYOUTS = {
    "chunked": lambda d: datasets.concatenate_datasets([d.shard(7, at) for at in range(7)]),
    "sliced": lambda d: d.select(range(3, 31)),
    "shuffled": lambda d: d.shuffle(seed=0),
    "repeated": lambda d: d.select([9, 2, 9, 30]),
    "unevenly chunked": lambda d: LAYOUTS["chunked"](d).add_column("n", list(range(len(d)))),
    "all at once": lambda d: LAYOUTS["unevenly chunked"](d).select(range(3, 31)).shuffle(seed=0),
}


@pytest.mark.parametrize("strategy", ["bfd_split", "wrapped"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_the_rows_changes_nothing(layout, strategy, monkeypatch):
    rows = some_rows()
    ids = rows["input_ids"]
    rows["word_ids"] = [[token if token % 3 else None for token in row] for row in ids]
    rows["offset_mapping"] = [[[token, token + 1] for token in row] for row in ids]
    rows["flags"] = [[token % 5 == 0 for token in row] for row in ids]
    rows["words"] = [[str(token) for token in row] for row in ids]
    rows["meta"] = [{"first": row[0], "more": {"odd": row[0] % 2 == 1}} for row in ids]
    rows["turns"] = [[{"text": str(row), "first": row[0]}] * 12 for row in ids]
    pairs = datasets.List(datasets.List(datasets.Value("int32"), length=2))
    dataset = LAYOUTS[layout](Dataset.from_dict(rows).cast_column("offset_mapping", pairs))
    expected = pack_dataset(Dataset.from_dict(dataset[:]), 8, strategy).to_list()

    monkeypatch.setattr(packs, "KEPT_BATCH_BYTES", 1000)
    assert pack_dataset(dataset, 8, strategy).to_list() == expected
    for pack in expected:
        tokens = pack["input_ids"]
        assert pack["word_ids"] == [token if token % 3 else None for token in tokens]
        assert pack["offset_mapping"] == [[token, token + 1] for token in tokens]
        assert pack["flags"] == [token % 5 == 0 for token in tokens]
        assert pack["words"] == [str(token) for token in tokens]
        for column in ("meta", "turns"):
            assert pack[column] == [rows[column][rows["name"].index(name)] for name in pack["name"]]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "float16", "float64"])
def test_fixed_size_lists_of_any_number_keep_their_type(dtype):
    ids = pa.FixedSizeListArray.from_arrays(np.arange(8).astype(dtype), 2)
    packed = pack_dataset(Dataset(pa.table({"input_ids": ids}).slice(1)), 4, "wrapped")
    assert packed.to_dict() == {"input_ids": [[2, 3, 4, 5], [6, 7]]}
    assert packed.features["input_ids"] == datasets.List(datasets.Value(dtype))


def test_other_columns_become_a_list_for_each_pack_and_keep_their_features():
    label = datasets.ClassLabel(names=["no", "yes"])
    grid = datasets.Array2D((1, 2), "int32")
    rows = {
        "text": ["a", None],
        "tags": [["x"], ["y", "z", "w"]],
        "input_ids": [[1], [2, 3]],
        "labels": [0, 1],
        "ner": [[1], [0, 1]],
        "grid": [[[1, 2]], [[3, 4]]],
    }
    dataset = Dataset.from_dict(rows).cast_column("labels", label).cast_column("grid", grid)
    packed = pack_dataset(dataset.cast_column("ner", datasets.List(label)), 4)
    assert packed.to_list() == [
        {
            "text": [None, "a"],
            "tags": [["y", "z", "w"], ["x"]],
            "input_ids": [2, 3, 1],
            "labels": [1, 0],
            "ner": [0, 1, 1],
            "grid": [[[3, 4]], [[1, 2]]],
            "seq_lengths": [2, 1],
        }
    ]
    assert packed.features["labels"] == packed.features["ner"] == datasets.List(label)
    assert packed.features["grid"] == datasets.List(grid)


def test_without_input_ids_the_first_list_column_has_the_tokens():
    packed = pack_dataset(Dataset.from_dict({"id": [7], "tokens": [[1, 2, 3]]}), 2, "bfd_split")
    assert packed.to_dict() == {
        "id": [[7], [7]],
        "tokens": [[1, 2], [3]],
        "seq_lengths": [[2], [1]],
    }


def test_no_rows_give_no_packs_but_the_same_columns():
    dataset = Dataset.from_dict(some_rows())
    packed = pack_dataset(dataset.select([]), 16)
    assert (len(packed), packed.features) == (0, pack_dataset(dataset, 16).features)


@pytest.mark.parametrize(("column", "off"), [("labels", -100), ("completion_mask", 0)])
def test_cutting_warns_with_the_rows_tokens_and_labels_lost(column, off):
    ids = [[1, 2, 3, 4, 5], [6, 7, 8], [9]]
    dataset = Dataset.from_dict({"input_ids": ids, column: [[off, off, 1, 1, 1], [off, 1, 1], [1]]})
    message = "cut 2 of 3 rows to seq_length=2, which lost 4 tokens and left 1 of them with no"
    with pytest.warns(UserWarning, match=message) as caught:
        pack_dataset(dataset, 2)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error:pack_dataset")
def test_dropping_an_empty_row_warns_if_it_has_other_values():
    rows = {"input_ids": [[1], []]}
    assert len(pack_dataset(Dataset.from_dict(rows), 2)) == 1
    with pytest.warns(UserWarning, match="dropped 1 of 2 rows that have no tokens"):
        pack_dataset(Dataset.from_dict(rows | {"id": [1, 2]}), 2)


IDS = [[1, 2], [3], [4, 5]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"input_ids": [[1], None]}, "row 1, column 'input_ids': found None for the tokens"),
        ({"input_ids": [[1], [2, None]]}, "row 1, column 'input_ids': found None among"),
        ({"input_ids": IDS, "labels": [[1], [], [2]]}, "row 0, column 'labels': 1 values for 2 "),
        ({"input_ids": IDS, "labels": [[1, 2], None, [4, 5]]}, "row 1, column 'labels': None for"),
        ({"input_ids": IDS, "w": [[1, 2], [3], [4]]}, "row 2, column 'w': 1 values for 2 input_"),
        ({"input_ids": IDS, "seq_lengths": [[2], [1], [2]]}, "the rows are packs already"),
        ({"input_ids": IDS, "position_ids": IDS}, "position_ids=True would overwrite it"),
        ({"input_ids": [[[1, 2]]]}, "one flat list of tokens"),
        ({"input_ids": ["a b"]}, "column 'input_ids': found string"),
        ({"text": ["a b"]}, "tokenize the rows first"),
        ({"messages": [[{"role": "user"}]]}, "tokenize the rows first"),
    ],
)
def test_bad_rows_are_named(rows, message):
    with pytest.raises(ValueError, match=message):
        pack_dataset(Dataset.from_dict(rows), 4, position_ids=True)


def test_errors_count_rows_as_the_user_sees_them_and_ignore_rows_filtered_out():
    dataset = Dataset.from_dict({"input_ids": [None, [1, None], [2], [3]]})
    assert pack_dataset(dataset.select([3, 2]), 4).to_dict()["input_ids"] == [[3, 2]]
    with pytest.raises(ValueError, match="row 2, column 'input_ids'"):
        pack_dataset(dataset.select([3, 2, 1]), 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0,), "seq_length must be .*, not 0"),
        ((None,), "seq_length must be .*, not None"),
        ((4, "ffd"), "strategy is 'ffd'"),
        ((4, "bfd", {"drop_last_batch": True}), r"map_kwargs has \['drop_last_batch'\]"),
        ((4, "bfd", {"keep_in_memory": True, "cache_file_name": "a.arrow"}), "choose one"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        pack_dataset(Dataset.from_dict({"input_ids": IDS}), *arguments)


def test_a_list_of_rows_is_refused_with_advice():
    with pytest.raises(ValueError, match=r"Dataset\.from_list"):
        pack_dataset([{"input_ids": [1]}], 4)


def test_the_format_is_kept_and_shows_the_new_columns():
    dataset = Dataset.from_dict(some_rows()).with_format("numpy", ["input_ids"], dtype=np.int16)
    pack = pack_dataset(dataset, 16, position_ids=True)[0]
    assert list(pack) == ["input_ids", "seq_lengths", "position_ids"]
    assert pack["input_ids"].dtype == np.int16
    assert dataset.format["columns"] == ["input_ids"]


def test_each_split_of_a_dict_is_packed_and_named_in_errors():
    dataset = Dataset.from_dict(some_rows())
    expected = pack_dataset(dataset, 16).to_list()
    for splits in (
        DatasetDict(train=dataset),
        IterableDatasetDict(train=dataset.to_iterable_dataset()),
    ):
        packed = pack_dataset(splits, 16, map_kwargs={"num_proc": 2})
        assert (type(packed), list(packed["train"])) == (type(splits), expected)
    with pytest.raises(ValueError, match=r"^row 1, column 'input_ids'.*split 'test'"):
        pack_dataset(DatasetDict(test=Dataset.from_dict({"input_ids": [[1], None]})), 16)


def test_a_packed_dataset_can_be_saved_pickled_and_mapped(tmp_path):
    packed = pack_dataset(Dataset.from_dict(some_rows()), 16)
    packed.save_to_disk(tmp_path)
    copies = datasets.load_from_disk(tmp_path), pickle.loads(pickle.dumps(packed)), packed.map(dict)
    assert [copy.to_list() for copy in copies] == [packed.to_list()] * 3


class TestOnDisk:
    def test_packs_go_to_a_cache_file_in_small_batches(self, tmp_path, monkeypatch, capsys):
        monkeypatch.setattr(packs, "WRITTEN_BATCH_BYTES", 2000)
        rows = some_rows(300)
        packed = pack_dataset(on_disk(rows, tmp_path), 16, map_kwargs={"desc": "Our packing"})
        assert "Our packing: 100%" in capsys.readouterr().err
        assert [Path(file["filename"]).parent for file in packed.cache_files] == [tmp_path]
        assert max(batch.nbytes for batch in packed.data.to_batches()) < 4000
        assert packed.to_list() == pack_dataset(Dataset.from_dict(rows), 16).to_list()
        assert pickle.loads(pickle.dumps(packed)).to_list() == packed.to_list()

    def test_the_cache_is_used_only_for_the_same_rows_and_settings(self, tmp_path):
        dataset, path = on_disk(some_rows(), tmp_path), tmp_path / "new" / "packed.arrow"

        def file_after(rows, seq_length, **options):
            packed = pack_dataset(rows, seq_length, "bfd", {"cache_file_name": path, **options})
            assert (
                packed.to_list() == pack_dataset(Dataset.from_dict(rows[:]), seq_length).to_list()
            )
            return path.stat().st_ino

        first = file_after(dataset, 16)
        assert file_after(dataset, 16) == first
        assert file_after(dataset, 16, load_from_cache_file=False) != first
        assert file_after(dataset, 32) != file_after(dataset.shuffle(seed=0), 32)

    @pytest.mark.parametrize("kept", ["nothing", "half a batch", "whole batches"])
    def test_a_cache_file_that_was_cut_short_is_written_again(self, tmp_path, monkeypatch, kept):
        monkeypatch.setattr(packs, "WRITTEN_BATCH_BYTES", 2000)
        dataset, path = on_disk(some_rows(), tmp_path), tmp_path / "packed.arrow"
        expected = pack_dataset(dataset, 16, "bfd", {"cache_file_name": path}).to_list()
        whole = path.read_bytes()
        source = pa.BufferReader(whole)
        pa.ipc.open_stream(source).read_next_batch()
        sizes = {"nothing": 0, "half a batch": source.tell() - 20, "whole batches": source.tell()}
        path.unlink()
        path.write_bytes(whole[: sizes[kept]])
        assert pack_dataset(dataset, 16, "bfd", {"cache_file_name": path}).to_list() == expected
        assert path.read_bytes() == whole

    def test_the_packs_never_overwrite_the_rows(self, tmp_path):
        dataset = on_disk(some_rows(), tmp_path)
        with pytest.raises(ValueError, match="holds the rows to pack"):
            pack_dataset(
                dataset, 16, "bfd", {"cache_file_name": dataset.cache_files[1]["filename"]}
            )
        assert datasets.load_from_disk(tmp_path).to_dict() == some_rows()

    def test_batches_stay_small_when_only_the_long_rows_are_selected(self, tmp_path, monkeypatch):
        monkeypatch.setattr(packs, "WRITTEN_BATCH_BYTES", 20_000)
        dataset = on_disk(numbered([500, *[1] * 49] * 20), tmp_path).select(range(0, 1000, 50))
        packed = pack_dataset(dataset, 500)
        assert max(batch.nbytes for batch in packed.data.to_batches()) < 20_000

    def test_cached_packs_still_warn(self, tmp_path):
        dataset = on_disk(some_rows(), tmp_path)
        for _ in range(2):
            with pytest.warns(UserWarning, match="pack_dataset cut"):
                pack_dataset(dataset, 4)

    def test_keep_in_memory_writes_nothing(self, tmp_path):
        dataset = on_disk(some_rows(), tmp_path)
        assert pack_dataset(dataset, 16, map_kwargs={"keep_in_memory": True}).cache_files == []

    def test_a_failure_leaves_no_file(self, tmp_path):
        dataset = on_disk({"input_ids": [[1], [2], [None]]}, tmp_path)
        before = set(tmp_path.iterdir())
        with pytest.raises(ValueError, match="row 2"):
            pack_dataset(dataset, 16)
        assert set(tmp_path.iterdir()) == before


def stream_of(rows):
    return Dataset.from_dict(rows).to_iterable_dataset()


class TestStreams:
    @allow_losses
    @pytest.mark.parametrize("strategy", STRATEGIES)
    def test_each_window_is_packed_as_a_dataset_is(self, strategy):
        dataset = Dataset.from_dict(some_rows())
        windows = [Dataset.from_dict(dataset[at : at + 15]) for at in (0, 15, 30)]
        expected = [pack for window in windows for pack in pack_dataset(window, 8, strategy)]
        for stream in (
            dataset.to_iterable_dataset(num_shards=4),
            IterableDataset.from_generator(lambda: iter(dataset)),
        ):
            packed = pack_dataset(stream, 8, strategy, {"batch_size": 15})
            assert list(packed) == list(packed) == expected

    def test_a_version_of_datasets_that_resumes_wrongly_is_named(self, monkeypatch):
        stream = Dataset.from_dict({"input_ids": [[1, 2]]}).to_iterable_dataset()
        monkeypatch.setattr("datasets.__version__", "4.0.0")
        with pytest.warns(UserWarning, match=r"datasets 4\.0\.0.*can end early"):
            pack_dataset(stream, 4)

    def test_an_endless_stream_is_read_a_window_at_a_time(self):
        def endless():
            while True:
                yield {"input_ids": [1, 2]}

        packed = pack_dataset(IterableDataset.from_generator(endless), 4, "bfd", {"batch_size": 10})
        assert [pack["input_ids"] for pack in islice(packed, 12)] == [[1, 2, 1, 2]] * 12

    def test_a_stream_without_features_may_have_empty_rows_arrays_and_none(self):
        rows = [([1, 2], None), ([], "a"), (np.array([3], np.uint16), "b")]
        stream = IterableDataset.from_generator(
            lambda: ({"input_ids": ids, "id": name} for ids, name in rows)
        )
        with pytest.warns(UserWarning, match="dropped 1 of 3 rows"):
            packed = list(pack_dataset(stream, 4))
        assert packed == [{"input_ids": [1, 2, 3], "id": [None, "b"], "seq_lengths": [2, 1]}]

    def test_a_column_of_mixed_types_is_named(self):
        stream = IterableDataset.from_generator(lambda: ({"input_ids": [x]} for x in (1, "a")))
        with pytest.raises(ValueError, match=r"column 'input_ids'.*rows 0 to 1"):
            list(pack_dataset(stream, 4))

    def test_a_column_keeps_its_shape_when_a_window_matches_by_chance(self):
        stream = stream_of({"input_ids": [[1, 2], [3, 4], [5]], "tags": [[7], [8], [9]]})
        packed = pack_dataset(stream, 4, map_kwargs={"batch_size": 2})
        assert [pack["tags"] for pack in packed] == [[[7], [8]], [[9]]]

    def test_a_per_token_column_that_is_none_in_a_whole_window_is_refused(self):
        rows = [{"input_ids": [1, 2], "labels": [1, 2]}, {"input_ids": [3, 4], "labels": None}]
        stream = IterableDataset.from_generator(lambda: iter(rows))
        with pytest.raises(ValueError, match="row 1, column 'labels': None for 2 input_ids"):
            list(pack_dataset(stream, 4, map_kwargs={"batch_size": 1}))

    @pytest.mark.parametrize("name", ["labels", "weights"])
    @pytest.mark.parametrize("is_absent", [False, True])
    def test_a_per_token_column_that_the_first_window_lacks_is_refused(self, name, is_absent):
        def packed(first):
            rows = [{"input_ids": [1]} | first, {"input_ids": [3], name: [3]}]
            stream = IterableDataset.from_generator(lambda: iter(rows))
            return list(pack_dataset(stream, 4, map_kwargs={"batch_size": 1}))

        with pytest.raises(ValueError, match=rf"row 1, column '{name}'.*give every row a value"):
            packed({} if is_absent else {name: None})
        assert [pack[name] for pack in packed({name: [-100]})] == [[-100], [3]]

    def test_a_list_for_each_row_may_be_none_in_the_first_window(self):
        tags = [None, [7], [8, 9]]
        stream = stream_of({"input_ids": [[1, 2]] * 3, "tags": tags})
        packed = pack_dataset(stream, 4, map_kwargs={"batch_size": 1})
        assert [pack["tags"] for pack in packed] == [[one] for one in tags]

    def test_errors_count_rows_from_the_start_of_the_stream(self):
        stream = stream_of({"input_ids": IDS, "w": [[1, 2], [3], [4]]})
        with pytest.raises(ValueError, match="row 2, column 'w': 1 values for 2 input_ids"):
            list(pack_dataset(stream, 4, map_kwargs={"batch_size": 2}))

    def test_a_window_of_empty_rows_gives_no_pack(self):
        packed = pack_dataset(stream_of(numbered([0, 0, 1])), 4, map_kwargs={"batch_size": 2})
        assert [pack["input_ids"] for pack in packed] == [[0]]

    def test_warnings_come_as_the_losses_double(self):
        packed = pack_dataset(stream_of(numbered([3] * 9)), 2, map_kwargs={"batch_size": 1})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(packed)
        counts = [str(warning.message).split(" rows so far")[0] for warning in caught]
        assert counts == [f"pack_dataset cut {rows} of {rows}" for rows in (1, 2, 4, 8)]

    def test_the_format_is_kept_and_the_stream_pickles(self):
        packed = pack_dataset(stream_of({"input_ids": IDS}).with_format("numpy"), 8)
        assert next(iter(pickle.loads(pickle.dumps(packed))))["input_ids"].shape == (5,)

    @pytest.mark.parametrize("seen", [1, 7, 12])
    @pytest.mark.parametrize("typed", [True, False])
    def test_a_stream_resumes(self, seen, typed):
        def packed():
            stream = stream_of(some_rows())
            return pack_dataset(
                stream if typed else stream.map(dict), 16, "bfd", {"batch_size": 15}
            )

        first, second = packed(), packed()
        head = list(islice(first, seen))
        second.load_state_dict(first.state_dict())
        assert head + list(second) == list(packed())
