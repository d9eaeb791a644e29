"""`describe` on a million rows, and `show` on a huge batch."""

import time

import datasets
import numpy as np
import pyarrow as pa
import pytest

import fastcollate
import workloads
from memory import STATUS, in_new_process, with_peak

ROWS = 1_000_000
COLLATORS = {
    "causal LM": lambda bert: fastcollate.DataCollatorForLanguageModeling(bert, mlm=False),
    "masked LM": fastcollate.DataCollatorForLanguageModeling,
    "padding, truncated": lambda bert: fastcollate.DataCollatorWithPadding(
        bert, max_length=256, truncation=True
    ),
    "flattening": lambda _: fastcollate.DataCollatorWithFlattening(),
}


def write_rows(path, mean):
    rng = np.random.default_rng(0)
    ids = rng.integers(1000, 30_000, 2000 * mean, np.int32)
    with pa.ipc.new_stream(path, pa.schema({"input_ids": pa.list_(pa.int32())})) as writer:
        for _ in range(ROWS // 1000):
            offsets = np.cumsum([0, *rng.integers(mean // 3, mean * 5 // 3 + 1, 1000)])
            column = pa.ListArray.from_arrays(offsets, ids[: offsets[-1]])
            writer.write(pa.record_batch({"input_ids": column}))


@pytest.fixture(scope="module", params=[30, 300])
def rows_on_disk(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.arrow"
    write_rows(path, request.param)
    yield str(path), request.param
    path.unlink()


def described(path, name, batch_size):
    data, collator = datasets.Dataset.from_file(path), COLLATORS[name](workloads.tokenizer())
    datasets.disable_progress_bars()
    start = time.perf_counter()
    found, peak = with_peak(lambda: fastcollate.describe(data, collator, batch_size))
    assert (found.rows, found.bad) == (ROWS, 0)
    return time.perf_counter() - start, peak


@pytest.mark.skipif(not STATUS.exists(), reason="reads Linux's account of memory")
@pytest.mark.parametrize("name", COLLATORS)
@pytest.mark.parametrize("batch_size", [8, 64])
def test_describing_a_million_rows(tabulate, rows_on_disk, name, batch_size):
    path, mean = rows_on_disk
    if mean < 300 and (name, batch_size) != ("causal LM", 64):
        pytest.skip("short rows only show that the memory stays the same")
    seconds, peak = in_new_process(described, path, name, batch_size)
    cells = {f"batches of {batch_size}": f"{seconds:.1f} s, {peak / 1e6:.0f} MB"}
    tabulate("describe, 1M Arrow rows", f"{name}, {mean} tokens a row", cells)


@pytest.mark.parametrize("shape", [(1024, 8192), (1, 2**22)])
def test_showing_a_huge_batch(tabulate, shape):
    ids = np.random.default_rng(0).integers(1000, 30_000, shape)
    batch = fastcollate.DataCollatorForLanguageModeling(workloads.tokenizer())(ids)
    start = time.perf_counter()
    assert "tokens not shown" in str(fastcollate.show(batch, workloads.tokenizer()))
    tabulate("show, masked LM", f"{shape}", {"Time": f"{time.perf_counter() - start:.2f} s"})
