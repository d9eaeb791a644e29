"""What is known of collators that don't describe themselves."""

import functools

import pytest
import transformers

import fastcollate as fc
from fastcollate.collators.shared.inferred_spec import spec_of
from fastcollate.collators.shared.pad_options import Width
from fastcollate.collators.shared.spec import CollatorSpec
from tiny import TOKENIZER

EIGHTS = Width(multiple=8)


def test_transformers_collators_are_read_by_their_names_and_fields(bert):
    padding = transformers.DataCollatorWithPadding(bert, "max_length", 12, 8)
    assert spec_of(padding) == CollatorSpec("padded", width=Width(fixed=12, multiple=8))
    assert spec_of(transformers.DataCollatorForSeq2Seq(bert)).targets == ("labels", "label")
    assert spec_of(transformers.DataCollatorForMultipleChoice(bert)).has_choices
    masked = transformers.DataCollatorForLanguageModeling(bert, pad_to_multiple_of=8)
    assert spec_of(masked) == CollatorSpec(
        "padded", reads=("special_tokens_mask",), width=EIGHTS, objective="masked"
    )
    causal = transformers.DataCollatorForLanguageModeling(bert, mlm=False)
    assert spec_of(causal) == CollatorSpec("padded", objective="causal", trains_on_prompt="always")
    assert spec_of(transformers.DataCollatorWithFlattening()) == CollatorSpec(
        "packed", objective="causal", trains_on_prompt="unless labelled"
    )
    for stacking in (transformers.DefaultDataCollator(), transformers.default_data_collator):
        assert spec_of(stacking) == CollatorSpec("stacked")


def test_trls_collator_reads_packs_and_splits_none():
    sft = pytest.importorskip("trl.trainer.sft_trainer").DataCollatorForLanguageModeling
    assert spec_of(sft(0)) == CollatorSpec("padded", reads=("seq_lengths",), objective="causal")
    assert spec_of(sft(0, padding_free=True)).layout == "packed"


def test_a_wrapper_is_known_only_if_it_says_what_it_wraps():
    collator = fc.DataCollatorWithPadding(TOKENIZER, pad_to_multiple_of=8)
    assert spec_of(lambda rows: collator(rows)) == spec_of(list) == CollatorSpec()
    wrapper = functools.wraps(collator)(lambda rows: collator(rows))
    assert spec_of(wrapper) == collator._collator_spec()


def test_a_users_fields_may_have_other_meanings():
    class Own(fc.DataCollatorWithPadding):
        def __init__(self):
            self.tokenizer, self.padding = TOKENIZER, "left"

    assert spec_of(Own()) == CollatorSpec("padded")
