"""The tokenizer and the rows that the release was given. The stored results depend on all of it."""

from dataclasses import dataclass

PAD, MASK, EOS = 0, 1, 2
# A row's first token is this plus the row's number. No other token of a row is as high.
FIRST_ROW, FIRST_SENTINEL = 800, 900

_TOKENS = ["[PAD]", "[MASK]", "[EOS]"]
_TOKENS += [f"{'##' * (n % 3 == 0 and n < FIRST_ROW)}w{n}" for n in range(3, FIRST_SENTINEL)]
_TOKENS += [f"<extra_id_{n}>" for n in range(100)]
_IDS = {token: index for index, token in enumerate(_TOKENS)}


@dataclass(frozen=True)
class Tokenizer:
    """Needs no library. Stored pickles name this class."""

    padding_side: str = "right"

    pad_token_id, mask_token_id, eos_token_id = PAD, MASK, EOS
    all_special_ids = (PAD, MASK, EOS)
    truncation_side = "right"
    vocab_size = len(_TOKENS)

    def get_vocab(self):
        return _IDS

    def convert_tokens_to_ids(self, token):
        return _IDS.get(token)

    def convert_ids_to_tokens(self, index):
        return _TOKENS[index]

    def decode(self, ids):
        return " ".join(_TOKENS[index] for index in ids)


def ids_of(number, length=None):
    """5 to 33 tokens, by arithmetic, so that no library's generator decides them."""
    length = length or 5 + (number * number * 7 + number * 11) % 29
    words = [3 + (number * 131 + at * at * 17 + at * 29) % 797 for at in range(length - 2)]
    return [FIRST_ROW + number, *words, EOS]


def rows_of(numbers):
    return [{"input_ids": ids_of(number)} for number in numbers]
