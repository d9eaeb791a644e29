"""What `attach` refuses. Each test follows the advice, and checks the batches that it then gets."""

import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

import fastcollate
from fastcollate import DataCollatorWithFlattening, attach
from trainers import (
    FIRST_WORD,
    build,
    losses,
    masking,
    model,
    needs_5,
    row_numbers,
    rows,
    tokenizer,
)

BERT, T5 = "BertForMaskedLM", "T5ForConditionalGeneration"
TOKENS, PACK = {"max_tokens": 40}, {"pack": 40}


class OwnSampler(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return range(23)


def make(folder, name=BERT, budget=None, **options):
    stock = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.0)
    return build(folder, name, **{"collator": stock, "data": rows()} | options)


def assert_has_each_row_once(trainer):
    firsts = [
        batch["input_ids"][batch["position_ids"] == 0]
        if "position_ids" in batch
        else batch["input_ids"][:, 0]
        for batch in trainer.get_train_dataloader()
    ]
    assert sorted(int(first) - FIRST_WORD for line in firsts for first in line) == list(range(23))


PADDING = fastcollate.DataCollatorWithPadding(tokenizer())
CLASSES = {"name": "BertForSequenceClassification", "data": rows(labels=lambda ids: 1)}
# For each message: how the trainer is made, and the change that the message asks for.
REFUSED = {
    "so pass one": ({"budget": TOKENS | PACK}, {"budget": TOKENS}),
    "max_tokens must be an integer": ({"budget": {"max_tokens": 0}}, {"budget": TOKENS}),
    "more than max_tokens=8": ({"budget": {"max_tokens": 8}}, {"budget": TOKENS}),
    "no train_dataset; give it one": ({"data": None}, {"data": rows()}),
    "workers on a stream.*set dataloader_num_workers=0": (
        {"data": rows().to_iterable_dataset(), "max_steps": 1, "dataloader_num_workers": 1},
        {"dataloader_num_workers": 0},
    ),
    "OwnSampler._get_train_sampler.*remove that": ({"kind": OwnSampler}, {"kind": None}),
    "or leave max_tokens out": ({"kind": OwnSampler}, {"budget": {}}),
    "auto_find_batch_size.*unset": (
        {"auto_find_batch_size": True},
        {"auto_find_batch_size": False},
    ),
    "split_batches.*unset": (
        {"accelerator_config": {"split_batches": True}},
        {"accelerator_config": None},
    ),
    "dispatch_batches.*unset": (
        {"accelerator_config": {"dispatch_batches": True}},
        {"accelerator_config": None},
    ),
    "no packed layout.*pass max_tokens": (
        {"budget": PACK, "collator": PADDING},
        {"budget": TOKENS},
    ),
    "encoder-decoder model; pass max_tokens": ({"budget": PACK, "name": T5}, {"budget": TOKENS}),
    "a label for each token.*pass max_tokens.*DataCollatorWithPadding": (
        {"budget": PACK, "collator": DataCollatorWithFlattening(), **CLASSES},
        {"budget": TOKENS, "collator": PADDING},
    ),
    "no replacement for .*lambda.*to a fastcollate collator": (
        {"collator": lambda rows: rows},
        {"collator": PADDING},
    ),
}
if hasattr(transformers.TrainingArguments, "train_sampling_strategy"):
    REFUSED["sequential.*unset"] = (
        {"train_sampling_strategy": "sequential"},
        {"train_sampling_strategy": "random"},
    )


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_leaves_the_trainer_as_it_was_and_its_advice_works(message, tmp_path):
    refused, advised = REFUSED[message]
    options = {"budget": TOKENS} | refused
    trainer = make(tmp_path, **options)
    collator = trainer.data_collator
    with pytest.raises(ValueError, match=message):
        attach(trainer, **options["budget"])
    assert trainer.data_collator is collator
    assert type(trainer) in (transformers.Trainer, OwnSampler)
    options |= advised
    assert_has_each_row_once(attach(make(tmp_path, **options), **options["budget"]))


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("several GPUs in one process", lambda trainer: setattr(trainer.args, "_n_gpu", 2)),
        ("sequence parallelism", lambda trainer: setattr(trainer.model, "_tp_size", 2)),
    ],
)
def test_devices_that_share_a_batch_take_no_budget(message, change, tmp_path):
    trainer = make(tmp_path)
    change(trainer)
    with pytest.raises(ValueError, match=f"{message}.*or leave max_tokens out"):
        attach(trainer, **TOKENS)
    assert_has_each_row_once(attach(trainer))


