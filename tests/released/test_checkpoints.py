"""A trainer resumes from the entry that the first release put in its checkpoints."""

import json

import pytest

pytest.importorskip("torch")
pytest.importorskip("accelerate")

from released import checkpoints
from released.stored import read

STORED = read("checkpoints")


@pytest.mark.parametrize("run", checkpoints.RUNS)
def test_a_released_entry_resumes_with_the_batches_and_masks_that_followed_it(run, tmp_path):
    checkpoints.train(run, tmp_path, max_steps=checkpoints.STEP)
    state, file = checkpoints.read_state(tmp_path), checkpoints.state_file(tmp_path)
    state["stateful_callbacks"]["fastcollate"] = STORED[run]["entry"]
    file.write_text(json.dumps(state), encoding="utf-8")
    assert checkpoints.train(run, tmp_path, file.parent) == STORED[run]["later"]
