"""`attach(trainer, compact=...)` ends with the weights of a run without it, for less work."""

import copy
import gc
import logging
import os
import random
import weakref
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import fastcollate as fc
from compacting import (
    CHAT,
    CLASSES,
    JOBS,
    RAGGED,
    STEPS,
    assert_same_run,
    both,
    counting,
    model_of,
    replies,
    runs_of_a_rank,
    sharp,
    trained,
    trainer_of,
    uneven,
)
from flash import use_flash
from processes import on_two_ranks
from trainers import IS_5, build, model, tokenizer, weights

pytestmark = pytest.mark.filterwarnings("ignore:.gradient_checkpointing:FutureWarning")


@pytest.mark.parametrize(
    ("job", "method"), [(job, method) for job in JOBS for method in JOBS[job][4]]
)
def test_each_method_trains_alike(job, method, tmp_path):
    assert_same_run(*both(partial(trainer_of, job, tmp_path), method))


@pytest.mark.parametrize("job", JOBS)
def test_it_removes_most_of_a_very_uneven_batch(job, tmp_path):
    rows = uneven(128, **JOBS[job][3] | {"longest": 20}).to_list()
    rows[::16] = uneven(32, **JOBS[job][3] | {"longest": 400}).to_list()[::4]
    make = partial(trainer_of, job, tmp_path, rows, per_device_train_batch_size=64)
    found, expected = both(make, True)
    assert_same_run(found, expected)
    assert found[2] < expected[2] / 2


SETTINGS = {
    "accumulation": {"gradient_accumulation_steps": 2, "num_train_epochs": 2},
    "checkpointing": {"gradient_checkpointing": True},
    "reentrant checkpointing": {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": True},
    },
    "workers": {"dataloader_num_workers": 1},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("method", JOBS["chat"][4])
def test_settings_of_the_trainer(setting, method, tmp_path):
    assert_same_run(*both(partial(trainer_of, "chat", tmp_path, **SETTINGS[setting]), method))


@pytest.mark.parametrize("job", ["chat", "T5"])
def test_label_smoothing(job, tmp_path):
    def make():
        trainer = trainer_of(job, tmp_path, label_smoothing_factor=0.1)
        trainer.data_collator.model = trainer.model
        return trainer

    assert_same_run(*both(make, "split"))


@pytest.mark.parametrize("method", JOBS["chat"][4])
def test_mixed_precision(method, tmp_path):
    # transformers 4 keeps the setting in the environment.
    with mock.patch.dict(os.environ):
        found, expected = both(partial(trainer_of, "chat", tmp_path, bf16=True), method)
    assert_same_run(found, expected, tolerance=2e-3)


@pytest.mark.parametrize("method", JOBS["chat"][4])
def test_lora_with_checkpointing(method, tmp_path):
    peft = pytest.importorskip("peft", exc_type=ImportError)

    def make():
        adapted = peft.get_peft_model(model_of("chat"), peft.LoraConfig(task_type="CAUSAL_LM"))
        adapted.enable_input_require_grads()
        return build(
            tmp_path, adapted, replies(), uneven(**CHAT), **STEPS | SETTINGS["checkpointing"]
        )

    found, expected = both(make, method)
    assert_same_run(found, expected)
    assert not np.array_equal(found[0], weights(make()))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize("method", ["split", "join", "prefix", "sparse"])
def test_padding_on_the_left_keeps_each_token_its_position(name, method, tmp_path):
    left = copy.deepcopy(tokenizer())
    left.padding_side = "left"

    def make():
        return build(
            tmp_path, sharp(name), fc.DataCollatorForSeq2Seq(left), uneven(**CHAT), **STEPS
        )

    # A split leaves each token in its column, so it can cut only on the right.
    assert_same_run(
        *both(make, method), less_work=method == "sparse" or (IS_5 and method != "split")
    )


def test_flash_attention_gets_one_line_and_its_offsets(tmp_path, monkeypatch):
    def make():
        trainer = trainer_of("chat", tmp_path)
        use_flash(trainer.model, monkeypatch)
        return trainer

    assert_same_run(*both(make, "join"))


def own_collator(rows):
    """It draws from the global generator, which the check must leave alone."""
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    labels = ids.masked_fill((ids == 0) | (torch.rand(ids.shape) < 0.5), -100)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}


