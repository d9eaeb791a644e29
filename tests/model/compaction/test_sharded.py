"""A `Trainer` on two ranks that shard the model."""

from functools import partial

import pytest

from processes import on_two_ranks
from sharded import runs_of_a_rank


def assert_alike(sharding, folder, subtests):
    for rank, runs in enumerate(on_two_ranks(partial(runs_of_a_rank, folder, sharding), folder)):
        for run, ((weights, loss, work), (our_weights, our_loss, our_work)) in runs.items():
            with subtests.test(run, rank=rank):
                assert our_weights == pytest.approx(weights, abs=1e-5)
                assert our_loss == pytest.approx(loss, rel=1e-5)
                # A split has one part, so that all ranks call each layer as often.
                is_whole = run == "no interface" or (run, rank) == ("one rank has no waste", 1)
                assert our_work == work if is_whole else our_work < work / 2


@pytest.mark.slow
def test_fsdp2(tmp_path, subtests):
    assert_alike({"fsdp": True, "fsdp_config": {"version": 2}}, tmp_path, subtests)
