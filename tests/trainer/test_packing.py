"""Packed objectives, by hand and through `attach(pack=...)`, against the same rows padded."""

import copy
import logging

import pytest
import torch
import transformers

import fastcollate
from fastcollate import DataCollatorWithFlattening, Packed, attach, pack_dataset
from fastcollate.trainer.versions import transformers_version
from flash import use_flash
from trainers import (
    DESCENT,
    IS_5,
    build,
    losses,
    masking,
    model,
    needs_5,
    rows,
    tokenizer,
    watch,
    weights,
)

ONE_STEP = {"gradient_accumulation_steps": 99, **DESCENT}
BERT, LLAMA, MODERN = "BertForMaskedLM", "LlamaForCausalLM", "ModernBertForMaskedLM"


def masked(**options):
    """A document has the same mask in any batch."""
    return masking(seed=0, per_example=True, **options)


def with_ids_as_labels():
    return rows(labels=lambda ids: [-100, -100, *ids[2:]])


def replies(**options):
    return fastcollate.DataCollatorForCompletionOnlyLM([50], tokenizer=tokenizer(), **options)


def turns():
    return rows(input_ids=lambda ids: [ids[0], 50, *ids[1:]])


def types(ids):
    return [0, 0] + [1] * (len(ids) - 2)


# The model, what makes the collator and the rows, and the layout that transformers 5 needs.
RUNS = {
    "bert": (BERT, masked, lambda: rows(token_type_ids=types), {}),
    "roberta": ("RobertaForMaskedLM", masked, rows, {"position_ids_start": 1}),
    "albert": ("AlbertForMaskedLM", masked, rows, {"block_mask": "bidirectional"}),
    "modernbert": (MODERN, masked, rows, {"block_mask": "bidirectional"}),
    "tags": (
        "BertForTokenClassification",
        lambda: fastcollate.DataCollatorForTokenClassification(tokenizer()),
        lambda: rows(labels=lambda ids: [token % 2 for token in ids]),
        {},
    ),
    "llama": (LLAMA, lambda: masking(mlm=False), rows, {}),
    "gpt2": ("GPT2LMHeadModel", lambda: masking(mlm=False), rows, {}),
    "replies": (LLAMA, replies, turns, {}),
    "seq2seq": (
        LLAMA,
        lambda: fastcollate.DataCollatorForSeq2Seq(tokenizer()),
        with_ids_as_labels,
        {},
    ),
}


def loss(model, collator, data, layout=None, reshape=None):
    collator = copy.copy(collator)
    collator.layout = layout
    batch = collator(data)
    if reshape:
        batch["attention_mask"] = reshape(batch["attention_mask"])
    return model(**batch).loss.item()


def assert_trains_as_padded(trainer, **budget):
    """One step over all the packs equals one step on one padded batch. Gives the packs."""
    plain, collator = copy.deepcopy(trainer.model), copy.copy(trainer.data_collator)
    collator.layout = None
    expected = plain(**collator(list(trainer.train_dataset))).loss
    expected.backward()
    parts = [part if part.grad is None else part - part.grad for part in plain.parameters()]
    batches = watch(attach(trainer, **budget))
    assert losses(trainer) == pytest.approx([expected.item()], abs=1e-4)
    descended = torch.cat([part.detach().flatten() for part in parts]).numpy()
    assert weights(trainer) == pytest.approx(descended, abs=1e-5)
    assert len(batches) > 2
    return batches


@pytest.mark.parametrize("capacity", [None, 20])
@pytest.mark.parametrize("run", RUNS)
def test_the_packed_loss_is_the_padded_one_by_hand_and_through_attach(run, capacity, tmp_path):
    name, make, data, options = RUNS[run]
    collator, data = make(), data()
    trainer = build(tmp_path, name, collator, data, **ONE_STEP)
    if not IS_5 and run in ("albert", "modernbert"):
        # These take no mask that could part a line's documents.
        with pytest.raises(ValueError, match="Pad this model's rows"):
            attach(trainer, pack=60)
        return
    reshape = None
    if not IS_5 and "bert" in name.lower():
        options, reshape = options | {"block_mask": "bidirectional"}, lambda mask: mask[:, 0] == 0
    if transformers_version() < (4, 57) and run == "gpt2":
        # It finds no boundaries in the positions.
        options = {"block_mask": "causal"}
    layout = Packed(capacity=capacity, **options)
    assert loss(trainer.model, collator, list(data), layout, reshape) == pytest.approx(
        loss(trainer.model, collator, list(data))
    )

    given = collator.layout = capacity and Packed(capacity=capacity)
    batches = assert_trains_as_padded(trainer, pack=60)
    assert ("attention_mask" in batches[0]) == ("block_mask" in options)
    assert max(len(batch["input_ids"]) for batch in batches) > 1 or not capacity
    assert (trainer.data_collator, collator.layout) == (collator, given)
    assert len(trainer.predict(data).predictions) == len(data)