class OwnSubclass(transformers.DataCollatorForLanguageModeling):
    pass


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("collator", [own_collator, OwnSubclass(tokenizer(), mlm_probability=0.5)])
def test_a_users_collator_is_kept(collator, is_stream, tmp_path):
    def make():
        data = uneven().to_iterable_dataset() if is_stream else uneven()
        return build(tmp_path, model_of("masked"), collator, data, **STEPS, max_steps=2)

    trainer = fc.attach(make(), compact="split")
    assert trainer.data_collator is collator
    assert_same_run(trained(trainer), trained(make()))


@pytest.mark.parametrize(
    ("budget", "method"), [({"max_tokens": 300}, "split"), ({"pack": 128}, "sparse")]
)
def test_a_budget_may_be_compacted_too(budget, method, tmp_path):
    runs = [fc.attach(trainer_of("chat", tmp_path), **budget, compact=x) for x in (method, False)]
    assert_same_run(*map(trained, runs))


def test_a_second_call_replaces_the_first(tmp_path):
    plain = trained(fc.attach(trainer_of("chat", tmp_path)))
    trainer = fc.attach(fc.attach(trainer_of("chat", tmp_path), compact="split"))
    assert_same_run(trained(trainer), plain, less_work=False)
    trainer = fc.attach(trainer_of("masked", tmp_path), max_tokens=100)
    trainer.data_collator = own_collator
    assert len(trained(fc.attach(trainer, compact=True))[1]) == 2


@pytest.mark.parametrize("value", ["fast", 1, ["split"]])
def test_an_unknown_way_is_refused(value, tmp_path):
    with pytest.raises(ValueError, match=r"compact must be True, False or one of \('split'"):
        fc.attach(trainer_of("chat", tmp_path), compact=value)


@pytest.mark.parametrize(("first", "second"), [("split", False), (False, "prefix")])
def test_a_checkpoint_resumes_with_or_without_it(first, second, tmp_path):
    unbroken = trainer_of("chat", tmp_path, save_strategy="steps", save_steps=1)
    fc.attach(unbroken, compact=first).train()
    resumed = fc.attach(trainer_of("chat", tmp_path), compact=second)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert weights(resumed) == pytest.approx(weights(unbroken), abs=2e-5)


def test_the_check_leaves_no_trace(tmp_path):
    """Sparse logits change no shape that dropout sees, so even its draws must be the same."""

    def run(compact):
        trainer = build(
            tmp_path, model("LlamaForCausalLM", 0.3), replies(), uneven(**CHAT), **STEPS
        )
        found = trained(fc.attach(trainer, compact=compact))
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in trainer.model.modules())
        assert trainer.model.config.attention_dropout == 0.3
        return found, (torch.rand(1).item(), random.random(), np.random.rand())

    (found, draws), (expected, expected_draws) = run("sparse"), run(False)
    assert_same_run(found, expected)
    assert draws == expected_draws


def test_a_run_with_dropout_is_compacted_and_repeats(tmp_path):
    def make():
        return build(tmp_path, model("LlamaForCausalLM", 0.3), replies(), uneven(**CHAT), **STEPS)

    first, plain = both(make, "split")
    assert first[2] < plain[2]
    assert np.array_equal(first[0], trained(fc.attach(make(), compact="split"))[0])


def test_a_way_is_checked_once_a_batch_has_work_for_it(tmp_path):
    def make():
        even = [{"input_ids": [7 + n] * 9, "labels": n % 2} for n in range(8)]
        data = uneven(**CLASSES).from_list(even + uneven(24, **CLASSES).to_list())
        return trainer_of("classes", tmp_path, data.to_iterable_dataset(), max_steps=3)

    assert_same_run(*both(make, "split"))


