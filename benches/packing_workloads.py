"""Data for the packing benchmarks. As a script, prints the peak memory of one call, in bytes."""

import importlib
import re
import sys
import threading
import warnings
from pathlib import Path

import numpy as np

CAPACITY = 2048


def draw_lengths(name, rows):
    rng = np.random.default_rng(0)
    if name == "uniform":
        return rng.integers(300, 1101, rows)
    median = {"log-normal": 330, "short": 6}[name]
    return rng.lognormal(np.log(median), 0.8, rows).astype(np.int64) + 1


def tokenized(rows, directory=None, name="log-normal"):
    """The columns that `SFTTrainer` packs, typed and chunked as `Dataset.map` leaves them."""
    import datasets
    import pyarrow as pa

    def batches():
        all_lengths = draw_lengths(name, rows)
        for first in range(0, rows, 1000):
            lengths = all_lengths[first : first + 1000]
            offsets = np.append(0, np.cumsum(lengths))
            numbers = first + np.arange(len(lengths))
            ids = np.arange(offsets[-1]) - np.repeat(offsets[:-1] - numbers, lengths)
            columns = [pa.ListArray.from_arrays(offsets, v) for v in (ids.astype(np.int32), ids)]
            yield pa.record_batch(columns, schema)

    datasets.disable_progress_bars()
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int64())})
    if directory is None:
        return datasets.Dataset(pa.Table.from_batches(batches()), fingerprint=f"{name}-{rows}")
    path = Path(directory, "rows.arrow")
    if not path.exists():
        with pa.ipc.new_stream(str(path), schema) as writer:
            for batch in batches():
                writer.write_batch(batch)
    return datasets.Dataset.from_file(str(path))


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of_all_memory(call):
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmHWM")
    call()
    return status("VmHWM") - before


def peak_without_mapped_files(call):
    """The kernel keeps no high-water mark for this, so it is sampled every millisecond."""
    samples, done = [status("RssAnon")], threading.Event()

    def sample():
        while not done.wait(0.001):
            samples.append(status("RssAnon"))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        call()
    finally:
        done.set()
        thread.join()
    return max(samples) - samples[0]


def peak_memory(work, rows, directory=None):
    if work == "plan":
        from fastcollate import plan_packing

        lengths = np.minimum(draw_lengths("log-normal", int(rows)), CAPACITY)
        return peak_of_all_memory(lambda: plan_packing(lengths, CAPACITY))
    pack_dataset = importlib.import_module(work).pack_dataset
    dataset = tokenized(int(rows), directory)
    peak = peak_without_mapped_files if directory else peak_of_all_memory
    return peak(lambda: pack_dataset(dataset, CAPACITY))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(peak_memory(*sys.argv[1:]))