@needs_5
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flash"])
def test_documents_past_a_window_keep_it(attention, tmp_path, monkeypatch):
    data = [*rows(8), {"input_ids": list(range(10, 58))}]
    trainer = build(
        tmp_path, model(MODERN, attn_implementation="eager"), masked(), data, **ONE_STEP
    )
    padded = loss(trainer.model, masked(), data)
    layout = Packed(block_mask="bidirectional")
    assert loss(trainer.model, masked(), data, layout) != pytest.approx(padded, abs=1e-3)
    if attention == "flash":
        use_flash(trainer.model, monkeypatch)
        layout = Packed(return_flash_attn_kwargs=True)
        assert loss(trainer.model, masked(), data, layout) == pytest.approx(padded)
    else:
        trainer.model.set_attn_implementation(attention)
        report = fastcollate.check_packing(trainer.model, masked(layout=layout))
        assert "Train it through fastcollate.attach" in str(report)
    assert_trains_as_padded(trainer, pack=48)
    assert fastcollate.check_packing(trainer)


@needs_5
def test_flash_attention_gets_offsets_even_where_one_line_would_pass(tmp_path, monkeypatch):
    trainer = build(tmp_path, LLAMA, masking(mlm=False), rows(), **ONE_STEP)
    use_flash(trainer.model, monkeypatch)
    assert "cu_seq_lens_q" in assert_trains_as_padded(trainer, pack=60)[0]


@pytest.mark.parametrize("collator", [masking(mlm=False), DataCollatorWithFlattening()])
def test_the_cache_is_off_for_packs_and_stays_on_in_the_config(collator, tmp_path, caplog):
    trainer = build(tmp_path, LLAMA, collator, rows(), per_device_eval_batch_size=23)
    without_a_cache = trainer.evaluate()["eval_loss"]
    trainer.model.config.use_cache = True
    with caplog.at_level(logging.INFO, "fastcollate"):
        attach(trainer, pack=60)
    (line,) = [record.message for record in caplog.records if record.name == "fastcollate"]
    assert line.endswith("use_cache=False")
    assert fastcollate.check_packing(trainer)
    assert trainer.model.config.use_cache
    assert trainer.evaluate()["eval_loss"] == pytest.approx(without_a_cache)


@needs_5
@pytest.mark.parametrize("given", [None, Packed(block_mask="bidirectional")])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_block_mask_has_the_dtype_that_the_model_computes_in(given, autocast, tmp_path):
    albert = model("AlbertForMaskedLM", initializer_range=0.2)
    albert = albert if autocast else albert.bfloat16()
    trainer = build(tmp_path, albert, masking(layout=given), rows(), bf16=autocast)
    for budget in [{"pack": 60}, {}][: 1 + bool(given)]:
        batch = next(iter(attach(trainer, **budget).get_train_dataloader()))
        assert batch["attention_mask"].dtype == torch.bfloat16


def test_the_options_that_a_user_set_are_kept_or_refused(tmp_path):
    collator = masking(mlm=False, layout=Packed(block_mask="causal", return_seq_idx=True))
    trainer = build(tmp_path, LLAMA, collator, rows())
    assert {"attention_mask", "seq_idx"} < next(
        iter(attach(trainer, pack=60).get_train_dataloader())
    ).keys()
    collator.layout = Packed(block_mask="bidirectional")
    with pytest.raises(ValueError, match="attention_mask out"):
        attach(trainer, pack=60)


