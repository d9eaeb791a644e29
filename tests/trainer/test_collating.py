"""The collator, its columns and its masks, under an attached trainer of transformers."""

import weakref

import pytest
import transformers
from transformers.data import data_collator as stock

import fastcollate
from fastcollate import attach, check_packing, pack_dataset
from fastcollate.collators.inputs.arrow_tables import DatasetSource
from reference import assert_same
from trainers import build, losses, masking, row_numbers, rows, tokenizer, watch

CONTAINERS = {"dataset": lambda data: data, "list": list}
CONTAINERS["stream"] = lambda data: data.to_iterable_dataset()
each_container = pytest.mark.parametrize("contain", CONTAINERS.values(), ids=CONTAINERS)

TASKS = {
    "classes": (
        "BertForSequenceClassification",
        lambda: stock.DataCollatorWithPadding(tokenizer(), pad_to_multiple_of=8),
        {"label": lambda ids: len(ids) % 2, "text": str},
    ),
    "default": (
        "BertForSequenceClassification",
        lambda: None,
        {"input_ids": lambda ids: ids[:3], "label": lambda ids: len(ids) % 2},
    ),
    "tags": (
        "BertForTokenClassification",
        lambda: stock.DataCollatorForTokenClassification(tokenizer()),
        {"labels": lambda ids: [token % 2 for token in ids]},
    ),
    "causal": (
        "LlamaForCausalLM",
        lambda: stock.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        {},
    ),
    "flat": ("LlamaForCausalLM", lambda: stock.DataCollatorWithFlattening(return_seq_idx=True), {}),
    "seq2seq": (
        "T5ForConditionalGeneration",
        lambda: stock.DataCollatorForSeq2Seq(tokenizer()),
        {"labels": lambda ids: ids[::2]},
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_a_run_has_the_same_batches_and_losses_as_with_the_stock_collator(task, tmp_path):
    name, collator, columns = TASKS[task]
    kind = transformers.Seq2SeqTrainer if task == "seq2seq" else None
    runs = []
    for prepare in (lambda trainer: trainer, attach):
        trainer = build(tmp_path, name, collator(), rows(**columns), 0.1, kind, num_train_epochs=2)
        batches = watch(prepare(trainer))
        runs.append((losses(trainer), trainer.evaluate()["eval_loss"], batches))
    assert trainer.data_collator.__module__.startswith("fastcollate")
    assert runs[0][:2] == runs[1][:2]
    for theirs, ours in zip(runs[0][2], runs[1][2], strict=True):
        assert_same(ours, theirs)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "name", ["MultipleChoice", "PermutationLanguageModeling", "WholeWordMask", "LanguageModeling"]
)
def test_the_other_stock_collators_are_replaced_with_their_settings(name, bert, tmp_path):
    theirs = getattr(stock, f"DataCollatorFor{name}", None)
    if theirs is None or theirs.__name__ != f"DataCollatorFor{name}":
        pytest.skip("this transformers has no such collator")
    trainer = build(tmp_path, "BertForMaskedLM", theirs(bert), rows())
    trainer.data_collator.return_tensors = "np"
    ours = getattr(fastcollate, f"DataCollatorFor{name}")
    assert attach(trainer).data_collator == ours(bert, return_tensors="np")


@pytest.mark.parametrize("budget", [{}, {"max_tokens": 40}])
def test_no_row_is_made_into_python_lists(budget, tmp_path, monkeypatch):
    trainer = attach(build(tmp_path, "BertForMaskedLM", masking(), rows(text=str)), **budget)
    loaders = trainer.get_train_dataloader(), trainer.get_eval_dataloader()
    monkeypatch.setattr(DatasetSource, "rows", None)
    monkeypatch.setattr(type(trainer.train_dataset), "__getitem__", None)
    assert [sorted(row_numbers(loader)) for loader in loaders] == [list(range(23))] * 2


@each_container
def test_words_and_special_tokens_reach_the_collator_but_not_the_model(contain, tmp_path):
    data = rows(
        word_ids=lambda ids: [0] * len(ids),
        special_tokens_mask=lambda ids: [1] + [0] * (len(ids) - 1),
    )
    collator = masking(whole_word_mask=True)
    trainer = attach(build(tmp_path, "BertForMaskedLM", collator, contain(data), max_steps=4))
    batches = watch(trainer)
    trainer.train()
    trainer.evaluate()
    shares = set()
    for batch in batches:
        assert batch.keys() - {"num_items_in_batch"} == {"input_ids", "attention_mask", "labels"}
        assert (batch["labels"][:, 0] == -100).all()
        targets = (batch["labels"] != -100).sum(1)
        shares |= set((targets / (batch["attention_mask"].sum(1) - 1)).tolist())
    assert shares == {0, 1}


@each_container
def test_a_loss_mask_reaches_the_collator(contain, tmp_path):
    data = rows(reply=lambda ids: [0] * (len(ids) - 1) + [1])
    collator = masking(mlm=False, loss_mask="reply")
    trainer = attach(build(tmp_path, "LlamaForCausalLM", collator, contain(data), max_steps=1))
    batches = watch(trainer)
    trainer.train()
    assert (batches[0]["labels"] != -100).sum(1).tolist() == [1] * 4


def test_a_kept_column_that_a_subclass_passes_on_does_not_reach_the_model(tmp_path):
    class Passing(fastcollate.DataCollatorWithFlattening):
        def torch_call(self, features):
            return {**super().torch_call(features), "seq_lengths": features[0]["seq_lengths"]}

    trainer = attach(build(tmp_path, "LlamaForCausalLM", Passing(), pack_dataset(rows(), 32)))
    assert list(next(iter(trainer.get_train_dataloader()))) == [
        "input_ids",
        "labels",
        "position_ids",
    ]


def test_the_boundaries_of_packs_reach_the_collator(tmp_path):
    collator = fastcollate.DataCollatorWithFlattening()
    trainer = build(tmp_path, "LlamaForCausalLM", collator, pack_dataset(rows(), 32))
    assert check_packing(trainer).leaks
    assert check_packing(attach(trainer))


@pytest.mark.filterwarnings("error::fastcollate.BatchWarning")
def test_columns_that_would_be_dropped_unread_get_a_warning_until_they_are_read(tmp_path):
    prompted = rows(completion_mask=lambda ids: [0] * (len(ids) - 1) + [1])
    packs, padding = pack_dataset(rows(), 32), fastcollate.DataCollatorWithPadding(tokenizer())
    for data, collator, message, options, labels in [
        (prompted, masking(mlm=False), "loss_mask=", {"loss_mask": "completion_mask"}, 23),
        (
            packs,
            padding,
            "a collator for language modelling",
            {},
            sum(map(len, packs["input_ids"])),
        ),
    ]:
        trainer = build(tmp_path, "LlamaForCausalLM", collator, data)
        with pytest.warns(fastcollate.BatchWarning, match=message):
            attach(trainer)
        trainer.data_collator = masking(mlm=False, **options)
        batches = list(attach(trainer).get_train_dataloader())
        assert sorted(row_numbers(batches)) == list(range(23))
        assert sum((batch["labels"] != -100).sum() for batch in batches) == labels


def masks(batches):
    lines = (line for batch in batches for line in batch["labels"])
    masked = [(line != -100).nonzero().flatten().tolist() for line in lines]
    return sorted(zip(row_numbers(batches), masked, strict=True))


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"seed": 1, "per_example": True}])
def test_each_epoch_has_new_masks_whatever_the_workers(options, tmp_path):
    runs = []
    for workers in ({}, {"dataloader_num_workers": 2, "dataloader_persistent_workers": True}):
        collator = masking(**options)
        trainer = build(
            tmp_path, "BertForMaskedLM", collator, rows(), num_train_epochs=2, **workers
        )
        batches = watch(attach(trainer))
        trainer.train()
        runs.append([masks(batches[:6]), masks(batches[6:])])
    assert runs[0] == runs[1]
    assert sum(first == second for first, second in zip(*runs[0], strict=True)) < 4


