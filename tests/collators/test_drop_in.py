"""Names, arguments and hooks that code written for transformers or trl relies on."""

import importlib.util

import numpy as np
import pytest
import tokenizers
import transformers

import fastcollate as fc
from reference import assert_same, needs_torch

pytestmark = pytest.mark.filterwarnings("error::fastcollate.BatchWarning")

ROWS = [{"x": [1, 2], "label": 0}, {"x": [3, 4], "label": 1}]


@pytest.mark.parametrize("name", ["numpy", pytest.param("torch", marks=needs_torch)])
def test_the_default_collator_of_one_framework(name):
    function = f"{name}_default_data_collator"
    theirs = getattr(transformers.data.data_collator, function)
    assert_same(getattr(fc, function)(ROWS), theirs(ROWS))


@pytest.mark.parametrize(
    "kind", [fc.DataCollatorForLanguageModeling, fc.DataCollatorForWholeWordMask]
)
def test_tf_experimental_compile_changes_nothing(kind, bert):
    rows = [list(range(2000, 2040))]
    batches = [
        kind(bert, seed=0, tf_experimental_compile=flag)(rows, "np") for flag in (True, False)
    ]
    assert_same(*batches)


@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs trl")
def test_positions_from_lengths_are_trls():
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as Theirs

    lengths = [[3, 1, 2], [4]]
    ours = fc.trl.DataCollatorForLanguageModeling.get_position_ids_from_packed_seq_lengths(lengths)
    theirs = Theirs.get_position_ids_from_packed_seq_lengths(lengths)
    assert_same(dict(enumerate(ours)), dict(enumerate(theirs)))


def test_an_override_that_is_never_called_gets_a_warning(bert):
    class Ignored(fc.DataCollatorForWholeWordMask):
        def _whole_word_mask(self, tokens, max_predictions=512):
            return [1] * len(tokens)

    class Heeded(fc.DataCollatorForWholeWordMask):
        def numpy_mask_tokens(self, inputs, mask_labels):
            return super().numpy_mask_tokens(inputs, np.ones_like(mask_labels))

    rows = [[2000, 2001, 2002]]
    with pytest.warns(UserWarning, match="overrides _whole_word_mask.*numpy_mask_tokens instead"):
        Ignored(bert)(rows, "np")
    assert Heeded(bert)(rows, "np").labels.tolist() == rows


def test_a_hook_that_the_subclass_calls_itself_gets_no_warning(bert):
    class Own(fc.DataCollatorForWholeWordMask):
        def _whole_word_mask(self, tokens):
            return np.ones_like(tokens)

        def numpy_mask_tokens(self, inputs, mask_labels):
            return super().numpy_mask_tokens(inputs, self._whole_word_mask(inputs))

    assert Own(bert)([[2000, 2001]], "np").labels.tolist() == [[2000, 2001]]


def of_letters(model):
    words = ["[PAD]", "[UNK]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
    backend = tokenizers.Tokenizer(model({w: at for at, w in enumerate(words)}, unk_token="[UNK]"))
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def test_each_token_of_a_wordpiece_vocabulary_without_markers_is_a_word():
    collator = fc.DataCollatorForWholeWordMask(of_letters(tokenizers.models.WordPiece), seed=0)
    assert (collator([list(range(3, 23))], "np").labels != -100).sum() == 3


def test_a_vocabulary_without_markers_takes_its_words_from_the_rows():
    collator = fc.DataCollatorForWholeWordMask(
        of_letters(tokenizers.models.WordLevel), mlm_probability=0.5, seed=0
    )
    row = {"input_ids": list(range(3, 23))}
    with pytest.raises(ValueError, match="give the rows a word_ids or offset_mapping column"):
        collator([row], "np")
    offsets = [(at + at // 5, at + at // 5 + 1) for at in range(20)]
    for words in ({"word_ids": [at // 5 for at in range(20)]}, {"offset_mapping": offsets}):
        is_target = (collator([row | words], "np").labels != -100).reshape(4, 5)
        assert sorted(is_target.sum(1)) == [0, 0, 5, 5]


@pytest.mark.parametrize("kind", [fc.DataCollatorForSpeech, fc.DataCollatorWithPadding])
def test_audio_is_cut_to_the_rounded_length_as_by_its_extractor(kind):
    extractor = transformers.Wav2Vec2FeatureExtractor()
    rows = [{"input_values": np.arange(1, n, dtype=np.float32)} for n in (12, 7)]
    options = {"max_length": 5, "truncation": True, "pad_to_multiple_of": 4}
    batch = kind(extractor, **options)(rows, "np")
    assert batch.input_values.shape == (2, 8)
    assert_same(batch, extractor.pad(rows, padding=True, return_tensors="np", **options))


@needs_torch
@pytest.mark.parametrize("kind", [fc.DataCollatorForSpeech, fc.DataCollatorWithPadding])
def test_audio_may_be_bfloat16(kind):
    import torch

    rows = [{"input_values": torch.tensor(clip).bfloat16()} for clip in ([0.5, 2.0], [1.0])]
    batch = kind(transformers.Wav2Vec2FeatureExtractor())(rows)
    assert batch.input_values.tolist() == [[0.5, 2.0], [1.0, 0.0]]
