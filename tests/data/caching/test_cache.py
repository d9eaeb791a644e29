"""Keys, damaged files, and processes that build at once."""

import enum
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from fastcollate import cached
from fastcollate.data.caching import cache_format
from fastcollate.data.caching.keys import name_of

ROWS = [{"input_ids": [7, 8], "id": "a"}, {"input_ids": [9], "id": "b"}]


def unexpected():
    pytest.fail("built again")


def test_keys_that_differ_have_their_own_results(tmp_path):
    keys = [1, 1.0, True, "1", b"1", [1], [[1]], {1}, {1: 1}, {"1": 1}, None, ["a,b"], ["a", "b"]]
    for number, key in enumerate(keys):
        assert list(cached(tmp_path, lambda number=number: [number], key)) == [number]


def test_keys_that_mean_the_same_share_a_result(tmp_path):
    cached(tmp_path, lambda: ROWS, {"a": [1, "x"], "b": {2, 3}})
    assert list(cached(tmp_path, unexpected, {"b": {3, 2}, "a": (np.int8(1), Path("x"))})) == ROWS


def test_a_changed_tokenizer_builds_again(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))

    def ids():
        return cached(tmp_path, lambda: [tokenizer.encode("new").ids], [tokenizer, 128])[0]

    assert ids() == [0]
    tokenizer.add_tokens(["new"])
    assert ids() == [1]


def test_a_key_that_cannot_be_followed_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"key\['clean'\]\[0\] is a function"):
        cached(tmp_path, unexpected, {"clean": [unexpected]})
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="contain itself"):
        cached(tmp_path, unexpected, endless)


def test_text_never_acts_as_a_path_or_a_pattern(tmp_path):
    directory = tmp_path / "a [b]* %s é"
    assert list(cached(directory, lambda: ROWS, "../../up\0" * 100)) == ROWS
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {directory}


def test_a_file_cut_or_changed_anywhere_is_built_again(tmp_path):
    cached(tmp_path, lambda: ROWS, 0)
    (path,) = tmp_path.glob("*.arrow")
    whole = path.read_bytes()
    places = [*range(0, len(whole), 37), *range(len(whole) - 25, len(whole), 4)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in [*(whole[:at] for at in places), *flipped, whole + b"\0"]:
        path.write_bytes(damaged)
        with pytest.warns(UserWarning, match="damaged"):
            assert list(cached(tmp_path, lambda: ROWS, 0)) == ROWS
        assert path.read_bytes() == whole


def test_a_failed_build_leaves_nothing_and_frees_the_lock(tmp_path):
    with pytest.raises(ZeroDivisionError):
        cached(tmp_path, lambda: ({"x": 1 / n} for n in (1, 0)), 0)
    assert list(cached(tmp_path, lambda: ROWS, 0)) == ROWS


def test_a_build_may_use_other_keys_but_not_its_own(tmp_path):
    assert list(cached(tmp_path, lambda: cached(tmp_path, lambda: ROWS, 1), 2)) == ROWS
    with pytest.raises(ValueError, match="its own key"):
        cached(tmp_path, lambda: cached(tmp_path, lambda: ROWS, 3), 3)


@pytest.mark.slow
def test_a_process_killed_while_writing_is_cleaned_up_after(tmp_path):
    script = """
import os, sys, fastcollate, pyarrow as pa
def batches():
    yield pa.record_batch({"x": range(100_000)})
    os._exit(9)
reader = pa.RecordBatchReader.from_batches(pa.schema({"x": pa.int64()}), batches())
fastcollate.cached(sys.argv[1], lambda: reader, 0)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    assert len(list(tmp_path.glob("*.partial"))) == 1
    assert list(cached(tmp_path, lambda: ROWS, 0)) == ROWS
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.slow
def test_one_process_builds_while_the_others_wait(tmp_path):
    script = """
import os, pathlib, sys, time, fastcollate, filelock, pyarrow
directory = pathlib.Path(sys.argv[1])
def build():
    (directory / f"{os.getpid()}.built").touch()
    while len(list(directory.glob("*.ready"))) < 3:
        time.sleep(0.01)
    time.sleep(0.3)
    return [os.getpid()]
(directory / f"{os.getpid()}.ready").touch()
print(fastcollate.cached(directory, build, 0)[0])
"""
    command = [sys.executable, "-c", script, tmp_path]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    try:
        answers = [process.communicate(timeout=120)[0].strip() for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert answers == [path.stem for path in tmp_path.glob("*.built")] * 3


def test_a_later_version_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(cache_format, "VERSION", 2)
        cached(tmp_path, lambda: ROWS, 0)
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        cached(tmp_path, unexpected, 0)


def test_a_file_of_version_1_is_still_found_and_read(tmp_path):
    shutil.copytree(Path(__file__).with_name("version-1"), tmp_path, dirs_exist_ok=True)
    (row,) = cached(tmp_path, unexpected, {"name": "é", "sizes": [1, 0.5, None, True, b"x", {2}]})
    assert row.pop("array").tolist() == [[1, 2]]
    assert row == {"input_ids": [7, 300], "spans": [(0, 1)], "words": {3: "a"}, "meta": {"y": None}}


def test_an_enum_is_not_its_value_and_surrogates_are_not_their_character(tmp_path):
    color, size = enum.Enum("Color", "RED"), enum.Enum("Size", "SMALL")
    keys = [1, color.RED, size.SMALL, enum.Enum("Color", "BLUE").BLUE, "😀", "\ud83d\ude00"]
    for number, key in enumerate(keys):
        assert list(cached(tmp_path, lambda number=number: [number], key)) == [number]
    assert list(cached(tmp_path, unexpected, color.RED)) == [1]
    assert list(cached(tmp_path, unexpected, enum.IntEnum("Level", "LOW").LOW)) == [0]


scalars = st.sampled_from([None, 0, 1, 1.5, "", "1", "a", '"', ",", ":", "[]", "null", b"", b"a"])
keys = st.recursive(
    scalars,
    lambda parts: st.lists(parts) | st.frozensets(scalars) | st.dictionaries(scalars, parts),
    max_leaves=4,
)


@pytest.mark.slow
@given(st.lists(keys, min_size=8))
def test_unequal_keys_never_share_a_name(some):
    named = {}
    for key in some:
        assert named.setdefault(name_of(key), key) == key
