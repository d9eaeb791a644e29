"""A budget bounds every sequence of a row, and every batch that is delivered."""

import functools

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate import Loader
from released.loaders import loader_of_passages
from released.stored import read
from tiny import TOKENIZER

pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")
PADDER = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
FLATTENER = fc.DataCollatorWithFlattening("np")
MASKER = fc.DataCollatorForLanguageModeling(TOKENIZER, return_tensors="np", mlm_probability=0.5)
needs_layout = pytest.mark.skipif(not hasattr(MASKER, "layout"), reason="no packed objectives")

# From a length to the rest of a row.
KINDS = {
    "prefixed": lambda n: {"passage_input_ids": [7] * n},
    "nested": lambda n: {"passage": {"input_ids": [7] * n}},
    "several": lambda n: {"negative_input_ids": [[7], [7] * n]},
    "nested several": lambda n: {"negative": {"input_ids": [[7] * n, [7]]}},
    "decoder": lambda n: {"decoder_input_ids": [7] * n},
    "labels": lambda n: {"labels": [7] * n},
}
CONTAINERS = [list, iter, pa.Table.from_pylist]


def sizes(batch):
    for column in batch.values():
        yield from sizes(column) if isinstance(column, fc.Batch) else [column.size]


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25, deadline=None)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 9), st.integers(10, 40)), min_size=1, max_size=30),
    budget=st.integers(80, 200),
    multiple=st.sampled_from([None, 8]),
    shuffle=st.booleans(),
)
def test_no_column_exceeds_max_tokens(kind, lengths, budget, multiple, shuffle):
    rows = [{"input_ids": [5] * a, "n": n} | KINDS[kind](b) for n, (a, b) in enumerate(lengths)]
    pads = {"decoder": {"decoder_input_ids": 0}, "labels": {"labels": -100}}.get(kind)
    collator = fc.DataCollatorWithPadding(TOKENIZER, True, None, multiple, "np", pad_values=pads)
    plans = []
    for container in CONTAINERS:
        batches = list(Loader(container(rows), collator, max_tokens=budget, shuffle=shuffle))
        assert max(size for batch in batches for size in sizes(batch)) <= budget
        plans.append(numbers(batches))
        assert sorted(n for batch in plans[-1] for n in batch) == list(range(len(rows)))
    assert plans[0] == plans[2]


def test_groups_need_no_plain_ids_and_a_long_one_is_named():
    rows = [{"query": {"input_ids": [7] * n}, "n": n} for n in (1, 5, 2)]
    data = datasets.Dataset.from_list(rows).select([2, 1, 0])
    with pytest.raises(fc.RowError, match="raise it") as caught:
        Loader(data, PADDER, max_tokens=4)
    assert (caught.value.row, caught.value.column) == (1, "query.input_ids")
    assert numbers(Loader(data, PADDER, max_tokens=5)) == [[5], [2, 1]]


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_plan_by_the_ids_is_kept_where_it_holds_the_longer_groups(container, shuffle):
    plain = [{"input_ids": [5] * (1 + n % 7), "n": n} for n in range(30)]
    rows = [row | KINDS["prefixed"](10 + row["n"] * 11 % 30) for row in plain]
    options = {"max_tokens": 160, "batch_size": 4, "shuffle": shuffle}
    assert numbers(Loader(container(rows), PADDER, **options)) == numbers(
        Loader(container(plain), PADDER, **options)
    )


def test_an_old_plan_is_finished_with_a_warning_and_the_next_epoch_is_bounded():
    loader, again = loader_of_passages(), loader_of_passages()
    with pytest.warns(fc.BatchWarning, match="rest of this epoch"):
        loader.load_state_dict(read("passages")["state"])
    batches = iter(loader)
    next(batches)
    with pytest.warns(fc.BatchWarning):
        again.load_state_dict(loader.state_dict())
    rest = [batch.passage_input_ids.shape for batch in batches]
    assert rest == [batch.passage_input_ids.shape for batch in again]
    assert max(map(np.prod, rest)) > 96 >= max(batch.passage_input_ids.size for batch in loader)


