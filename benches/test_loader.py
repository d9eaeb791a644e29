"""An epoch through `Loader` beside one through `DataLoader`, and the cost of many rows."""

import time
from collections import deque
from functools import partial

import datasets
import numpy as np
import pyarrow as pa
import pytest
import transformers
from torch.utils.data import DataLoader

import fastcollate
import workloads
from memory import STATUS, in_new_process, with_peak

THEIRS = "DataLoader, transformers"


def test_a_shuffled_epoch(race, tmp_path):
    """200 medium batches from a memory-mapped dataset, planning included, without workers."""
    size, steps = workloads.SIZES["medium"][0], 200
    datasets.Dataset.from_list(workloads.rows("medium", size * steps)).save_to_disk(tmp_path)
    data = datasets.load_from_disk(tmp_path)
    ours = fastcollate.DataCollatorWithPadding(workloads.tokenizer())
    theirs = transformers.DataCollatorWithPadding(workloads.tokenizer())
    loader, twin = (fastcollate.Loader(data, ours, batch_size=size, shuffle=True) for _ in "ab")

    reference = DataLoader(data, batch_sampler=twin.batch_sampler, collate_fn=theirs)
    for batch, expected in zip(loader, reference, strict=True):
        assert list(batch) == list(expected)
        assert all(batch[name].equal(expected[name]) for name in expected)

    loaders = {
        "fastcollate": loader,
        THEIRS: DataLoader(data, size, shuffle=True, collate_fn=theirs),
        "DataLoader, our collator": DataLoader(data, size, shuffle=True, collate_fn=ours),
    }
    epochs = {name: partial(deque, one, maxlen=0) for name, one in loaders.items()}
    race("a shuffled epoch through Loader, medium", epochs, {THEIRS: 100}, per=steps, rounds=3)


def write_short_rows(path, count):
    """Log-normal lengths of 18 tokens on average, in chunks of 1,000 rows as `datasets` writes."""
    rng = np.random.default_rng(0)
    with pa.ipc.new_stream(path, pa.schema({"input_ids": pa.list_(pa.int32())})) as writer:
        for _ in range(count // 1000):
            offsets = np.cumsum([0, *rng.lognormal(2.6, 0.8, 1000).clip(1, 512).astype(int)])
            ids = pa.ListArray.from_arrays(offsets, np.full(offsets[-1], 7, np.int32))
            writer.write(pa.record_batch({"input_ids": ids}))


def start_up(path, limit):
    """Seconds from a dataset to its first batch, and peak bytes."""
    data = datasets.Dataset.from_file(path)
    collator = fastcollate.DataCollatorWithPadding(workloads.tokenizer())
    if "pack" in limit:
        collator = fastcollate.DataCollatorWithFlattening()

    def begin():
        loader = fastcollate.Loader(data, collator, shuffle=True, **limit)
        return loader, next(iter(loader))

    start = time.perf_counter()
    (loader, batch), peak = with_peak(begin)
    seconds = time.perf_counter() - start

    assert 0 < batch.input_ids.numel() <= limit.get("pack", 64 * 512)
    seen = np.zeros(len(data), np.int8)
    for rows in loader.batch_sampler:
        seen[rows] += 1
    assert (seen == 1).all()
    return seconds, peak


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's account of memory")
@pytest.mark.parametrize("count", [1_000_000, 10_000_000])
def test_time_and_memory_to_the_first_batch(count, tmp_path, capsys):
    path = tmp_path / "rows.arrow"
    write_short_rows(str(path), count)
    workloads.tokenizer()
    lines = [f"\nLoader over {count:,} rows, a file of {path.stat().st_size / 1e6:,.0f} MB"]
    for limit in ({"batch_size": 64}, {"max_tokens": 16_384}, {"pack": 2048}):
        seconds, peak = in_new_process(start_up, str(path), limit)
        lines.append(
            f"    {limit!s:24} first batch after {seconds:6.3f} s, "
            f"peak {peak / 1e6:5,.0f} MB beside the file, {peak / count:3.0f} bytes a row"
        )
    path.unlink()
    with capsys.disabled():
        print("\n".join(lines))
