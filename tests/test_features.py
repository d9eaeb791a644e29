"""Each cell of the tables that say which features combine is true."""

import operator
import re
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import fastcollate as fc
from robustness.collators import make, row_for

PAGE = (Path(__file__).parents[1] / "docs/reference/features.md").read_text(encoding="utf-8")


def table(title):
    section = PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0].replace("`", "")
    headings, _, *lines = re.findall(r"^\|(.*)\|$", section, re.MULTILINE)
    names = [name.strip() for name in headings.split("|")]
    cells = [[cell.strip() for cell in line.split("|")] for line in lines]
    return {line[0]: dict(zip(names[1:], line[1:], strict=True)) for line in cells}


COLLATORS, DATA = table("Collators"), table("Data")
KINDS = {
    "DefaultDataCollator": "default",
    "DataCollatorWithPadding": "padding",
    "DataCollatorForMultipleChoice": "choices",
    "DataCollatorForTokenClassification": "tagging",
    "DataCollatorForSeq2Seq": "seq2seq",
    "DataCollatorForLanguageModeling": "masked",
    "DataCollatorForWholeWordMask": "words",
    "DataCollatorForCompletionOnlyLM": "replies",
    "DataCollatorForFillInTheMiddle": "infilling",
    "DataCollatorForPermutationLanguageModeling": "permutation",
    "DataCollatorForSpanCorruption": "spans",
    "DataCollatorWithFlattening": "flattening",
    "DataCollatorForVisionLanguage": "vision",
    "DataCollatorForSpeech": "speech",
    "trl.DataCollatorForLanguageModeling": "sft",
    "trl.DataCollatorForPreference": "preference",
    "trl.DataCollatorForReward": "reward",
    "trl.DataCollatorForUnpairedPreference": "unpaired",
}
JOINING = {
    "": {},
    "layout=Packed()": {"layout": fc.Packed()},
    "padding_free=True": {"padding_free": True},
}


def test_every_collator_has_a_line():
    names = [*fc.__all__, *(f"trl.{name}" for name in fc.trl.__all__)]
    classes = {name for name in names if hasattr(operator.attrgetter(name)(fc), "numpy_call")}
    assert classes == set(COLLATORS)


@pytest.mark.parametrize("limit", ["max_tokens", "pack"])
@pytest.mark.parametrize("name", COLLATORS)
def test_a_collator_takes_a_budget_or_advises_the_one_that_it_takes(name, limit):
    cells, kind = COLLATORS[name], KINDS[name]
    collator = make(kind, **JOINING[cells["Joins rows with"] * (limit == "pack")])
    rows = [row_for(kind, [7, 8, 9, 10])] * 12
    if cells[limit] == "no":
        with pytest.raises(ValueError, match=r"^pack joins rows, .* pass max_tokens$"):
            fc.Loader(rows, collator, **{limit: 24})
        limit = "max_tokens"
    assert 1 < len(list(fc.Loader(rows, collator, **{limit: 24}))) < 12


IDS = [[3 + n] * (1 + n % 7) for n in range(60)]
ROWS = [{"input_ids": ids} for ids in IDS]


def dataset():
    import datasets

    return datasets.Dataset.from_list(ROWS)


SOURCES = {
    "a list": lambda _: ROWS,
    "a datasets.Dataset": lambda _: dataset(),
    "rows from cached": lambda folder: fc.cached(folder, lambda: ROWS, 1),
    "TokenRows": lambda _: fc.TokenRows(np.concatenate(IDS), np.cumsum([0, *map(len, IDS)])),
    "a mixture": lambda _: fc.mix([ROWS[:20], ROWS[20:]], [1, 2]),
    "a datasets.IterableDataset": lambda _: dataset().to_iterable_dataset(),
}


def joined(data, **options):
    return fc.Loader(data, make("flattening"), pack=16, shuffle=True, **options)


def on_ranks(data, **options):
    return [joined(data, rank=rank, world_size=2, sharded=False, **options) for rank in (0, 1)]


def resumed(data, _):
    loaders = on_ranks(data)
    batches = [batch for loader in loaders for batch in islice(loader, 2)]
    (alone := joined(data)).load_state_dict(loaders[0].state_dict())
    return [*batches, *alone]


def attached(data, folder):
    pytest.importorskip("torch")
    from trainers import build

    trainer = build(folder, "LlamaForCausalLM", fc.DataCollatorWithFlattening(), data, max_steps=1)
    return fc.attach(trainer, max_tokens=16).get_train_dataloader()


def packed(data, _):
    pytest.importorskip("datasets")
    return fc.pack_dataset(data, 16)


USES = {
    "repack": lambda data, _: joined(data, repack=True),
    "balance": lambda data, _: [batch for rank in on_ranks(data, balance=True) for batch in rank],
    "Part of mix": lambda data, _: joined(fc.mix([data], [1])),
    "Resumes on other ranks": resumed,
    "attach with max_tokens": attached,
    "pack_dataset": packed,
}


def interleaved(stream):
    import datasets

    halves, until = [stream.take(30), stream.skip(30)], "all_exhausted_without_replacement"
    return joined(datasets.interleave_datasets(halves, stopping_strategy=until))


# What each refusal must advise, and a use of the data that follows that advice.
ADVICE = {
    "balance": ("leave it out$", lambda data: [one for rank in on_ranks(data) for one in rank]),
    "pack_dataset": (r"use Loader\(data, collator, pack=\.\.\.\)$", joined),
    "Part of mix, a mixture": (
        "list its parts, and multiply the weights$",
        lambda _: joined(fc.mix([ROWS[:20], ROWS[20:]], [1, 2])),
    ),
    "Part of mix, a datasets.IterableDataset": ("with datasets.interleave_datasets$", interleaved),
}


@pytest.mark.parametrize("use", DATA["a list"])
@pytest.mark.parametrize("name", DATA)
def test_data_gives_each_token_once_or_is_refused_with_advice_that_does(name, use, tmp_path):
    data = SOURCES[name](tmp_path)
    if DATA[name][use] == "yes":
        batches = USES[use](data, tmp_path)
    else:
        advice, follow = ADVICE.get(use) or ADVICE[f"{use}, {name}"]
        with pytest.raises(ValueError, match=advice):
            USES[use](data, tmp_path)
        batches = follow(data)
    seen = [np.ravel(batch["input_ids"]) for batch in batches]
    assert sorted(np.concatenate(seen)) == list(np.concatenate(IDS))