def test_a_streams_old_plan_is_finished_for_its_window():
    rows = [{"input_ids": [5], "n": n} | KINDS["prefixed"](10) for n in range(24)]
    # A function says nothing of groups, so it is planned as version 1 planned.
    old = Loader(iter(rows), lambda rows: None, max_tokens=10, window=20)
    next(iter(old))
    loader = Loader(iter(rows), PADDER, max_tokens=10, window=20)
    loader.load_state_dict(old.state_dict())
    with pytest.warns(fc.BatchWarning, match="rest of this window"):
        assert numbers(loader) == [list(range(10, 20)), [20], [21], [22], [23]]


@pytest.mark.parametrize("kind", ["prefixed", "nested several", "labels"])
def test_a_sequence_that_a_wrapper_hides_is_caught(kind):
    rows = [{"input_ids": [5], "n": n} | KINDS[kind](n) for n in (9, 10, 8)]
    collator = fc.DataCollatorForSeq2Seq(TOKENIZER, return_tensors="np")
    collator = collator if kind == "labels" else PADDER
    with pytest.raises(fc.RowError, match=r"more than max_tokens=20.*wraps"):
        list(Loader(rows, lambda rows: collator(rows), max_tokens=20))
    wrapper = functools.wraps(collator)(lambda rows: collator(rows))
    assert max(max(sizes(batch)) for batch in Loader(rows, wrapper, max_tokens=20)) == 20


def test_scores_for_many_classes_are_no_tokens():
    rows = [{"input_ids": [5, 6], "labels": [0, 1] * 50}] * 4
    assert [batch.labels.shape for batch in Loader(rows, PADDER, max_tokens=8)] == [(4, 100)]


def with_end(rows):
    return [{"input_ids": [*row["input_ids"], 2]} for row in rows]


@pytest.mark.parametrize("capacity", [None, 24, 64, 100])
@pytest.mark.parametrize("container", [list, iter])
def test_a_wrapper_that_appends_a_token_cannot_overfill_a_pack(capacity, container):
    rows = [{"input_ids": list(range(3, 11))}] * 8
    collator = fc.DataCollatorWithFlattening("np", capacity=capacity)
    wrapper = functools.wraps(collator)(lambda rows: collator(with_end(rows)))
    with pytest.raises(fc.RowError, match="more than pack=64; add tokens to the data"):
        list(Loader(container(rows), wrapper, pack=64))
    batches = Loader(container(with_end(rows)), collator, pack=64)
    assert sorted(np.count_nonzero(batch.input_ids) for batch in batches) == [9, 63]


def test_a_function_cannot_overfill_a_pack():
    rows = [{"input_ids": [7] * 8}] * 64
    with pytest.raises(fc.RowError, match=r"576 tokens.*more than pack=512"):
        list(Loader(rows, lambda rows: FLATTENER(with_end(rows)), pack=512))


@pytest.mark.parametrize("name", ["Permutation", "Span"])
def test_an_objective_that_cannot_be_packed_is_not_sent_to_flattening(name, t5):
    kinds = {
        "Permutation": fc.DataCollatorForPermutationLanguageModeling,
        "Span": fc.DataCollatorForSpanCorruption,
    }
    with pytest.raises(ValueError, match="no packed layout, so pass max_tokens"):
        Loader([[7, 8]], kinds[name](t5), pack=8)


def test_flattening_is_advised_for_a_plain_padding_collator():
    rows = [{"input_ids": [7, 8]}, {"input_ids": [9]}]
    with pytest.raises(ValueError, match="causal language model use DataCollatorWithFlattening"):
        Loader(rows, PADDER, pack=8)
    assert [batch.labels.tolist() for batch in Loader(rows, FLATTENER, pack=8)] == [
        [[-100, 8, -100]]
    ]


def packed_masker():
    return fc.DataCollatorForLanguageModeling(
        TOKENIZER, return_tensors="np", mlm_probability=0.5, layout=fc.Packed()
    )


def test_a_masking_collator_is_not_sent_to_flattening():
    with pytest.raises(ValueError, match=r"layout=fastcollate\.Packed\(\), or pass max_tokens$"):
        Loader([[7, 8]], MASKER, pack=64)