@pytest.mark.parametrize("options", [{}, {"seed": 1, "per_example": True}])
def test_every_evaluation_has_the_same_masks(options, tmp_path):
    collator = masking(**options)
    trainer = attach(build(tmp_path, "BertForMaskedLM", collator, rows(), num_train_epochs=2))
    before = masks(list(trainer.get_eval_dataloader()))
    trainer.train()
    trainer.args.per_device_eval_batch_size = 3
    assert masks(list(trainer.get_eval_dataloader(list(rows())))) == before
    assert masks(list(trainer.get_test_dataloader(rows()))) == before
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]
    assert len({tuple(mask) for _, mask in before}) > 15


def test_each_epoch_has_new_masks_where_there_is_no_shared_memory(tmp_path, monkeypatch):
    def refuse(*_):
        raise FileNotFoundError("/dev/shm")

    monkeypatch.setattr("multiprocessing.heap.BufferWrapper", refuse)
    trainer = attach(build(tmp_path, "BertForMaskedLM", masking(), rows(4), num_train_epochs=2))
    batches = watch(trainer)
    trainer.train()
    assert masks(batches[:1]) != masks(batches[1:])


def test_a_trainer_is_freed_with_its_last_reference(tmp_path):
    trainer = build(tmp_path, "BertForMaskedLM", masking(), rows(), max_steps=1)
    attach(trainer, max_tokens=40).train()
    reference = weakref.ref(trainer)
    del trainer
    assert reference() is None
