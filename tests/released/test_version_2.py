"""What commit b2af036 stored still loads, and its seeds give the same masks and order."""

import json
import pickle

import pytest

from released import infilling, version_2
from released.stored import FOLDER_2, read

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(returns no attention_mask|no stop token|of the rows over)"
)
BATCHES, LOADERS = read("pickles", FOLDER_2), read("loaders", FOLDER_2)


@pytest.mark.parametrize("name", version_2.COLLATORS)
def test_a_pickled_collator_equals_a_new_one_and_gives_its_next_batch(name):
    loaded = pickle.loads((FOLDER_2 / "pickles" / f"{name}.pickle").read_bytes())
    assert loaded == version_2.COLLATORS[name][0]()
    assert version_2.next_batch(name, loaded) == BATCHES[name]["next"]


@pytest.mark.parametrize("name", version_2.COLLATORS)
def test_a_seed_and_a_state_give_the_released_batches(name):
    collator, stored = version_2.COLLATORS[name][0](), BATCHES[name]
    assert version_2.next_batch(name, collator) == stored["first"]
    if "state" in stored:
        collator.load_state_dict(stored["state"])
        assert version_2.next_batch(name, collator) == stored["next"]


@pytest.mark.parametrize("case", version_2.LOADER_CASES)
def test_each_rank_gets_the_released_batches(case):
    assert version_2.passes(case, 2) == LOADERS[case]["batches"]


@pytest.mark.parametrize("case", version_2.LOADER_CASES)
def test_a_loaders_state_resumes_on_its_own_ranks_and_on_others(case):
    for size, state, batches in LOADERS[case]["resumed"]:
        assert state["version"] == 2
        assert version_2.passes(case, size, state) == batches


@pytest.mark.parametrize("case", infilling.CASES)
def test_a_state_of_packs_with_too_little_room_resumes_within_the_budget(case):
    stored = read("infilling", FOLDER_2)[case]
    first, second = infilling.loader_of(case, 1), infilling.loader_of(case, 1)
    first.load_state_dict(stored["state"])
    batches = [next(running := iter(first))]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    batches += second
    assert infilling.text_of(running) == infilling.text_of(batches[1:])
    assert sorted(stored["seen"] + infilling.text_of(batches)) == infilling.TEXT
    assert max(batch.input_ids.size for batch in batches) <= infilling.PACK
