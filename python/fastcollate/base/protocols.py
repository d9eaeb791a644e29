"""The types of what users give us, and of what they get back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeAlias

from numpy.typing import NDArray

Framework: TypeAlias = Literal["pt", "np", "tf", "jax"]

# One row's value in one column: a number, text, or any nesting of sequences, arrays and tensors.
Cell: TypeAlias = Any
# One example: a mapping, an object with attributes, a tuple of fields, or just the ids.
Row: TypeAlias = Any
# A column of a batch: an array or a tensor of any framework, a list of objects, or a nested batch.
Column: TypeAlias = Any
Columns: TypeAlias = dict[str, Column]
Array: TypeAlias = NDArray[Any]


class ArrowTable(Protocol):
    def __arrow_c_stream__(self) -> object: ...


# What a collator takes: rows, a mapping of columns, or an Arrow table.
Rows: TypeAlias = Iterable[Row] | Mapping[str, Iterable[Cell]] | ArrowTable
# Any function or object that makes a batch of rows, ours or not.
CollateFn: TypeAlias = Callable[..., Any]
# transformers' name for the type of a collator.
DataCollator: TypeAlias = Callable[[list[Row]], Columns]
PadValues: TypeAlias = Mapping[str, float | None]


class Tokenizer(Protocol):
    """All that padding needs. Attributes such as `padding_side` are used where they exist."""

    @property
    def pad_token_id(self) -> int | None: ...
    def __hash__(self) -> int: ...


class TextTokenizer(Tokenizer, Protocol):
    """A tokenizer with a vocabulary, as the whole-word, span and completion-only collators need."""

    def get_vocab(self) -> dict[str, int]: ...
    def convert_tokens_to_ids(self, token: str, /) -> Any: ...
    def convert_ids_to_tokens(self, index: int, /) -> Any: ...
    def encode(self, text: str, /, *, add_special_tokens: bool) -> Any: ...
    def decode(self, ids: list[int], /) -> Any: ...
