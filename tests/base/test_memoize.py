"""A remembered result is never stale, and options keep their names on the way to Rust."""

from collections import namedtuple

import numpy as np
import pytest

import fastcollate as fc
from fastcollate import _native
from fastcollate.base.memoize import memoized
from fastcollate.collators.shared.pad_options import ANY, PadOptions
from released.inputs import Tokenizer


def test_equal_arguments_of_the_same_types_share_a_result():
    call = memoized(lambda *arguments: [arguments])
    assert call(10**6, ("a", None)) is call(int("1000000"), (*"a", None))
    given = [(1,), (True,), (1.0,), ((1,),), ((True,),), (1, 1), ()] * 2
    assert [repr(call(*one)[0]) for one in given] == list(map(repr, given))


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: (value,)])
@pytest.mark.parametrize("make", [lambda: [1], lambda: np.ones(1, int), lambda: {0: 1}])
def test_an_argument_that_can_change_is_read_again(make, wrap):
    call, value = memoized(repr), make()
    before = call(wrap(value))
    value[0] = 2
    assert call(wrap(value)) == repr(wrap(value)) != before


def test_a_probability_may_be_scheduled_in_place():
    probability = np.zeros(())
    collator = fc.DataCollatorForLanguageModeling(Tokenizer(), mlm_probability=probability)
    assert collator([[10, 11]], "np").labels.tolist() == [[-100, -100]]
    probability += 1
    assert collator([[10, 11]], "np").labels.tolist() == [[10, 11]]


def test_options_with_other_field_names_are_refused():
    options = PadOptions("input_ids", 0)
    assert _native.place([[7]], options, "np", ANY).columns["input_ids"].tolist() == [[7]]
    first, second, *rest = PadOptions._fields
    swapped = namedtuple("Swapped", [second, first, *rest])(*options)
    with pytest.raises(TypeError, match="expected the fields"):
        _native.place([[7]], swapped, "np", ANY)
