"""Turns stretches of a row's ids into text, without cutting a character in two."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from itertools import groupby
from typing import Any

# What a tokenizer gives for the bytes of half a character.
_BROKEN = "\ufffd"
# A character has up to four bytes, but tokens that hold the ends of two make a longer chain.
_MOST_TOKENS_IN_A_CHARACTER = 8
_EXACTLY = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}


def tokenizer_in(holder: Any) -> Any:
    """A processor's tokenizer, or else `holder` itself."""
    inner = getattr(holder, "tokenizer", None)
    return inner if hasattr(inner, "decode") else holder


class Decoder:
    def __init__(self, tokenizer: Any) -> None:
        if not callable(getattr(tokenizer, "decode", None)):
            raise ValueError(
                f"a {type(tokenizer).__name__} has no decode method; pass the batch's tokenizer"
            )
        self._tokenizer, parameters = tokenizer, inspect.signature(tokenizer.decode).parameters
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        self._options = {
            name: no for name, no in _EXACTLY.items() if takes_any or name in parameters
        }
        if hasattr(tokenizer, "word_delimiter_token"):  # CTC would merge the two letters of "ll".
            self._options["group_tokens"] = False

    def text(self, ids: list[int], before: Sequence[int] = ()) -> str:
        """The text that `ids` add after the ids `before`, which determine any leading space."""
        # A fast tokenizer would drop an id outside its vocabulary without a word.
        if not (self._knows(min(ids)) and self._knows(max(ids))):
            runs = groupby(ids, self._knows)
            return "".join(
                self.text(list(run)) if is_known else "".join(map(self.name, run))
                for is_known, run in runs
            )
        context, whole = self._decode(list(before)), self._decode([*before, *ids])
        text = whole[len(context) :] if whole.startswith(context) else self._decode(ids)
        return text or "".join(map(self.name, ids))

    def name(self, index: int) -> str:
        """The text of one token. Part of a character is spelled as in the vocabulary."""
        text = self._decode([index])
        if text and _BROKEN not in text:
            return text
        spell = getattr(self._tokenizer, "convert_ids_to_tokens", None)
        try:
            return str((spell and spell(index)) or f"<id {index}>").replace("▁", " ")
        except (IndexError, KeyError, OverflowError):
            return f"<id {index}>"

    def whole_end(self, ids: list[int], end: int, step: int) -> int:
        """Moves `end` in steps of 1 or -1 until `ids[:end]` ends with a whole character."""
        for at in range(end, end + step * _MOST_TOKENS_IN_A_CHARACTER, step):
            if 0 <= at <= len(ids) and not self._decode(ids[:at]).endswith(_BROKEN):
                return at
        return end

    def whole_start(self, ids: list[int]) -> int:
        """How many of `ids` finish a character that began before them."""
        for at in range(min(_MOST_TOKENS_IN_A_CHARACTER, len(ids) + 1)):
            ends = range(at + 1, at + 1 + _MOST_TOKENS_IN_A_CHARACTER)
            if any(not self._decode(ids[at:end]).startswith(_BROKEN) for end in ends):
                return at
        return 0

    def _knows(self, index: int) -> bool:
        return self.name(index) != f"<id {index}>"

    def _decode(self, ids: list[int]) -> str:
        try:
            return str(self._tokenizer.decode(ids, **self._options)) if ids else ""
        except (IndexError, KeyError, OverflowError, TypeError, ValueError):
            # Tokenizers refuse an id outside their vocabulary in many ways.
            return ""
