"""Each framework's tensor is the memory that Rust wrote, in that framework's dtype."""

import numpy as np
import pytest

import fastcollate as fc
from reference import values
from tiny import TOKENIZER

ROWS = [{"input_ids": [7, 8], "label": 0.5}, {"input_ids": [9], "label": 1.0}]


def address(tensor, framework):
    if framework == "pt":
        return tensor.data_ptr()
    if framework == "jax":
        return tensor.unsafe_buffer_pointer()
    return np.asarray(memoryview(tensor)).ctypes.data


def test_the_tensor_has_the_address_that_rust_wrote_to(framework):
    written = {}

    class Spy(fc.DataCollatorForLanguageModeling):
        def _columns(self, rows, framework):
            columns = super()._columns(rows, framework)
            written.update(columns)
            return columns

    batch = Spy(TOKENIZER)(ROWS, framework)
    assert len(written) == 4
    for name, array in written.items():
        assert type(array.base).__module__ == "fastcollate._native"
        assert address(batch[name], framework) == array.ctypes.data


def test_dtypes_are_the_frameworks_own(framework):
    expected = {"pt": "i8 f4", "np": "i8 f8", "tf": "i4 f4", "jax": "i4 f4"}[framework].split()
    batch = fc.DataCollatorWithPadding(TOKENIZER)(ROWS, framework)
    assert [np.asarray(batch[name]).dtype for name in ("input_ids", "labels")] == expected


def test_every_collator_gives_every_framework_the_same_values(bert, framework):
    tagged = [{"input_ids": [2000, 2001], "labels": [1, 2]}, {"input_ids": [2002], "labels": [3]}]
    for collator, rows in [
        (fc.DefaultDataCollator(), tagged[:1]),
        (fc.DataCollatorWithPadding(bert), [{"input_ids": []}]),
        (fc.DataCollatorForTokenClassification(bert), tagged),
        (fc.DataCollatorForSeq2Seq(bert), tagged),
        (fc.DataCollatorForMultipleChoice(bert), [{"input_ids": [[5], [6, 7]], "label": 1}]),
        (fc.DataCollatorForLanguageModeling(bert, mlm=False), ROWS),
        (fc.DataCollatorForWholeWordMask(bert, seed=0, per_example=True), tagged[:1]),
        (fc.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True), tagged),
    ]:
        assert values(collator(rows, framework)) == values(collator(rows, "np"))


def test_a_value_past_int32_is_never_wrapped():
    pytest.importorskip("jax")
    rows = [{"x": np.array([2**40])}]
    with pytest.raises(ValueError, match="row 0, column 'x': 1099511627776 does not fit int32"):
        fc.default_data_collator(rows, "jax")
    assert values(fc.default_data_collator([{"x": 2**40}], "tf")) == {"x": [2**40]}
