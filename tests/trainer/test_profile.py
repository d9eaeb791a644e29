"""`profile`, and the warning about packs that are too long."""

import re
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
    counting,
    masking,
    model_of,
    padding,
    replies,
    trained,
    trainer_of,
    uneven,
)
from fastcollate import attach, profile
from fastcollate.trainer.profiling.measured_step import MeasuredStep
from flash import use_flash
from trainers import build, model, needs_5, tokenizer


def test_the_shares_are_those_of_the_batches(tmp_path):
    rows = [{"input_ids": [7] * n, "labels": [-100] * (n - 3) + [7] * 3} for n in (6, 6, 12, 24)]
    found = profile(trainer_of("chat", tmp_path, rows))
    assert (found.padding, found.unlabelled) == (0.5, 0.75)
    assert list(found.ways) == ["split", "join", "prefix", "sparse"]
    for method in found.ways.values():
        assert (method.speedup > 0, method.gradient_difference < 1e-4, method.problem) == (
            True,
            True,
            None,
        )
    assert str(found).endswith(found.call)
    assert "Padding                  50% of the positions" in str(found)


@pytest.mark.parametrize("is_attached", [False, True])
def test_truncated_rows_are_named(tmp_path, is_attached):
    rows = [{"input_ids": [7] * n, "label": 0, "text": "a"} for n in (6, 20, 12, 24)]
    collator = fastcollate.DataCollatorWithPadding(tokenizer(), max_length=12, truncation=True)
    trainer = build(tmp_path, model_of("classes"), collator, rows, **STEPS)
    found = profile(attach(trainer) if is_attached else trainer)
    assert found.data.truncated == 2
    assert "Truncated                2 of 4 rows: rows 1, 3" in str(found)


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


def few_shot(folder, size, steps, **options):
    rows = uneven(32, shared=90, labels=lambda ids: [-100] * 90 + ids[90:], longest=12)
    options = (
        STEPS
        | {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}
        | options
    )
    return build(folder, model_of("chat"), replies(), rows, **options)


@pytest.fixture
def time_is_work(monkeypatch):
    """The advice then doesn't depend on a clock."""

    def seconds(step, batch, options):
        with counting() as counts:
            step.run(batch, options)
        return sum(counts) / 1e3

    monkeypatch.setattr(MeasuredStep, "seconds", seconds)


@needs_5
@pytest.mark.usefixtures("time_is_work")
def test_a_larger_batch_is_advised_and_gives_the_same_gradient(tmp_path):
    found = profile(few_shot(tmp_path, 1, 8))
    (note,) = found.notes
    assert note.startswith(
        "per_device_train_batch_size=8, gradient_accumulation_steps=1 and compact"
    )
    assert float(re.search(r"([\d.]+)× sooner", note)[1]) > 3
    assert "MB for its backward pass" in " ".join(str(found).split())
    followed = attach(few_shot(tmp_path, 8, 1), compact=True)
    assert trained(followed)[0] == pytest.approx(trained(few_shot(tmp_path, 1, 8))[0], abs=2e-5)


@pytest.mark.usefixtures("time_is_work")
def test_no_larger_batch_is_advised_where_the_gradient_would_change(tmp_path):
    assert profile(few_shot(tmp_path, 1, 8, label_smoothing_factor=0.1)).notes == ()
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    assert profile(trainer_of("masked", tmp_path, **options)).notes == ()


def test_rows_that_were_padded_at_tokenization_get_advice_that_works(tmp_path):
    rows = [
        {"input_ids": [7] * n + [0] * (50 - n), "attention_mask": [1] * n + [0] * (50 - n)}
        | {"start_positions": 1, "end_positions": 2}
        for n in (10, 20, 15, 5)
    ]
    trainer = build(tmp_path, "BertForQuestionAnswering", transformers.default_data_collator, rows)
    found = profile(trainer)
    assert "leave out 60% of the positions. That changes the loss" in found.notes[0]
    advised = re.search(r"fastcollate\.\w+\(.*?\)", found.notes[0])[0]
    trainer.data_collator = eval(advised, {"fastcollate": fastcollate, "tokenizer": tokenizer()})
    assert next(iter(trainer.get_train_dataloader()))["input_ids"].shape == (4, 20)
    assert profile(trainer).notes == ()
    assert trainer.train().global_step == 1


def test_sparse_gets_no_credit_for_what_ligers_loss_will_save(tmp_path):
    trainer = trainer_of("chat", tmp_path)
    trainer.args.use_liger_kernel = True
    found = profile(trainer)
    assert "Liger's fused loss" in found.ways["sparse"].problem
    assert "without them" in found.notes[0]
    trainer.args.liger_kernel_config = {"fused_linear_cross_entropy": False}
    assert profile(trainer).ways["sparse"].speedup > 0


def test_gradients_and_an_optimizers_hooks_are_left_alone(tmp_path):
    trainer, steps = trainer_of("chat", tmp_path), []
    weight = trainer.model.lm_head.weight
    weight.grad = before = torch.ones_like(weight)
    weight.register_post_accumulate_grad_hook(steps.append)
    profile(trainer)
    assert (steps, weight.grad is before, before.unique().tolist()) == ([], True, [1])
    weight.sum().backward()
    assert len(steps) == 1


def test_what_is_no_trainer_is_refused():
    with pytest.raises(ValueError, match="profile takes a built trainer, not a LlamaForCausalLM"):
        profile(model("LlamaForCausalLM"))


@pytest.mark.slow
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
