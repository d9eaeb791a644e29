"""A state that is loaded with another number of ranks."""

import json
import os
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate import Loader
from released import loaders as released
from released.stored import read
from tiny import TOKENIZER

pytestmark = pytest.mark.filterwarnings("ignore:.*of the rows over")
ROWS = [{"input_ids": [n] * (1 + n * 7 % 13)} for n in range(600)]
LIMITS = [
    {"batch_size": 7},
    {"max_tokens": 80},
    {"max_tokens": 80, "balance": True},
    {"pack": 48},
    {"pack": 32, "batch_size": 2, "shuffle": True, "repack": True},
]
STINTS = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=4)


def numbers(rows):
    return [row["input_ids"][0] for row in rows]


def run(make, stints, last):
    """The rows of each stint and of the last ranks' rest of the epoch, and those ranks."""
    seen, state = [], None
    for ranks, steps in [*stints, (last, None)]:
        loaders = [make(rank=rank, world_size=ranks) for rank in range(ranks)]
        for loader in loaders * (state is not None):
            loader.load_state_dict(json.loads(state))
        for step in zip(*(list(islice(loader, steps)) for loader in loaders), strict=True):
            seen += [row for batch in step for row in batch]
        state = json.dumps(loaders[-1].state_dict())
    return seen, loaders


@pytest.mark.slow
@given(st.sampled_from(LIMITS), st.booleans(), STINTS, st.integers(1, 5), st.booleans())
def test_each_row_is_seen_once_through_any_changes(limit, shuffle, stints, last, is_mixed):
    data = fc.mix([ROWS[:200], ROWS[200:]], [1, 2]) if is_mixed else ROWS

    def make(**ranks):
        return Loader(data, numbers, **{"shuffle": shuffle} | limit, **ranks)

    seen, loaders = run(make, stints, last)
    assert sorted(seen) == list(range(600))
    fresh = make(rank=0, world_size=last)
    fresh.set_epoch(1)
    assert list(loaders[0]) == list(fresh)


@pytest.mark.slow
@given(st.sampled_from(LIMITS[:2] + LIMITS[3:]), st.booleans(), STINTS, st.integers(1, 5))
def test_a_shared_stream_gives_each_row_once_through_any_changes(limit, shuffle, stints, last):
    def make(**ranks):
        options = {"shuffle": shuffle, "window": 100, "sharded": False} | limit
        return Loader(iter(ROWS), numbers, **options, **ranks)

    seen, _ = run(make, stints, last)
    assert len(set(seen)) == len(seen) > 600 - last


def test_a_streams_default_window_is_that_of_the_ranks_that_began():
    def make(**ranks):
        return Loader(iter(ROWS), numbers, batch_size=2, sharded=False, **ranks)

    assert sorted(run(make, [(4, 11), (3, 2)], 1)[0]) == list(range(600))


def test_len_counts_the_steps_before_the_change():
    old, new = (Loader(range(40), list, batch_size=2, rank=0, world_size=n) for n in (4, 2))
    list(islice(old, 2))
    new.load_state_dict(old.state_dict())
    assert (len(new), len(list(new)), len(new)) == (8, 6, 10)


def test_no_masks_are_used_twice_across_a_change():
    collator = fc.DataCollatorForLanguageModeling(TOKENIZER, return_tensors="np")

    def make(**ranks):
        rows = [list(range(2, 400))] * 24
        return Loader(rows, collator, batch_size=1, **ranks)

    masks, state = set(), None
    for size, steps in [(4, 2), (1, 4), (3, 2), (2, 3)]:
        loaders = [make(rank=rank, world_size=size) for rank in range(size)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            masks |= {batch.labels.tobytes() for batch in islice(loader, steps)}
        state = loaders[0].state_dict()
    assert len(masks) == 24


def test_a_rest_that_is_too_small_for_the_new_ranks_can_be_dropped():
    def make(world_size, **options):
        return Loader(range(10), list, batch_size=4, rank=0, world_size=world_size, **options)

    list(islice(old := make(1), 2))
    with pytest.raises(ValueError, match=r"in the rest of epoch 0, 2 rows.*drop_last=True"):
        make(3).load_state_dict(old.state_dict())
    old = make(1)
    list(islice(old, 2))
    (new := make(3, drop_last=True)).load_state_dict(old.state_dict())
    assert (list(new), new.epoch) == ([], 1)


def test_a_changed_record_of_earlier_ranks_is_refused():
    def make(**ranks):
        return Loader(ROWS, numbers, batch_size=4, shuffle=True, **ranks)

    old, loader = make(rank=0, world_size=3), make(rank=0, world_size=2)
    list(islice(old, 3))
    loader.load_state_dict(old.state_dict())
    state = loader.state_dict()
    assert state["earlier"] == [{"world_size": 3, "drop_last": False, "steps": 3}]
    for change in ({"steps": 2}, {"steps": 9}, {"world_size": 4}, {"world_size": 0}):
        with pytest.raises(ValueError, match="state"):
            loader.load_state_dict(state | {"earlier": [state["earlier"][0] | change]})


# Span corruption takes the rows' numbers out of the ids.
@pytest.mark.parametrize("case", [case for case in released.CASES if "spans" not in case])
def test_a_state_of_version_1_loads_with_other_ranks(case):
    stored = read("loaders")[case]
    batches = [batch for _, epoch in stored["batches"] for batch in epoch[: stored["step"]]]
    other = (
        case.replace("1_rank", "3_ranks") if "1_rank" in case else case.replace("3_ranks", "1_rank")
    )
    for loader in released.loaders_for(other.replace("drop_last", "all"), "list"):
        loader.load_state_dict(stored["state"])
        batches += released.one_pass(loader)
    seen = [int(row) for batch in batches for row in batch.partition(":")[0].split()]
    assert sorted(seen) == list(range(released.COUNT))


@pytest.mark.slow
def test_a_run_under_torchrun_goes_on_with_fewer_ranks_when_one_is_killed(tmp_path):
    pytest.importorskip("torch")
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

    def torchrun(ranks, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        command += [Path(__file__).with_name("elastic_run.py"), tmp_path, *arguments]
        return subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True)

    assert "SIGKILL" in torchrun(3, "--kill").stderr
    assert (survivors := torchrun(2)).returncode == 0, survivors.stderr
    steps = json.loads((tmp_path / "checkpoint.json").read_text())["steps"]
    assert [len(step) for step in steps] == [3] * 4 + [2] * (len(steps) - 4)
    assert sorted(row for step in steps for batch in step for row in batch) == list(range(200))
