"""`describe`. Expected figures come from the rows by hand, or from batches of a `Loader`."""

import pickle
import random
import subprocess
import sys
import warnings
from xml.etree import ElementTree

import numpy as np
import pytest

import fastcollate
from fastcollate import (
    BatchWarning,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    Loader,
    Packed,
    TokenRows,
    describe,
)
from reference import needs_torch

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")

EOS, NEWLINE = 50256, 198


def chat(prompt, reply, end=(EOS, NEWLINE)):
    """A shared system prompt of 4 tokens comes first."""
    asked = [900, 901, 902, 903, *range(1000 + prompt, 1000 + 2 * prompt)]
    answer = [*range(2000, 2000 + reply), *end]
    return {"input_ids": asked + answer, "labels": [-100] * len(asked) + answer}


# Of 9, 16, 17, 18, 30, 7 and 12 tokens. The last two lack the EOS.
CHATS = [
    chat(1, 2),
    chat(4, 6),
    chat(2, 9),
    chat(3, 9),
    chat(20, 4),
    chat(3, 0, ()),
    chat(6, 2, ()),
]


def counts(found):
    return found.rows, found.truncated, found.without_labels, found.without_eos_label


def numbers(found, kind):
    return list(found.examples[kind])


CONTAINERS = {
    "list": list,
    "dataset": datasets.Dataset.from_list,
    "arrays": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "table": lambda rows: datasets.Dataset.from_list(rows).data.table,
    "transformed": lambda rows: datasets.Dataset.from_list(rows).with_transform(dict),
    "stream": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "iterator": iter,
    "mixture": lambda rows: fastcollate.mix([rows[:3], rows[3:]], [3, 4]),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("layout", [None, Packed(), Packed(capacity=40)])
@pytest.mark.parametrize(("batch_size", "shuffle"), [(1, False), (3, True), (100, False)])
def test_the_rows_that_lose_their_labels_are_named(gpt2, container, layout, batch_size, shuffle):
    collator = DataCollatorForSeq2Seq(gpt2, max_length=16, truncation=True, layout=layout)
    found = describe(CONTAINERS[container](CHATS), collator, batch_size, shuffle=shuffle)
    assert counts(found) == (7, 3, 2, 4)
    assert numbers(found, "truncated") == [2, 3, 4]
    assert numbers(found, "without_labels") == [4, 5]
    assert numbers(found, "without_eos_label") == [3, 4, 5, 6]
    assert list(found.examples["truncated"][4]["input_ids"]) == CHATS[4]["input_ids"]
    assert (found.percentiles[0], found.percentiles[50], found.percentiles[100]) == (7, 16, 30)
    assert sum(found.histogram.values()) == 7
    assert found.cuts == {8: (6, 54), 16: (3, 17), 32: (0, 0)}


def by_hand(rows):
    """Cuts to 16, and sorts the rows."""
    rows = sorted(rows, key=lambda row: len(row["input_ids"]))
    ids, labels = ([row[name][:16] for row in rows] for name in ("input_ids", "labels"))
    mask = [[1] * len(one) for one in ids]
    return {
        "input_ids": fastcollate.pad(ids).tolist(),
        "attention_mask": fastcollate.pad(mask).tolist(),
        "labels": fastcollate.pad(labels, -100).tolist(),
    }


def test_a_function_that_sorts_and_cuts(gpt2):
    found = describe(CHATS, by_hand, 4, tokenizer=gpt2)
    assert counts(found) == (7, 3, 2, 4)
    assert numbers(found, "without_eos_label") == [3, 4, 5, 6]


def test_the_advice_for_a_collator_without_a_tokenizer(gpt2):
    found = describe(CHATS, DataCollatorWithFlattening())
    assert counts(found) == (7, 0, 1, 1)
    assert "not checked for an EOS; pass tokenizer=" in str(found)
    assert counts(describe(CHATS, DataCollatorWithFlattening(), tokenizer=gpt2)) == (7, 0, 1, 2)


def test_an_eos_that_also_pads_and_the_advice_of_the_gathered_warning(gpt2):
    rows = [{"input_ids": [7] * n + [EOS]} for n in (2, 5, 3)]
    found = describe(rows, DataCollatorForLanguageModeling(gpt2, mlm=False))
    assert counts(found) == (3, 0, 0, 3)
    assert "keep_eos=True" in found.warnings[0]
    found = describe(rows, DataCollatorForLanguageModeling(gpt2, mlm=False, keep_eos=True))
    assert (counts(found), found.warnings) == ((3, 0, 0, 0), ())


def test_a_later_turn_that_is_cut_counts_though_an_earlier_one_ended(gpt2):
    turns = {name: CHATS[0][name] + CHATS[1][name] for name in CHATS[0]}
    collator = DataCollatorForSeq2Seq(gpt2, max_length=18, truncation=True)
    assert counts(describe([turns], collator)) == (1, 1, 0, 1)


def test_a_template_that_ends_with_another_token_is_named(gpt2):
    found = describe([chat(2, 2, end=[13])] * 3, DataCollatorForSeq2Seq(gpt2))
    assert "In 3 rows the last label is '.', but the EOS is '<|endoftext|>'" in str(found)


def test_rows_that_were_cut_when_tokenized_are_pointed_out(gpt2):
    rows = [{name: cell[:16] for name, cell in row.items()} for row in CHATS]
    found = describe(rows, DataCollatorForSeq2Seq(gpt2))
    assert counts(found) == (7, 0, 2, 4)
    assert "4 rows have exactly 16 tokens" in str(found)


def test_clean_jobs_are_quiet(bert, t5):
    texts = ["lists are mutable and tuples are not " * n for n in range(5, 14)]
    encoded, roberta = (
        [dict(bert(text)) for text in texts],
        fastcollate.DataCollatorForWholeWordMask,
    )
    tagged = [row | {"labels": [1, 2] * 2 + [0] * (len(row["input_ids"]) - 4)} for row in encoded]
    choices = [dict(bert([text, "a"]), label=1) for text in texts]
    jobs = [
        (encoded, DataCollatorForLanguageModeling(bert, min_masked=1)),
        (encoded, DataCollatorForLanguageModeling(bert, min_masked=1, layout=Packed(capacity=256))),
        (encoded, roberta(bert)),
        ([row | {"label": 1} for row in encoded], DataCollatorWithPadding(bert)),
        (
            [dict(bert(one, padding="max_length", max_length=200)) for one in texts],
            DataCollatorWithPadding(bert),
        ),
        (tagged, fastcollate.DataCollatorForTokenClassification(bert)),
        (choices, fastcollate.DataCollatorForMultipleChoice(bert)),
        ([t5(text, text_target=text[:40]) for text in texts], DataCollatorForSeq2Seq(t5)),
        ([t5(text) for text in texts], fastcollate.DataCollatorForSpanCorruption(t5)),
    ]
    for rows, collator in jobs:
        found = describe(rows, collator, 4)
        assert (counts(found), found.bad) == ((9, 0, 0, 0), 0), collator
        assert found.percentiles[100] == len(
            (t5 if collator.tokenizer is t5 else bert)(texts[-1]).input_ids
        )


def test_a_decoders_labels_are_checked(t5):
    rows = [t5("a house", text_target="Haus " * n) for n in (1, 20, 2)]
    for padding in (True, "max_length"):
        collator = DataCollatorForSeq2Seq(t5, padding=padding, max_length=8, truncation=True)
        assert counts(describe(rows, collator)) == (3, 1, 0, 1)


def test_groups_are_measured(bert):
    rows = [{"query_input_ids": [7], "passage": {"input_ids": [8] * n}} for n in (2, 9, 3)]
    found = describe(rows, DataCollatorWithPadding(bert, max_length=4, truncation=True))
    assert (numbers(found, "truncated"), found.percentiles[100]) == ([1], 9)
    assert found.tokens["plain"] == 3 * (1 + 4)


def test_a_preference_pair_is_as_good_as_its_worse_answer(gpt2):
    sizes = [(2, 1, 1), (2, 1, 6), (9, 1, 1)]
    rows = [
        {"prompt_ids": [5] * p, "chosen_ids": [6] * c + [EOS], "rejected_ids": [7] * r + [EOS]}
        for p, c, r in sizes
    ]
    collator = fastcollate.trl.DataCollatorForPreference(EOS, max_length=8)
    found = describe(rows, collator, tokenizer=gpt2)
    assert counts(found) == (3, 2, 1, 2)
    assert found.percentiles[100] == 11


@pytest.mark.parametrize("layout", [None, Packed(capacity=64)])
def test_rows_that_are_packs_count_as_one(gpt2, layout):
    packs = [
        {"input_ids": [7, EOS, 8, 9, EOS], "seq_lengths": [2, 3]},
        {"input_ids": [7, 8, 9, 9, EOS], "seq_lengths": [2, 3]},
        {"input_ids": [7, 8, EOS], "seq_lengths": [3]},
    ]
    collator = DataCollatorForLanguageModeling(gpt2, mlm=False, keep_eos=True, layout=layout)
    found = describe(packs, collator)
    assert (counts(found), numbers(found, "without_eos_label")) == ((3, 0, 0, 1), [1])
    assert (found.percentiles[0], found.percentiles[100]) == (3, 5)
    assert "max_tokens" not in found.tokens


def test_the_shares_are_those_of_the_batches(gpt2):
    found = describe(CHATS[:4], DataCollatorForSeq2Seq(gpt2), 2)
    assert found.tokens["plain"] == 2 * 16 + 2 * 18
    assert (found.padding, found.labelled, found.shared) == pytest.approx((8 / 68, 34 / 60, 8 / 60))
    assert (found.tokens["pack"], found.tokens["compact"]) == (60, 52)


def test_tokens_that_a_mask_hides_are_no_part_of_a_shared_prefix(bert):
    rows = [{"input_ids": [7, 8, 0, last], "attention_mask": [1, 1, 0, 1]} for last in (5, 6)]
    assert describe(rows, DataCollatorWithPadding(bert), batch_size=2).shared == 2 / 6


def test_an_encoder_shares_no_prefix(bert):
    found = describe([{"input_ids": [7, 8, 9], "label": 0}] * 2, DataCollatorWithPadding(bert))
    assert (found.shared, found.labelled, found.tokens["compact"]) == (0.5, None, 6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pad_to_multiple_of": 8},
        {"max_length": 50, "truncation": True},
        {"layout": Packed(capacity=128)},
    ],
)
def test_the_line_to_paste_computes_the_tokens_that_were_promised(gpt2, options):
    rng = np.random.default_rng(0)
    rows = [chat(*rng.integers(1, 50, 2).tolist()) for _ in range(300)]
    collator = DataCollatorForSeq2Seq(gpt2, return_tensors="np", **options)
    found = describe(rows, collator, 8)
    assert str(found).endswith(found.call)
    loader = eval(found.call, {"fastcollate": fastcollate, "rows": rows, "collator": collator})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", BatchWarning)
        computed = sum(batch.input_ids.size for batch in loader)
        plain = sum(batch.input_ids.size for batch in Loader(rows, collator, batch_size=8))
    assert computed == found.tokens["pack" if "layout" in options else "max_tokens"] < plain
    assert plain == found.tokens["plain"]


