"""Which ids of a tokenizer are special, and which continue a word."""

from __future__ import annotations

from collections.abc import Sized
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fastcollate.base.protocols import TextTokenizer, Tokenizer
from fastcollate.collators.shared.tokenizer_fields import special_tokens_of

# As in the core's `Vocabulary`.
SPECIAL, CONTINUES, ENDS_WORD = 1, 2, 4

WORD_PIECE, BYTE_LEVEL, SENTENCE_PIECE = "##", "Ġ", "▁"
# How byte-level vocabularies and SentencePiece's byte fallback spell a newline, a return and a tab.
_BREAKS = ("Ċ", "č", "ĉ", "\n", "\r", "\t", "<0x0A>", "<0x0D>", "<0x09>")


class Vocabulary(NamedTuple):
    flags: NDArray[np.uint8]
    # The ids that random replacement draws from.
    ordinary: NDArray[np.uint32]


def id_of(tokenizer: TextTokenizer, token: str) -> int | None:
    """The token's id, or `None` where the tokenizer lacks it and would give its unknown id."""
    index: int | None = tokenizer.convert_tokens_to_ids(token)
    return index if index is not None and tokenizer.convert_ids_to_tokens(index) == token else None


def signature(tokenizer: Tokenizer) -> object:
    """A cache key that changes whenever the vocabulary or its special tokens do.

    It avoids `len(tokenizer)`, which takes milliseconds in tokenizers 0.22.
    """
    added = getattr(tokenizer, "added_tokens_decoder", None)
    size = getattr(tokenizer, "vocab_size", None)
    return (
        # The tokenizer itself, since its `id()` could be reused by another once it is freed.
        tokenizer,
        size if added is not None and size is not None else _size(tokenizer),
        special_tokens_of(tokenizer),
        {index: getattr(token, "special", False) for index, token in (added or {}).items()},
    )


def _size(tokenizer: Tokenizer) -> int:
    return len(tokenizer) if isinstance(tokenizer, Sized) else int(getattr(tokenizer, "vocab_size"))  # noqa: B009


def _added_special_ids(added: dict[int, object] | None) -> list[int]:
    return [index for index, token in (added or {}).items() if getattr(token, "special", False)]


def marker_style(tokens: dict[str, int]) -> str | None:
    """The marker of word boundaries that the vocabulary uses, if any."""
    counts = {
        marker: sum(token.startswith(marker) and token.strip(marker) != "" for token in tokens)
        for marker in (WORD_PIECE, BYTE_LEVEL, SENTENCE_PIECE)
    }
    style = max(counts, key=counts.__getitem__)
    return style if counts[style] else None


def describe(tokenizer: Tokenizer, with_words: bool) -> Vocabulary:
    added = getattr(tokenizer, "added_tokens_decoder", None) or {}
    special = [*getattr(tokenizer, "all_special_ids", ()), *_added_special_ids(added)]
    special += [getattr(tokenizer, name, None) for name in ("pad_token_id", "mask_token_id")]
    special = [index for index in special if index is not None and index >= 0]
    size = _size(tokenizer)
    tokens = cast(TextTokenizer, tokenizer).get_vocab() if with_words else {}
    flags = np.zeros(max([size - 1, *special, *added, *tokens.values()]) + 1, np.uint8)
    if with_words:
        _mark_words(flags, tokens, _is_word_piece(tokenizer))
        flags[list(added)] = ENDS_WORD
    flags[special] = SPECIAL
    ordinary = np.flatnonzero(flags[:size] & SPECIAL == 0)
    return Vocabulary(flags, (ordinary if len(ordinary) else np.arange(size)).astype(np.uint32))


def marks_words(tokenizer: TextTokenizer) -> bool:
    return _is_word_piece(tokenizer) or marker_style(tokenizer.get_vocab()) is not None


def _is_word_piece(tokenizer: Tokenizer) -> bool:
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    prefix = getattr(model, "continuing_subword_prefix", None)
    return prefix == WORD_PIECE or hasattr(tokenizer, "wordpiece_tokenizer")


def _mark_words(flags: NDArray[np.uint8], tokens: dict[str, int], is_word_piece: bool) -> None:
    # In a WordPiece vocabulary with no "##", as one of characters, each token is a word.
    style = WORD_PIECE if is_word_piece else marker_style(tokens)
    if style is None:
        raise ValueError(
            "the vocabulary marks no words with '##', 'Ġ' or '▁'; "
            "give the rows a word_ids or offset_mapping column"
        )
    if style == WORD_PIECE:
        flags[[index for token, index in tokens.items() if token.startswith(style)]] = CONTINUES
        return
    starts = (style, *_BREAKS)
    flags[[index for token, index in tokens.items() if not token.startswith(starts)]] = CONTINUES
    flags[[index for token, index in tokens.items() if token.endswith(_BREAKS)]] |= ENDS_WORD
