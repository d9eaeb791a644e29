"""Epochs, masks and saved states."""

import json
from itertools import islice
from types import SimpleNamespace

import pytest

import fastcollate as fc
from fastcollate import Loader

ROWS = [{"input_ids": list(range(2000, 2020 + n * 7 % 23)), "row": n} for n in range(40)]
PADDER = fc.DataCollatorWithPadding(SimpleNamespace(pad_token_id=0), return_tensors="np")


@pytest.fixture
def masker(bert):
    return lambda **options: fc.DataCollatorForLanguageModeling(
        bert, mlm_probability=0.5, return_tensors="np", **options
    )


def plain(batches):
    return [{name: column.tolist() for name, column in batch.items()} for batch in batches]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


class Counting:
    """A user's collator with a state of its own."""

    epoch = calls = 0

    def __call__(self, rows):
        self.calls += 1
        return self.epoch, self.calls, rows

    def set_epoch(self, epoch):
        self.epoch, self.calls = epoch, 0

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("masks", [{}, {"seed": 3}, {"seed": 3, "per_example": True}])
@pytest.mark.parametrize("announces", [False, True])
def test_a_run_resumed_after_any_step_has_the_same_batches_and_masks(masker, masks, announces):
    collators = masker(**masks), masker(**masks)

    def make(collator):
        return Loader(ROWS, collator, max_tokens=200, shuffle=True, rank=1, world_size=2)

    def run(loader):
        for epoch in range(loader.epoch, 3):
            if announces:
                loader.set_epoch(epoch)
            yield from loader

    loader = make(collators[0])
    steps = [(plain([batch])[0], saved(loader)) for batch in run(loader)]
    assert len(steps) == 3 * len(loader)
    for done, (_, state) in enumerate(steps, 1):
        resumed = make(collators[1])
        resumed.load_state_dict(state)
        assert plain(run(resumed)) == [batch for batch, _ in steps[done:]]


def test_masks_differ_by_step_rank_epoch_and_seed(masker):
    same = [ROWS[0]] * 4
    labels = [
        str(batch.labels)
        for collator in (masker(), masker(seed=0), masker(seed=1))
        for seed in (0, 1)
        for rank in (0, 1)
        for loader in [Loader(same, collator, batch_size=1, seed=seed, rank=rank, world_size=2)]
        for batch in [*loader, *loader]
    ]
    assert len(set(labels)) == len(labels) == 48


def test_masks_per_example_are_those_of_the_collator_alone(masker):
    collator, alone = (masker(seed=3, per_example=True) for _ in range(2))
    loader = Loader(ROWS, collator, batch_size=40, seed=9)
    list(loader)
    alone.set_epoch(1)
    assert plain(loader) == plain([alone(ROWS)])


def test_a_collator_may_be_wrapped_and_shared(masker):
    collator, untouched = masker(seed=3), masker(seed=3)
    expected = plain(Loader(ROWS, masker(seed=3), batch_size=8))
    direct, batches = [], []
    for batch in Loader(ROWS, lambda rows: collator(rows), batch_size=8):
        batches.append(batch)
        list(Loader(ROWS, collator, batch_size=20))
        direct.append(collator(ROWS))
    assert plain(batches) == expected
    assert plain(direct) == plain(untouched(ROWS) for _ in direct)


def test_resuming_collates_no_earlier_batch_and_restores_the_collator():
    loader, resumed = (Loader(range(6), Counting(), batch_size=2) for _ in range(2))
    list(loader)
    list(islice(loader, 2))
    resumed.load_state_dict(saved(loader))
    assert list(resumed) == [(1, 3, [4, 5])]
    assert next(iter(resumed)) == (2, 1, [0, 1])


def test_a_look_at_the_first_batch_loses_nothing():
    loader, resumed = (Loader(range(8), list, batch_size=2) for _ in range(2))
    assert next(iter(loader)) == [0, 1]
    resumed.load_state_dict(saved(loader))
    assert next(iter(resumed)) == [2, 3]
    resumed.set_epoch(0)
    assert list(resumed) == [[2, 3], [4, 5], [6, 7]]
    assert len(list(loader)) == len(resumed) == 4


def test_taking_exactly_len_batches_ends_the_epoch():
    loader, expected = (Loader(range(20), list, batch_size=5, shuffle=True) for _ in range(2))
    for _ in range(3):
        assert list(islice(loader, len(loader))) == list(expected)


