"""Padding follows whatever the tokenizer would answer."""

import pytest

import fastcollate as fc
from fastcollate import _native
from fastcollate.collators.shared.tokenizer_fields import STOCK, PrivateNames
from reference import load

ROWS = [{"input_ids": [7, 8]}, {"input_ids": [9]}]


@pytest.fixture
def tokenizer():
    pytest.importorskip("transformers")
    return load("bert")


def pad_id(tokenizer):
    return fc.DataCollatorWithPadding(tokenizer, return_tensors="np")(ROWS).input_ids[1, 1]


def test_a_pad_token_has_the_unknown_id_until_it_is_added(tokenizer):
    tokenizer.pad_token = "<filler>"
    assert pad_id(tokenizer) == tokenizer.pad_token_id == 100
    tokenizer.add_tokens(["<filler>"])
    assert pad_id(tokenizer) == tokenizer.pad_token_id == 30522
    tokenizer.pad_token_id = 103
    assert pad_id(tokenizer) == 103
    tokenizer.pad_token = None
    with pytest.raises(ValueError, match="no pad token"):
        pad_id(tokenizer)


@pytest.mark.parametrize(
    "override",
    [
        {"pad_token_id": property(lambda self: 42)},
        {"convert_tokens_to_ids": lambda self, token: 42},
        {"_convert_token_to_id_with_added_voc": lambda self, token: 42},
    ],
)
def test_a_subclass_may_answer_in_its_own_way(tokenizer, override):
    tokenizer.__class__ = type("Own", (type(tokenizer),), override)
    assert pad_id(tokenizer) == 42


def test_so_may_one_tokenizer(tokenizer):
    tokenizer._convert_token_to_id_with_added_voc = lambda token: 41
    assert pad_id(tokenizer) == 41
    tokenizer.convert_tokens_to_ids = lambda token: 42
    assert pad_id(tokenizer) == 42
    vars(tokenizer)["pad_token_id"] = 43
    assert pad_id(tokenizer) == 43


def test_a_subclass_may_compute_its_side_names_and_type_id(tokenizer):
    rows = [{"input_ids": [7] * n, "token_type_ids": [1] * n} for n in (2, 1)]
    stock, collator = type(tokenizer), fc.DataCollatorWithPadding(tokenizer, return_tensors="np")

    def batch_with(name, value):
        tokenizer.__class__ = type("Own", (stock,), {name: property(lambda self: value)})
        return collator(rows)

    assert batch_with("padding_side", "left").input_ids[1].tolist() == [0, 7]
    assert batch_with("pad_token_type_id", 3).token_type_ids[1].tolist() == [1, 3]
    assert "attention_mask" not in batch_with("model_input_names", ["input_ids"])


@pytest.mark.parametrize("level", [0, 1])
def test_a_class_may_be_patched_after_its_first_batch(tokenizer, monkeypatch, level):
    assert [pad_id(tokenizer) for _ in range(2)] == [0, 0]
    cls = type(tokenizer).__mro__[level]
    monkeypatch.setattr(cls, "pad_token_id", property(lambda self: 42), raising=False)
    assert [pad_id(tokenizer) for _ in range(2)] == [42, 42]


def test_this_python_gives_a_class_a_new_version_when_its_base_changes():
    base = type("Base", (), {})
    cls, seen = type("Own", (base,), {}), []
    stock = _native.StockTokenizers(lambda _, version: seen.append(version), PrivateNames())
    for value in range(3):
        base.value = value
        assert cls().value == value
        stock.includes(cls())
    assert len(set(seen)) == 3


def test_an_unchanged_tokenizer_is_read_without_its_properties(tokenizer):
    assert STOCK.traits_of(tokenizer) == ("input_ids", 0, 0, "right", True)
    assert STOCK.id_of(tokenizer, "mask_token") == 103
