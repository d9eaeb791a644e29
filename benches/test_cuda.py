"""Host to GPU. Runs from an installed wheel, with no download."""

from types import SimpleNamespace

import pytest
import torch
from transformers import BatchEncoding

import fastcollate
import workloads

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

COUNT = 200
THEIRS = "transformers, tensor by tensor"


@pytest.mark.parametrize("size", ["short", "medium"])
@pytest.mark.parametrize("start", ["pinned", "pageable", "pin, then move"])
def test_transfer(race, size, start):
    """Each call moves many batches and then waits for the GPU, so all their copies are counted."""
    batch = fastcollate.DataCollatorWithPadding(SimpleNamespace(pad_token_id=0))(
        workloads.rows(size)
    )

    def pin_each(batch):
        return BatchEncoding({name: column.pin_memory() for name, column in batch.items()})

    def mover(source, pin):
        if start == "pinned":
            source = pin(source)
        # `to` changes a batch in place, so its contents are put back each time, on both sides.
        columns, attributes = dict(source), dict(vars(source))

        def move():
            for _ in range(COUNT):
                if start == "pin, then move":
                    moved = pin(source).to("cuda", non_blocking=True)
                else:
                    vars(source).update(attributes)
                    if isinstance(source, dict):
                        source.update(columns)
                    moved = source.to("cuda", non_blocking=True)
            torch.cuda.synchronize()
            return moved

        return move

    calls = {
        "fastcollate": mover(batch.copy(), fastcollate.Batch.pin_memory),
        THEIRS: mover(BatchEncoding(dict(batch)), pin_each),
    }
    for call in calls.values():
        moved = call()
        assert all(moved[name].is_cuda and moved[name].cpu().equal(batch[name]) for name in batch)
    race(f"to the GPU, {size}, {start}", calls, {THEIRS: 2} if size == "short" else {}, per=COUNT)
