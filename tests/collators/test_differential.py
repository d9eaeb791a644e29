"""Wherever transformers gives a sensible batch, ours is the same in every respect."""

import copy
from collections import UserDict
from dataclasses import dataclass, fields

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import fastcollate
from reference import HAS_TORCH, NAMES, REFERENCED, assert_same, needs_torch, shared, values

pytestmark = pytest.mark.filterwarnings("ignore")

tokenizers = st.builds(shared, st.sampled_from(list(NAMES)), st.sampled_from(["left", "right"]))
frameworks = st.sampled_from(REFERENCED)
multiples = st.sampled_from([None, 1, 4, 8])
widths = st.sampled_from(
    [{}, {"padding": "longest"}, {"padding": "max_length", "max_length": 43}, {"max_length": 5}]
)


def as_tensor(cell):
    import torch

    return torch.tensor(cell)


CONTAINERS = [list, np.array, lambda cell: np.array(cell, np.int32)] + [as_tensor] * HAS_TORCH
containers = st.sampled_from(CONTAINERS)
mappings = st.sampled_from([dict, UserDict, transformers.BatchEncoding])


def integers(length, high, low=0):
    return st.lists(st.integers(low, high), min_size=length, max_size=length)


@st.composite
def token_rows(draw, extra=None, count=None):
    """Rows with some of a tokenizer's columns, in any order, and `extra(length)` besides."""
    standard = ["attention_mask", "token_type_ids", "special_tokens_mask"]
    names = draw(st.lists(st.sampled_from(standard), unique=True))
    contain, mapping, order, rows = draw(containers), draw(mappings), None, []
    for _ in range(count or draw(st.integers(1, 4))):
        length = draw(st.integers(1, 40))
        row = {"input_ids": contain(draw(integers(length, 60_000)))}
        row |= {name: contain(draw(integers(length, 1))) for name in names}
        for name, cell in (draw(st.fixed_dictionaries(extra(length))) if extra else {}).items():
            row[name] = contain(cell) if isinstance(cell, list) else cell
        order = order or draw(st.permutations(list(row)))
        rows.append(mapping({name: row[name] for name in order}))
    return rows


def compare(name, rows, *args, **options):
    before = copy.deepcopy(rows)
    batch = getattr(fastcollate, name)(*args, **options)(rows)
    assert repr(rows) == repr(before)
    assert_same(batch, getattr(transformers, name)(*args, **options)(before))


FLOATS = st.floats(-9, 9)
LABELS = [st.integers(0, 3), FLOATS, st.booleans(), st.integers(0, 3).map(np.int64)]


@pytest.mark.slow
@given(st.data(), tokenizers, frameworks, widths, multiples)
def test_padding(data, tokenizer, framework, width, multiple):
    name = data.draw(st.sampled_from(["label", "labels", "label_ids", "score"]))
    label = data.draw(st.sampled_from(LABELS))
    rows = data.draw(token_rows(lambda _: {name: label}))
    options = {"return_tensors": framework, "pad_to_multiple_of": multiple, **width}
    compare("DataCollatorWithPadding", rows, tokenizer, **options)


@given(token_rows(lambda _: {"label": FLOATS}), tokenizers, st.booleans(), multiples)
def test_padding_keeps_the_rows_container_when_no_framework_is_named(
    rows, tokenizer, pads, multiple
):
    options = {"padding": pads or type(rows[0]["input_ids"]) is not list}
    compare(
        "DataCollatorWithPadding",
        rows,
        tokenizer,
        return_tensors=None,
        pad_to_multiple_of=multiple,
        **options,
    )


@given(
    token_rows(),
    tokenizers,
    st.sampled_from([None, *REFERENCED]),
    st.sampled_from([None, "left", "right"]),
    st.sampled_from(["rows", "columns", "single"]),
    widths,
)
def test_pad_batch(rows, tokenizer, framework, side, form, width):
    if form == "columns":
        rows = {name: [row[name] for row in rows] for name in rows[0]}
    elif form == "single":
        rows = values(rows[0])
    options = {"return_tensors": framework, "padding_side": side, "pad_to_multiple_of": 4, **width}
    batch = fastcollate.pad_batch(tokenizer, rows, **options)
    assert_same(batch, tokenizer.pad(rows, **options))


