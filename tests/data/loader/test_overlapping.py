"""Passes that overlap, and looks at streams that can be read only once."""

import copy
from itertools import islice

import datasets
import numpy as np
import pytest

from fastcollate import BatchWarning, Loader

pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")
ROWS = [{"n": n} for n in range(120)]


class Restarting:
    def __iter__(self):
        return iter(ROWS)


class Once:
    """Looks as if it could be read again."""

    def __init__(self):
        self.rows = iter(ROWS)

    def __iter__(self):
        yield from self.rows


class Counting:
    epoch = calls = 0

    def __call__(self, rows):
        self.calls += 1
        return self.epoch, self.calls, [row["n"] for row in rows]

    def set_epoch(self, epoch):
        self.epoch, self.calls = epoch, 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def loader_of(data):
    window = None if isinstance(data, list) else 10
    return Loader(data, Counting(), batch_size=2, shuffle=True, window=window)


def look(loader):
    next(iter(loader))


def stream():
    return datasets.Dataset.from_list(ROWS).to_iterable_dataset()


def run(loader, interruption=None, epochs=2):
    """Each batch, with the state after it."""
    steps = []
    for _ in range(epochs):
        for step, batch in enumerate(loader, 1):
            if step == 3 and interruption:
                interruption(loader)
            steps.append((batch, loader.state_dict()))
    return steps


@pytest.mark.parametrize("make", [ROWS.copy, Restarting, stream, ROWS.__iter__])
def test_a_look_in_the_middle_of_a_pass_changes_no_batch_and_no_state(make):
    epochs = 1 if make == ROWS.__iter__ else 2
    assert run(loader_of(make()), look, epochs) == run(loader_of(make()), None, epochs)


@pytest.mark.parametrize("make", [ROWS.copy, Restarting])
def test_a_whole_pass_inside_another_changes_none_of_its_later_batches_and_states(make):
    with pytest.warns(BatchWarning, match="still open at step 3.*its own Loader") as caught:
        nested = run(loader_of(make()), list, 1)
    expected = run(loader_of(make()), None, 1)
    assert (nested[3:], len(caught)) == (expected[3:], 1)
    assert run(loader_of(make()), lambda _: list(loader_of(make())), 1) == expected


def test_a_state_beside_an_unfinished_iterator_warns_until_that_is_deleted():
    loader = loader_of(ROWS)
    forgotten = iter(loader)
    list(islice(forgotten, 5))
    copied = copy.deepcopy(loader)
    assert list(loader) == list(copied)
    with pytest.warns(BatchWarning, match="delete an iterator"):
        state = loader.state_dict()
    del forgotten
    assert loader.state_dict() == copied.state_dict() == state
    assert (state["epoch"], state["step"]) == (1, 0)


def test_a_look_does_not_disturb_the_batch_sampler():
    loader, expected = (Loader(ROWS, list, batch_size=2, shuffle=True) for _ in range(2))
    assert run(loader.batch_sampler, look) == run(expected.batch_sampler)


@pytest.mark.parametrize("make", [ROWS.copy, Restarting, ROWS.__iter__])
def test_a_forgotten_iterator_does_not_hold_the_state_back(make):
    loader = loader_of(make())
    forgotten = iter(loader)
    next(forgotten)
    assert len(list(islice(loader, 20))) == 20
    assert loader.state_dict()["step"] == (21 if make == ROWS.__iter__ else 20)


def test_a_pass_over_an_iterator_raises_if_another_took_its_rows():
    loader = loader_of(iter(ROWS))
    first = iter(loader)
    next(first)
    list(loader)
    with pytest.raises(ValueError, match="this pass would miss them"):
        next(first)


@pytest.mark.parametrize("looked", [1, 8])
def test_a_stream_with_one_stored_generator_gives_every_row_after_a_look(looked):
    loader = loader_of(Once())
    list(islice(loader, looked))
    loader.set_epoch(0)
    assert list(loader) == list(loader_of(Restarting()))


def test_a_stream_with_one_stored_generator_raises_if_rows_were_lost():
    with pytest.raises(ValueError, match="took rows that this epoch lacks"):
        run(loader_of(Once()), look, 1)


def test_tensorflow_gets_every_row_of_a_stored_generator():
    pytest.importorskip("tensorflow")
    loader = Loader(Once(), lambda rows: {"n": [row["n"] for row in rows]}, batch_size=2)
    assert [n for batch in loader.to_tf_dataset() for n in batch["n"].numpy()] == list(range(120))


def test_large_rows_are_recognised_by_a_part_and_by_the_first_releases_digest():
    def loader(shift=0):
        rows = [{"frames": np.arange(60_000.0).reshape(20, -1) + n + shift} for n in range(2)]
        return Loader(iter(rows), len, batch_size=1), rows

    saver, rows = loader()
    next(iter(saver))
    state = saver.state_dict()
    # A dataset's digest reads its rows whole, as a stream's did.
    whole = Loader(rows, len, batch_size=1).state_dict()["data"]
    assert whole != state["data"]
    for saved in (state, state | {"data": whole}):
        resumed, other = loader()[0], loader(shift=1)[0]
        resumed.load_state_dict(saved)
        other.load_state_dict(saved)
        assert list(resumed) == [1]
        with pytest.raises(ValueError, match="are not those"):
            list(other)
