"""A trainer resumes from the entry that each release put in its checkpoints."""

import json

import pytest

pytest.importorskip("torch")
pytest.importorskip("accelerate")

from released import checkpoints, infilling
from released.stored import FOLDER, FOLDER_2, read


@pytest.mark.parametrize("folder", [FOLDER, FOLDER_2], ids=lambda folder: folder.name)
@pytest.mark.parametrize("run", checkpoints.RUNS)
def test_a_released_entry_resumes_with_the_batches_that_followed_it(run, folder, tmp_path):
    stored = read("checkpoints", folder)[run]
    checkpoints.train(run, tmp_path, max_steps=checkpoints.STEP)
    assert (
        checkpoints.train(run, tmp_path, with_entry(tmp_path, stored["entry"])) == stored["later"]
    )


def with_entry(folder, entry):
    """The checkpoint in that folder, with another entry of ours."""
    state, file = checkpoints.read_state(folder), checkpoints.state_file(folder)
    state["stateful_callbacks"]["fastcollate"] = entry
    file.write_text(json.dumps(state), encoding="utf-8")
    return file.parent


@pytest.mark.filterwarnings("ignore:.*no stop token")
@pytest.mark.parametrize("case", ["rows", "stream"])
def test_an_entry_for_packs_with_too_little_room_resumes_with_the_other_rows(case, tmp_path):
    stored = read("infilling", FOLDER_2)[f"trainer of {case}"]
    infilling.trained(case, 1, tmp_path, checkpoints.STEP)
    later = infilling.trained(case, 1, tmp_path, 24, with_entry(tmp_path, stored["entry"]))
    assert sorted((stored["seen"] + later)[: len(infilling.TEXT)]) == infilling.TEXT
    again = infilling.trained(case, 1, tmp_path / "again", 24, tmp_path / "checkpoint-5")
    assert again == later[-len(again) :]
