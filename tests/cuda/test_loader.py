"""`Loader(device="cuda")`: the copies run beside the steps, and never spoil a batch."""

from types import SimpleNamespace

import numpy as np
import pytest

import fastcollate as fc
from fastcollate import Loader

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

PADDER = fc.DataCollatorWithPadding(SimpleNamespace(pad_token_id=0))
ROWS = [{"input_ids": [n + 1] * (1 + n * 7 % 50), "label": n / 2, "id": f"r{n}"} for n in range(96)]
# In GPU clock cycles: some milliseconds, which is long beside a copy.
STEP = 20_000_000


class Counting:
    calls = 0

    def __call__(self, rows):
        self.calls += 1
        return {"calls": torch.tensor(self.calls), "rows": torch.tensor(rows)}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("as_table", [False, True])
def test_batches_equal_those_on_the_host(as_table):
    data = pytest.importorskip("pyarrow").Table.from_pylist(ROWS) if as_table else ROWS
    moved = Loader(data, PADDER, max_tokens=256, shuffle=True, device="cuda")
    for batch, wanted in zip(
        moved, Loader(ROWS, PADDER, max_tokens=256, shuffle=True), strict=True
    ):
        assert list(batch) == list(wanted)
        assert batch.pop("id") == wanted.pop("id")
        for name, column in wanted.items():
            assert batch[name].is_cuda
            assert batch[name].dtype == column.dtype
            assert torch.equal(batch[name].cpu(), column)


@pytest.mark.parametrize("on_own_stream", [False, True])
def test_a_slow_step_still_reads_its_own_batch(on_own_stream):
    """The host runs far ahead and drops each batch, so memory freed too early would be reused."""
    rows = [{"input_ids": np.full(4096, n)} for n in range(64)]
    sums = []
    with torch.cuda.stream(torch.cuda.Stream() if on_own_stream else torch.cuda.current_stream()):
        for batch in Loader(rows, PADDER, batch_size=2, device="cuda"):
            torch.cuda._sleep(STEP)
            sums.append(batch.input_ids.sum())
    torch.cuda.synchronize()
    assert [int(total) for total in sums] == [4096 * (4 * n + 1) for n in range(32)]


def test_a_step_waits_for_a_slow_copy():
    loader = Loader(
        [{"input_ids": np.full(4096, n + 1)} for n in range(8)], PADDER, batch_size=1, device="cuda"
    )
    with torch.cuda.stream(loader._mover._stream):
        torch.cuda._sleep(10 * STEP)
    sums = [batch.input_ids.sum() for batch in loader]
    assert [int(total) for total in sums] == [4096 * (n + 1) for n in range(8)]


def test_copies_end_while_a_step_is_still_running():
    loader = Loader(ROWS, PADDER, batch_size=8, device="cuda")
    list(loader)  # Fills the allocators' caches, since a fresh allocation may wait for the device.
    torch.cuda.synchronize()
    batches = iter(loader)
    next(batches)
    torch.cuda._sleep(100 * STEP)
    step_done = torch.cuda.current_stream().record_event()
    next(batches)
    loader._mover._stream.synchronize()
    assert not step_done.query()
    torch.cuda.synchronize()


def test_the_state_is_that_of_the_last_batch_handed_out():
    collator = Counting()
    loader = Loader(range(4), collator, batch_size=1, device="cuda")
    next(iter(loader))
    assert collator.calls == 2
    resumed = Loader(range(4), Counting(), batch_size=1, device="cuda")
    resumed.load_state_dict(loader.state_dict())
    assert [(int(b["calls"]), int(b["rows"])) for b in resumed] == [(2, 1), (3, 2), (4, 3)]


def test_an_error_comes_at_its_own_step():
    batches = iter(Loader([ROWS[0], {"text": "a"}], PADDER, batch_size=1, device="cuda"))
    assert next(batches).id == ["r0"]
    with pytest.raises(ValueError, match="input_ids"):
        next(batches)


def test_a_collator_may_work_on_the_device_itself():
    def collate(rows):
        torch.cuda._sleep(STEP)
        return torch.tensor(rows, device="cuda") * 2, torch.tensor(rows)

    batches = list(Loader(range(4), collate, batch_size=2, device="cuda"))
    assert [(doubled - given).tolist() for doubled, given in batches] == [[0, 1], [2, 3]]
