"""Several datasets, each with its share of an epoch."""

import json
import pickle
from collections import Counter
from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastcollate as fc
from fastcollate import Loader, TokenRows, mix
from fastcollate.data.token_files.slices import Slices
from tiny import TOKENIZER

PADDER = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
LIMITS = {
    "rows": {"batch_size": 8},
    "budget": {"max_tokens": 128},
    "packs": {"pack": 128},
    "balanced": {"max_tokens": 128, "balance": True},
}


def part(number, count, longest=20):
    """A row begins with its part's number and its own."""
    lengths = np.random.default_rng(number).integers(0, longest, count)
    return [{"input_ids": [number, row] + [7] * length} for row, length in enumerate(lengths)]


def keys(rows):
    return [tuple(map(int, row["input_ids"][:2])) for row in rows]


def loaders(data, ranks=1, collator=list, **options):
    return [Loader(data, collator, rank=n, world_size=ranks, **options) for n in range(ranks)]


def epoch(ranks):
    return [row for step in zip(*ranks, strict=True) for batch in step for row in batch]


def share_of_first(rows, by):
    sizes = np.array([len(row["input_ids"]) if by == "tokens" else 1 for row in rows])
    return sizes[[row["input_ids"][0] == 0 for row in rows]].sum() / sizes.sum()


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_the_shares_hold_over_an_epoch_and_along_it(by, limit, shuffle):
    if limit == "balanced" and not shuffle:
        return pytest.skip("unshuffled, balanced steps come in the order of their cost")
    mixture = mix([part(0, 3000, 60), part(1, 20_000)], [0.3, 0.7], by=by)
    rows = epoch(loaders(mixture, 2, shuffle=shuffle, **LIMITS[limit]))
    assert share_of_first(rows, by) == pytest.approx(0.3, abs=0.002)
    for quarter in np.array_split(np.array(rows), 4):
        assert share_of_first(quarter, by) == pytest.approx(0.3, abs=0.06)
    assert len(set(keys(rows))) == len(rows) == pytest.approx(len(mixture), rel=0.02)
    assert max(mixture.passes) == 1


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(1, 5)), min_size=1, max_size=3),
    st.sampled_from(["rows", "tokens"]),
    st.sampled_from(list(LIMITS)),
    st.booleans(),
    st.integers(20, 150),
)
def test_no_part_repeats_a_row_before_it_has_given_all(parts, by, limit, shuffle, size):
    counts, weights = zip(*parts, strict=True)
    data = [part(number, count) for number, count in enumerate(counts)]
    mixture = mix(data, weights, by=by, size=size * (10 if by == "tokens" else 1))
    loader = Loader(mixture, keys, shuffle=shuffle, **LIMITS[limit])
    seen = [np.zeros(count, int) for count in counts]
    for batch in (batch for _ in range(4) for batch in loader):
        for number, row in batch:
            seen[number][row] += 1
        assert max(map(np.ptp, seen)) <= 1
    if by == "rows":
        assert [times.mean() / 4 for times in seen] == pytest.approx(mixture.passes)
        assert sum(times.sum() for times in seen) == 4 * size


def test_a_part_that_is_partly_used_goes_on_with_other_rows():
    mixture = mix([part(0, 10), part(1, 100)], [1, 2])
    loader = Loader(mixture, keys, batch_size=30, shuffle=True)
    assert (len(mixture), mixture.passes) == (30, (1.0, 0.2))
    seen = Counter(key for _ in range(5) for batch in loader for key in batch)
    assert seen == {**{(0, n): 5 for n in range(10)}, **{(1, n): 1 for n in range(100)}}


def test_a_weight_of_zero_leaves_a_part_out():
    mixture = mix([part(0, 4), [], part(2, 9)], [1, 0, 0], by="tokens")
    assert list(Loader(mixture, keys, batch_size=9)) == [[(0, 0), (0, 1), (0, 2), (0, 3)]]
    assert mixture.passes == (1, 0, 0)


