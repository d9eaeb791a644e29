"""Each error that names a remedy is followed here, and the remedy gives the right batches."""

from itertools import islice

import datasets
import pytest
from datasets.distributed import split_dataset_by_node

import fastcollate as fc
from fastcollate import Loader
from tiny import TOKENIZER

pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")
ROWS = [{"input_ids": [7] * (n + 1), "n": n} for n in range(6)]
PADDER = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
PAIRS = [[0, 1], [2, 3], [4, 5]]


def refused(advice):
    return pytest.raises(ValueError, match=advice)


def numbers(batches):
    return [list(batch["n"]) for batch in batches]


def pairs(data=ROWS, collator=PADDER, **options):
    return Loader(data, collator, **{"batch_size": 2} | options)


def state_after(steps, loader):
    list(islice(loader, steps))
    return loader.state_dict()


def resumed(state, loader):
    loader.load_state_dict(state)
    return numbers(loader)


COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}
SPLITS = datasets.DatasetDict(train=datasets.Dataset.from_dict(COLUMNS))
TEXTS = [{"text": "a", "n": n} for n in range(6)]
STACKER = fc.DefaultDataCollator("np")


@pytest.mark.parametrize(
    ("advice", "wrong", "right"),
    [
        (r"such as DataCollatorWithPadding\(", {"collator": fc.DataCollatorWithPadding}, {}),
        ("pass batch_size, max_tokens or pack", {"batch_size": None}, {}),
        ("leave them out", {"window": 4}, {}),
        (r"or pass iter\(data\)", {"window": 4}, {"data": iter(ROWS), "window": 4}),
        ("leave device out", {"device": "cpu"}, {}),
        ("pass one split", {"data": SPLITS}, {"data": SPLITS["train"]}),
        ("Dataset.from_dict", {"data": COLUMNS}, {"data": datasets.Dataset.from_dict(COLUMNS)}),
        (
            "pass batch_size alone",
            {"data": TEXTS, "collator": STACKER, "max_tokens": 8},
            {"data": TEXTS, "collator": STACKER},
        ),
    ],
)
def test_other_arguments(advice, wrong, right):
    with refused(advice):
        pairs(**wrong)
    assert numbers(pairs(**right)) == PAIRS


def test_a_device_takes_torch_tensors():
    pytest.importorskip("torch")
    with refused("pass 'pt'"):
        pairs(device="cpu")
    with refused("give it return_tensors='pt'"):
        list(pairs(collator=lambda rows: PADDER(rows), device="cpu"))
    assert numbers(pairs(collator=lambda rows: PADDER(rows, "pt"), device="cpu")) == PAIRS


def test_a_stream_is_iterated_and_not_sampled():
    loader = pairs(iter(ROWS))
    with refused("iterate over the Loader"):
        _ = loader.batch_sampler
    assert numbers(loader) == PAIRS


def test_several_packs_in_a_batch():
    with refused("pass pack and batch_size"):
        Loader(ROWS, len, pack=7, max_tokens=21)
    assert list(Loader(ROWS, len, pack=7, batch_size=3)) == [6]


@pytest.mark.parametrize("limit", ["max_tokens", "pack"])
def test_a_long_row_needs_more_room_or_is_truncated(limit):
    def tokens(rows, most):
        return sum(Loader(rows, lambda rows: sum(map(len, rows)), **{limit: most}))

    rows = COLUMNS["input_ids"]
    with refused("raise it, or truncate the rows"):
        tokens(rows, 5)
    assert (tokens(rows, 6), tokens([row[:5] for row in rows], 5)) == (21, 20)


def test_padding_is_set_before_the_batches_are_planned():
    collator = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
    loader = Loader(ROWS, collator, max_tokens=16)
    collator.pad_to_multiple_of = 8
    with refused("set the padding before planning"):
        list(loader)
    assert [one.input_ids.shape for one in Loader(ROWS, collator, max_tokens=16)] == [(2, 8)] * 3


def test_a_function_that_pads_takes_max_tokens():
    with refused("pass max_tokens instead"):
        list(Loader(ROWS, lambda rows: PADDER(rows), pack=21))
    assert numbers(Loader(ROWS, lambda rows: PADDER(rows), max_tokens=18)) == [[5, 4, 3], [2, 1, 0]]


def test_trls_collator_joins_rows_when_it_is_padding_free():
    collator = fc.trl.DataCollatorForLanguageModeling(0, return_tensors="np")
    with refused("give it padding_free=True"):
        Loader(ROWS, collator, pack=21)
    collator.padding_free = True
    assert [batch.input_ids.shape for batch in Loader(ROWS, collator, pack=21)] == [(1, 21)]


def test_ranks():
    def shares(**options):
        return [numbers(pairs(rank=rank, world_size=4, **options)) for rank in range(4)]

    with refused("pass rank"):
        pairs(world_size=4)
    with refused("pass drop_last=True to drop the remainder, or allow larger batches"):
        shares(batch_size=1)
    assert shares(batch_size=1, drop_last=True) == [[[0]], [[1]], [[2]], [[3]]]
    assert shares(batch_size=2) == [[[0, 1]], [[2, 3]], [[4]], [[5]]]


