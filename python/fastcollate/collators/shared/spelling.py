"""The bytes that tokens stand for, so that text is found however it was tokenized."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable
from typing import SupportsIndex

from fastcollate import _native
from fastcollate.base.protocols import TextTokenizer
from fastcollate.collators.shared.vocabulary import (
    BYTE_LEVEL,
    SENTENCE_PIECE,
    WORD_PIECE,
    marker_style,
)

# A byte-level vocabulary prints a visible byte as itself, and numbers the others from U+0100.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + number: byte for number, byte in enumerate(_INVISIBLE)}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class Speller:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        tokens = tokenizer.get_vocab()
        style = marker_style(tokens)
        added = getattr(tokenizer, "added_tokens_decoder", None) or {}
        self._tokenizer, self._style = tokenizer, style
        self._bytes = [b"\xff"] * (max(tokens.values()) + 1)
        for token, index in tokens.items():
            is_literal = index in added and style == BYTE_LEVEL
            self._bytes[index] = token.encode() if is_literal else _spell(token, style)
        self.spelling = _native.Spelling(self._bytes)

    def is_outdated(self) -> bool:
        """Whether the tokenizer has gained tokens, whose ids would follow the last known one."""
        try:
            token = self._tokenizer.convert_ids_to_tokens(len(self._bytes))
        except (IndexError, KeyError):
            return False
        return token is not None and self._tokenizer.convert_tokens_to_ids(token) == len(
            self._bytes
        )

    def marker(self, name: str, text: str) -> _native.Marker:
        return self.spelling.marker(self.spell(name, text))

    def spell_ids(self, ids: Iterable[int]) -> bytes:
        return b"".join(self._bytes[index] for index in ids if 0 <= index < len(self._bytes))

    def spell(self, name: str, text: str) -> bytes:
        # Through the tokenizer, the text is normalised as it is in the rows.
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        unknown = getattr(self._tokenizer, "unk_token", None)
        if (
            unknown
            and unknown not in text
            and self._tokenizer.convert_tokens_to_ids(unknown) in ids
        ):
            raise ValueError(
                f"{name} {text!r} holds text that becomes {unknown}, so other text would match it; "
                "add it to the tokenizer with add_tokens, or choose another"
            )
        spelt = self.spell_ids(ids)
        # Many tokenizers begin a text with a space that it won't have in the middle of a row, so
        # that space is dropped. In WordPiece every word has one, and it keeps "A:" from matching
        # the end of "data:".
        extra = 0 if self._style == WORD_PIECE else _indent(spelt) - _indent(text.encode())
        spelt = spelt[max(extra, 0) :]
        if not spelt:
            raise ValueError(f"{name} {text!r} leaves no tokens with this tokenizer")
        return spelt


def marker_of_ids(name: str, ids: Iterable[SupportsIndex]) -> _native.Marker:
    try:
        numbers = [operator.index(index) for index in ids]
    except TypeError:
        numbers = []
    if not numbers:
        raise ValueError(f"{name} must be text or a list of token ids, not {ids!r}")
    return _native.Marker(numbers)


def _indent(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))


def _spell(token: str, style: str | None) -> bytes:
    if style == BYTE_LEVEL:
        return token.translate(_TO_LATIN_1).encode("latin-1", "backslashreplace")
    if style == SENTENCE_PIECE:
        byte = _BYTE_FALLBACK.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace(style, " ").encode()
    if style is None:
        return token.encode()
    is_inner = token.startswith(style) and token != style
    return token[len(style) :].encode() if is_inner else f" {token}".encode()
