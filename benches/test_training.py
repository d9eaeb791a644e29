"""A `Trainer`'s wall clock with `compact`, beside transformers' own way to cut padding."""

import json
import os
import subprocess
import sys

import pytest

import gsm8k
import training_jobs
from training_jobs import CONTENDERS, JOBS

# With these, malloc keeps its memory. Else page faults slow the padded run's larger tensors more.
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**34),
    "MALLOC_ARENA_MAX": "1",
}


def measured(script, *arguments):
    command = [sys.executable, script.__file__, *arguments]
    output = subprocess.check_output(command, env=os.environ | KEEP_MEMORY, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("job", JOBS)
def test_a_step(job, tabulate):
    if job.startswith("GSM8K"):
        gsm8k.skip_if_missing()
    # The sampler finds no lengths in preference pairs, and nothing to sort in rows of one length.
    contenders = CONTENDERS[:2] if JOBS[job].kind == "DPO" or job == "no waste" else CONTENDERS
    found = measured(training_jobs, job, *contenders)
    stock, ours = found["stock"], found["compact"]
    gains = {name: stock["seconds"] / found[name]["seconds"] for name in contenders[1:]}
    cells = {"Real": f"{found['real']:.0%}", "Unique": f"{found['unique']:.0%}"}
    cells["Stock"] = f"{stock['seconds']:.3g} s"
    cells |= {name: f"{gain:.2f}×" for name, gain in gains.items()}
    cells["Work"] = f"{ours['work'] / stock['work'] / found['first unique']:.3f}"
    cells["Check"] = f"{ours['check']:.1f} s"
    cells["Peak: stock, compact"] = f"{stock['peak'] / 1e9:.2f}, {ours['peak'] / 1e9:.2f} GB"
    if target := JOBS[job].target:
        cells["Target"] = f"{target}×: {'met' if gains['compact'] >= target else 'MISSED'}"
    tabulate("training steps on cpu", job, cells)
