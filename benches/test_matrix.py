"""Every collator with every container, beside its peer. None may be slower.

A peer reads no Arrow, so there it gets lists, and the time to make those is not counted.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pytest
import transformers
from trl.trainer import dpo_trainer, reward_trainer, sft_trainer

import fastcollate as fc
import peers
import workloads

pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list", "ignore:To copy")
TITLE = "times faster than the peer, and our time"


class Case(NamedTuple):
    ours: Callable
    peer: Callable
    rows: list
    # If not, as with random masks, the benchmarks of each objective check the batches.
    agree: bool = True


def drop_in(name, rows, *, agree=True, **options):
    args = () if name in ("DefaultDataCollator", "DataCollatorWithFlattening") else [bert()]
    ours, peer = (getattr(library, name)(*args, **options) for library in (fc, transformers))
    return Case(ours, peer, rows, agree)


def beside_causal_lm(collator, name, **options):
    """transformers has no such objective. Its causal labels take less work."""
    tokenizer = workloads.tokenizer(name)
    peer = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return Case(collator(tokenizer=tokenizer), peer, workloads.text_rows(name, **options), False)


def multiple_choice():
    """16 rows of 4 choices, which have one length so that an array can hold them."""
    rows = [
        {name: [cell] * 4 for name, cell in row.items()} | {"label": 1}
        for row in workloads.rows("medium", 16)
    ]
    case = drop_in("DataCollatorForMultipleChoice", rows)
    # transformers takes the label out of each row.
    return case._replace(peer=lambda rows: case.peer([dict(row) for row in rows]))


def whole_words():
    """transformers finds words by their offsets, which it can't pad."""
    rows = workloads.text_rows(
        padding="max_length", return_offsets_mapping=True, return_special_tokens_mask=True
    )
    options = {"whole_word_mask": True, "mask_replace_prob": 1, "random_replace_prob": 0}
    return drop_in("DataCollatorForLanguageModeling", rows, agree=False, **options)


def speech():
    processor = transformers.AutoProcessor.from_pretrained("facebook/wav2vec2-base-960h")
    rows = workloads.clips(processor, as_lists=True)[:4]
    return Case(
        fc.DataCollatorForSpeech(processor), partial(peers.by_the_processor, processor), rows
    )


def medium():
    return workloads.rows("medium")


bert = workloads.tokenizer
CASES = {
    "default": lambda: drop_in("DefaultDataCollator", workloads.of_one_length()),
    "padding": lambda: drop_in("DataCollatorWithPadding", medium()),
    "Seq2Seq": lambda: drop_in("DataCollatorForSeq2Seq", workloads.translated(medium())),
    "token classification": lambda: drop_in(
        "DataCollatorForTokenClassification", workloads.tagged(medium())
    ),
    "multiple choice": multiple_choice,
    "flattening": lambda: drop_in("DataCollatorWithFlattening", medium()),
    "causal LM": lambda: drop_in("DataCollatorForLanguageModeling", medium(), mlm=False),
    "masked LM": lambda: drop_in("DataCollatorForLanguageModeling", medium(), agree=False),
    "whole words": whole_words,
    "permutation": lambda: drop_in(
        "DataCollatorForPermutationLanguageModeling",
        [{"input_ids": row["input_ids"][:256]} for row in workloads.rows("long")],
        agree=False,
    ),
    "span corruption": lambda: beside_causal_lm(
        fc.DataCollatorForSpanCorruption, "google-t5/t5-small"
    ),
    "replies only": lambda: beside_causal_lm(
        partial(fc.DataCollatorForCompletionOnlyLM, "### Assistant:", "### Human:"),
        "FacebookAI/roberta-base",
        prefix="### Human: Explain.\n### Assistant: ",
    ),
    "speech": speech,
    "trl's SFT": lambda: Case(
        fc.trl.DataCollatorForLanguageModeling(0),
        sft_trainer.DataCollatorForLanguageModeling(0),
        workloads.supervised(),
    ),
    "trl's DPO": lambda: Case(
        fc.trl.DataCollatorForPreference(0),
        dpo_trainer.DataCollatorForPreference(0),
        workloads.prompted_pairs(),
    ),
    "trl's reward": lambda: Case(
        fc.trl.DataCollatorForReward(0),
        reward_trainer.DataCollatorForPreference(0),
        workloads.pairs(),
    ),
}
# These peers fail on these containers, and so get lists.
LISTS_FOR_THE_PEER = {("trl's DPO", "arrays"), ("trl's DPO", "tensors")}


@cache
def case_of(work):
    return CASES[work]()


@pytest.mark.parametrize("container", workloads.CONTAINERS)
@pytest.mark.parametrize("work", CASES)
def test_beside_the_peer(time_in_turn, tabulate, work, container):
    case, convert = case_of(work), workloads.CONTAINERS[container]
    gets_lists = container == "Arrow" or (work, container) in LISTS_FOR_THE_PEER
    ours = partial(case.ours, convert(case.rows))
    peer = partial(case.peer, case.rows if gets_lists else convert(case.rows))
    batch, expected = ours(), peer()
    if case.agree:
        assert list(batch) == list(expected)
        assert all(np.array_equal(batch[name], expected[name]) for name in expected)
    else:
        assert len(batch["labels"]) == len(expected["labels"])
    times = time_in_turn({"fastcollate": ours, "peer": peer}, rounds=5)
    ratio = times["peer"] / times["fastcollate"]
    text = f"{ratio:.{int(ratio < 10)}f}×{'†' * gets_lists}, {times['fastcollate'] * 1e6:,.0f} µs"
    tabulate(f"{TITLE} (†: the peer got lists)", work, {container: text + " SLOWER" * (ratio < 1)})
