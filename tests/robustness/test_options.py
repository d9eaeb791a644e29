"""Options past every limit, and memory that runs out at every step."""

import ctypes
import itertools

import numpy as np
import pytest

import fastcollate as fc
from robustness.capped import capped, room_for
from robustness.collators import NAMES, Tokenizer, as_lists, make, row_for

PADDERS = ("padding", "pad_batch", "tagging", "seq2seq", "choices", "speech")
OBJECTIVES = ("causal", "masked", "words", "spans", "permutation", "replies")
WIDTHS = (2**28, 2**31 - 2, 2**31, 2**32, 2**63 - 2, 2**63, 2**64 - 2, 2**64, 10**100, -2)


def rows_for(name):
    return [row_for(name, ids) for ids in ([7, 8, 9], [7])]


@pytest.mark.exhausts_memory
@capped(*WIDTHS)
def test_a_width_that_overflows_or_exceeds_the_memory_is_refused(width):
    collators = [
        *((n, {"pad_to_multiple_of": width}) for n in set(NAMES) - {"default", "flattening"}),
        *((n, {"pad_to_buckets": [width]}) for n in PADDERS + OBJECTIVES),
        *((n, {"padding": "max_length", "max_length": width}) for n in PADDERS),
        ("sft", {"pad_to_multiple_of": width, "padding_free": True}),
        ("flattening", {"capacity": width}),
    ]
    for name, options in collators:
        with pytest.raises((ValueError, MemoryError)):
            make(name, **options)(rows_for(name))


@pytest.mark.exhausts_memory
@capped(2**14, 2**16, 2**22)
def test_a_square_mask_past_the_memory_is_refused(width):
    for name, options in [
        ("permutation", {"pad_to_multiple_of": width}),
        ("flattening", {"capacity": width, "block_mask": "causal"}),
    ]:
        with pytest.raises((ValueError, MemoryError)):
            make(name, **options)(rows_for(name))


@capped(2**63, 2**64, -(2**63) - 1, 10**100, "0", [0], 1j)
def test_a_pad_value_that_no_dtype_holds_is_refused(value):
    """The rows hold -1, which rules out uint64."""
    rows = [{"input_ids": ids, "labels": ids} for ids in ([-1, 8, 9], [7])]
    for name, tokenizer, options in [
        *((n, Tokenizer(pad_token_id=value), {}) for n in ("pad", "sft", "causal", "masked")),
        *((n, None, {"pad_values": {"labels": value}}) for n in ("padding", "seq2seq", "tagging")),
        *((n, None, {"label_pad_token_id": value}) for n in ("seq2seq", "tagging")),
        ("flattening", Tokenizer(pad_token_id=value), {"capacity": 8}),
        ("flattening", None, {"separator_id": value}),
        ("flattening", None, {"position_ids_start": value}),
        ("masked", Tokenizer(mask_token_id=value), {}),
        ("replies", None, {"ignore_index": value}),
    ]:
        with pytest.raises((ValueError, TypeError, OverflowError)):
            make(name, tokenizer, **options)(rows)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("u1", -1), ("i1", 128), ("u8", -1), ("i8", 0.5), ("i8", np.nan), ("f2", 1e5), ("?", 2)],
)
def test_a_pad_value_past_the_dtype_widens_it_or_is_refused(dtype, value):
    rows = [np.ones(2, dtype), np.ones(1, dtype)]
    np.testing.assert_equal(fc.pad(rows, value).tolist(), [[1, 1], [1, value]])
    with pytest.raises(ValueError, match="pad value"):
        fc.pad(rows, value, dtype=dtype)


@capped(2**31, 2**63 - 1, 10**100)
def test_a_huge_count_that_costs_nothing_is_honoured(count):
    rows = [{"input_ids": [7, 8, 9, 2]}]
    assert as_lists(make("masked", min_masked=count)(rows))["labels"] == [[7, 8, 9, -100]]
    assert as_lists(make("permutation", max_span_length=count, plm_probability=1)(rows))[
        "labels"
    ] == [[7, 8, 9, -100]]
    cut = make("padding", truncation=True, max_length=count)
    assert as_lists(cut(rows))["input_ids"] == [[7, 8, 9, 2]]


@capped("flattening", "default", "padding", "masked")
def test_a_huge_range_of_column_names_is_refused(name):
    with pytest.raises(ValueError, match="give at most 1,048,576"):
        make(name, columns=range(2**40))([([7],)])


SHAPES = {"long": (1, 200_000), "many": (12_000, 2)}


@pytest.mark.slow
@pytest.mark.exhausts_memory
@capped(*itertools.product(NAMES, SHAPES))
def test_memory_may_run_out_at_any_step(case):
    """Rust aborts where an ordinary allocation fails, so none may grow with the batch."""
    name, (count, length) = case[0], SHAPES[case[1]]
    length = 500 if name == "permutation" and count == 1 else length
    collate = make(name, **({"mean_span_length": 1000} if name == "spans" else {}))
    collate([row_for(name, [8, 9])])
    rows, refusals = [row_for(name, [800] * length)] * count, 0
    # What the heap has spare would let the batch through, whatever the cap.
    # It is taken by `malloc`, since Python may run out of room for objects while much is left.
    malloc = ctypes.CDLL(None).malloc
    malloc.restype, malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    with room_for(0):
        while malloc(32 << 10):
            pass
    for room in itertools.count(256 << 10, 128 << 10):
        try:
            with room_for(room):
                collate(rows)
            break
        except MemoryError:
            refusals += 1
    assert refusals
