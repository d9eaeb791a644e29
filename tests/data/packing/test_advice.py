"""Each error and warning that names a remedy is followed here, and the packs are then right."""

import pytest
from datasets import Dataset, DatasetDict, IterableDataset, load_from_disk

from fastcollate import BatchWarning, RowError, pack_dataset, plan_packing

pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")
ROWS = [{"input_ids": [1, 2, 3]}, {"input_ids": [4]}]
DATASET = Dataset.from_list(ROWS)
PACKS = [{"input_ids": [1, 2, 3, 4], "seq_lengths": [3, 1]}]


def stream_of(rows):
    return IterableDataset.from_generator(lambda: iter(rows))


@pytest.fixture(params=[Dataset.from_list, stream_of])
def container(request):
    return request.param


def test_long_rows_need_more_room_or_are_split(container):
    with pytest.warns(BatchWarning, match='raise seq_length, or .* strategy="bfd_split"'):
        list(pack_dataset(container(ROWS), 2))
    assert list(pack_dataset(container(ROWS), 4)) == PACKS
    split = pack_dataset(container(ROWS), 2, "bfd_split")
    assert sorted(token for pack in split for token in pack["input_ids"]) == [1, 2, 3, 4]


@pytest.mark.parametrize("ids", [None, [5, None], []])
def test_rows_without_tokens_are_filtered_out(ids, container):
    data = container([row | {"n": n} for n, row in enumerate([*ROWS, {"input_ids": ids}])])
    with pytest.raises(BatchWarning if ids == [] else RowError, match="filter such rows out"):
        list(pack_dataset(data, 4))
    kept = data.filter(lambda row: bool(row["input_ids"]) and None not in row["input_ids"])
    assert list(pack_dataset(kept, 4)) == [PACKS[0] | {"n": [0, 1]}]


@pytest.mark.parametrize("name", ["labels", "seq_lengths"])
def test_a_column_is_removed(name, container):
    data = container([row | {name: [1]} for row in ROWS])
    with pytest.raises(ValueError, match="or remove the column"):
        list(pack_dataset(data, 4))
    assert list(pack_dataset(data.remove_columns(name), 4)) == PACKS


def test_positions_are_made_anew_or_packed_as_they_are(container):
    data = container([row | {"position_ids": row["input_ids"]} for row in ROWS])
    with pytest.raises(ValueError, match="remove the column, or leave the option off"):
        list(pack_dataset(data, 4, position_ids=True))
    (anew,) = pack_dataset(data.remove_columns("position_ids"), 4, position_ids=True)
    (kept,) = pack_dataset(data, 4)
    assert (anew["position_ids"], kept["position_ids"]) == ([0, 1, 2, 0], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("advice", "wrong", "mend"),
    [
        ("tokenize the rows first", [{"x": "123"}, {"x": "4"}], lambda x: list(map(int, x))),
        ("one flat list of tokens", [{"input_ids": [row["input_ids"]]} for row in ROWS], min),
    ],
)
def test_rows_are_given_flat_tokens(advice, wrong, mend, container):
    with pytest.raises(ValueError, match=advice):
        list(pack_dataset(container(wrong), 4))
    right = [{"input_ids": mend(*row.values())} for row in wrong]
    assert list(pack_dataset(container(right), 4)) == PACKS


def test_a_streams_values_are_given_one_type():
    stream = stream_of([ROWS[0] | {"id": 1}, ROWS[1] | {"id": "a"}])
    with pytest.raises(RowError, match="give its values one Arrow type"):
        list(pack_dataset(stream, 4))
    (pack,) = pack_dataset(stream.map(lambda row: {"id": str(row["id"])}), 4)
    assert pack["id"] == ["1", "a"]


def test_a_list_becomes_a_dataset_or_is_planned():
    with pytest.raises(ValueError, match=r"Dataset\.from_list\(rows\) makes, or use plan_packing"):
        pack_dataset(ROWS, 4)
    assert list(pack_dataset(Dataset.from_list(ROWS), 4)) == PACKS
    assert [pack.tolist() for pack in plan_packing([3, 1], 4)] == [[0, 1]]


def test_other_arguments_go_to_map_first():
    data, options = DATASET.add_column("id", ["a", "b"]), {"remove_columns": ["id"]}
    with pytest.raises(ValueError, match=r"call dataset\.map with them first"):
        pack_dataset(data, 4, map_kwargs=options)
    assert list(pack_dataset(data.map(**options), 4)) == PACKS


def test_each_dataset_gets_a_file_of_its_own(tmp_path):
    DATASET.save_to_disk(tmp_path / "rows")
    data, file = load_from_disk(tmp_path / "rows"), {"cache_file_name": str(tmp_path / "p.arrow")}
    for advice, dataset, options in [
        ("pack each split by itself", DatasetDict(train=data), file),
        ("choose one", data, file | {"keep_in_memory": True}),
        ("give another name", data, {"cache_file_name": data.cache_files[0]["filename"]}),
    ]:
        with pytest.raises(ValueError, match=advice):
            pack_dataset(dataset, 4, map_kwargs=options)
    packed = pack_dataset(data, 4, map_kwargs=file)
    assert (list(packed), packed.cache_files) == (PACKS, [{"filename": file["cache_file_name"]}])
