"""Live fields, subclasses, tokenizers that pad in their own way, threads and pickles."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers

import fastcollate as fc
from reference import REFERENCED, assert_same, load, needs_torch, values

ROWS = [{"input_ids": [2000, 2001]}, {"input_ids": [2002]}]


def test_the_tokenizers_fields_are_read_on_every_call():
    tokenizer = load("bert")
    collator = fc.DataCollatorWithPadding(tokenizer, return_tensors="np")
    assert values(collator(ROWS))["input_ids"][1] == [2002, 0]
    tokenizer.padding_side, tokenizer.pad_token = "left", "[UNK]"
    assert values(collator(ROWS))["input_ids"][1] == [100, 2002]
    tokenizer.add_special_tokens({"pad_token": "<new>"})
    assert values(collator(ROWS))["input_ids"][1] == [30_522, 2002]


def test_the_collators_fields_are_read_on_every_call(bert):
    collator = fc.DataCollatorForLanguageModeling(bert, mlm_probability=0, return_tensors="np")
    assert values(collator(ROWS))["labels"] == [[-100, -100], [-100, -100]]
    collator.mlm_probability = 1
    assert values(collator(ROWS))["labels"] == [[2000, 2001], [2002, -100]]
    collator.mlm_probability = 2
    with pytest.raises(ValueError, match="mlm_probability"):
        collator(ROWS)


def test_a_dataclass_subclass_may_have_fields_and_its_own_post_init(bert):
    @dataclasses.dataclass
    class Weighted(fc.DataCollatorForLanguageModeling):
        weight: float = 1.0

        def __post_init__(self):
            self.weight *= 2

        def numpy_call(self, features):
            return {**super().numpy_call(features), "weight": self.weight}

    collator = Weighted(bert, return_tensors="np", seed=0, weight=2.0)
    assert collator(ROWS)["weight"] == 4.0
    assert dataclasses.replace(collator, mlm=False)(ROWS)["labels"][0].tolist() == [2000, 2001]


@needs_torch
def test_a_subclass_that_masks_by_itself_gives_what_it_gives_in_transformers(bert):
    def first_only(library):
        class FirstOnly(library.DataCollatorForLanguageModeling):
            def torch_mask_tokens(self, inputs, special_tokens_mask=None, offset_mapping=None):
                special = inputs.new_ones(inputs.shape)
                special[:, 0] = 0
                return super().torch_mask_tokens(inputs, special)

            def torch_call(self, examples):
                batch = super().torch_call(examples)
                batch["count"] = len(examples)
                return batch

        return FirstOnly(bert, mlm_probability=1, mask_replace_prob=1, random_replace_prob=0)(ROWS)

    assert_same(first_only(fc), first_only(transformers))
    assert first_only(fc)["input_ids"].tolist() == [[103, 2001], [103, 0]]


@needs_torch
def test_an_older_override_gets_a_seeded_generator(bert):
    import torch

    class Noisy(fc.DataCollatorForLanguageModeling):
        def torch_mask_tokens(self, inputs, special_tokens_mask=None):
            return inputs, torch.randint(10**6, inputs.shape, generator=self.generator)

    one, other = Noisy(bert, seed=1), Noisy(bert, seed=1)
    assert values(one(ROWS)) == values(other(ROWS)) != values(one(ROWS))


@pytest.fixture(scope="module")
def layout_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    load("roberta").backend_tokenizer.model.save(str(folder))
    return transformers.LayoutLMv3TokenizerFast.from_pretrained(folder)


def layout_rows(tokenizer):
    texts = [["one", "two", "three"], ["four"]]
    return [
        dict(tokenizer(words, boxes=[[1, 2, 3, 4]] * len(words), word_labels=[5] * len(words)))
        for words in texts
    ]


@pytest.mark.parametrize("name", ["DataCollatorWithPadding", "DataCollatorForTokenClassification"])
def test_a_tokenizers_own_pad_is_called(layout_tokenizer, name):
    layout_tokenizer.pad_token_box = [9, 9, 9, 9]
    rows, options = layout_rows(layout_tokenizer), {"pad_to_multiple_of": 4}
    for framework in REFERENCED:
        batch = getattr(fc, name)(layout_tokenizer, return_tensors=framework, **options)(rows)
        assert_same(
            batch,
            getattr(transformers, name)(layout_tokenizer, return_tensors=framework, **options)(
                rows
            ),
        )
        assert values(batch)["bbox"][1][-1] == [9, 9, 9, 9]


def test_our_options_work_beside_a_tokenizers_own_pad(layout_tokenizer):
    rows = [
        row | {"text": "a", "spans": [1] * n} for n, row in enumerate(layout_rows(layout_tokenizer))
    ]
    collator = fc.DataCollatorWithPadding(
        layout_tokenizer, pad_to_buckets=(16,), pad_values={"spans": -1}
    )
    batch = collator(rows, "np")
    assert (batch["bbox"].shape, batch["text"], batch["spans"].tolist()) == (
        (2, 16, 4),
        ["a", "a"],
        [[-1], [1]],
    )


def test_multiple_choice_calls_a_tokenizers_own_pad(layout_tokenizer):
    choices = layout_rows(layout_tokenizer)
    rows = [{name: [row[name] for row in choices] for name in ("input_ids", "bbox")} | {"label": 1}]
    batch = fc.DataCollatorForMultipleChoice(layout_tokenizer)(rows, "np")
    assert (batch["bbox"].shape, batch["labels"].tolist()) == ((1, 2, 5, 4), [1])


def test_a_feature_extractor_pads_for_itself():
    extractor = transformers.Wav2Vec2FeatureExtractor(padding_value=0.5, return_attention_mask=True)
    rows = [{"input_values": np.ones(n, np.float32), "label": n} for n in (2, 3)]
    batch = fc.DataCollatorWithPadding(extractor, return_tensors="np")(rows)
    assert_same(batch, transformers.DataCollatorWithPadding(extractor, return_tensors="np")(rows))


def test_an_override_of_pad_on_the_instance_is_noticed():
    tokenizer = load("bert")
    collator = fc.DataCollatorWithPadding(tokenizer, return_tensors="np")
    collator(ROWS)
    tokenizer.pad = lambda rows, **_: {"input_ids": np.full((len(rows), 1), 42)}
    assert values(collator(ROWS)) == {"input_ids": [[42], [42]]}


def test_collators_pickle_with_their_tokenizer(bert, t5):
    for collator in (
        fc.DataCollatorForSeq2Seq(bert),
        fc.DataCollatorForLanguageModeling(bert, seed=0),
        fc.DataCollatorForSpanCorruption(t5, seed=0),
        fc.DataCollatorForCompletionOnlyLM("to", tokenizer=bert),
    ):
        rows = [{"input_ids": list(range(2000, 2099))}]
        collator(rows, "np")
        copy = pickle.loads(pickle.dumps(collator))
        assert type(copy.tokenizer) is type(collator.tokenizer)
        assert values(copy(rows, "np")) == values(collator(rows, "np"))


def test_threads_share_a_collator_and_no_mask(bert):
    collator = fc.DataCollatorForLanguageModeling(bert, seed=0, return_tensors="np")
    ids = np.arange(2000, 2300)
    with ThreadPoolExecutor(8) as pool:
        batches = list(pool.map(lambda _: collator([ids]), range(400)))
    for batch in batches:
        assert (np.where(batch["labels"] == -100, batch["input_ids"], batch["labels"]) == ids).all()
    assert len({batch["labels"].tobytes() for batch in batches}) == 400


def test_an_override_of_whole_word_masking_is_told_the_chosen_words(bert):
    class Marked(fc.DataCollatorForWholeWordMask):
        def numpy_mask_tokens(self, inputs, mask_labels):
            assert inputs.tolist() == [[101, 2000, 102]]
            inputs, labels = super().numpy_mask_tokens(inputs, mask_labels)
            return inputs, labels + mask_labels

    collator = Marked(bert, mask_replace_prob=1, random_replace_prob=0, return_tensors="np")
    assert values(collator([[101, 2000, 102]])) == {
        "input_ids": [[101, 103, 102]],
        "labels": [[-100, 2001, -100]],
    }


def test_an_override_that_only_calls_super_changes_no_mask(bert):
    class Same(fc.DataCollatorForLanguageModeling):
        def numpy_mask_tokens(self, inputs, special_tokens_mask=None, offset_mapping=None):
            return super().numpy_mask_tokens(inputs, special_tokens_mask, offset_mapping)

    rows = [
        {"input_ids": range(2000, 2000 + n), "word_ids": [at // 4 for at in range(n)]}
        for n in (40, 60)
    ]
    batches = (
        kind(bert, True, True, 0.3, 1, 0, seed=0, per_example=True)(rows, "np")
        for kind in (Same, fc.DataCollatorForLanguageModeling)
    )
    assert_same(*batches)


def test_a_subclass_with_its_own_init_and_helpers_works(bert):
    class Own(fc.DataCollatorForPermutationLanguageModeling):
        def __init__(self, tokenizer):
            self.tokenizer = tokenizer

        def _pad(self, ids):
            return [*ids, 0]

        def _collate(self, rows):
            return self([self._pad(row) for row in rows], "np")

    assert Own(bert)._collate([[2000], [2001]])["perm_mask"].shape == (2, 2, 2)


@pytest.fixture(scope="module")
def wrapped_bert():
    """Pads as BERT's does, but through a `_pad` of its own."""
    tokenizer = load("bert")
    stock = tokenizer._pad
    tokenizer._pad = lambda *args, **kwargs: stock(*args, **kwargs)
    tokenizer.padding_side = "left"
    return tokenizer


