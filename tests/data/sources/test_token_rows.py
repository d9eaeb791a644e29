"""Rows that are slices of one flat array."""

import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate import Loader, TokenRows
from fastcollate.data.token_files.slices import Slices
from tiny import TOKENIZER

PADDER = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
EOS = 2
VALUES = np.random.default_rng(0).integers(2, 9, 200)
DTYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


def lists(rows):
    return [row["input_ids"].tolist() for row in rows]


def plain(batches):
    return [
        {name: (column.dtype, column.tolist()) for name, column in batch.items()}
        for batch in batches
    ]


def documents(values):
    found = [[]]
    for token in values:
        found[-1].append(int(token))
        found += [[]] * int(token == EOS)
    return [document for document in found if document]


def mapped(folder, values=VALUES, dtype=np.uint16, mode="r"):
    np.asarray(values, dtype).tofile(folder / "tokens.bin")
    return np.memmap(folder / "tokens.bin", dtype, mode)


LAYOUTS = {
    **{dtype: lambda dtype=dtype: VALUES.astype(dtype) for dtype in DTYPES},
    "big-endian": lambda: VALUES.astype(">u2"),
    "strided": lambda: VALUES.repeat(2)[::2],
    "reversed": lambda: VALUES[::-1].copy()[::-1],
    "unaligned": lambda: np.frombuffer(b"x" + VALUES.astype("i4").tobytes(), "i4", offset=1),
    "list": VALUES.tolist,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_dtype_or_layout_gives_the_batches_of_lists(layout):
    expected = [{"input_ids": document} for document in documents(VALUES)]
    rows = TokenRows.split(LAYOUTS[layout](), EOS)
    for limit in ({"batch_size": 5}, {"max_tokens": 64}):
        ours, theirs = (Loader(data, PADDER, shuffle=True, **limit) for data in (rows, expected))
        assert plain(ours) == plain(theirs)


COLLATORS = {
    "masked": lambda: fc.DataCollatorForLanguageModeling(TOKENIZER, return_tensors="np"),
    "causal": lambda: fc.DataCollatorForLanguageModeling(TOKENIZER, False, return_tensors="np"),
    "flattening": lambda: fc.DataCollatorWithFlattening(return_tensors="np"),
    "default": lambda: fc.DefaultDataCollator("np"),
}


@pytest.mark.parametrize("name", COLLATORS)
def test_a_collator_reads_windows_without_making_their_rows(name, monkeypatch):
    expected = [{"input_ids": window} for window in VALUES[:196].reshape(-1, 7).tolist()]
    monkeypatch.delattr(Slices, "rows")
    ours, theirs = (
        Loader(data, COLLATORS[name](), batch_size=5, shuffle=True)
        for data in (TokenRows.windows(VALUES.astype("u2"), 7), expected)
    )
    assert plain(ours) == plain(theirs)


@given(st.lists(st.integers(1, 4), max_size=200), st.sampled_from(DTYPES))
@pytest.mark.filterwarnings("ignore:none of the")
def test_split_finds_the_documents_that_a_loop_finds(values, dtype):
    assert lists(TokenRows.split(np.array(values, dtype), EOS)) == documents(values)


def test_split_counts_on_from_block_to_block(monkeypatch):
    monkeypatch.setattr("fastcollate.data.token_files.slices._TOKENS_AT_ONCE", 7)
    assert lists(TokenRows.split(VALUES, EOS)) == documents(VALUES)


def test_an_eos_that_never_comes_is_warned_of():
    with pytest.warns(UserWarning, match="none of the 200 tokens is eos_id=50"):
        assert len(TokenRows.split(VALUES, 50)) == 1


@pytest.mark.parametrize("layout", ["u2", "big-endian"])
@pytest.mark.parametrize("collate", [lambda one: one, lambda one: lambda rows: one(list(rows))])
def test_windows_with_an_eos_are_packs_of_their_documents(layout, collate):
    collator = fc.DataCollatorForLanguageModeling(
        TOKENIZER, mlm=False, layout=fc.Packed(capacity=16), return_tensors="np"
    )
    rows = TokenRows.windows(LAYOUTS[layout](), 16, eos_id=EOS)
    (batch,) = Loader(rows, collate(collator), batch_size=12)
    windows = VALUES[:192].reshape(12, 16)
    positions = [[at for one in documents(window) for at in range(len(one))] for window in windows]
    assert batch.input_ids.tolist() == windows.tolist()
    assert batch.position_ids.tolist() == positions
    assert batch.labels.tolist() == np.where(positions, windows, -100).tolist()


@given(st.lists(st.integers(0, 20), max_size=20), st.integers(1, 9), st.integers(0, 3))
def test_chunked_cuts_long_rows_and_loses_nothing(lengths, most, first):
    offsets = np.cumsum([first, *lengths]).tolist()
    expected = [
        list(range(at, min(at + most, end)))
        for start, end in pairwise(offsets)
        for at in range(start, max(end, start + 1), most)
    ]
    assert lists(TokenRows(np.arange(offsets[-1] + 2), offsets).chunked(most)) == expected


@pytest.mark.parametrize("rows", [TokenRows.split(VALUES, EOS), TokenRows.windows(VALUES, 9)])
def test_rows_are_indexed_and_sliced_as_a_list_is(rows):
    expected = lists(rows)
    assert rows[-1]["input_ids"].tolist() == expected[-1]
    for part in (slice(3), slice(-4, None), slice(5, 2), slice(2, 999), slice(999, None)):
        assert lists(rows[part]) == expected[part]
    assert lists(rows.__getitems__([3, -1])) == [expected[3], expected[-1]]
    with pytest.raises(IndexError):
        rows[len(rows)]
    with pytest.raises(ValueError, match="leave the step out"):
        rows[::2]


def test_a_row_cannot_be_written_into_the_file(tmp_path):
    rows = TokenRows.windows(mapped(tmp_path, mode="r+"), 4)
    with pytest.raises(ValueError, match="read-only"):
        rows[0]["input_ids"][0] = 99


def test_a_subclass_with_rows_of_its_own_is_asked_for_them():
    class Reversed(TokenRows):
        def __getitem__(self, index):
            return {"input_ids": super().__getitem__(index)["input_ids"][::-1]}

    (batch,) = Loader(Reversed([5, 6, 7], [0, 2, 3]), PADDER, max_tokens=9)
    assert batch.input_ids.tolist() == [[6, 5], [7, 0]]


@pytest.mark.parametrize("collate", [PADDER, list])
def test_an_id_past_int64_is_refused(collate):
    rows = TokenRows(np.array([1, 2**63], np.uint64), [0, 1, 2])
    with pytest.raises(ValueError, match="row 1"):
        list(map(len, next(iter(Loader(rows, collate, batch_size=2)))))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TokenRows(VALUES, [0, 5, 3]), "row 1 would run from 5 to 3"),
        (lambda: TokenRows(VALUES, np.array([0, 5, 3], np.uint64)), "out of order"),
        (lambda: TokenRows(VALUES, [0, 201]), "to 201, but there are 200 tokens"),
        (lambda: TokenRows(VALUES, np.array([0, 2**63], np.uint64)), "but there are 200"),
        (lambda: TokenRows(VALUES, [-1, 5]), "from -1"),
        (lambda: TokenRows(VALUES, []), "offsets is empty"),
        (lambda: TokenRows(VALUES, [0.0, 2.0]), "offsets has the dtype float64"),
        (lambda: TokenRows(VALUES / 1, [0, 2]), "values has the dtype float64"),
        (lambda: TokenRows(VALUES.reshape(2, -1), [0, 2]), r"shape \(2, 100\)"),
        (lambda: TokenRows(np.ma.masked_equal(VALUES, 3), [0, 2]), "masked"),
        (lambda: TokenRows.split("tokens.bin", EOS), "np.memmap"),
        (lambda: TokenRows.split(VALUES.astype("u2"), 100_257), "uint16 can't hold"),
        (lambda: TokenRows.split(VALUES, None), "eos_id"),
        (lambda: TokenRows.windows(VALUES, 0), "length"),
        (lambda: TokenRows.windows(VALUES, 201), "only 200 tokens"),
    ],
)
def test_bad_values_or_offsets_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_lengths_become_offsets_as_the_error_advises():
    with pytest.raises(ValueError, match=r"np.cumsum\(\[0, \*lengths\]\)"):
        TokenRows([5, 6, 7], [2, 1])
    assert lists(TokenRows([5, 6, 7], np.cumsum([0, *[2, 1]]))) == [[5, 6], [7]]


