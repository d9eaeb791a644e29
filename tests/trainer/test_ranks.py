"""Attached trainers in two processes, joined by gloo on loopback."""

from functools import partial

import numpy as np
import pytest

from fastcollate import DataCollatorForLanguageModeling, attach
from processes import on_two_ranks
from trainers import (
    DESCENT,
    RESUMED,
    RUNS,
    build,
    changed_ranks_of_a_rank,
    masking,
    resumable,
    row_numbers,
    rows,
    runs_of_a_rank,
    tokenizer,
    weights,
)


@pytest.mark.slow
def test_two_ranks(tmp_path, subtests):
    """One test, since the processes take long to start."""
    ranks = on_two_ranks(partial(runs_of_a_rank, tmp_path), tmp_path)
    for run in RUNS:
        steps, epochs, unbroken, resumed = zip(*(results[run] for results in ranks), strict=True)
        with subtests.test("each row is seen once an epoch", run=run):
            assert steps[0] == steps[1]
            first, second = (mine + theirs for mine, theirs in zip(*epochs, strict=True))
            assert sorted(first) == sorted(second) == list(range(24 if run == "rows" else 23))
            assert first != second
        with subtests.test("a resumed run ends with the same weights", run=run):
            same = [np.array_equal(ended, unbroken[0]) for rank in resumed for ended in rank]
            assert same == [True] * 4

    with subtests.test("uneven batches give the gradient of one large batch"):
        causal = DataCollatorForLanguageModeling(tokenizer(), mlm=False)
        options = {"per_device_train_batch_size": 23, **DESCENT}
        whole = build(tmp_path, "LlamaForCausalLM", causal, rows(), **options)
        whole.model_accepts_loss_kwargs = False
        whole.train()
        assert ranks[0]["one step"] == pytest.approx(weights(whole), abs=1e-6)

    with subtests.test("predictions have each row once, with the masks of a single process"):
        alone = attach(build(tmp_path, "BertForMaskedLM", masking(), rows())).predict(rows())
        assert np.array_equal(ranks[0]["predicted"], alone.label_ids)


@pytest.mark.slow
def test_a_run_goes_from_one_rank_to_two_and_back_within_an_epoch(tmp_path, subtests):
    seen = {}
    for kind in RESUMED:
        trainer, batches = resumable(tmp_path / f"{kind}-alone", kind)
        trainer.train()
        seen[kind] = row_numbers(batches[:3])
    ranks = on_two_ranks(partial(changed_ranks_of_a_rank, tmp_path), tmp_path)
    for kind in RESUMED:
        steps = [a + b for a, b in zip(ranks[0][kind], ranks[1][kind], strict=True)]
        trainer, batches = resumable(
            tmp_path / "last", kind, gradient_accumulation_steps=2 - (kind == "stream")
        )
        trainer.train(f"{tmp_path}/{kind}/checkpoint-7")
        on_two = seen[kind] + [row for step in steps for row in step]
        back = seen[kind] + [row for step in steps[:4] for row in step] + row_numbers(batches)
        with subtests.test(kind=kind):
            for run in (on_two, back):
                assert sorted(run[:90]) == list(range(90))
                assert kind == "stream" or sorted(run[90:]) == list(range(90))
            assert trainer.state.global_step == trainer.state.max_steps
