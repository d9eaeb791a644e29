"""`attach`, on real trainers of trl with a tiny model."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
from datasets import Dataset

import fastcollate
from compacting import assert_same_run, trained
from fastcollate import attach, check_packing
from processes import on_two_ranks
from trainers import DESCENT, losses, weights
from trl_trainers import RUNS, WORDS, budgets_of_a_rank, build, texts

trl = pytest.importorskip("trl")


@pytest.mark.parametrize("run", RUNS)
def test_a_run_has_the_same_losses_with_either_collator(run, tmp_path):
    kind, rows, options = RUNS[run]
    expected = losses(build(kind, tmp_path / "theirs", rows, **options))
    trainer = attach(build(kind, tmp_path / "ours", rows, **options))
    assert type(trainer.data_collator).__module__ == "fastcollate.trl"
    assert losses(trainer) == expected
    assert len(set(expected)) == 3


def test_the_live_fields_are_copied_and_a_second_call_changes_nothing(tmp_path):
    trainer = build("SFT", tmp_path, texts("text"))
    trainer.data_collator.return_position_ids, trainer.data_collator.pad_to_multiple_of = True, 5
    ours = attach(trainer).data_collator
    assert ours == fastcollate.trl.DataCollatorForLanguageModeling(0, False, True, 5)
    assert attach(trainer).data_collator is ours


MASKED = {"input_ids": [[5, 6, 7]], "completion_mask": [[0, 1, 1]]}
UNPREPARED = {"dataset_kwargs": {"skip_prepare_dataset": True}}


def test_evaluating_on_masks_without_labels_is_still_refused(tmp_path):
    labelled = MASKED | {"labels": [[-100, 6, 7]]}
    trainer = attach(build("SFT", tmp_path, labelled, **UNPREPARED))
    with pytest.raises(ValueError, match="mask columns but no 'labels'"):
        trainer.evaluate(Dataset.from_dict(MASKED))
    assert trainer.evaluate(Dataset.from_dict(labelled))["eval_loss"] > 0


def test_a_trainer_that_was_built_with_our_collator_gets_the_guard_too(tmp_path):
    ours = fastcollate.trl.DataCollatorForLanguageModeling(0)
    trainer = build("SFT", tmp_path, MASKED, ours, **UNPREPARED)
    with pytest.raises(ValueError, match="train dataset has mask columns but no 'labels'"):
        attach(trainer)


def test_a_collator_that_might_behave_differently_is_left_in_place(tmp_path):
    trainer = build("SFT", tmp_path, texts("text"))
    stock = type(trainer.data_collator)

    class Custom(stock):
        pass

    newer = dataclasses.make_dataclass(stock.__name__, [("new", int, 0)], bases=(stock,))
    newer.__module__ = stock.__module__
    for collator, message in [(Custom(0), "no replacement for .*Custom"), (newer(0), "'new'")]:
        trainer.data_collator = collator
        with pytest.raises(ValueError, match=message):
            attach(trainer)
        assert trainer.data_collator is collator


def test_the_packs_of_an_sft_trainer_stay_apart(tmp_path):
    trainer = build("SFT", tmp_path, texts("text"), packing=True, max_length=16)
    assert check_packing(trainer)
    assert check_packing(attach(trainer))


@pytest.mark.parametrize("budget", [{"max_tokens": 32}, {"pack": 32}])
def test_uneven_batches_of_an_sft_trainer_train_as_one_large_batch_does(budget, tmp_path):
    rows = texts("prompt", "completion")
    options = {"optim": "sgd", "gradient_accumulation_steps": 99, "max_steps": 2}
    whole = build("SFT", tmp_path, rows, **options)
    trainer = attach(build("SFT", tmp_path, rows, **options), **budget)
    assert max(batch["input_ids"].numel() for batch in trainer.get_train_dataloader()) <= 32
    assert losses(trainer) == pytest.approx(losses(whole), abs=1e-5)
    assert weights(trainer) == pytest.approx(weights(whole), abs=1e-7)
    evaluated = Dataset.from_dict(rows)
    assert trainer.evaluate(evaluated)["eval_loss"] == pytest.approx(
        whole.evaluate(evaluated)["eval_loss"]
    )


@pytest.mark.parametrize("run", ["DPO", "KTO", "reward"])
def test_answers_in_uneven_batches_give_the_gradient_of_one_large_batch(run, tmp_path):
    kind, rows, options = RUNS[run]
    # With its KL term, KTO's loss depends on which rows share a batch.
    options = (
        options
        | DESCENT
        | {"max_steps": 1, "max_length": 99}
        | ({"loss_type": "apo_zero_unpaired"} if kind == "KTO" else {})
    )
    trainer = attach(
        build(kind, tmp_path, rows, **options, gradient_accumulation_steps=99), max_tokens=70
    )
    batches = [batch["input_ids"] for batch in trainer.get_train_dataloader()]
    assert (max(map(torch.numel, batches)) <= 70, len(set(map(len, batches))) > 1) == (True, True)
    whole = build(kind, tmp_path, rows, **options, per_device_train_batch_size=24)
    assert losses(trainer) == pytest.approx(losses(whole), abs=1e-4)
    assert weights(trainer) == pytest.approx(weights(whole), abs=1e-6)
    with pytest.raises(ValueError, match=r"no packed layout.*pass max_tokens"):
        attach(trainer, pack=70)


@pytest.mark.slow
def test_ranks_with_unequal_numbers_of_answers_train_together(tmp_path):
    ranks = on_two_ranks(partial(budgets_of_a_rank, tmp_path), tmp_path)
    for (lines, own), (other_lines, other), total in zip(*ranks, (48, 24, 48), strict=True):
        assert (lines != other_lines, sum(lines + other_lines)) == (True, total)
        assert np.array_equal(own, other)


def test_a_padding_free_sft_trainer_still_joins_the_rows_that_it_evaluates(tmp_path):
    kind, rows, options = RUNS["padding-free"]
    trainer = attach(build(kind, tmp_path, rows, **options))
    loader = trainer.get_eval_dataloader(trainer.train_dataset)
    assert [len(batch["input_ids"]) for batch in loader] == [1] * 3


def _with_prompts(*columns):
    """Long prompts with the same start, and answers that differ much in length."""
    rows, rng = texts(*columns), np.random.default_rng(1)
    for name in columns:
        rows[name] = [text * (6 if rng.random() < 0.3 else 1) for text in rows[name]]
    return rows | {"prompt": [" ".join(WORDS[:6]) + " " + text for text in texts("p")["p"]]}


COMPACTED = {
    "SFT": ("SFT", _with_prompts("completion"), {}),
    "DPO": ("DPO", _with_prompts("chosen", "rejected"), {}),
    # This loss sorts the batch's pairs, so it couples them.
    "AOT": ("DPO", _with_prompts("chosen", "rejected"), {"loss_type": ["aot", "sft"]}),
    "KTO": ("KTO", _with_prompts("completion") | {"label": [True, False] * 12}, {}),
    "reward": ("Reward", _with_prompts("chosen", "rejected") | {"margin": [0.5, 0.0] * 12}, {}),
}


@pytest.mark.parametrize("method", ["split", "join", "prefix", "sparse", True])
@pytest.mark.parametrize("run", COMPACTED)
def test_compact_keeps_the_weights_and_every_metric(run, method, tmp_path, monkeypatch):
    kind, rows, options = COMPACTED[run]
    if kind == "Reward" and method in ("sparse", True):
        pytest.skip("it has no logits to skip, and is too small for the cost model to divide")
    options = options | DESCENT | {"learning_rate": 0.1, "gradient_accumulation_steps": 2}
    # trl's head is no linear layer, so its positions are counted here.
    head, scored = trl.trainer.utils._ChunkedLogProbFunction, []
    apply = head.apply
    monkeypatch.setattr(head, "apply", lambda *args: scored.append(len(args[0])) or apply(*args))

    def result(trainer):
        trainer.eval_dataset = trainer.train_dataset
        *found, work = trained(trainer)
        work += sum(scored[-1:])
        metrics = trainer.evaluate()
        found[1].append({k: v for k, v in metrics.items() if not k.endswith(("time", "second"))})
        return *found, work

    expected = result(build(kind, tmp_path, rows, **options))
    assert_same_run(
        result(attach(build(kind, tmp_path, rows, **options), compact=method)), expected
    )


def test_dpo_with_lora_shares_prompts_in_the_reference_too(tmp_path):
    peft = pytest.importorskip("peft")
    kind, rows, _ = COMPACTED["DPO"]

    def make():
        return build(
            kind, tmp_path, rows, adapter=peft.LoraConfig(task_type="CAUSAL_LM"), **DESCENT
        )

    assert_same_run(trained(attach(make(), compact="prefix")), trained(make()))


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("run", COMPACTED)
def test_profile_leaves_the_metrics_alone(run, checkpoints, tmp_path):
    kind, rows, options = COMPACTED[run]
    options = options | {"gradient_checkpointing": checkpoints}
    options |= {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
    trainer = build(kind, tmp_path, rows, **options)
    assert fastcollate.profile(trainer).ways["prefix"].gradient_difference < 1e-4
    assert trained(trainer)[1] == trained(build(kind, tmp_path, rows, **options))[1]