def test_too_few_rows_for_a_step_of_all_ranks_are_kept_without_drop_last(tmp_path, monkeypatch):
    trainer = make(tmp_path, dataloader_drop_last=True)
    monkeypatch.setattr(transformers.TrainingArguments, "world_size", 2)
    with pytest.raises(ValueError, match=r"no step on 2 ranks.*dataloader_drop_last=False"):
        attach(trainer, max_tokens=999)
    trainer.args.dataloader_drop_last = False
    assert len(attach(trainer, max_tokens=999).get_train_dataloader()) == 1


def test_a_stock_collator_that_was_changed_is_replaced_by_hand(tmp_path):
    trainer = make(tmp_path)
    trainer.data_collator.torch_mask_tokens = print
    with pytest.raises(ValueError, match=r"torch_mask_tokens.*a fastcollate collator yourself"):
        attach(trainer)
    trainer.data_collator = PADDING
    assert_has_each_row_once(attach(trainer))


def test_a_method_that_was_set_on_the_object_works_from_a_subclass(tmp_path):
    class Constant(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return model(**inputs).logits.sum() * 0 + 3

    trainer = make(tmp_path)
    trainer.compute_loss = print
    with pytest.raises(ValueError, match=r"trainer\.compute_loss was set.*in a subclass instead"):
        attach(trainer)
    assert losses(attach(make(tmp_path, kind=Constant, max_steps=1))) == [3]


def test_an_old_transformers_is_named_and_trains_without_attach(tmp_path, monkeypatch):
    trainer = make(tmp_path, collator=masking(), max_steps=1)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.52.4")
    with pytest.raises(ImportError, match=r"needs transformers 4\.53 or later, not 4\.52\.4"):
        attach(trainer)
    assert losses(trainer)[0] > 0


def test_only_a_trainer_is_taken():
    with pytest.raises(ValueError, match="attach takes a built trainer, not a SimpleNamespace"):
        attach(SimpleNamespace())


class OneShot(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = iter(rows().to_list())

    def __iter__(self):
        return self.rows


def refuse(trainer):
    with pytest.raises(ValueError, match="more than max_tokens=3"):
        attach(trainer, max_tokens=3)


@pytest.mark.parametrize(
    "look",
    [
        refuse,
        lambda trainer: attach(attach(trainer, max_tokens=40)),
        lambda trainer: (refuse(trainer), attach(trainer, max_tokens=40)),
        lambda trainer: (fastcollate.check_packing(trainer), fastcollate.check_packing(trainer)),
        fastcollate.profile,
    ],
    ids=["refused", "attached twice", "refused and then attached", "checked", "profiled"],
)
def test_a_look_at_a_one_shot_stream_takes_no_row_from_training(look, tmp_path):
    collator = fastcollate.DataCollatorWithFlattening()
    trainer = build(tmp_path, "LlamaForCausalLM", collator, OneShot(), max_steps=3)
    look(trainer)
    assert sorted(row_numbers(trainer.get_train_dataloader())) == list(range(23))


@needs_5
def test_filler_is_refused_where_a_routers_loss_would_count_it(tmp_path):
    options = {"num_local_experts": 4, "num_key_value_heads": 2, "output_router_logits": True}
    mixtral = model("MixtralForCausalLM", router_aux_loss_coef=0.02, **options)

    def collator(layout):
        return fastcollate.DataCollatorForLanguageModeling(tokenizer(), mlm=False, layout=layout)

    filled, advice = collator(fastcollate.Packed(capacity=128)), "Leave capacity and pad_to_mul"
    report = fastcollate.check_packing(mixtral, filled)
    assert not report
    assert advice in str(report)
    with pytest.raises(ValueError, match=advice):
        attach(build(tmp_path, mixtral, filled, rows()), pack=128)
    with pytest.warns(fastcollate.BatchWarning, match=advice):
        attach(build(tmp_path, mixtral, filled, rows()))
    attach(build(tmp_path, mixtral, collator(fastcollate.Packed()), rows()), pack=128)
    padded, packed = (collator(one)(rows(6).to_list()) for one in (None, fastcollate.Packed()))
    torch.testing.assert_close(mixtral(**packed).aux_loss, mixtral(**padded).aux_loss)


@needs_5
def test_prompt_tuning_is_advised_to_pad(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    tuned = peft.get_peft_model(model("LlamaForCausalLM"), config)
    collator = fastcollate.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    trainer = build(tmp_path, tuned, collator, rows(), max_steps=1)
    with pytest.raises(ValueError, match=r"Pad its rows.* pass max_tokens in place of pack"):
        attach(trainer, pack=64)
    assert attach(trainer, max_tokens=64).train().global_step == 1