def test_offsets_that_are_changed_later_cannot_reach_past_the_values():
    offsets = np.array([0, 2, 3])
    loader = Loader(TokenRows([5, 6, 7], offsets), PADDER, batch_size=2)
    offsets[-1] = 10**9
    with pytest.raises(ValueError, match="offsets have changed"):
        list(loader)


def test_a_mapped_file_is_pickled_by_its_name(tmp_path):
    values = np.random.default_rng(0).integers(2, 500, 100_000)
    np.save(tmp_path / "tokens.npy", values)
    np.save(tmp_path / "offsets.npy", np.arange(0, 100_001, 4))
    loaded = [np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in ("tokens", "offsets")]
    for rows in (
        TokenRows.windows(mapped(tmp_path, values)[1001:], 64, eos_id=EOS)[5:],
        TokenRows(*loaded)[7:9000],
    ):
        pickled = pickle.dumps(rows)
        assert len(pickled) < 2000
        assert lists(pickle.loads(pickled)) == lists(rows)


def test_a_map_that_differs_from_its_file_is_pickled_whole(tmp_path):
    values = mapped(tmp_path, mode="c")
    values[0] = 99
    assert pickle.loads(pickle.dumps(TokenRows.windows(values, 4)))[0]["input_ids"][0] == 99


@pytest.mark.parametrize("other", [VALUES[:100], VALUES + 1])
def test_a_file_that_was_replaced_is_refused_by_a_worker(other, tmp_path):
    pickled = pickle.dumps(TokenRows.windows(mapped(tmp_path), 4))
    mapped(tmp_path, other)
    with pytest.raises(ValueError, match="has changed since it was opened"):
        pickle.loads(pickled)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_of_a_dataloader_give_the_loaders_batches(method, tmp_path):
    torch = pytest.importorskip("torch")
    rows = TokenRows.split(mapped(tmp_path), EOS)
    workers = torch.utils.data.DataLoader(
        rows, 4, collate_fn=PADDER, num_workers=1, multiprocessing_context=method
    )
    assert plain(workers) == plain(Loader(rows, PADDER, batch_size=4))


def test_torchs_own_collate_gives_int64():
    torch = pytest.importorskip("torch")
    batch = next(iter(torch.utils.data.DataLoader(TokenRows.windows(VALUES.astype("u2"), 4), 2)))
    assert batch["input_ids"].dtype == torch.int64
    assert batch["input_ids"].flatten().tolist() == VALUES[:8].tolist()


def test_a_state_for_other_tokens_is_refused():
    loader, other = (Loader(TokenRows.windows(v, 4), list, batch_size=2) for v in (VALUES, -VALUES))
    with pytest.raises(ValueError, match="other data"):
        other.load_state_dict(loader.state_dict())
