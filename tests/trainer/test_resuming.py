"""Checkpoints of an attached trainer, in one process."""

import json

import numpy as np
import pytest

import fastcollate
from fastcollate import attach
from trainers import (
    RUNS,
    broken_and_unbroken,
    build,
    masking,
    resumes_exactly,
    rows,
    tokenizer,
    weights,
)

ACCUMULATED = {"gradient_accumulation_steps": 2}
CASES = {
    **{run: (run, rows(), ACCUMULATED) for run in RUNS},
    "workers": ("max_tokens", list(rows()), {"dataloader_num_workers": 2}),
    "persistent": (
        "pack",
        rows(),
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    ),
    "evaluated": ("max_tokens", rows(8), {"eval_strategy": "steps", "eval_steps": 2}),
    "restored callbacks": ("rows", rows(), {"restore_callback_states_from_checkpoint": True}),
    "stream": ("rows", rows(40).to_iterable_dataset(), {"max_steps": 6}),
}


@resumes_exactly
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_ends_with_the_same_weights(case, tmp_path):
    run, data, options = CASES[case]
    _, unbroken, resumed = broken_and_unbroken(
        tmp_path, run, data, lambda steps: [1, steps // 2, steps - 1], **options
    )
    assert [np.array_equal(ended, unbroken) for ended in resumed] == [True] * 3


class Curriculum(fastcollate.DataCollatorForLanguageModeling):
    """Masks more with each batch, and each epoch."""

    level = 0

    def torch_call(self, features):
        self.level += 1
        self.mlm_probability = 0.3 + self.level / 50
        return super().torch_call(features)

    def set_epoch(self, epoch):
        self.level += 3 * epoch

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


SAVING = {"save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize("budget", [{}, {"max_tokens": 64}])
def test_a_collators_own_state_is_restored(budget, tmp_path):
    def run(checkpoint, **options):
        collator = Curriculum(tokenizer())
        trainer = build(
            tmp_path, "BertForMaskedLM", collator, rows(), num_train_epochs=2, **options
        )
        attach(trainer, **budget).train(checkpoint and f"{tmp_path}/checkpoint-{checkpoint}")
        return trainer

    unbroken = run(None, **SAVING)
    steps = unbroken.state.global_step
    assert unbroken.data_collator.level == steps + 3
    for step in (1, steps // 2, steps - 2):
        assert np.array_equal(weights(run(step)), weights(unbroken))


def test_a_state_that_json_cannot_hold_is_refused_before_the_first_step(tmp_path):
    collator = Curriculum(tokenizer())
    collator.level = np.int64(0)
    with pytest.raises(ValueError, match="return only lists, dicts"):
        attach(build(tmp_path, "BertForMaskedLM", collator, rows())).train()
    collator.level = 0
    trainer = attach(build(tmp_path, "BertForMaskedLM", collator, rows(), max_steps=1))
    trainer.train()
    assert trainer.state.stateful_callbacks["fastcollate"]["collator"] == {"level": 1}


@pytest.fixture
def checkpoint(tmp_path):
    trainer = build(tmp_path, "BertForMaskedLM", masking(), rows(), max_steps=1, **SAVING)
    attach(trainer, max_tokens=40).train()
    return tmp_path / "checkpoint-1"


def resume(checkpoint, budget, data=None, **options):
    trainer = build(checkpoint.parent, "BertForMaskedLM", masking(), data or rows(), **options)
    return attach(trainer, max_tokens=budget).train(str(checkpoint))


def test_a_checkpoint_of_other_batches_is_refused_unless_the_epoch_starts_again(checkpoint):
    for message, budget, options in [
        ("max_tokens=40, but this run has max_tokens=48", 48, {}),
        ("max_tokens=40, but this run has max_tokens=None", None, {}),
        ("other rows", 40, {"data": rows().shuffle(0)}),
    ]:
        with pytest.raises(ValueError, match=message):
            resume(checkpoint, budget, **options)
    assert resume(checkpoint, 40).global_step > 1
    assert resume(checkpoint, 48, ignore_data_skip=True).global_step > 1


def test_version_1_of_the_state_is_read_and_no_unknown_one(checkpoint):
    def store(saved):
        path = checkpoint / "trainer_state.json"
        state = json.loads(path.read_text())
        state["stateful_callbacks"]["fastcollate"] = saved
        path.write_text(json.dumps(state))

    batching = {"rows": 23, "max_tokens": 40, "pack": None, "seed": 42, "world_size": 1}
    batching |= {"drop_last": False, "gradient_accumulation_steps": 1}
    batching |= {"sample": "42717a47dd99c934", "order": 743276555}
    store({"version": 1, "batching": batching, "collator": None})
    assert resume(checkpoint, 40, max_steps=2).global_step == 2
    for saved, message in [
        ({"version": 3}, "found version 3"),
        ({"version": 2, "batching": batching, "collator": None}, "damaged"),
        ({"version": 1}, "damaged"),
        (None, "max_tokens=None, but this run has max_tokens=40"),
    ]:
        store(saved)
        with pytest.raises(ValueError, match=message):
            resume(checkpoint, 40)