def test_the_collator_and_the_seeds_stay_as_they_were(bert):
    rows = [{"input_ids": [2000] * n, "word": [1] * n, "tags": [1] * n} for n in (30, 40, 50)]
    collator, twin = (
        DataCollatorForLanguageModeling(bert, seed=1, return_tensors="np") for _ in "ab"
    )
    before = pickle.dumps(collator), random.getstate(), np.random.get_state()[1].tolist()

    def noisy(rows):
        random.random(), np.random.random(1000)
        return collator(rows)

    for described in (collator, noisy, collator):
        assert "'tags' was padded with 0" in describe(rows, described).warnings[0]
    assert (pickle.dumps(collator), random.getstate(), np.random.get_state()[1].tolist()) == before
    with pytest.warns(BatchWarning, match="tags") as given:
        np.testing.assert_equal(dict(collator(rows)), dict(twin(rows)))
    assert len(given) == 2
    assert describe(rows, collator).warnings


@needs_torch
def test_the_collators_of_transformers_keep_their_generators_and_the_rows(bert):
    import torch

    rows = [dict(bert("lists are mutable " * n)) for n in (10, 20)]
    for seed in (None, 1):
        collator = transformers.DataCollatorForLanguageModeling(bert, seed=seed)
        before = torch.get_rng_state()
        assert counts(describe(rows, collator)) == (2, 0, 0, 0)
        assert torch.get_rng_state().equal(before)
        assert collator.generator is None
    choices = [dict(bert(["a", "b c"]), label=1)]
    assert describe(choices, transformers.DataCollatorForMultipleChoice(bert)).bad == 0
    assert choices[0]["label"] == 1