def test_ranks_without_a_group_share_the_whole_stream():
    stream = SPLITS["train"].to_iterable_dataset()
    with refused("sharded=False if all read the same stream"):
        pairs(stream, rank=1, world_size=3)
    with refused("give all ranks the whole stream and pass sharded=False"):
        pairs(split_dataset_by_node(stream, 1, 3), rank=1, world_size=3)
    assert numbers(pairs(stream, rank=1, world_size=3, sharded=False)) == [[2, 3]]


def test_data_that_grew_needs_a_new_loader():
    loader = pairs(rows := ROWS[:4])
    rows += ROWS[4:]
    with refused("make a new Loader"):
        list(loader)
    assert numbers(pairs(rows)) == PAIRS


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"collator": fc.DataCollatorWithPadding(TOKENIZER, True, None, 8, "np")},
        {"collator": fc.DataCollatorForLanguageModeling(TOKENIZER, return_tensors="np")},
    ],
)
def test_a_state_that_does_not_fit_gives_way_to_set_epoch(change):
    def loader(**options):
        return pairs(batch_size=None, max_tokens=12, shuffle=True, **options)

    saver, changed, expected = loader(), loader(**change), loader(**change)
    list(saver), list(expected)
    with refused(r"start the epoch again with set_epoch\(1\)"):
        changed.load_state_dict(state_after(1, saver))
    changed.set_epoch(1)
    assert numbers(changed) == numbers(expected)


@pytest.mark.parametrize("container", [list, iter])
def test_rows_that_are_meant_to_vary_are_not_compared(container):
    state = state_after(1, pairs(container(ROWS)))
    varied = [row | {"input_ids": [8] * len(row["input_ids"])} for row in ROWS]
    with refused(r"state\['data'\] = None"):
        resumed(state, pairs(container(varied)))
    state["data"] = None
    assert resumed(state, pairs(container(varied))) == PAIRS[1:]


class Restarting:
    def __init__(self, rows=ROWS):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Forgetful(Restarting):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("kind", [Restarting, Forgetful])
def test_a_stream_without_an_exact_state_skips_rows(kind):
    state = state_after(2, pairs(Forgetful(), window=2))
    with refused(r"set state\['stream'\]\['source'\] = None"):
        resumed(state, pairs(kind(), window=2))
    state["stream"]["source"] = None
    assert resumed(state, pairs(kind(), window=2)) == PAIRS[2:]


def test_a_dataset_that_only_the_loader_shuffles_resumes_at_once():
    def loader(shuffles_itself):
        stream = datasets.Dataset.from_dict({"n": range(60)}).to_iterable_dataset()
        stream = stream.shuffle(seed=0, buffer_size=9) if shuffles_itself else stream
        return pairs(stream, STACKER, window=10, shuffle=True)

    with pytest.warns(fc.BatchWarning, match="shuffle with the Loader only"):
        resumed(state_after(12, loader(True)), loader(True))
    assert resumed(state_after(12, loader(False)), loader(False)) == numbers(loader(False))[12:]


def test_a_second_epoch_needs_a_stream_that_starts_afresh():
    once, again = pairs(iter(ROWS)), pairs(Restarting())
    assert numbers(once) == numbers(again) == numbers(again) == PAIRS
    with refused("an object whose __iter__ starts afresh"):
        list(once)


def test_a_stream_that_failed_goes_on_in_a_new_loader():
    def failing():
        yield from ROWS[:3]
        raise OSError("the file is gone")

    loader = pairs(failing(), window=2)
    with pytest.raises(OSError, match="gone"):
        list(loader)
    with refused("make a new Loader, and load this one's state_dict"):
        list(loader)
    assert resumed(loader.state_dict(), pairs(iter(ROWS), window=2)) == PAIRS[1:]


@pytest.mark.parametrize(
    ("advice", "wrong", "right"),
    [
        ("remove it from the data", [{"x": 1, "y": {}}], [{"x": 1}, {"x": 0}]),
        ("give it one type", [{"x": 1}, {"x": 0.5}], [{"x": 1.0}, {"x": 0.5}]),
        ("give every row the same", [{"x": 1}, {"y": 2}], [{"x": 1}, {"x": 2}]),
        ("give it more rows", [], [{"x": 1}]),
    ],
)
def test_rows_for_tensorflow(advice, wrong, right):
    tf = pytest.importorskip("tensorflow")

    def through(rows):
        loader = Loader(
            rows, lambda rows: {name: [rows[0][name]] for name in rows[0]}, batch_size=1
        )
        return [{"x": batch["x"].numpy().item()} for batch in loader.to_tf_dataset()]

    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=advice):
        through(wrong)
    assert through(right) == right