@given(st.data(), tokenizers, frameworks, widths, multiples, st.sampled_from([-100, 0]))
def test_token_classification(data, tokenizer, framework, width, multiple, pad):
    name = "labels" if framework == "tf" else data.draw(st.sampled_from(["label", "labels", None]))
    rows = data.draw(token_rows(name and (lambda n: {name: integers(n, 8, low=-100)})))
    if framework == "tf":
        rows = [values(row) for row in rows]
    options = {"return_tensors": framework, "pad_to_multiple_of": multiple, **width}
    compare(
        "DataCollatorForTokenClassification", rows, tokenizer, label_pad_token_id=pad, **options
    )


@pytest.mark.slow
@given(st.data(), tokenizers, frameworks, widths, multiples)
def test_seq2seq(data, tokenizer, framework, width, multiple):
    name = data.draw(st.sampled_from(["label", "labels", None]))
    kind = data.draw(st.sampled_from(["own", "beside", "none"]))

    def labels(length):
        own = st.lists(st.integers(0, 999), min_size=1, max_size=20)
        return {name: {"own": own, "beside": integers(length, 999), "none": st.none()}[kind]}

    rows = data.draw(token_rows(name and labels))
    options = {"return_tensors": framework, "pad_to_multiple_of": multiple, **width}
    compare("DataCollatorForSeq2Seq", rows, tokenizer, **options)


