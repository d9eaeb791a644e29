"""Counts what a GPU would be asked to do, on fake tensors. That gives no time and no value."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fastcollate.model import tensors
from fastcollate.model.compaction import choice, kernel_check, kernels
from fastcollate.model.compaction.checking import Verdict
from fastcollate.model.compaction.sharing import Sharing
from gpu_jobs import JOBS, batch_of, compact_step, decoder, plain_step


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        # A fake tensor is asked for its device through an operator, and a real one is not.
        if operator.namespace != "prim":
            self.calls.append(operator)
        return operator(*args, **kwargs or {})


def fused_attention(query, key, value, attn_mask=None, is_causal=False, **_):
    """What CUDA runs. On the meta device SDPA is many small calls, which would flatter us."""
    if attn_mask is None:
        return torch.ops.aten._scaled_dot_product_flash_attention(
            query, key, value, 0.0, is_causal
        )[0]
    bias = torch.where(attn_mask, 0.0, float("-inf")).to(query).expand(*query.shape[:3], -1)
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]


@pytest.mark.parametrize("job", JOBS)
def test_operator_calls_and_reads(job, monkeypatch, tabulate):
    """Any read from the device but the one that is answered here would raise."""
    batch, reads = batch_of(job), []
    values = np.concatenate([column.numpy().ravel() for column in batch.values()])
    monkeypatch.setattr(tensors, "to_host", lambda tensor: reads.append(tensor.shape) or values)
    # The checks need values, and run once.
    verdict = Verdict(sharing=Sharing.ANY_COLUMNS, shift=1)
    monkeypatch.setattr(choice.Chooser, "_once", lambda *_: verdict)
    monkeypatch.setattr(kernel_check, "passes", lambda *_: True)
    monkeypatch.setattr(kernels, "has_varlen", lambda _: True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fused_attention)
    model, counted = decoder("meta"), []
    with FakeTensorMode(allow_non_fake_inputs=True):
        fake = {name: torch.empty_like(column, device="meta") for name, column in batch.items()}
        for step in (plain_step, compact_step):
            model.zero_grad()
            with Operators() as operators:
                step(model, fake)
            counted.append(operators.calls)
    assert reads == [values.shape]
    plain, ours = counted
    cells = {"Stock": f"{len(plain):,}", "compact (target 1.15×)": f"{len(ours) / len(plain):.2f}×"}
    cells["Variable-length calls"] = str(sum(one.name().endswith("::_varlen_attn") for one in ours))
    cells["Reads"] = str(len(reads))
    tabulate("operator calls in a forward and backward pass", job, cells)
