"""Rows with several sequences: each group is padded as transformers pads it alone."""

import copy

import datasets
import numpy as np
import pyarrow as pa
import pytest
import transformers

import fastcollate as fc
from fastcollate import DataCollatorWithPadding
from reference import REFERENCED, assert_same, sentences, shared, values

TEXTS = sentences(12)
GROUPS = {"anchor": TEXTS[:4], "negative": TEXTS[4:8], "negative_2": TEXTS[8:]}


def prefixed(tokenizer, prefixes):
    rows = [{} for _ in range(4)]
    for prefix, texts in zip(prefixes, GROUPS.values(), strict=True):
        for row, text in zip(rows, texts, strict=True):
            row |= {prefix + name: cell for name, cell in tokenizer(text).items()}
    return rows


@pytest.mark.parametrize("tensors", REFERENCED)
@pytest.mark.parametrize("name", ["bert", "gpt2"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("first", ["anchor_", ""])
@pytest.mark.parametrize(
    "options", [{}, {"pad_to_multiple_of": 8}, {"padding": "max_length", "max_length": 200}]
)
def test_each_group_is_what_transformers_makes_of_it_alone(tensors, name, side, first, options):
    tokenizer, prefixes = shared(name, side), (first, "negative_", "negative_2_")
    ours = DataCollatorWithPadding(tokenizer, return_tensors=tensors, **options)
    theirs = transformers.DataCollatorWithPadding(tokenizer, return_tensors=tensors, **options)
    alone = [theirs([tokenizer(text) for text in texts]) for texts in GROUPS.values()]

    expected = {p + key: one[key] for p, one in zip(prefixes, alone, strict=True) for key in one}
    assert_same(ours(prefixed(tokenizer, prefixes)), expected)
    nested = ours([{key: tokenizer(texts[n]) for key, texts in GROUPS.items()} for n in range(4)])
    for key, one in zip(GROUPS, alone, strict=True):
        assert_same(nested[key], one)


ROWS = [
    {"q_input_ids": [7, 8], "q_id": 5, "label": 0.5, "text": "a", "doc": {"input_ids": [1]}},
    {"q_input_ids": [9], "q_id": 6, "label": 1.0, "text": "b", "doc": {"input_ids": [2, 3, 4]}},
]
CONTAINERS = {
    "list": list,
    "iterator": iter,
    "columns": lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
    "table": pa.Table.from_pylist,
    "zero copy": lambda rows: fc.zero_copy(datasets.Dataset.from_list(rows)).__getitems__([0, 1]),
    "(1, n)": lambda rows: [r | {"q_input_ids": np.array([r["q_input_ids"]], ">u2")} for r in rows],
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("tensors", ["np", None])
def test_masks_are_made_and_other_columns_are_kept(bert, container, tensors):
    rows = copy.deepcopy(ROWS)
    batch = DataCollatorWithPadding(bert, return_tensors=tensors)(CONTAINERS[container](rows))
    assert rows == ROWS
    assert values(batch.pop("doc")) == {
        "input_ids": [[1, 0, 0], [2, 3, 4]],
        "attention_mask": [[1, 0, 0], [1, 1, 1]],
    }
    assert list(values(batch).items()) == [
        ("q_input_ids", [[7, 8], [9, 0]]),
        ("q_id", [5, 6]),
        ("text", ["a", "b"]),
        ("q_attention_mask", [[1, 1], [1, 0]]),
        ("labels", [0.5, 1.0]),
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("other", "ids", "mask"),
    [
        ([[1, 2], [3]], [[1, 2], [3, 50256]], [[1, 1], [1, 0]]),
        ([[1], [3]], [[1], [3]], [[1], [1]]),
    ],
)
def test_a_group_that_could_pass_for_a_column_of_the_plain_ids(gpt2, other, ids, mask):
    rows = {"input_ids": [[7, 8], [9]], "other_input_ids": other}
    batch = values(DataCollatorWithPadding(gpt2, return_tensors="np")(rows))
    assert (batch["other_input_ids"], batch["other_attention_mask"]) == (ids, mask)
    assert batch["attention_mask"] == [[1, 1], [1, 0]]


def test_decoder_inputs_and_ids_that_are_never_padded_are_no_group(bert):
    row = {"input_ids": [7], "decoder_input_ids": [1, 0], "x_input_ids": [2, 0]}
    collator = DataCollatorWithPadding(bert, return_tensors="np", pad_values={"x_input_ids": None})
    assert list(collator([row])) == [*row, "attention_mask"]


def test_a_group_may_hold_several_sequences_for_each_row(bert):
    rows = {"q_input_ids": [[7], [8]], "neg_input_ids": [[[1], [2, 3]], [[4], [5]]]}
    batch = DataCollatorWithPadding(bert, return_tensors="np")(rows)
    assert batch.neg_input_ids.tolist() == [[[1, 0], [2, 3]], [[4, 0], [5, 0]]]
    assert batch.neg_attention_mask.tolist() == [[[1, 0], [1, 1]], [[1, 0], [1, 0]]]


def test_options_apply_to_each_group(bert):
    collator = DataCollatorWithPadding(
        bert, max_length=2, truncation=True, return_tensors="np", pad_values={"a_weight": -1}
    )
    rows = {"a_input_ids": [[7, 8, 9], [5]], "a_weight": [[1, 2, 3], [4]], "b_input_ids": [[1]] * 2}
    batch = collator(rows)
    assert (batch.a_weight.tolist(), batch.b_input_ids.shape) == ([[1, 2], [4, -1]], (2, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q_input_ids": None}, "row 1, column 'q_input_ids': missing or None"),
        ({"q_input_ids": [7, "x"]}, "row 1, column 'q_input_ids': item 1"),
        ({"doc": {"input_ids": "text"}}, r"row 1, column 'doc\.input_ids': expected numbers"),
        ({"doc": None}, "row 1, column 'doc': missing or None"),
        ({"label": [1, 2]}, "column 'label': .*the rows differ in shape; pass pad_values"),
    ],
)
def test_an_error_names_the_column_as_the_rows_do(bert, change, message):
    with pytest.raises(ValueError, match=message):
        DataCollatorWithPadding(bert, return_tensors="np")([ROWS[0], ROWS[1] | change])


def test_nested_groups_get_the_frameworks_tensors(bert, framework):
    batch = DataCollatorWithPadding(bert, return_tensors=framework)(ROWS)
    assert type(batch.doc.input_ids) is type(batch.q_input_ids)


def test_an_encoder_learns_to_match_pairs_that_come_from_a_worker(bert):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    rows = [{"query": bert(q), "passage": bert(p)} for q, p in zip(TEXTS, TEXTS[6:], strict=False)]
    loader = torch.utils.data.DataLoader(
        rows, 6, collate_fn=DataCollatorWithPadding(bert), num_workers=1
    )
    (batch,) = loader
    config = transformers.BertConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16
    )
    model = transformers.BertModel(config).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def embed(group):
        states = model(**group).last_hidden_state * group["attention_mask"][..., None]
        return states.sum(1) / group["attention_mask"].sum(1, keepdim=True)

    for _ in range(15):
        scores = embed(batch.query) @ embed(batch.passage).T
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, torch.arange(6)).backward()
        optimizer.step()
    assert scores.argmax(1).tolist() == list(range(6))
    assert batch.to("meta").query.input_ids.device.type == "meta"


@pytest.mark.parametrize("wrap", [list, lambda cell: np.array([cell]), None])
@pytest.mark.parametrize(
    ("group", "column", "output", "pad"),
    [
        ("completion_", "completion_mask", "completion_mask", 0),
        ("token_", "token_type_ids", "token_type_ids", 0),
        ("special_", "special_tokens_mask", "special_tokens_mask", 1),
        ("label_", "label_ids", "labels", -100),
    ],
)
def test_a_known_column_stays_with_the_plain_ids_whatever_a_group_is_called(
    left_bert, wrap, group, column, output, pad
):
    row = {"input_ids": [7, 8, 9], column: [0, 1, 2], f"{group}input_ids": [8, 9]}
    rows = [{n: wrap(cell) for n, cell in row.items()}] if wrap else pa.Table.from_pylist([row])
    batch = DataCollatorWithPadding(left_bert, pad_to_multiple_of=4, return_tensors="np")(rows)
    assert batch[output].tolist() == [[pad, 0, 1, 2]]
    assert batch[f"{group}input_ids"].tolist() == [[0, 0, 8, 9]]


def test_such_a_column_goes_with_the_group_whose_lengths_it_has(bert):
    rows = [
        {"input_ids": [7, 8], "completion_input_ids": ids, "completion_mask": [1] * len(ids)}
        for ids in ([7, 8], [7, 8, 9])
    ]
    batch = DataCollatorWithPadding(bert, return_tensors="np")(rows)
    assert batch.completion_mask.tolist() == [[1, 1, 0], [1, 1, 1]]


def test_a_warning_names_the_ids_of_its_group(bert):
    collator = DataCollatorWithPadding(bert, pad_to_multiple_of=4, return_tensors="np")
    with pytest.warns(UserWarning, match="'query_weight' is as long as query_input_ids in"):
        collator([{"query_input_ids": [7, 8], "query_weight": [1, 2]}])


def test_several_ragged_sequences_may_come_as_an_array_of_arrays(bert):
    data = datasets.Dataset.from_dict({"negative_input_ids": [[[1], [2, 3]], [[4, 5], [6, 7]]]})
    batch = DataCollatorWithPadding(bert, return_tensors="np")(list(data.with_format("numpy")))
    assert batch.negative_input_ids.tolist() == [[[1, 0], [2, 3]], [[4, 5], [6, 7]]]
