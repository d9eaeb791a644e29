"""A trainer resumes from the entry that each release put in its checkpoints."""

import json

import pytest

pytest.importorskip("torch")
pytest.importorskip("accelerate")

from released import checkpoints
from released.stored import FOLDER, FOLDER_2, read


@pytest.mark.parametrize("folder", [FOLDER, FOLDER_2], ids=lambda folder: folder.name)
@pytest.mark.parametrize("run", checkpoints.RUNS)
def test_a_released_entry_resumes_with_the_batches_that_followed_it(run, folder, tmp_path):
    stored = read("checkpoints", folder)[run]
    checkpoints.train(run, tmp_path, max_steps=checkpoints.STEP)
    state, file = checkpoints.read_state(tmp_path), checkpoints.state_file(tmp_path)
    state["stateful_callbacks"]["fastcollate"] = stored["entry"]
    file.write_text(json.dumps(state), encoding="utf-8")
    assert checkpoints.train(run, tmp_path, file.parent) == stored["later"]
