"""`max_tokens` and `pack` under a trainer: the batches and their weights."""

import pytest
import torch
import transformers

import fastcollate
from fastcollate import DataCollatorWithFlattening, attach
from trainers import (
    DESCENT,
    RUNS,
    build,
    losses,
    masking,
    model,
    row_numbers,
    rows,
    tokenizer,
    watch,
    weights,
)


@pytest.mark.parametrize("contain", [lambda data: data, list], ids=["dataset", "list"])
@pytest.mark.parametrize("run", ["max_tokens", "pack"])
def test_an_epoch_has_each_row_once_and_the_schedule_ends_with_the_last(run, contain, tmp_path):
    name, collator, budget = RUNS[run]
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 3}
    trainer = attach(
        build(tmp_path, name, collator(), contain(rows(text=str)), **options), **budget
    )
    batches = watch(trainer)
    trainer.train()
    assert max(batch["input_ids"].numel() for batch in batches) <= budget[run]
    numbers = row_numbers(batches)
    assert sorted(numbers[:23]) == sorted(numbers[23:]) == list(range(23))
    assert numbers[:23] != numbers[23:]
    assert trainer.state.global_step == trainer.state.max_steps == 2 * -(-len(batches) // 6)
    assert trainer.lr_scheduler.get_last_lr()[0] == 0


def test_max_steps_runs_on_into_further_epochs(tmp_path):
    trainer = build(tmp_path, "BertForMaskedLM", masking(), rows(), max_steps=15)
    assert len(losses(attach(trainer, max_tokens=40))) == 15
    assert trainer.state.epoch == pytest.approx(15 / len(trainer.get_train_dataloader()))


def some_tags(ids):
    """Long rows have none, so that some batches have none."""
    return [token % 2 if len(ids) < 12 else -100 for token in ids]


TASKS = {
    "BertForSequenceClassification": ("WithPadding", {"label": lambda ids: len(ids) % 2}),
    "BertForTokenClassification": ("ForTokenClassification", {"labels": some_tags}),
    "LlamaForCausalLM": ("ForSeq2Seq", {"labels": lambda ids: ids}),
    "GPT2LMHeadModel": ("ForSeq2Seq", {"labels": lambda ids: ids}),
    "T5ForConditionalGeneration": ("ForSeq2Seq", {"labels": lambda ids: ids[::3]}),
}


def descended(name, batch):
    """The weights after one step on one batch, with no trainer."""
    plain = model(name)
    plain(**batch).loss.backward()
    parts = [part if part.grad is None else part - part.grad for part in plain.parameters()]
    return torch.cat([part.detach().flatten() for part in parts]).numpy()


@pytest.mark.parametrize("run", [*TASKS, "pack"])
def test_accumulating_uneven_batches_gives_the_gradient_of_one_large_batch(run, tmp_path):
    name = "LlamaForCausalLM" if run == "pack" else run
    data = rows(**TASKS[name][1])
    padding = getattr(fastcollate, f"DataCollator{TASKS[name][0]}")(tokenizer())
    collator = DataCollatorWithFlattening() if run == "pack" else padding
    trainer = build(tmp_path, name, collator, data, gradient_accumulation_steps=99, **DESCENT)
    attach(trainer, **{"pack" if run == "pack" else "max_tokens": 40})
    (loss,) = losses(trainer)
    assert weights(trainer) == pytest.approx(descended(name, padding(list(data))), abs=2e-6)
    assert loss == pytest.approx(model(name)(**padding(list(data))).loss.item(), abs=1e-4)


def test_a_row_counts_the_same_in_a_step_of_few_rows_as_in_one_of_many(tmp_path):
    name = "BertForSequenceClassification"
    data = rows(label=lambda ids: int(len(ids) > 8))
    collator = fastcollate.DataCollatorWithPadding(tokenizer())
    trainer = attach(build(tmp_path, name, collator, data, learning_rate=0.0), max_tokens=40)
    trainer.model.classifier.bias.data = torch.tensor([2.0, -2.0])
    expected = trainer.model(**collator(list(data))).loss.item()
    steps = losses(trainer)
    assert sum(steps) / len(steps) == pytest.approx(expected, abs=1e-3)


def test_a_loss_function_of_the_users_gets_the_count_of_labels_and_no_weight(tmp_path):
    trainer = build(tmp_path, "BertForMaskedLM", masking(mlm_probability=1.0), rows())
    trainer.compute_loss_func = lambda out, labels, num_items_in_batch: (
        out.logits.sum() * 0 + (labels != -100).sum() / num_items_in_batch
    )
    assert set(losses(attach(trainer, max_tokens=40))) == {1}


def test_evaluation_keeps_its_batches_and_the_order_of_its_rows(tmp_path):
    data = rows(labels=lambda ids: ids[:2])
    collator = fastcollate.DataCollatorForSeq2Seq(tokenizer())
    options = {"kind": transformers.Seq2SeqTrainer, "predict_with_generate": True}
    trainer = build(tmp_path, "T5ForConditionalGeneration", collator, data, **options)
    predicted = attach(trainer, max_tokens=40).predict(data, max_length=2)
    assert predicted.label_ids[:, :2].tolist() == list(data["labels"])
    assert len(predicted.predictions) == 23


def test_a_second_call_replaces_the_arguments_of_the_first(tmp_path):
    trainer = attach(build(tmp_path, "BertForMaskedLM", masking(), rows()), max_tokens=999)
    callbacks = list(trainer.callback_handler.callbacks)
    assert len(trainer.get_train_dataloader()) == 1
    assert len(attach(trainer).get_train_dataloader()) == 6
    assert trainer.callback_handler.callbacks == callbacks
