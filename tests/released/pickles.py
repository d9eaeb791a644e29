"""The collators that the release pickled, and rows for each."""

from dataclasses import dataclass
from functools import partial

import fastcollate as fc
from released.inputs import Tokenizer, ids_of, rows_of
from released.stored import digest


@dataclass(frozen=True)
class Extractor:
    """A feature extractor that needs no library. Stored pickles name this class."""

    model_input_names, pad_token_id = ("input_values",), None
    padding_value, feature_size, padding_side, return_attention_mask = 0.0, 1, "right", True


@dataclass
class Weighted(fc.DataCollatorForLanguageModeling):
    """A user's subclass with a field of its own. Stored pickles name this class."""

    weight: float = 1.0

    def numpy_call(self, features):
        batch = super().numpy_call(features)
        batch["weights"] = (batch["labels"] != -100) * self.weight
        return batch


_IDS = [ids_of(number) for number in range(3)]
ROWS = rows_of(range(3))
_EVEN = [{"input_ids": ids[:4], "label": at} for at, ids in enumerate(_IDS)]
_TAGGED = [{"input_ids": ids, "labels": [index % 5 for index in ids]} for ids in _IDS]
_TARGETS = [{"input_ids": ids, "labels": ids[::2]} for ids in _IDS]
_CHOICES = [{"input_ids": [ids, ids[:3]], "label": 1} for ids in _IDS]
_AUDIO = [{"input_values": [index / 4 for index in ids], "labels": [9, *ids[::3]]} for ids in _IDS]
_REPLIES = [{"input_ids": [5, ids[0], 7, *ids[1:]]} for ids in _IDS]
_PAIRS = [{"chosen_ids": ids, "rejected_ids": ids[:3]} for ids in _IDS]
_PROMPTED = [{"prompt_ids": [5, 6], **pair} for pair in _PAIRS]


def _of(kind, *arguments, **options):
    return partial(kind, *arguments, return_tensors="np", **options)


_RIGHT, _LEFT = Tokenizer(), Tokenizer("left")
_MASKED = _of(fc.DataCollatorForLanguageModeling, _RIGHT, mlm_probability=0.4, seed=3)
_WORDS = {"whole_word_mask": True, "mask_replace_prob": 1, "random_replace_prob": 0}

# What makes the collator, and its rows.
CLASSES = {
    "default": (_of(fc.DefaultDataCollator), _EVEN),
    "padding": (_of(fc.DataCollatorWithPadding, _LEFT, pad_to_buckets=[16, 40]), ROWS),
    "tagging": (_of(fc.DataCollatorForTokenClassification, _RIGHT, label_pad_token_id=-1), _TAGGED),
    "seq2seq": (_of(fc.DataCollatorForSeq2Seq, _RIGHT, pad_to_multiple_of=8), _TARGETS),
    "choices": (_of(fc.DataCollatorForMultipleChoice, _RIGHT, pad_to_multiple_of=8), _CHOICES),
    "speech": (_of(fc.DataCollatorForSpeech, Extractor(), decoder_start_token_id=9), _AUDIO),
    "flattening": (_of(fc.DataCollatorWithFlattening, return_flash_attn_kwargs=True), ROWS),
    "causal": (_of(fc.DataCollatorForLanguageModeling, _RIGHT, mlm=False, keep_eos=True), ROWS),
    "masked": (_MASKED, ROWS),
    "masked_per_example": (partial(_MASKED, per_example=True), ROWS),
    "masked_words": (partial(_MASKED, **_WORDS), ROWS),
    # Every token is a target, so that the global generator does not decide the batch.
    "masked_with_no_seed": (partial(_MASKED, seed=None, mlm_probability=1, **_WORDS), ROWS),
    "whole_word_mask": (_of(fc.DataCollatorForWholeWordMask, _RIGHT, seed=3), ROWS),
    "spans": (_of(fc.DataCollatorForSpanCorruption, _RIGHT, 0.3, 2.0, seed=3), ROWS),
    "permutation": (
        _of(fc.DataCollatorForPermutationLanguageModeling, _RIGHT, seed=3, pad_to_multiple_of=2),
        ROWS,
    ),
    "replies": (_of(fc.DataCollatorForCompletionOnlyLM, [7], [5], tokenizer=_RIGHT), _REPLIES),
    "trl_sft": (_of(fc.trl.DataCollatorForLanguageModeling, 0, pad_to_multiple_of=8), ROWS),
    "trl_preference": (_of(fc.trl.DataCollatorForPreference, 0, 12, "keep_end"), _PROMPTED),
    "trl_reward": (_of(fc.trl.DataCollatorForReward, 0, pad_to_multiple_of=8), _PAIRS),
    "subclass": (_of(Weighted, _RIGHT, mlm_probability=0.4, seed=3, weight=0.5), ROWS),
}
FUNCTIONS = {
    "default_data_collator": (lambda: fc.default_data_collator, _EVEN),
    "pad_batch": (lambda: _of(fc.pad_batch, _LEFT, pad_to_multiple_of=8), ROWS),
}
COLLATORS = CLASSES | FUNCTIONS


def next_batch(name, collator):
    options = {"return_tensors": "np"} if name == "default_data_collator" else {}
    return digest(collator(COLLATORS[name][1], **options))
