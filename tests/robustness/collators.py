"""Every collator behind one signature, on a tokenizer that needs no library."""

from functools import partial
from types import SimpleNamespace

import numpy as np

import fastcollate as fc

PAD, MASK, EOS = 0, 1, 2
_TOKENS = ["[PAD]", "[MASK]", "[EOS]", *(f"{'##' * (n % 3 == 0)}w{n}" for n in range(3, 900))]
_TOKENS += [f"<extra_id_{n}>" for n in range(100)]
_IDS = {token: index for index, token in enumerate(_TOKENS)}


class Tokenizer:
    pad_token_id, mask_token_id, eos_token_id = PAD, MASK, EOS
    all_special_ids = (PAD, MASK, EOS)
    padding_side = truncation_side = "right"
    vocab_size = len(_TOKENS)

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def get_vocab(self):
        return _IDS

    def convert_tokens_to_ids(self, token):
        return _IDS.get(token)

    def convert_ids_to_tokens(self, index):
        return _TOKENS[index]

    def decode(self, ids):
        return f"{len(ids)} tokens"


def _speech(tokenizer, **options):
    extractor = SimpleNamespace(
        model_input_names=["input_ids"], padding_value=tokenizer.pad_token_id, feature_size=1
    )
    extractor.pad_token_id = None
    return fc.DataCollatorForSpeech(extractor, **options)


def _pad(tokenizer, return_tensors, pad_to_multiple_of=None):
    options = {"pad_value": tokenizer.pad_token_id, "multiple_of": pad_to_multiple_of}
    return lambda rows: {"input_ids": fc.pad([row["input_ids"] for row in rows], **options)}


def _of_pad_id(collator):
    return lambda tokenizer, **options: collator(pad_token_id=tokenizer.pad_token_id, **options)


_MAKERS = {
    "padding": fc.DataCollatorWithPadding,
    "pad_batch": lambda tokenizer, **options: partial(fc.pad_batch, tokenizer, **options),
    "pad": _pad,
    "default": lambda _, **options: fc.DefaultDataCollator(**options),
    "tagging": fc.DataCollatorForTokenClassification,
    "seq2seq": fc.DataCollatorForSeq2Seq,
    "choices": fc.DataCollatorForMultipleChoice,
    "speech": _speech,
    "flattening": _of_pad_id(fc.DataCollatorWithFlattening),
    "causal": partial(fc.DataCollatorForLanguageModeling, mlm=False),
    "masked": partial(fc.DataCollatorForLanguageModeling, seed=1, per_example=True),
    "words": partial(fc.DataCollatorForWholeWordMask, seed=1, per_example=True),
    "spans": partial(fc.DataCollatorForSpanCorruption, seed=1, per_example=True),
    "permutation": partial(
        fc.DataCollatorForPermutationLanguageModeling,
        seed=1,
        per_example=True,
        pad_to_multiple_of=2,
    ),
    "replies": lambda tokenizer, **options: fc.DataCollatorForCompletionOnlyLM(
        [7], tokenizer=tokenizer, **options
    ),
    "sft": _of_pad_id(fc.trl.DataCollatorForLanguageModeling),
    "preference": _of_pad_id(fc.trl.DataCollatorForPreference),
    "reward": _of_pad_id(fc.trl.DataCollatorForReward),
    "unpaired": _of_pad_id(fc.trl.DataCollatorForUnpairedPreference),
    "vision": fc.DataCollatorForVisionLanguage,
    "infilling": partial(
        fc.DataCollatorForFillInTheMiddle,
        seed=1,
        per_example=True,
        prefix_token=997,
        suffix_token=998,
        middle_token=999,
    ),
}
NAMES = tuple(_MAKERS)


def make(name, tokenizer=None, **options):
    """A function from rows to NumPy arrays, which always gives equal rows the same batch."""
    return _MAKERS[name](tokenizer or Tokenizer(), return_tensors="np", **options)


def row_for(name, ids):
    """The least row that this collator takes."""
    if name in ("preference", "reward"):
        prompt = {"prompt_ids": [5]} if name == "preference" else {}
        return {**prompt, "chosen_ids": ids, "rejected_ids": [6]}
    if name == "unpaired":
        return {"prompt_ids": [5], "completion_ids": ids, "label": True}
    return {"input_ids": [ids, ids] if name == "choices" else ids}


def as_lists(batch):
    return {
        name: column.tolist() if isinstance(column, np.ndarray) else column
        for name, column in batch.items()
    }
