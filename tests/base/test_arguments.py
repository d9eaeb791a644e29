"""Whole-number options take the same kinds of value everywhere."""

import numpy as np
import pytest

import fastcollate as fc
from tiny import TOKENIZER

ROWS = [{"input_ids": [7]}] * 4


def padded_width(value):
    return fc.pad([[7]], multiple_of=value).shape[1]


def rows_of_a_batch(value):
    return len(next(iter(fc.Loader(ROWS, list, batch_size=value))))


def loaders_epoch(value):
    (loader := fc.Loader(ROWS, list, batch_size=1)).set_epoch(value)
    return loader.epoch


def collators_epoch(value):
    (collator := fc.DataCollatorForLanguageModeling(TOKENIZER, seed=0)).set_epoch(value)
    return collator.state_dict()["epoch"]


def seed(value):
    return fc.DataCollatorForLanguageModeling(TOKENIZER, seed=value).state_dict()["seed"]


OPTIONS = [padded_width, rows_of_a_batch, loaders_epoch, collators_epoch, seed]


@pytest.mark.parametrize("effect", OPTIONS)
@pytest.mark.parametrize("value", [3, np.uint8(3), np.array(3)])
def test_any_integer_is_taken(effect, value):
    assert (type(effect(value)), effect(value)) == (int, 3)


@pytest.mark.parametrize("effect", OPTIONS)
@pytest.mark.parametrize("value", [3.0, "3", np.array(3.0), np.array([3, 3])])
def test_anything_else_is_a_value_error(effect, value):
    with pytest.raises(ValueError, match="must be an integer"):
        effect(value)