@pytest.mark.parametrize("contain", [list, tuple, np.array, lambda cell: np.array([cell])])
@pytest.mark.parametrize("count", [1, 2])
def test_our_rules_hold_beside_a_tokenizers_own_pad(wrapped_bert, left_bert, contain, count):
    rows = [
        {
            "input_ids": contain([2000] * n),
            "labels": contain([-100] + [7] * (n - 1)),
            "word_ids": contain([0] * n),
            "words": ["a"] * n,
        }
        for n in (3, 2)[:count]
    ]
    for kind, options in [
        (fc.DataCollatorWithPadding, {}),
        (fc.DataCollatorForTokenClassification, {}),
        (fc.DataCollatorForSeq2Seq, {}),
        (fc.DataCollatorForLanguageModeling, {"mlm": False, "keep_labels": True}),
        (fc.DataCollatorForLanguageModeling, {"seed": 0}),
    ]:
        ours, expected = (
            kind(t, pad_to_multiple_of=4, **options) for t in (wrapped_bert, left_bert)
        )
        assert_same(ours(rows, "np"), expected(rows, "np"))
    with pytest.raises(ValueError, match="row 0, column 'attention_mask'"):
        fc.DataCollatorWithPadding(wrapped_bert)(
            [{"input_ids": [5, 6], "attention_mask": [1]}], "np"
        )


def test_frames_with_their_own_mask_get_sequence_labels():
    extractor = transformers.WhisperFeatureExtractor(feature_size=3)
    rows = [
        {
            "input_features": np.ones((3, 5), np.float32),
            "attention_mask": [1] * 5,
            "labels": [1] * n,
        }
        for n in (1, 2)
    ]
    ours, theirs = (
        library.DataCollatorForSeq2Seq(extractor, return_tensors="np")(rows)
        for library in (fc, transformers)
    )
    assert_same(ours, theirs)