def flat(rows):
    ids = [row["input_ids"] for row in rows]
    return TokenRows(np.concatenate(ids).astype(np.uint16), np.cumsum([0, *map(len, ids)]))


def plain(batches):
    return [{name: np.asarray(column).tolist() for name, column in b.items()} for b in batches]


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_parts_of_any_kind_are_read_in_place(by, limit, monkeypatch):
    datasets, pa = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")
    parts = [part(number, 30) for number in range(4)]
    kinds = [flat, datasets.Dataset.from_list, pa.Table.from_pylist, tuple]
    stored = [kind(rows) for kind, rows in zip(kinds, parts, strict=True)]
    collator = fc.DataCollatorWithFlattening(return_tensors="np") if limit == "packs" else PADDER
    ours, theirs = (
        Loader(mix(data, [1, 2, 3, 4], by=by), collator, shuffle=True, **LIMITS[limit])
        for data in (stored, parts)
    )
    next(iter(ours))  # It reads each part's first row, for its columns.
    monkeypatch.delattr(Slices, "rows")
    monkeypatch.delattr("fastcollate.collators.inputs.arrow_tables.ArrowSource.rows")
    assert plain(ours) == plain(theirs)


def test_a_column_that_one_part_lacks_is_refused_and_not_dropped():
    labelled = [row | {"labels": row["input_ids"]} for row in part(1, 4)]
    collator = fc.DataCollatorForTokenClassification(TOKENIZER, return_tensors="np")
    for parts in ([flat(part(0, 4)), labelled], [labelled, flat(part(0, 4))]):
        with pytest.raises(ValueError, match="labels"):
            list(Loader(mix(parts, [1, 1]), collator, batch_size=8))


@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
@pytest.mark.parametrize("kind", [flat, list])
def test_windows_stay_packs_beside_plain_rows(dtype, kind):
    windows = TokenRows.windows(np.array([5, 6, 2, 7], dtype), 4, eos_id=2)
    collator = fc.DataCollatorWithFlattening(return_tensors="np")
    (batch,) = Loader(mix([windows, kind([{"input_ids": [8, 9]}])], [1, 1]), collator, batch_size=2)
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 0, 1]]


def test_bare_tokens_mix_with_a_tokenizers_rows():
    tokenized = [{"input_ids": [7, 8], "token_type_ids": [0, 1], "attention_mask": [1, 1]}]
    collator = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
    (batch,) = Loader(mix([TokenRows([9], [0, 1]), tokenized], [1, 1]), collator, batch_size=2)
    assert {name: column.tolist() for name, column in batch.items()} == {
        "input_ids": [[9, 0], [7, 8]],
        "attention_mask": [[1, 0], [1, 1]],
        "token_type_ids": [[0, 0], [0, 1]],
    }


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_a_run_resumed_at_any_step_goes_on_alike(by, limit):
    def make():
        mixture = mix([part(0, 9), part(1, 200)], [1, 3], by=by, size=80 if by == "rows" else 900)
        return Loader(mixture, keys, shuffle=True, rank=1, world_size=2, **LIMITS[limit])

    def run(loader):
        for number in range(loader.epoch, 3):
            loader.set_epoch(number)
            yield from loader

    loader = make()
    steps = [(batch, json.dumps(loader.state_dict())) for batch in run(loader)]
    for done, (_, state) in enumerate(steps, 1):
        (resumed := make()).load_state_dict(json.loads(state))
        assert list(run(resumed)) == [batch for batch, _ in steps[done:]]


def test_len_is_that_of_the_coming_epoch():
    loader = Loader(mix([part(0, 9), part(1, 900, 90)], [1, 3]), list, max_tokens=128, shuffle=True)
    lengths = [(len(loader), len(list(islice(loader, len(loader))))) for _ in range(8)]
    assert all(promised == given for promised, given in lengths)
    assert len(set(lengths)) > 1


