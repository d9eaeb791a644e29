"""Shards, and the formats of llm.c, datatrove, fairseq, Megatron and NumPy."""

import pickle
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate import Loader, TokenRows

pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")

MEGATRON = Path(__file__).with_name("megatron")
END = 50256
DOCUMENTS = [[END, 11, 12], [END, 21], [END, 31, 32, 33]]
TOKENS = [token for document in DOCUMENTS for token in document]


def lists(rows):
    return [row["input_ids"].tolist() for row in rows]


def write_llmc(path, tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())
    return path


def write_datatrove(path, documents, dtype="<u2"):
    np.concatenate(documents).astype(dtype).tofile(path)
    np.cumsum(list(map(len, documents))).astype("<u8").tofile(f"{path}.index")
    return path


def write_fairseq(path, documents, dtype="<u2", code=8):
    lengths = np.array(list(map(len, documents)), "<i4")
    pointers = ((np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize).astype("<i8")
    header = struct.pack("<9sQBQ", b"MMIDIDX\0\0", 1, code, len(documents))
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes())
    np.concatenate(documents).astype(dtype).tofile(path)
    return path


@pytest.mark.parametrize("kind", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_llmc_shards_lose_their_headers_and_a_document_may_span_two(tmp_path, kind):
    write_llmc(tmp_path / "train_1.bin", TOKENS[4:], *kind)
    write_llmc(tmp_path / "train_0.bin", TOKENS[:4], *kind)
    tokens = TokenRows.from_files(tmp_path / "train_*.bin").values
    assert lists(TokenRows.split(tokens, bos_id=END)) == DOCUMENTS
    windows = TokenRows.windows(tokens, 4, bos_id=END)
    assert [row["seq_lengths"] for row in windows] == [[3, 1], [1, 3]]


@pytest.mark.parametrize(
    "make",
    [
        lambda values: TokenRows.windows(values, 4),
        lambda values: TokenRows.split(values, bos_id=END),
        lambda values: TokenRows(values, [0, len(values)]),
    ],
)
def test_a_header_among_the_values_gets_a_warning_whose_advice_works(tmp_path, make):
    path = write_llmc(tmp_path / "train.bin", TOKENS)
    with pytest.warns(fc.BatchWarning, match=r"header .* llm\.c.* TokenRows\.from_files"):
        make(np.memmap(path, np.uint16, "r"))
    for values in (TokenRows.from_files(path).values, np.memmap(path, np.uint16, "r", 1024)):
        assert make(values)[0]["input_ids"][:3].tolist() == DOCUMENTS[0]


def test_an_eos_that_begins_the_documents_gets_a_warning():
    with pytest.warns(fc.BatchWarning, match=f"Pass bos_id={END}"):
        TokenRows.split(TOKENS, END)
    assert lists(TokenRows.split(TOKENS[1:], END))[0] == [11, 12, END]


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_datatroves_index_keeps_the_first_document(tmp_path, dtype):
    path = write_datatrove(tmp_path / "a.ds", DOCUMENTS, dtype)
    with pytest.warns(fc.BatchWarning, match="use TokenRows.from_files"):
        TokenRows(np.memmap(path, dtype, "r"), np.fromfile(f"{path}.index", np.uint64))
    assert lists(TokenRows.from_files(path)) == DOCUMENTS


def test_datatroves_loss_mask_is_not_ignored_in_silence(tmp_path):
    path = write_datatrove(tmp_path / "a.ds", DOCUMENTS)
    Path(f"{path}.loss").write_bytes(bytes(len(TOKENS)))
    with pytest.warns(fc.BatchWarning, match="loss will cover every token"):
        TokenRows.from_files(path)


@pytest.mark.parametrize(("dtype", "code"), [("<u2", 8), ("<i4", 4), ("<u4", 9)])
def test_fairseqs_index_is_read(tmp_path, dtype, code):
    write_fairseq(tmp_path / "a.bin", DOCUMENTS, dtype, code)
    assert lists(TokenRows.from_megatron(tmp_path / "a")) == DOCUMENTS
    with pytest.raises(ValueError, match="lists no documents; leave out documents=True"):
        TokenRows.from_megatron(tmp_path / "a", documents=True)


@pytest.mark.parametrize("open_files", [TokenRows.from_megatron, TokenRows.from_files])
def test_megatrons_sentences_join_into_documents(open_files):
    rows = open_files([MEGATRON / "uint16"] * 2, documents=True)
    assert lists(rows) == [[11, 12, 13, 14], [21, 22], [31, 32, 33, 34, 35, 127]] * 2


def test_a_multimodal_megatron_file_is_refused(tmp_path):
    (tmp_path / "a.bin").write_bytes((MEGATRON / "int32.bin").read_bytes())
    (tmp_path / "a.idx").write_bytes((MEGATRON / "int32.idx").read_bytes()[:-2] + b"\1\0")
    with pytest.raises(ValueError, match="multimodal, which is not supported: sequence 4"):
        TokenRows.from_megatron(tmp_path / "a")


def test_numpy_files_of_one_or_two_axes_are_read(tmp_path):
    np.save(tmp_path / "flat.npy", np.array(TOKENS, ">i4"))
    np.save(tmp_path / "lines.npy", np.reshape(TOKENS, (3, 3)))
    assert lists(TokenRows.from_files([tmp_path / "flat.npy"] * 2)) == [TOKENS] * 2
    assert (
        lists(TokenRows.from_files(tmp_path / "lines.npy")) == np.reshape(TOKENS, (3, 3)).tolist()
    )


@pytest.mark.parametrize(
    "write", [lambda path, _: write_llmc(path, TOKENS), write_datatrove, write_fairseq]
)
def test_a_file_that_is_cut_short_is_refused(tmp_path, write):
    path = write(tmp_path / ("a.ds" if write is write_datatrove else "a.bin"), DOCUMENTS)
    whole = path.read_bytes()
    for size in range(4, len(whole), 3):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut short"):
            TokenRows.from_files(path)


@pytest.mark.parametrize(
    ("content", "dtype", "message"),
    [
        (b"\1\0\2\0", None, "pass their dtype"),
        (b"\1\0\2", np.uint16, "cut short or is not uint16"),
        (b"\1\0\2\0", float, "dtype must be one of NumPy's integers"),
        (b"\x1f\x8b\x08\0", np.uint16, "compressed"),
        (b"version https://git-lfs.\n", np.uint8, "Git LFS pointer"),
        (struct.pack("<256i", 20240522, *[1] * 255), None, "evaluation files"),
        (struct.pack("<256i", 20240520, 2, *[0] * 254), None, "has version 2"),
        (struct.pack("<257i", 20240520, 1, 2, *[0] * 254), np.int32, "leave dtype out"),
    ],
    ids=range(8),
)
def test_what_holds_no_tokens_of_a_known_dtype_is_refused(tmp_path, content, dtype, message):
    (tmp_path / "a.bin").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        TokenRows.from_files(tmp_path / "a.bin", dtype)


def test_paths_that_name_no_files_in_an_order_are_refused(tmp_path):
    for paths, message in [([], "empty"), ({"a"}, "sorted"), (tmp_path, "pass a pattern")]:
        with pytest.raises(ValueError, match=message):
            TokenRows.from_files(paths)
    with pytest.raises(FileNotFoundError):
        TokenRows.from_files(tmp_path / "*.bin")
    assert lists(TokenRows.from_files(write_llmc(tmp_path / "[a]*.bin", [7]))) == [[7]]


def test_shards_of_two_dtypes_are_refused():
    with pytest.raises(ValueError, match=r"values\[1\] has the dtype int32.* join those with mix"):
        TokenRows.windows([np.ones(4, np.uint16), np.ones(4, np.int32)], 2)


@given(
    st.lists(st.lists(st.integers(0, 3), max_size=9), min_size=1, max_size=5),
    st.integers(1, 7),
    st.sampled_from(["eos_id", "bos_id"]),
    st.sampled_from(["u1", "u2", "i4", "i8", ">u2"]),
)
def test_shards_give_the_batches_of_their_concatenation(shards, length, marker, dtype):
    arrays = [np.array(shard, dtype) for shard in [[1] * 7, *shards, [0]]]
    collator = fc.DataCollatorWithFlattening(return_tensors="np")

    def batches(values):
        made = (
            TokenRows.windows(values, length, **{marker: 0}),
            TokenRows.split(values, **{marker: 0}),
        )
        views = [view for rows in made for view in (rows, rows[1:], rows.chunked(3), list(rows))]
        loaders = (
            Loader(view, collator, batch_size=3, shuffle=True) for view in views if len(view)
        )
        return [(one.input_ids.tolist(), one.position_ids.tolist()) for x in loaders for one in x]

    assert batches(arrays) == batches(np.concatenate(arrays))


def test_the_values_of_shards_index_as_an_array_does():
    whole = np.arange(12)
    values = TokenRows.windows(np.split(whole, [5, 5, 7]), 2).values
    for index in (3, -1, np.s_[4:9], np.s_[::-3], [11, 0, 6], whole % 2 == 0):
        np.testing.assert_array_equal(values[index], whole[index])
    assert (len(values), np.max(values), values.tolist()) == (12, 11, whole.tolist())


def test_shards_are_pickled_by_name_and_a_changed_one_is_noticed(tmp_path):
    paths = [write_llmc(tmp_path / f"{at}.bin", [at] * 5000) for at in range(3)]
    pickled = pickle.dumps(TokenRows.windows(TokenRows.from_files(paths).values, 4000))
    assert len(pickled) < 2000
    assert pickle.loads(pickled)[1]["input_ids"].tolist() == [0] * 1000 + [1] * 3000
    write_llmc(paths[1], [9] * 5000)
    with pytest.raises(ValueError, match=r"1\.bin has changed"):
        pickle.loads(pickled)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit")
def test_more_shards_than_the_limit_on_open_files_are_read(tmp_path):
    for at in range(200):
        write_fairseq(tmp_path / f"{at:03}.bin", [[at, at], [at]])
    script = """
import pickle, resource, sys, fastcollate
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
rows = pickle.loads(pickle.dumps(fastcollate.TokenRows.from_files(sys.argv[1])))
assert [row["input_ids"][0] for row in rows] == sorted([*range(200)] * 2)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "*.bin"], check=True)
