"""The ids of the real tokenizers without their text, for where transformers is not installed.

Most tests give ids and never tokenize, so they expect the same results from these.
"""

import functools

import pytest


class Textless:
    def __init__(self, side, size, tokens, **special_ids):
        self.padding_side = self.truncation_side = side
        self.model_max_length = 512
        self.vocab_size = size
        self._tokens = tokens
        vars(self).update(special_ids)
        sentinels = [index for token, index in tokens.items() if token.startswith("<extra_id_")]
        self.all_special_ids = sorted({*special_ids.values(), *sentinels})

    def get_vocab(self):
        return self._tokens

    def convert_tokens_to_ids(self, token):
        return self._tokens.get(token)

    def convert_ids_to_tokens(self, index):
        return next((token for token, at in self._tokens.items() if at == index), None)

    def __call__(self, *_texts, **_options):
        pytest.skip("needs transformers")

    encode = decode = tokenize = __call__


WITHOUT_TEXT = {
    "bert": functools.partial(
        Textless,
        size=30_522,
        tokens={"##s": 2015},
        pad_token_id=0,
        unk_token_id=100,
        cls_token_id=101,
        sep_token_id=102,
        mask_token_id=103,
    ),
    "gpt2": functools.partial(
        Textless,
        size=50_257,
        tokens={"<|endoftext|>": 50_256},
        pad_token_id=50_256,
        eos_token_id=50_256,
    ),
    "t5": functools.partial(
        Textless,
        size=32_100,
        tokens={f"<extra_id_{number}>": 32_099 - number for number in range(100)},
        pad_token_id=0,
        eos_token_id=1,
        unk_token_id=2,
    ),
}