def test_a_pass_that_was_overtaken_leaves_the_position_alone():
    loader = Loader(range(4), list, batch_size=2)
    old = iter(loader)
    next(old)
    loader.set_epoch(7)
    assert list(old) == [[2, 3]]
    assert (loader.epoch, saved(loader)["step"]) == (7, 0)


def test_any_ranks_state_resumes_every_rank():
    first, second = (Loader(range(8), list, batch_size=2, rank=r, world_size=2) for r in (0, 1))
    next(iter(first))
    second.load_state_dict(saved(first))
    assert list(second) == [[6, 7]]


def test_a_state_of_version_1_still_loads():
    loader = Loader(ROWS[:8], PADDER, max_tokens=90, shuffle=True, seed=1)
    loader.load_state_dict(
        {
            "version": 1,
            "epoch": 2,
            "step": 1,
            "settings": {
                "rows": 8,
                "batch_size": None,
                "max_tokens": 90,
                "pack": None,
                "shuffle": True,
                "seed": 1,
                "world_size": 1,
                "drop_last": False,
            },
            "data": {"sample": "f4ec84457c333163", "lengths": 1484384546},
            "order": 2874329024,
            "collator": None,
        }
    )
    assert [batch.row.tolist() for batch in loader] == [[0], [2, 5], [1, 4, 7]]


def stopped(rows=ROWS, collator=PADDER, **options):
    loader = Loader(rows, collator, **{"max_tokens": 200, "shuffle": True} | options)
    next(iter(loader))
    return loader


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed=0, but this Loader has seed=1"),
        ({"max_tokens": 300}, "max_tokens=200"),
        ({"shuffle": False}, "shuffle=True"),
        ({"drop_last": True}, "drop_last=False"),
        ({"balance": True}, "balance=False"),
        ({"rows": ROWS[1:]}, "rows=40"),
        ({"rows": ROWS[::-1]}, "other data"),
        ({"rows": [row | {"input_ids": row["input_ids"][::-1]} for row in ROWS]}, "other data"),
        (
            {"collator": fc.DataCollatorWithPadding(PADDER.tokenizer, True, None, 16, "np")},
            "padding",
        ),
        ({"collator": Counting()}, "another kind of collator"),
    ],
)
def test_a_state_from_other_data_or_settings_is_refused(change, message):
    other = stopped(**change)
    before = saved(other)
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(saved(stopped()))
    assert saved(other) == before


def test_one_row_of_another_length_is_other_data():
    rows = [[7]] * 1000
    other = Loader([[7], [7, 8], *rows[2:]], list, batch_size=8)
    with pytest.raises(ValueError, match="other data"):
        other.load_state_dict(saved(Loader(rows, list, batch_size=8)))


def test_a_state_for_other_masks_is_refused(masker):
    with pytest.raises(ValueError, match="seed=1"):
        stopped(collator=masker(seed=2)).load_state_dict(saved(stopped(collator=masker(seed=1))))


def test_rows_that_are_random_do_not_stop_a_resume():
    class Augmented:
        visits = 0

        def __len__(self):
            return 4

        def __getitem__(self, number):
            Augmented.visits += 1
            return number, Augmented.visits

    loader, resumed = (Loader(Augmented(), lambda rows: rows[0][0], batch_size=1) for _ in "ab")
    next(iter(loader))
    resumed.load_state_dict(saved(loader))
    assert list(resumed) == [1, 2, 3]


def test_the_check_of_the_data_can_be_waived():
    resumed = Loader([3, 4], list, batch_size=1)
    state = saved(stopped([1, 2], list, max_tokens=None, shuffle=False, batch_size=1))
    resumed.load_state_dict(state | {"data": None})
    assert list(resumed) == [[4]]


def test_a_damaged_state_is_refused():
    loader = stopped()
    state = saved(loader)
    damaged = [None, [], "state", state | {"step": 2}, state | {"epoch": 1}, state | {"step": 99}]
    for name in state:
        damaged.append({key: value for key, value in state.items() if key != name})
        damaged += [state | {name: value} for value in (-1, "1", [1], {"x": 1})]
    for one in damaged:
        with pytest.raises(ValueError, match="state"):
            loader.load_state_dict(one)
    assert saved(loader) == state


def test_a_later_version_is_named():
    with pytest.raises(ValueError, match="found version 3"):
        stopped().load_state_dict(saved(stopped()) | {"version": 3})
