"""What is known of collators that don't describe themselves."""

import functools

import pytest
import transformers

import fastcollate as fc
from fastcollate.collation.foreign import needs_of
from fastcollate.collation.needs import Needs
from tiny import TOKENIZER

EIGHTS = (True, None, None, 8)


def test_transformers_collators_are_read_by_their_names_and_fields(bert):
    padding = transformers.DataCollatorWithPadding(bert, "max_length", 12, 8)
    assert needs_of(padding) == Needs("padded", width=(True, 12, None, 8))
    assert needs_of(transformers.DataCollatorForSeq2Seq(bert)).targets == ("labels", "label")
    assert needs_of(transformers.DataCollatorForMultipleChoice(bert)).has_choices
    masked = transformers.DataCollatorForLanguageModeling(bert, pad_to_multiple_of=8)
    assert needs_of(masked) == Needs(
        "padded", reads=("special_tokens_mask",), width=EIGHTS, objective="masked"
    )
    causal = transformers.DataCollatorForLanguageModeling(bert, mlm=False)
    assert needs_of(causal) == Needs("padded", objective="causal", trains_on_prompt="always")
    assert needs_of(transformers.DataCollatorWithFlattening()) == Needs(
        "packed", objective="causal", trains_on_prompt="unless labelled"
    )
    for stacking in (transformers.DefaultDataCollator(), transformers.default_data_collator):
        assert needs_of(stacking) == Needs("stacked")


def test_trls_collator_reads_packs_and_splits_none():
    sft = pytest.importorskip("trl.trainer.sft_trainer").DataCollatorForLanguageModeling
    assert needs_of(sft(0)) == Needs("padded", reads=("seq_lengths",), objective="causal")
    assert needs_of(sft(0, padding_free=True)).layout == "packed"


def test_a_wrapper_is_known_only_if_it_says_what_it_wraps():
    collator = fc.DataCollatorWithPadding(TOKENIZER, pad_to_multiple_of=8)
    assert needs_of(lambda rows: collator(rows)) == needs_of(list) == Needs()
    wrapper = functools.wraps(collator)(lambda rows: collator(rows))
    assert needs_of(wrapper) == collator._needs()


def test_a_users_fields_may_have_other_meanings():
    class Own(fc.DataCollatorWithPadding):
        def __init__(self):
            self.tokenizer, self.padding = TOKENIZER, "left"

    assert needs_of(Own()) == Needs("padded")
