"""Budgets under `attach` for streams, groups and speech."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import fastcollate as fc
from fastcollate import attach
from processes import on_two_ranks
from trainers import RUNS, build, row_numbers, rows, streams_of_a_rank, tokenizer, watch, weights


class ReadOnce(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.rows = iter(data)

    def __iter__(self):
        yield from self.rows


STREAMS = {"dataset": lambda data: data.to_iterable_dataset(), "read once": ReadOnce}


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("run", ["max_tokens", "pack"])
def test_a_stream_gives_each_row_once_within_the_budget(run, stream, tmp_path, monkeypatch):
    monkeypatch.setattr("fastcollate.data.sources.previewed._FIRST_ROWS", 10)
    name, collator, budget = RUNS[run]
    data = STREAMS[stream](rows(40, note=lambda _: "for no model"))
    trainer = attach(
        attach(build(tmp_path, name, collator(), data, max_steps=1), **budget), **budget
    )
    batches = list(trainer.get_train_dataloader())
    assert sorted(row_numbers(batches)) == list(range(40))
    assert max(batch["input_ids"].numel() for batch in batches) <= max(budget.values())


@pytest.mark.parametrize("run", ["max_tokens", "pack"])
def test_a_run_on_a_stream_resumes_and_has_other_batches_in_each_epoch(run, tmp_path):
    name, collator, budget = RUNS[run]

    def make(**options):
        data = rows(40).to_iterable_dataset()
        return attach(
            build(tmp_path, name, collator(), data, 0.1, max_steps=24, **options), **budget
        )

    steps = len(list(make().get_train_dataloader()))
    unbroken = make(save_strategy="steps", save_steps=5)
    batches = watch(unbroken)
    unbroken.train()
    seen = row_numbers(batches)
    assert (steps < 20, sorted(seen[:40])) == (True, list(range(40)))
    assert seen[40:50] != seen[:10]
    resumed = make()
    resumed.train(str(tmp_path / "checkpoint-5"))
    assert np.array_equal(weights(resumed), weights(unbroken))


@pytest.mark.slow
def test_streams_on_two_ranks(tmp_path):
    ranks = on_two_ranks(partial(streams_of_a_rank, tmp_path), tmp_path)
    for (steps, first, trained), (other_steps, second, other) in zip(*ranks, strict=True):
        assert steps == other_steps
        assert len(first + second) == len({*first, *second}) > 70
        assert np.array_equal(trained, other)


class TwoTowers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.EmbeddingBag(100, 4, padding_idx=0)

    def forward(self, anchor_input_ids, positive_input_ids, **_masks):
        return {"loss": -(self.words(anchor_input_ids) * self.words(positive_input_ids)).mean()}


def test_rows_of_groups_alone(tmp_path):
    data = rows(40, positive_input_ids=lambda ids: ids * 2).rename_column(
        "input_ids", "anchor_input_ids"
    )
    trainer = build(tmp_path, TwoTowers(), fc.DataCollatorWithPadding(tokenizer()), data)
    batches = watch(attach(trainer, max_tokens=90))
    trainer.train()
    assert max(batch["positive_input_ids"].numel() for batch in batches) <= 90
    assert sum(len(batch["anchor_input_ids"]) for batch in batches) == 40


def test_speech(tmp_path):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    sizes |= {
        "conv_dim": (8,),
        "conv_stride": (5,),
        "conv_kernel": (10,),
        "num_conv_pos_embedding_groups": 2,
    }
    model = transformers.Wav2Vec2ForCTC(
        transformers.Wav2Vec2Config(vocab_size=100, mask_time_prob=0.0, **sizes)
    )
    data = rows(20, input_values=lambda ids: [0.5, -0.5] * 50 * len(ids)).rename_column(
        "input_ids", "labels"
    )
    collator = fc.DataCollatorForSpeech(transformers.Wav2Vec2FeatureExtractor())
    trainer = attach(build(tmp_path, model, collator, data), max_tokens=4000)
    batches = watch(trainer)
    assert np.isfinite(trainer.train().training_loss)
    assert max(batch["input_values"].numel() for batch in batches) <= 4000
    assert sum(len(batch["labels"]) for batch in batches) == 20


def test_fill_in_the_middle_is_packed(tmp_path):
    sentinels = {"prefix_token": 97, "suffix_token": 98, "middle_token": 99}
    collator = fc.DataCollatorForFillInTheMiddle(tokenizer(), 1, **sentinels)
    trainer = attach(build(tmp_path, "LlamaForCausalLM", collator, rows()), pack=32)
    assert fc.check_packing(trainer)
    packing = dataclasses.replace(collator, layout=fc.Packed())
    assert fc.check_packing(trainer.model, packing)
    for data in (rows(), rows().to_list()):
        assert fc.check_packing(build(tmp_path, "LlamaForCausalLM", packing, data))
    batches = watch(trainer)
    trainer.train()
    firsts = torch.cat([batch["input_ids"][batch["position_ids"] == 0] for batch in batches])
    assert firsts.tolist() == [97] * 23


def test_sentence_transformers_is_said_to_be_unsupported(tmp_path):
    kind = type("Trainer", (transformers.Trainer,), {"__module__": "sentence_transformers.trainer"})
    with pytest.raises(ValueError, match="sentence-transformers' trainers are unsupported"):
        attach(build(tmp_path, "BertForMaskedLM", None, rows(), kind=kind))
