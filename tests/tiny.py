"""A tokenizer that needs no download, for tests that start processes or run on a GPU."""

from types import SimpleNamespace

TOKENIZER = SimpleNamespace(
    pad_token_id=0, mask_token_id=1, vocab_size=1000, all_special_ids=[0, 1]
)
