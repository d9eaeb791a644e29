"""Attached trainers in two processes, joined by gloo on loopback."""

from functools import partial

import numpy as np
import pytest

from fastcollate import DataCollatorForLanguageModeling, attach
from processes import on_two_ranks
from trainers import DESCENT, RUNS, build, masking, rows, runs_of_a_rank, tokenizer, weights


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