def test_one_line_is_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "fastcollate"):
        fc.attach(trainer_of("masked", tmp_path), compact=True).train()
    (record,) = [record for record in caplog.records if record.name == "fastcollate"]
    assert record.levelno == logging.INFO
    for part in ("skips the logits of", "so the layers compute", "difference in its check: sparse"):
        assert part in record.message


def test_the_trainer_and_its_model_are_freed_at_once(tmp_path):
    trainer = fc.attach(trainer_of("chat", tmp_path), compact=True)
    trainer.train()
    alive = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("method", ["split", "prefix"])
def test_predictions_keep_their_shape_and_order(method, job, tmp_path):
    found = []
    for compact in (method, False):
        trainer = fc.attach(trainer_of(job, tmp_path), compact=compact)
        data = uneven(8, **JOBS[job][3])
        trainer.predict(data)
        with counting() as work:
            found.append((trainer.predict(data), trainer.evaluate(), sum(work)))
    (ours, our_metrics, less), (theirs, metrics, more) = found
    assert less < more
    assert our_metrics["eval_loss"] == pytest.approx(metrics["eval_loss"], rel=1e-5)
    logits = [x[0] if isinstance(x, tuple) else x for x in (ours.predictions, theirs.predictions)]
    assert logits[0].shape == logits[1].shape
    assert np.array_equal(ours.label_ids, theirs.label_ids)
    is_labelled = theirs.label_ids != -100
    assert logits[0][is_labelled] == pytest.approx(logits[1][is_labelled], abs=1e-4)


def test_rows_without_labels_are_predicted(tmp_path):
    trainer, rows = trainer_of("classes", tmp_path), [{"input_ids": [7] * n} for n in RAGGED[::-1]]
    trainer.args.per_device_eval_batch_size = 32
    with counting() as plain:
        expected = trainer.predict(rows).predictions
    fc.attach(trainer, compact=True).predict(rows)
    with counting() as work:
        assert trainer.predict(rows).predictions == pytest.approx(expected, abs=1e-5)
    assert sum(work) < sum(plain) / 4


def test_generated_predictions_stay_the_same(tmp_path):
    options = {"kind": transformers.Seq2SeqTrainer, "predict_with_generate": True}
    found = [
        fc.attach(trainer_of("T5", tmp_path, **options), compact=compact).predict(
            uneven(8, **JOBS["T5"][3]), max_new_tokens=4
        )
        for compact in ("split", False)
    ]
    assert np.array_equal(found[0].predictions, found[1].predictions)


@pytest.mark.slow
def test_two_ranks(tmp_path, subtests):
    """One test, since the processes take long to start."""
    ranks = on_two_ranks(partial(runs_of_a_rank, tmp_path), tmp_path)
    for rank, (runs, predictions, loop, sharded) in enumerate(ranks):
        for name, (expected, found) in runs.items():
            with subtests.test(name, rank=rank):
                # It allows only one part, and the batch has the width of its longest row.
                is_whole = name == "reentrant, split" or (name == "reentrant" and not IS_5)
                assert_same_run(found, expected, less_work=not is_whole)
        with subtests.test("predict", rank=rank):
            assert predictions[1] == pytest.approx(predictions[0], abs=1e-5)
        with subtests.test("a loop reduces once", rank=rank):
            assert loop[:2] == (1, 1)
            assert loop[3] == pytest.approx(loop[2], abs=1e-5)
        with subtests.test("a sharded model in a loop", rank=rank):
            # Without the engine it gets one part, which has the width of its longest row.
            assert sharded[1] < sharded[0] / (1 + rank * IS_5)
            assert sharded[3] == pytest.approx(sharded[2], abs=1e-5)


def test_batches_without_waste_draw_no_warning(tmp_path, caplog):
    rows = [{"input_ids": [7 + n] * 9, "labels": n % 2} for n in range(8)]
    with caplog.at_level(logging.INFO, "fastcollate"):
        trainer = fc.attach(trainer_of("classes", tmp_path, rows), compact=True)
        trainer.train()
        trainer.evaluate()
    levels = [record.levelno for record in caplog.records if record.name == "fastcollate"]
    assert levels == [logging.INFO] * 2