@needs_layout
def test_an_appended_eos_counts(t5):
    collator = fc.DataCollatorForSpanCorruption(t5, return_tensors="np", append_eos=True)
    # So short a row loses one token and gains one sentinel.
    batches = Loader([{"input_ids": [5, 6, 7]}] * 12, collator, max_tokens=12)
    assert [batch.input_ids.shape for batch in batches] == [(3, 4)] * 4


OBJECTIVES = {
    "masked": functools.partial(fc.DataCollatorForLanguageModeling, seed=0, per_example=True),
    "causal": functools.partial(fc.DataCollatorForLanguageModeling, mlm=False),
    "token labels": fc.DataCollatorForTokenClassification,
    "decoder only": fc.DataCollatorForSeq2Seq,
}


def documents(batch):
    """Each one's ids, and its labels after the first, which a causal layout hides."""
    lines = zip(batch.input_ids, batch.labels, strict=True)
    for line, (ids, labels) in enumerate(lines):
        marks = batch.get("segment_ids", batch.get("attention_mask"))[line]
        for mark in set(marks.tolist()) - {0}:
            yield ids[marks == mark].tolist(), labels[marks == mark][1:].tolist()


@needs_layout
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("limit", "capacity", "most"),
    [
        ({"max_tokens": 64}, None, 64),
        ({"max_tokens": 64}, 16, 64),
        ({"pack": 32}, None, 32),
        ({"pack": 32}, 32, 32),
        ({"pack": 32, "batch_size": 2}, 32, 64),
        # Rows fill the lines in order, so a line may be half empty.
        ({"pack": 32}, 16, 64),
    ],
)
def test_a_packed_layout_gives_each_row_as_it_is_alone(objective, container, limit, capacity, most):
    rows = [{"input_ids": list(range(5 + n, 7 + n + n * 5 % 13))} for n in range(40)]
    if objective in ("token labels", "decoder only"):
        rows = [row | {"labels": row["input_ids"][::-1]} for row in rows]
    make = functools.partial(OBJECTIVES[objective], TOKENIZER, return_tensors="np")
    collator = make(layout=fc.Packed(capacity=capacity, return_segment_ids=True))
    batches = list(Loader(container(rows), collator, shuffle=True, **limit))
    assert max(batch.input_ids.size for batch in batches) <= most
    assert sorted(one for batch in batches for one in documents(batch)) == sorted(
        one for row in rows for one in documents(make()([row]))
    )


@needs_layout
def test_a_packed_layout_masks_packs():
    (batch,) = Loader([{"input_ids": list(range(5, 35))}] * 2, packed_masker(), pack=64)
    assert batch.position_ids.tolist() == [[*range(30), *range(30)]]
    assert (batch.input_ids == TOKENIZER.mask_token_id).any()


@needs_layout
@pytest.mark.parametrize("marks", [{"seq_lengths": [3, 1]}, {"position_ids": [0, 1, 2, 0]}])
def test_max_tokens_refuses_packs_that_the_collator_would_split(marks):
    rows = [{"input_ids": [5, 6, 7, 8]} | marks] * 2
    with pytest.raises(fc.RowError, match=r"is a pack.*Packed\(\), or pass batch_size alone"):
        Loader(rows, MASKER, max_tokens=8)
    assert [one.input_ids.shape for one in Loader(rows, packed_masker(), max_tokens=8)] == [(1, 8)]
    assert [one.input_ids.shape for one in Loader(rows, MASKER, batch_size=2)] == [(4, 3)]


def test_long_labels_behind_a_lambda_are_refused_and_the_advice_works():
    collator = fc.DataCollatorForSeq2Seq(TOKENIZER, return_tensors="np")
    rows = [{"input_ids": [7] * 8, "labels": [9] * 500}] * 64
    with pytest.raises(fc.RowError, match=r"labels.*\(64, 500\).*functools.wraps"):
        list(fc.Loader(rows, lambda rows: collator(rows), max_tokens=512))
    wrapped = functools.wraps(collator)(lambda rows: collator(rows))
    assert {batch.labels.size for batch in fc.Loader(rows, wrapped, max_tokens=512)} == {500}
