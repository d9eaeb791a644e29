"""Bad input gives an ordinary exception that names the cause, at once."""

import subprocess
import sys

import numpy as np
import pytest

import fastcollate as fc


def nested(depth):
    return [nested(depth - 1)] if depth else 1


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, "two"], 'item 1: expected a number, found the text "two"'),
        (["one", 2], 'expected numbers, found the text "one"'),
        ("text", "expected numbers"),
        ([1, None], "item 1: expected a number, found None"),
        ([1, [2]], "item 1: expected a number, found a sequence of 1"),
        ([1, 2**64], "does not fit 64 bits"),
        ([1, 2**63], "9223372036854775808 does not fit int64"),
        (5, "a single value where a sequence should be"),
        (LOOP, "nested more than 8 deep"),
        (nested(9), "nested more than 8 deep"),
        (range(2**31), "limit"),
        (np.broadcast_to(1, 2**31), "limit"),
        (np.array([1j]), "expected numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_cell_is_named_and_the_collator_works_afterwards(bert, ids, message):
    for collator in (
        fc.DataCollatorWithPadding(bert),
        fc.DataCollatorForLanguageModeling(bert),
        fc.DataCollatorWithFlattening(),
    ):
        with pytest.raises(ValueError, match=f"row 1, column 'input_ids': .*{message}"):
            collator([{"input_ids": [7]}, {"input_ids": ids}], "np")
        assert collator([{"input_ids": [101]}], "np")["input_ids"].tolist() == [[101]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        (None, "must be a sequence of rows"),
        ([7], "row 0: expected a mapping of columns, found an object of type int"),
        (["some text"], "row 0: expected a mapping"),
        ([{"text": "a"}], r"column 'input_ids': missing; the rows have \[\"text\"\]"),
        ([([1, 2], [1, 1])], r"columns=\(\.\.\.\)"),
        ({"input_ids": [[1], [2]], "label": [0]}, "column 'label': 1 rows, but 'input_ids' has 2"),
        ({"input_ids": [[1], [2]], "label": {0, 1}}, "column 'label': a set"),
        ({"input_ids": [[1]], "query": {"input_ids": [[1]]}}, "column 'query' must be a sequence"),
    ],
)
def test_a_bad_batch_is_named(bert, rows, message):
    with pytest.raises(ValueError, match=message):
        fc.DataCollatorWithPadding(bert, return_tensors="np")(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"return_tensors": "torch"}, "return_tensors must be"),
        ({"padding": "max"}, "padding must be"),
        ({"pad_to_multiple_of": 0}, "pad_to_multiple_of must be"),
        ({"pad_to_multiple_of": 2**70}, "limit"),
        ({"padding": "max_length", "max_length": -1}, "max_length must be"),
        ({"padding": "max_length", "max_length": 2**30}, "limit"),
        ({"pad_to_buckets": ()}, "pad_to_buckets must be"),
        ({"pad_to_buckets": (4,), "padding": False}, "needs padding=True"),
        ({"pad_values": {"input_ids": "x"}}, r"pad_values\['input_ids'\] must be a number"),
        ({"columns": "input_ids"}, "columns must be"),
    ],
)
def test_a_bad_option_is_named(bert, options, message):
    collator = fc.DataCollatorWithPadding(bert, **{"return_tensors": "np", **options})
    with pytest.raises(ValueError, match=message):
        collator([{"input_ids": [7]}, {"input_ids": [7, 8]}])


def test_eight_levels_are_allowed_and_too_many_empty_lists_are_not():
    assert fc.default_data_collator([{"x": nested(8)}], "np")["x"].ndim == 9
    with pytest.raises(ValueError, match="limit"):
        fc.default_data_collator([{"x": [[[]] * 100_000] * 100_000}], "np")


def test_a_ragged_inner_list_is_an_error_even_after_an_empty_one():
    with pytest.raises(ValueError, match="row 0, column 'x': item 1: expected 0 values"):
        fc.default_data_collator([{"x": [[], [1]]}], "np")


@pytest.mark.parametrize("change", [list.clear, lambda row: row.extend(range(1000))])
@pytest.mark.parametrize("at", [0, 20])
def test_a_row_that_changes_while_it_is_read_is_an_error(change, at):
    class Meddler:
        def __index__(self):
            change(row)
            return 1

    row = list(range(1000, 1040))
    row[at] = Meddler()
    with pytest.raises(ValueError, match="row 0, column 'rows'"):
        fc.pad([row])


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


@pytest.mark.exhausts_memory
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_failed_allocation_is_a_memory_error():
    result = run(
        "import resource, fastcollate\n"
        "resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))\n"
        "fastcollate.pad([[1]], multiple_of=2**30)"
    )
    assert result.stderr.splitlines()[-1] == f"MemoryError: could not allocate {2**33} bytes"


def test_importing_and_collating_import_no_framework():
    result = run(
        "import sys, types, fastcollate\n"
        "tokenizer = types.SimpleNamespace(pad_token_id=0)\n"
        "fastcollate.DataCollatorWithPadding(tokenizer)(([1], range(2)), 'np')\n"
        "heavy = {'torch', 'tensorflow', 'jax', 'transformers', 'datasets', 'pyarrow'}\n"
        "print(heavy & {*sys.modules})"
    )
    assert result.stdout == "set()\n", result.stderr


@pytest.mark.parametrize(
    ("name", "module"), [("pt", "torch"), ("tf", "tensorflow"), ("jax", "jax")]
)
def test_a_missing_framework_is_named(name, module):
    result = run(
        f"import sys, fastcollate; sys.modules[{module!r}] = None\n"
        f"fastcollate.DefaultDataCollator({name!r})([{{'x': 1}}])"
    )
    assert f"pip install {module}" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", ["labels", "attention_mask"])
def test_none_among_labels_or_a_mask_is_an_error_even_in_first_place(bert, name):
    with pytest.raises(ValueError, match=f"row 0, column '{name}': item 0: .*found None"):
        fc.DataCollatorWithPadding(bert)([{"input_ids": [5, 6], name: [None, 1]}], "np")
