import os
import subprocess
import sys

import pytest

import fastcollate as fc
from tiny import TOKENIZER

jax = pytest.importorskip("jax")


@pytest.mark.parametrize("framework", ["jax", "np"])
def test_buckets_bound_the_traces_of_a_jitted_step(framework):
    def traces(**options):
        seen = []

        @jax.jit
        def step(batch):
            seen.append(batch["input_ids"].shape[1])
            return (batch.input_ids * batch.attention_mask).sum()

        collator = fc.DataCollatorWithPadding(TOKENIZER, return_tensors=framework, **options)
        assert [int(step(collator([[2] * n]))) for n in range(1, 13)] == list(range(2, 26, 2))
        return seen

    assert traces() == list(range(1, 13))
    assert traces(pad_to_buckets=(4, 16)) == [4, 16]


def test_a_batch_goes_to_the_default_device():
    code = (
        "import jax, fastcollate\n"
        "with jax.default_device(jax.devices()[1]):\n"
        "    print(fastcollate.default_data_collator([{'x': 1}], 'jax')['x'].device.id)"
    )
    two_devices = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | two_devices)
        == b"1\n"
    )
