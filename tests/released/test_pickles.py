"""What each release pickled loads, and works in full though it lacks any later field."""

import copy
import dataclasses
import pickle
import warnings

import pytest

import fastcollate as fc
from released.inputs import Tokenizer
from released.pickles import CLASSES, COLLATORS, ROWS, next_batch
from released.stored import FOLDER, FOLDER_2, read, spelled

pytestmark = pytest.mark.filterwarnings("ignore:.*returns no attention_mask")
BATCHES = read("pickles")
in_each_release = pytest.mark.parametrize("folder", [FOLDER, FOLDER_2], ids=["1", "2"])


def load(name, folder=FOLDER):
    return pickle.loads((folder / "pickles" / f"{name}.pickle").read_bytes())


def pickled_again(collator):
    return pickle.loads(pickle.dumps(collator))


@pytest.mark.parametrize("name", COLLATORS)
def test_a_released_collator_gives_the_batch_that_it_gave_next(name):
    assert next_batch(name, load(name)) == BATCHES[name]["next"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled_again])
@pytest.mark.parametrize("name", COLLATORS)
def test_a_copy_of_a_released_collator_continues_where_it_stood(name, duplicate):
    assert next_batch(name, duplicate(load(name))) == BATCHES[name]["next"]


@pytest.mark.parametrize("name", CLASSES)
def test_a_released_collator_equals_and_prints_as_a_new_one(name):
    loaded, new = load(name), CLASSES[name][0]()
    assert type(loaded) is type(new)
    assert loaded == new
    assert repr(loaded) == repr(new)


@pytest.mark.parametrize("name", CLASSES)
def test_replace_makes_a_fresh_collator_of_a_released_one(name):
    loaded = load(name)
    assert dataclasses.replace(loaded, return_tensors="pt") != loaded
    assert next_batch(name, dataclasses.replace(loaded)) == BATCHES[name]["first"]


def test_a_released_collator_that_has_warned_does_not_warn_again():
    with pytest.warns(UserWarning, match="attention_mask"):
        CLASSES["whole_word_mask"][0]()(ROWS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load("whole_word_mask")(ROWS)


@in_each_release
def test_a_released_batch_keeps_its_columns_and_attributes(folder):
    batch = load("batch", folder)
    assert type(batch) is fc.Batch
    assert (spelled(batch), batch.source) == (BATCHES["batch"], "train")


@in_each_release
def test_a_batch_saved_by_torch_loads_with_weights_only(folder):
    torch = pytest.importorskip("torch")
    # The release makes `Batch` known to torch when it first collates.
    fc.DataCollatorWithPadding(Tokenizer())(ROWS)
    batch = torch.load(folder / "pickles" / "batch.pt", weights_only=True)
    assert type(batch) is fc.Batch
    assert all(type(column) is torch.Tensor for column in batch.values())
    assert spelled({name: column.numpy() for name, column in batch.items()}) == BATCHES["batch"]