@pytest.mark.parametrize("name", [BERT, "BertForPreTraining"])
@pytest.mark.parametrize(
    "collator",
    [DataCollatorWithFlattening(), masking(mlm=False), replies()],
    ids=["flattening", "causal", "replies"],
)
def test_causal_labels_are_refused_for_a_masked_lm(name, collator, tmp_path):
    trainer = build(tmp_path, name, collator, turns())
    with pytest.raises(ValueError, match=r"use DataCollatorForLanguageModeling\(tokenizer\)"):
        attach(trainer, pack=60)
    trainer.data_collator = transformers.DataCollatorForLanguageModeling(tokenizer())
    batch = next(iter(attach(trainer, pack=60).get_train_dataloader()))
    assert (batch["input_ids"] == tokenizer().mask_token_id).any()


@pytest.mark.parametrize(
    ("name", "wrong", "right"),
    [
        ("BertForTokenClassification", "Seq2Seq", "TokenClassification"),
        (LLAMA, "TokenClassification", "Seq2Seq"),
    ],
)
def test_a_documents_first_label_is_hidden_only_from_a_model_that_shifts(
    name, wrong, right, tmp_path
):
    data = rows(labels=lambda ids: [token % 2 for token in ids])
    wrong, right = (getattr(fastcollate, f"DataCollatorFor{kind}") for kind in (wrong, right))
    trainer = build(tmp_path, name, wrong(tokenizer()), data, **ONE_STEP)
    with pytest.raises(ValueError, match=f"use {right.__name__}"):
        attach(trainer, pack=60)
    trainer.data_collator = right(tokenizer())
    assert_trains_as_padded(trainer, pack=60)


def test_flattening_may_bring_a_masked_lm_the_rows_own_labels(tmp_path):
    data = rows(
        input_ids=lambda ids: [*ids[:-1], 2], labels=lambda ids: [-100] * (len(ids) - 1) + ids[-1:]
    )
    assert losses(attach(build(tmp_path, BERT, DataCollatorWithFlattening(), data), pack=60))


def test_a_sharded_model_gets_what_is_known_without_running_it(tmp_path):
    trainer = build(tmp_path, "RobertaForMaskedLM", masking(), rows())
    trainer.is_fsdp_enabled, seen = True, watch(trainer)
    with pytest.warns(UserWarning, match="not checked for leaks"):
        batch = next(iter(attach(trainer, pack=60).get_train_dataloader()))
    assert (batch["position_ids"].min(), seen) == (1, [])
    trainer.data_collator = masking(mlm=False)
    with pytest.raises(ValueError, match="would learn to copy"):
        attach(trainer, pack=60)


def test_attaching_draws_from_no_generator_and_no_seeded_stream(tmp_path):
    collator = masking(seed=1)
    trainer = build(tmp_path, BERT, collator, rows(), dropout=0.1)
    before = collator.state_dict(), torch.get_rng_state().tolist()
    attach(trainer, pack=60)
    assert (collator.state_dict(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("layout", [None, Packed()])
def test_packs_are_evaluated_as_documents_and_never_lose_predictions(layout, tmp_path):
    data, packs = rows(), pack_dataset(rows(), 32)
    collator = masking(mlm=False, layout=layout)
    trainer = attach(build(tmp_path, LLAMA, collator, packs, per_device_eval_batch_size=23))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.evaluate(data)["eval_loss"])
    trainer.compute_metrics = lambda _: {}
    for run in (trainer.evaluate, trainer.predict):
        with pytest.raises(ValueError, match="evaluate on the rows as they were before packing"):
            run(packs)
    labels = trainer.predict(data).label_ids
    assert [line[line != -100].tolist() for line in labels] == list(data["input_ids"])


@pytest.mark.parametrize("budget", [{"pack": 60}, {"max_tokens": 60}])
def test_a_batch_past_the_budget_is_an_error(budget, tmp_path):
    class Appending(fastcollate.DataCollatorForLanguageModeling):
        """Grows once it has been checked."""

        tail = ()

        def torch_call(self, features):
            grown = [{"input_ids": [*row["input_ids"], *self.tail]} for row in features]
            return super().torch_call(grown)

    trainer = attach(build(tmp_path, LLAMA, Appending(tokenizer(), mlm=False), rows()), **budget)
    trainer.data_collator.tail = [7] * 9
    with pytest.raises(ValueError, match=f"{next(iter(budget))}=60"):
        trainer.train()
