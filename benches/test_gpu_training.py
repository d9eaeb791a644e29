"""A step with `compact` on a GPU, beside the speed-up that the batch's unique tokens allow."""

import statistics
import time

import pytest
import torch

from gpu_jobs import JOBS, batch_of, compact_step, decoder, plain_step
from unique import unique_tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE = "cuda"


@pytest.fixture(scope="module")
def model():
    return decoder(DEVICE)


def seconds_and_peak(step, model, batch):
    model.zero_grad()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    step(model, batch)
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("job", JOBS)
def test_a_step(job, model, tabulate):
    batch = batch_of(job)
    share = unique_tokens(batch, is_causal=True) / batch["input_ids"].numel()
    batch = {name: column.to(DEVICE) for name, column in batch.items()}
    rounds = [
        [seconds_and_peak(x, model, batch) for x in (plain_step, compact_step)] for _ in range(12)
    ]
    stock, ours = zip(*rounds, strict=True)
    # The first rounds have the check and the allocator's growth.
    plain, compact = (statistics.median(seconds for seconds, _ in one[2:]) for one in (stock, ours))
    peaks = [f"{max(peak for _, peak in one) / 1e9:.1f}" for one in (stock, ours)]
    cells = {"Unique": f"{share:.0%}", "Stock": f"{plain * 1e3:.0f} ms"}
    cells["compact"] = f"{plain / compact:.2f}×"
    cells["Of what the share allows (target 80%)"] = f"{plain / compact * share:.0%}"
    cells["Peak: stock, compact"] = f"{', '.join(peaks)} GB"
    tabulate(f"training steps on {torch.cuda.get_device_name()}", job, cells)
