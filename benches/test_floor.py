"""Each collator's speed as a share of the floor's, on medium batches.

The floor is the time to fill buffers of the batch's size and hand them to torch, reading nothing.
The targets are for buffers that NumPy fills; the last column is for those that `memset` fills.
"""

from functools import partial

import numpy as np
import pytest
import transformers

import fastcollate as fc
import peers
import workloads

TITLE = "speed on medium batches, as a share of the peer's"
T5 = "google-t5/t5-small"

# Each gives a collator and its rows, from BERT's tokenizer and medium rows.
WORK = {
    "padding": lambda bert, rows: (fc.DataCollatorWithPadding(bert), rows),
    "default": lambda *_: (fc.default_data_collator, workloads.of_one_length()),
    "Seq2Seq": lambda bert, rows: (fc.DataCollatorForSeq2Seq(bert), workloads.translated(rows)),
    "token classification": lambda bert, rows: (
        fc.DataCollatorForTokenClassification(bert),
        workloads.tagged(rows),
    ),
    "flattening": lambda _, rows: (
        fc.DataCollatorWithFlattening(return_flash_attn_kwargs=True),
        rows,
    ),
    "masked LM": lambda bert, rows: (fc.DataCollatorForLanguageModeling(bert), rows),
    "span corruption": lambda *_: (
        fc.DataCollatorForSpanCorruption(workloads.tokenizer(T5)),
        workloads.text_rows(T5),
    ),
}


def collator_and_rows(work):
    return WORK[work](workloads.tokenizer(), workloads.rows("medium"))


def assert_same(batch, expected):
    assert list(batch) == list(expected)
    assert all(np.array_equal(batch[name], expected[name]) for name in expected)


@pytest.fixture
def compare(time_in_turn, tabulate):
    def run(line, ours, name, peer, target, **others):
        times = time_in_turn({"fastcollate": ours, name: peer, **others})
        share = times[name] / times["fastcollate"]
        cells = {
            "Ours": f"{times['fastcollate'] * 1e6:.0f} µs",
            "Peer": f"{name}, {times[name] * 1e6:.0f} µs",
            "Share": f"{share:.0%}",
            "Target": f"{target:.0%}: {'met' if share >= target else 'MISSED'}" if target else "",
        }
        for other in others:
            cells[f"Share of {other}'s"] = f"{times[other] / times['fastcollate']:.0%}"
        tabulate(TITLE, line, cells)

    return run


@pytest.mark.parametrize(
    ("work", "container", "target"),
    [
        ("padding", "lists", 0.5),
        ("padding", "arrays", None),
        ("padding", "tensors", None),
        ("Seq2Seq", "lists", 0.45),
        ("Seq2Seq", "tensors", 0.35),
        ("token classification", "lists", 0.4),
        ("token classification", "tensors", 0.35),
        ("flattening", "lists", None),
        ("flattening", "tensors", 0.22),
        ("masked LM", "lists", 0.25),
        ("span corruption", "lists", 0.2),
        ("default", "tensors", None),
    ],
)
def test_share_of_the_floor(compare, work, container, target):
    collator, rows = collator_and_rows(work)
    ours = partial(collator, workloads.CONTAINERS[container](rows))
    batch = ours()
    if container != "lists":
        assert_same(batch, collator(rows))
    floor, memset = peers.floor(batch), peers.floor(batch, by_memset=True)
    assert floor()["input_ids"].shape == batch["input_ids"].shape
    compare(f"{work}, {container}", ours, "the floor", floor, target, memset=memset)


def test_stacking_tensors_beside_transformers(compare):
    rows = workloads.as_tensors(workloads.of_one_length())
    ours, theirs = (partial(library.default_data_collator, rows) for library in (fc, transformers))
    assert_same(ours(), theirs())
    compare("default, 64 rows of three tensors of 512", ours, "transformers", theirs, 1)


@pytest.mark.parametrize("work", ["padding", "Seq2Seq", "flattening"])
def test_batch_encodings_beside_dicts(compare, work):
    collator, rows = collator_and_rows(work)
    ours, plain = partial(collator, workloads.as_encodings(rows)), partial(collator, rows)
    assert_same(ours(), plain())
    compare(f"{work}, BatchEncoding", ours, "dicts", plain, 0.65)