def test_a_warning_names_the_row_of_the_data(gpt2):
    rows = [gpt2("Q: a A: b")] * 5 + [gpt2("no reply")] * 3
    collator = fastcollate.DataCollatorForCompletionOnlyLM("A:", tokenizer=gpt2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (message,) = describe(rows, collator, 4).warnings
    assert "row 5" in message


@pytest.mark.parametrize("container", ["list", "dataset", "iterator"])
def test_bad_rows_are_named_and_left_out(gpt2, container):
    rows = CHATS[:4] * 3
    rows[1], rows[6] = rows[1] | {"input_ids": None}, rows[6] | {"input_ids": [7, None] * 5}
    found = describe(CONTAINERS[container](rows), DataCollatorForSeq2Seq(gpt2), 4)
    assert (counts(found), found.bad, numbers(found, "bad")) == ((12, 0, 0, 0), 2, [1, 6])
    assert sum(found.histogram.values()) == 10
    assert "row 6: column 'input_ids'" in str(found)


@pytest.mark.parametrize("odd", range(4))
def test_the_row_that_differs_from_the_others_is_blamed(gpt2, odd):
    rows = [{"input_ids": [7], **({} if at == odd else {"label": 1})} for at in range(4)]
    assert list(describe(rows, DataCollatorWithPadding(gpt2)).errors) == [odd]


def test_a_collator_that_refuses_everything_is_not_run_to_the_end(gpt2):
    found = describe([{"text": "a"}] * 100_000, DataCollatorWithPadding(gpt2), 10)
    assert (found.rows, found.bad) == (1000, 1000)
    assert "refused every row" in str(found)
    assert "Tokenize them first" in found.errors[0]


def test_a_sample_and_a_stream_say_so_in_every_heading(gpt2):
    def endless():
        while True:
            yield from CHATS

    collator = DataCollatorForSeq2Seq(gpt2)
    cases = {
        "first 10,000 rows": describe(endless(), collator, 100),
        "sample of 50 rows": describe(CHATS * 20, collator, max_rows=50),
    }
    for words, found in cases.items():
        headings = [line for line in str(found).splitlines() if line[:1].isupper()]
        assert all(words in heading for heading in headings if not heading.startswith("For "))
    assert [found.total_rows for found in cases.values()] == [None, 140]
    assert "sample" not in str(describe(CHATS, collator, max_rows=7))


def test_token_rows_text_and_no_rows(gpt2):
    windows = TokenRows.split([7, 8, EOS, 9, EOS, 5, 5], eos_id=EOS)
    assert counts(describe(windows, DataCollatorWithFlattening(), tokenizer=gpt2)) == (3, 0, 0, 1)
    found = describe(["a b c", "d"], lambda texts: gpt2(texts, padding=True))
    assert (found.padding, found.percentiles[100]) == (pytest.approx(1 / 3), 3)
    assert "truncation in the collator can't be seen" in str(found)
    assert str(describe([], DataCollatorWithFlattening())).startswith("0 rows")


def test_the_page_has_a_chart_and_keeps_the_text_of_users_as_text(gpt2):
    def collate(rows):
        warnings.warn("<script>\x1b[2J", stacklevel=1)
        return by_hand(rows)

    found = describe(CHATS, collate)
    page = ElementTree.fromstring(found._repr_html_())
    assert len(page.findall(".//svg/rect")) == len(found.histogram)
    assert "<script>\\x1b[2J" in "".join(page.itertext())
    assert "\x1b" not in str(found)


def test_neither_function_imports_torch():
    code = """
import sys, types, fastcollate
tokenizer = types.SimpleNamespace(pad_token_id=0, decode=lambda ids: "".join(map(chr, ids)))
collator = fastcollate.DataCollatorWithFlattening()
print(fastcollate.describe([[97, 98]], collator).bad, fastcollate.show([[97, 98]], tokenizer))
assert not {"torch", "transformers"} & set(sys.modules)
"""
    printed = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert printed.stdout.startswith("0 A batch")
    assert printed.stdout.endswith("  ab\n")
