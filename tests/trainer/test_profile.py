"""`profile`, and the warning about packs that are too long."""

import time
import warnings

import numpy as np
import pytest
import torch
import transformers

import fastcollate
from compacting import (
    CHAT,
    CLASSES,
    STEPS,
    masking,
    model_of,
    padding,
    replies,
    trained,
    trainer_of,
    uneven,
)
from fastcollate import attach, profile
from flash import use_flash
from trainers import build, model, tokenizer


def test_the_shares_are_those_of_the_batches(tmp_path):
    rows = [{"input_ids": [7] * n, "labels": [-100] * (n - 3) + [7] * 3} for n in (6, 6, 12, 24)]
    found = profile(trainer_of("chat", tmp_path, rows))
    assert (found.padding, found.unlabelled) == (0.5, 0.75)
    assert list(found.ways) == ["split", "join", "prefix", "sparse"]
    for way in found.ways.values():
        assert (way.speedup > 0, way.gradient_difference < 1e-4, way.problem) == (True, True, None)
    assert str(found).endswith(found.call)
    assert "Padding                  50% of the positions" in str(found)


def test_a_way_that_is_not_used_says_why(tmp_path):
    found = profile(trainer_of("classes", tmp_path))
    assert found.unlabelled is None
    assert found.ways["sparse"].speedup is None
    assert "sparse     not used: the model has no language modelling head" in str(found)


def test_a_slow_collator_shows(tmp_path):
    def slow(rows):
        time.sleep(0.1)
        return padding()(rows)

    found = profile(build(tmp_path, model_of("classes"), slow, uneven(**CLASSES), **STEPS))
    assert found.fetching * found.seconds / (1 - found.fetching) > 0.09
    assert found.max_tokens is None


COLLATORS = {
    "stock": lambda: transformers.DataCollatorForLanguageModeling(tokenizer(), seed=1),
    "ours": masking,
}


@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize("attached", [None, {"compact": "split"}, {"max_tokens": 200}])
def test_it_changes_nothing(collator, attached, tmp_path):
    def make():
        options = STEPS | {"gradient_checkpointing": attached is None}
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            trainer = build(
                tmp_path, "BertForMaskedLM", COLLATORS[collator](), uneven(200), 0.1, **options
            )
        trainer.model.eval()
        trainer.args.max_steps = 2
        return trainer if attached is None else attach(trainer, **attached)

    trainer = make()
    # The process has one such state, in which an earlier run may have left its loader.
    generator, state = torch.get_rng_state(), trainer.accelerator.gradient_state
    active = state.active_dataloader
    profile(trainer)
    assert torch.equal(generator, torch.get_rng_state())
    assert not any(part.training for part in trainer.model.modules())
    assert not trainer.model.is_gradient_checkpointing
    assert state.active_dataloader is active
    assert np.array_equal(trained(trainer)[0], trained(make())[0])


@pytest.mark.parametrize("count", [400, 6000])
def test_its_budget_keeps_the_number_of_steps(count, tmp_path):
    trainer = trainer_of("chat", tmp_path, uneven(count, **CHAT))
    steps = len(trainer.get_train_dataloader())
    attach(trainer, max_tokens=profile(trainer).max_tokens)
    assert len(trainer.get_train_dataloader()) == pytest.approx(steps, rel=0.05)


@pytest.mark.parametrize("budget", [{}, {"max_tokens": 200}])
def test_its_call_can_be_pasted(budget, tmp_path):
    trainer = attach(trainer_of("chat", tmp_path), **budget)
    steps = len(trainer.get_train_dataloader())
    assert eval(profile(trainer).call, {"fastcollate": fastcollate, "trainer": trainer}) is trainer
    assert trainer.train().global_step == steps


def test_a_stream_is_profiled_and_progress_is_shown(tmp_path, capsys):
    data = uneven(**CHAT).to_iterable_dataset()
    found = profile(trainer_of("chat", tmp_path, data, max_steps=2, disable_tqdm=False))
    assert (found.max_tokens, found.padding > 0.5) == (None, True)
    assert "Profiling" in capsys.readouterr().err


def test_what_is_no_trainer_is_refused():
    with pytest.raises(ValueError, match="profile takes a built trainer, not a LlamaForCausalLM"):
        profile(model("LlamaForCausalLM"))


def test_long_packs_warn_unless_attention_skips_other_rows(tmp_path, monkeypatch):
    def make():
        return build(tmp_path, "LlamaForCausalLM", replies(), uneven(64, **CHAT), **STEPS)

    with pytest.warns(UserWarning, match="slower than padded batches; pack to 66 .* compact=True"):
        attach(make(), pack=1024)
    flashing = make()
    use_flash(flashing.model, monkeypatch)
    with warnings.catch_warnings(action="error"):
        attach(make(), pack=66)
        attach(make(), compact=True)
        attach(flashing, pack=1024)
