"""What rows of a megabyte each cost `cached`, and a stream's `state_dict`."""

import time
from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import pytest

import fastcollate
from memory import STATUS, in_new_process, with_peak

ROWS, FRAMES = 2000, (80, 3000)


def whisper_rows(count=ROWS, shape=FRAMES):
    for n in range(count):
        yield {"input_features": np.full(shape, n, np.float32), "labels": [n] * 20}


def write_dataset(path):
    """In chunks of 50 rows, so that writing it takes little memory."""
    frames = pa.list_(pa.list_(pa.float32()))
    schema = pa.schema({"input_features": frames, "labels": pa.list_(pa.int32())})
    with pa.ipc.new_stream(path, schema) as writer:
        for first in range(0, ROWS, 50):
            numbers = np.arange(first, first + 50)
            cells = np.repeat(numbers.astype(np.float32), np.prod(FRAMES))
            for size in FRAMES[::-1]:
                cells = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, size), cells)
            writer.write(pa.record_batch([cells, [[n] * 20 for n in numbers]], schema=schema))


def cache(kind, folder):
    """Seconds and peak bytes."""
    if kind == "generated rows":
        build = whisper_rows
    else:
        data = datasets.Dataset.from_file(str(folder / "rows.arrow"))
        data = data.shuffle(seed=0, keep_in_memory=True) if "shuffled" in kind else data
        build = partial(data.with_format, "numpy")
    start = time.perf_counter()
    stored, peak = with_peak(partial(fastcollate.cached, folder / "cache", build, kind))
    seconds = time.perf_counter() - start
    assert len(stored) == ROWS
    assert (stored[-1]["input_features"] == stored[-1]["labels"][0]).all()
    return seconds, peak


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's account of memory")
@pytest.mark.parametrize("kind", ["a dataset", "a shuffled dataset", "generated rows"])
def test_memory_to_cache_whisper_rows(kind, tmp_path, capsys):
    try:
        if "dataset" in kind:
            in_new_process(write_dataset, str(tmp_path / "rows.arrow"))
        seconds, peak = in_new_process(cache, kind, tmp_path)
    finally:
        for path in tmp_path.rglob("*.arrow"):
            path.unlink()
    with capsys.disabled():
        print(f"\ncached, {ROWS:,} Whisper rows, {kind}: {seconds:.1f} s, peak {peak / 1e6:.0f} MB")


@pytest.mark.parametrize("shape", [FRAMES, (1, *FRAMES), (480_000,)], ids=str)
def test_the_first_state_dict_in_a_window_of_a_stream(shape, capsys):
    loader, seconds = fastcollate.Loader(whisper_rows(192, shape), len, batch_size=8), []
    for step, _ in enumerate(loader):
        # Later states in a window reuse its digest.
        if step % 8 == 0:
            start = time.process_time()
            assert loader.state_dict()["stream"]["window"] == step // 8
            seconds.append(time.process_time() - start)
    with capsys.disabled():
        print(f"\nstate_dict of a stream, 64 rows of {shape}: {min(seconds) * 1e3:.1f} ms")
