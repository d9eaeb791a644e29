"""A `Trainer`'s wall clock with `compact`, beside transformers' own ways to cut padding."""

import json
import os
import subprocess
import sys

import pytest
import torch

import training_jobs
from training_jobs import CONTENDERS, JOBS

# With these, malloc keeps its memory. Else page faults slow the padded run's larger tensors more.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def measured(*arguments):
    command = [sys.executable, training_jobs.__file__, *arguments]
    output = subprocess.check_output(command, env=os.environ | KEEP_MEMORY, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_a_step(device, job, tabulate):
    # The samplers find no lengths in preference pairs, and nothing to sort in rows of one length.
    contenders = CONTENDERS[:2] if job in ("preference", "no waste") else CONTENDERS
    found = measured(job, device, *contenders)
    stock, ours = found["stock"], found["compact"]
    gains = {name: stock["seconds"] / found[name]["seconds"] for name in contenders[1:]}
    cells = {"Padding": f"{found['padding']:.0%}", "Stock": f"{stock['seconds']:.3g} s"}
    cells |= {name: f"{gain:.2f}×" for name, gain in gains.items()}
    cells["Check"] = f"{ours['check']:.1f} s"
    cells["Peak: stock, compact"] = f"{stock['peak'] / 1e9:.1f}, {ours['peak'] / 1e9:.1f} GB"
    if device == "cpu" and (target := JOBS[job].target):
        cells["Target"] = f"{target}×: {'met' if gains['compact'] >= target else 'MISSED'}"
    tabulate(f"training steps on {device}", job, cells)