def test_a_state_for_other_shares_is_refused():
    loader, other = (
        Loader(mix([part(0, 9), part(1, 9)], weights), list, batch_size=2)
        for weights in ([1, 3], [3, 1])
    )
    with pytest.raises(ValueError, match=r"mixture={'rows': \[3, 9\]}"):
        other.load_state_dict(loader.state_dict())


def test_a_dataloader_needs_the_loaders_sampler():
    torch = pytest.importorskip("torch")
    mixture = pickle.loads(pickle.dumps(mix([flat(part(0, 9)), part(1, 50)], [1, 3])))
    with pytest.raises(TypeError, match="with that Loader's batch_sampler"):
        list(torch.utils.data.DataLoader(mixture, 4, collate_fn=PADDER))
    ours, planner = (Loader(mixture, PADDER, max_tokens=64, shuffle=True) for _ in range(2))
    theirs = torch.utils.data.DataLoader(
        mixture, batch_sampler=planner.batch_sampler, collate_fn=PADDER, num_workers=1
    )
    assert plain([*theirs, *theirs]) == plain([*ours, *ours])


A, B = part(0, 5), part(1, 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mix([], []), "parts must be a list"),
        (lambda: mix({"a": A}, [1]), "parts must be a list"),
        (lambda: mix([A, B], [1]), "2 parts, but 1 weights"),
        (lambda: mix([A, B], {"a": 1, "b": 1}), "weights must be a list"),
        (lambda: mix([A, B], [1, -1]), "at least 0"),
        (lambda: mix([A, B], [1, float("nan")]), "at least 0"),
        (lambda: mix([A, B], [0, 0]), "not all 0"),
        (lambda: mix([A, B], [1, 1], by="bytes"), "by must be"),
        (lambda: mix([A, B], [1, 1], size=0), "size"),
        (lambda: mix([A, B], [1, 1], size=10**12), "lower size"),
        (lambda: mix([A, []], [1, 1]), "part 1 has no rows"),
        (lambda: mix([A, iter(B)], [1, 1]), "part 1 is a stream"),
        (lambda: mix([A, mix([B], [1])], [1, 1]), "part 1 is a mixture"),
        (lambda: len(mix([A, [{"text": "a"}]], [1, 1], by="tokens")), "tokenize.*part 1"),
    ],
)
def test_a_bad_mixture_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_part_that_would_never_be_seen_asks_for_a_size():
    with pytest.raises(ValueError, match="pass size=100 or more"):
        mix([A, B], [99, 1])
    assert mix([A, B], [99, 1], size=100).passes == (99 / 5, 1 / 5)


@pytest.mark.parametrize("scale", [10**400, Fraction(1, 10**400), 1e308, 5e-324], ids=range(4))
def test_only_the_ratio_of_the_weights_matters(scale):
    parts = [[{"input_ids": [7]}] * 10, [{"input_ids": [8]}] * 20]
    assert mix(parts, [scale, scale]).passes == (1.0, 0.5)
    with pytest.raises(ValueError, match="raise its weight, or make it 0"):
        mix(parts, [10**400, 1])
    assert mix(parts, [10**400, 0]).passes == (1.0, 0.0)


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_repacked_mixture_resumes_on_other_ranks_after_an_epochs_last_batch(ranks):
    rows = [{"input_ids": [n] * (1 + n % 7)} for n in range(60)]

    def loader(size):
        options = {"pack": 16, "shuffle": True, "repack": True, "rank": 0, "world_size": size}
        return Loader(mix([rows[:30], rows[30:]], [1, 1]), list, **options)

    saved, resumed, fresh = loader(2), loader(ranks), loader(ranks)
    list(islice(saved, len(saved)))
    resumed.load_state_dict(saved.state_dict())
    fresh.set_epoch(1)
    assert (list(resumed), list(resumed)) == ([], list(fresh))
