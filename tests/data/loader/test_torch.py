"""The loader with torch: devices, DataLoader, and DistributedDataParallel on gloo."""

import json
import os
import subprocess
import sys
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

import fastcollate as fc
from fastcollate import Loader

torch = pytest.importorskip("torch")

ROWS = [{"input_ids": [n + 1] * (1 + n * 7 % 11), "id": f"r{n}"} for n in range(30)]
PADDER = fc.DataCollatorWithPadding(SimpleNamespace(pad_token_id=0))


def test_tensors_go_to_the_device_and_strings_stay():
    batches = list(Loader(ROWS, PADDER, batch_size=20, device="meta"))
    assert [batch.input_ids.device.type for batch in batches] == ["meta", "meta"]
    assert batches[1].id == [row["id"] for row in ROWS[20:]]


def test_the_datas_own_rows_stay_where_they_are():
    rows = [{"x": torch.ones(1)}, fc.Batch(x=torch.ones(1))]
    batches = list(Loader(rows, lambda rows: rows[0], batch_size=1, device="meta"))
    assert [one["x"].device.type for one in rows + batches] == ["cpu", "cpu", "meta", "meta"]


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda ids: ids, lambda batch: batch),
        (lambda ids: (ids, "text"), lambda batch: batch[0]),
        (lambda ids: {"pair": {"ids": ids}}, lambda batch: batch["pair"]["ids"]),
    ],
)
def test_batches_of_other_collators_are_moved_too(wrap, unwrap):
    (batch,) = Loader(range(3), lambda rows: wrap(torch.tensor(rows)), batch_size=3, device="meta")
    assert type(batch) is type(wrap(torch.zeros(1)))
    assert unwrap(batch).device.type == "meta"


@pytest.mark.parametrize(
    ("collator", "device", "message"),
    [
        (PADDER, "gpu", "torch does not know"),
        (PADDER, "cuda:99", "CUDA devices"),
        (lambda rows: PADDER(rows, "np"), "cpu", "NumPy arrays"),
        (lambda rows: make_dataclass("Own", ["ids"])(torch.ones(1)), "meta", "Own can't be moved"),
    ],
)
def test_a_device_that_cannot_be_used_is_refused(collator, device, message):
    with pytest.raises(ValueError, match=message):
        list(Loader(ROWS, collator, batch_size=4, device=device))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataloader_gets_the_same_batches_in_every_epoch(workers):
    ours, planner = (Loader(ROWS, PADDER, max_tokens=24, shuffle=True) for _ in range(2))
    theirs = torch.utils.data.DataLoader(
        ROWS, batch_sampler=planner.batch_sampler, collate_fn=PADDER, num_workers=workers
    )
    assert len(theirs) == len(ours)
    for _ in range(2):
        assert [batch.id for batch in theirs] == [batch.id for batch in ours]


@pytest.mark.slow
def test_two_ranks_that_stop_and_resume_end_with_the_same_weights(tmp_path):
    def result(phase, rank):
        return json.loads((tmp_path / f"{phase}-{rank}.json").read_text())

    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, Path(__file__).with_name("ddp_run.py"), tmp_path]
    subprocess.run(command, env=os.environ | loopback | {"OMP_NUM_THREADS": "1"}, check=True)
    for rank in (0, 1):
        unbroken, stopped, resumed = (result(p, rank) for p in ("unbroken", "stopped", "resumed"))
        assert resumed["weights"] == unbroken["weights"] != stopped["weights"]
        assert stopped["seen"] + resumed["seen"] == unbroken["seen"]
    seen = result("unbroken", 0)["seen"] + result("unbroken", 1)["seen"]
    assert sorted(seen) == [[epoch, row] for epoch in range(3) for row in range(61)]
