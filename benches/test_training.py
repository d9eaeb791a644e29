"""The wall clock of real jobs with `compact`, beside stock and transformers' `batch_rebalance`."""

import json
import os
import subprocess
import sys

import pytest

import client_jobs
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


# A speed-up, or else 85% of the one that the unique share allows.
CLIENT_TARGETS = {"scoring": 2.5, "grpo": 3.0}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("job", client_jobs.JOBS)
def test_a_client(job, tabulate):
    gsm8k.skip_if_missing()
    found = measured(client_jobs, job)
    stock, ours = found["seconds"]
    cells = {"Unique": f"{found['unique']:.0%}"} if "unique" in found else {}
    cells |= {"Stock": f"{stock:.3g} s", "compact": f"{stock / ours:.2f}×"}
    target = CLIENT_TARGETS.get(job) or 0.85 / found["unique"]
    cells["Target"] = f"{target:.2f}×: {'met' if stock / ours >= target else 'MISSED'}"
    if "difference" in found:
        assert found["difference"] < 1e-4
        cells["Scores differ by"] = f"{found['difference']:.0e}"
    if "whole" in found:
        cells["With generation"] = f"{found['whole'][0] / found['whole'][1]:.2f}×"
    tabulate("scoring, GRPO and retrieval on cpu", job, cells)
