"""`RowError` keeps its fields wherever it travels."""

import copy
import pickle

import pytest

import fastcollate as fc
from reference import needs_torch
from tiny import TOKENIZER

ODD = "it's a \"name\", column 'x': y"


def raised(rows, **options):
    with pytest.raises(fc.RowError) as caught:
        fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np", **options)(rows)
    return caught.value


def fields(error):
    return type(error), error.row, error.column, error.dataset_row


@pytest.mark.parametrize("travel", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_it_pickles(travel):
    error = raised([{"input_ids": [7]}, {"input_ids": [8, None]}])
    assert isinstance(error, ValueError)
    assert fields(travel(error)) == (fc.RowError, 1, "input_ids", None)
    assert str(travel(error)) == str(error)


def test_a_groups_column_has_its_whole_name():
    assert raised([{"passage": {"input_ids": [7, "a"]}}]).column == "passage.input_ids"
    assert raised([{"query_input_ids": [7, "a"]}]).column == "query_input_ids"


def test_a_loader_adds_the_rows_number_in_the_dataset():
    rows = [[7]] * 5 + [[8, None]]
    collator = fc.DataCollatorWithPadding(TOKENIZER, return_tensors="np")
    with pytest.raises(fc.RowError, match=r"\(row 5 of the dataset\)") as caught:
        list(fc.Loader(rows, collator, batch_size=4))
    assert fields(caught.value) == (fc.RowError, 1, "input_ids", 5)


@needs_torch
@pytest.mark.parametrize("name", ["weight", ODD])
def test_it_crosses_a_dataloaders_workers(name):
    from torch.utils.data import DataLoader

    rows = [{"input_ids": [7], name: [1]}, {"input_ids": [8], name: [None]}]
    collator = fc.DataCollatorWithPadding(TOKENIZER, pad_values={name: 0})
    with pytest.raises(fc.RowError) as caught:
        list(DataLoader(rows, 2, num_workers=1, collate_fn=collator))
    assert fields(caught.value) == (fc.RowError, 1, name, None)