@needs_torch
@pytest.mark.parametrize("framework", ["pt", "np"])
def test_seq2seq_takes_decoder_inputs_from_the_model(t5, framework):
    config = transformers.T5Config(d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    rows = [dict(t5(text, text_target=text[::-1])) for text in ("one", "two and three")]
    batch = fastcollate.DataCollatorForSeq2Seq(t5, model, return_tensors=framework)(rows)
    expected = transformers.DataCollatorForSeq2Seq(t5, model)(rows)
    assert_same(
        batch, expected if framework == "pt" else {k: v.numpy() for k, v in expected.items()}
    )


@given(st.data(), tokenizers, frameworks, widths, multiples, st.integers(1, 3))
def test_multiple_choice(data, tokenizer, framework, width, multiple, count):
    flat = data.draw(token_rows(count=2 * count))
    label = data.draw(st.sampled_from(["label", "labels"]))
    rows = [
        {label: number, **{name: [row[name] for row in flat[number::2]] for name in flat[0]}}
        for number in range(2)
    ]
    options = {"pad_to_multiple_of": multiple, **width}
    name = "DataCollatorForMultipleChoice"
    if framework != "np":
        compare(name, rows, tokenizer, return_tensors=framework, **options)
        return
    expected = getattr(transformers, name)(tokenizer, **options)(rows)
    batch = getattr(fastcollate, name)(tokenizer, return_tensors="np", **options)(rows)
    assert_same(batch, {name: column.numpy() for name, column in expected.items()})


@pytest.mark.slow
@given(token_rows(), tokenizers, frameworks, multiples, st.booleans())
def test_causal_lm(rows, tokenizer, framework, multiple, is_bare):
    if is_bare:
        rows = [row["input_ids"] for row in rows]
        if framework == "tf" or (framework == "np" and hasattr(rows[0], "numpy")):
            rows = [np.asarray(row).tolist() for row in rows]
    options = {"return_tensors": framework, "pad_to_multiple_of": multiple}
    compare("DataCollatorForLanguageModeling", rows, tokenizer, mlm=False, **options)


@given(token_rows(), st.sampled_from(["bert", "roberta"]).map(shared), frameworks, multiples)
@settings(max_examples=30)
def test_masked_lm_with_nothing_left_to_chance(rows, tokenizer, framework, multiple):
    options = {"return_tensors": framework, "pad_to_multiple_of": multiple, "mlm_probability": 0.0}
    compare("DataCollatorForLanguageModeling", rows, tokenizer, **options)


@needs_torch
@given(st.data(), frameworks, st.booleans(), st.booleans(), st.booleans(), st.integers(0, 2))
def test_flattening(data, framework, positions, numbers, flash, start):
    has_labels = data.draw(st.booleans())
    rows = data.draw(token_rows((lambda n: {"labels": integers(n, 9)}) if has_labels else None))
    for row in rows:
        row.pop("attention_mask", None)
    rows.insert(data.draw(st.integers(1, len(rows))), {name: [] for name in rows[0]})
    options = {
        "return_position_ids": positions,
        "return_seq_idx": numbers,
        "return_flash_attn_kwargs": flash,
        "position_ids_start": start,
        "separator_id": data.draw(st.sampled_from([-100, -1])),
    }
    compare("DataCollatorWithFlattening", rows, framework, **options)


def arrays(dtype, shape):
    return (
        st.integers(0, 9)
        .map(lambda seed: np.random.default_rng(seed).random(shape) * 3)
        .map(lambda array: array.astype(dtype))
    )


@st.composite
def stackable_rows(draw, framework):
    dtypes = ["bool", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]
    array = arrays(draw(st.sampled_from(dtypes)), draw(st.sampled_from([(3,), (2, 3, 4)])))
    lists = [integers(3, 9), st.lists(FLOATS, min_size=3, max_size=3)]
    others = [*LABELS, *lists, array, st.text(max_size=2), st.none()]
    others += [array.map(as_tensor)] * (framework == "pt")
    columns = {f"column{n}": draw(st.sampled_from(others)) for n in range(draw(st.integers(1, 3)))}
    labels = {
        "label": [*LABELS[:2], *lists, LABELS[3], st.none()],
        "label_ids": [*lists, arrays("int32", (3,)), arrays("float64", (3,))],
        "labels": [*LABELS[:2], *lists],
    }
    name = draw(st.sampled_from(list(labels)))
    columns[name] = draw(st.sampled_from(labels[name]))
    return draw(
        st.lists(st.fixed_dictionaries(columns), min_size=1, max_size=3).map(
            lambda rows: [{name: row[name] for name in columns} for row in rows]
        )
    )


@given(st.data(), frameworks)
@settings(max_examples=300)
def test_default(data, framework):
    rows = data.draw(stackable_rows(framework))
    compare("DefaultDataCollator", rows, framework)
    assert isinstance(fastcollate.default_data_collator(rows, framework), dict)


@pytest.mark.parametrize("framework", REFERENCED)
def test_default_reads_feature_objects(framework):
    @dataclass
    class Features:
        input_ids: list
        p_mask: list
        start_position: int
        question: str = "why?"
        label: None = None

    rows = [Features([1, 2], [0.0, 1.0], 1), Features([3, 4], [1.0, 1.0], 0)]
    compare("DefaultDataCollator", rows, framework)


@needs_torch
def test_tensors_that_numpy_cannot_view_give_what_transformers_gives(bert):
    import torch

    rows = [
        {
            "input_ids": torch.arange(n),
            "x": torch.full((9,), n / 4).bfloat16(),
            "y": torch.ones(9, requires_grad=True),
        }
        for n in (2, 3)
    ]
    compare("DataCollatorWithPadding", rows, bert)
    rows = [{"x": row["x"], "y": row["y"], "z": np.array([1j])} for row in rows]
    compare("DefaultDataCollator", rows)
    assert fastcollate.default_data_collator(rows)["y"].requires_grad


@needs_torch
def test_a_mask_between_tokens_is_stacked(bert):
    import torch

    rows = [{"attention_mask": torch.eye(3)[None].bool(), "input_ids": [5, 6, 7], "label": 1}] * 2
    compare("DataCollatorWithPadding", rows, bert)


@needs_torch
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in fastcollate.__all__
        if "DataCollator" in name and name != "DataCollator" and hasattr(transformers, name)
    ],
)
def test_fields_come_in_transformers_order_and_only_ours_are_keyword_only(name):
    if name == "DataCollatorMixin":
        assert callable(fastcollate.DataCollatorMixin())
        return
    theirs = [(field.name, field.default) for field in fields(getattr(transformers, name))]
    ours = fields(getattr(fastcollate, name))
    assert [(field.name, field.default) for field in ours[: len(theirs)]] == theirs
    assert [field.kw_only for field in ours] == [n >= len(theirs) for n in range(len(ours))]


@needs_torch
def test_labels_that_are_tensors_of_one_element(bert):
    import torch

    for contain in (list, torch.tensor):
        rows = [{"input_ids": contain([5] * n), "label": torch.tensor([n / 2])} for n in (2, 3)]
        compare("DataCollatorWithPadding", rows, bert)
