"""Types of the Rust extension. Private: the public API is `fastcollate.__all__`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcollate.base.protocols import Array, Cell, Column, Columns, Framework, Rows
from fastcollate.collators.infilling import Infilling
from fastcollate.collators.shared.draws import Draws
from fastcollate.collators.shared.joining import Boundaries
from fastcollate.collators.shared.masking import Masking
from fastcollate.collators.shared.pad_options import PadOptions, Task, Truncation, Width
from fastcollate.collators.shared.tokenizer_fields import PrivateNames, Traits
from fastcollate.collators.shared.vocabulary import Vocabulary
from fastcollate.collators.spans import Spans
from fastcollate.frameworks.batch import Batch

__version__: str
READS_INTEGERS_DIRECTLY: bool
MEDIA_COLUMNS: list[str]

class Notes:
    # Columns that were as long as the ids, and were stacked while the ids were padded or cut.
    ambiguous: list[str]
    # Columns that may hold classes, going by their names, and were padded with 0.
    padded_with_zero: list[str]
    # A column that marks the documents of a pack in a way that collators don't read.
    unread_boundaries: str | None
    # Columns that were left out, and that a model or a loss would have used.
    dropped: list[str]
    # A row whose own padding is attended to, or learnt; and whether that is more than one pad id.
    attended: tuple[int, bool] | None
    learnt: tuple[int, bool] | None
    # Whether a row's own attention mask begins or ends with 0.
    came_padded: bool
    # How many rows had something to learn from, and lost all of it to truncation.
    unlabelled_rows: int
    # Whether this batch is the first to show that the labels are one for each token.
    has_token_labels: bool

class Placed:
    columns: Columns
    # `None` if there is nothing to note.
    notes: Notes | None
    # Both are `None` for columns that were padded elsewhere.
    width: int | None
    longest: int | None
    # The row that each document comes from. An empty row counts as one document.
    document_rows: list[int]
    has_padding: bool
    rows_have_mask: bool
    has_packs: bool
    # Whether a line may hold several documents.
    shares_lines: bool
    took_fast_path: bool
    # Under an objective, the columns whose cells differed in shape. It may leave out a tokenizer's.
    ragged: list[str]
    # Each concatenated column, with how many of its entries each row gave.
    entries: list[tuple[str, list[int]]]
    def __init__(self, columns: Columns) -> None: ...
    def with_columns(self, columns: Columns) -> Placed: ...

class ArrowNumbers:
    def __init__(self, table: Any, format: str | None) -> None: ...

def document_ends(values: Array, eos: int, first: int) -> NDArray[np.int64]: ...

class SliceReader:
    def __init__(
        self,
        arrays: Sequence[Array],
        bounds: NDArray[np.int64] | int,
        marker: int | None,
        is_bos: bool,
    ) -> None: ...
    def table(self, numbers: NDArray[np.int64]) -> ArrowNumbers: ...

class MappedFile:
    filename: str
    def __init__(self, filename: str) -> None: ...

class Marker:
    def __init__(self, ids: Sequence[int]) -> None: ...

class OtherTurns:
    def find(self, placed: Placed, eos_id: int | None, ignore: int) -> tuple[int, int] | None: ...

class Spelling:
    def __init__(self, tokens: Sequence[bytes]) -> None: ...
    def marker(self, text: bytes) -> Marker: ...
    def other_turns(self, markers: Sequence[bytes], special: Sequence[int]) -> OtherTurns: ...

def use_baseline(only: bool) -> None: ...
def known_columns() -> list[tuple[str, str, int | None]]: ...
def are_labels(name: str) -> bool: ...
def pad(
    rows: Iterable[Cell],
    pad_value: float,
    is_left: bool,
    multiple_of: int,
    dtype: np.dtype[Any] | None,
) -> Array: ...
def cast(
    name: str, values: Column, framework: Framework, dtype: np.dtype[Any] | None = None
) -> Array: ...
def columns(rows: Rows, fields: Sequence[str] | None, ids: str) -> dict[str, list[Cell]]: ...
def stack(
    rows: Rows, fields: Sequence[str] | None, framework: Framework, keeps_strings: bool, advice: str
) -> Placed: ...
def place(rows: Rows, options: PadOptions, framework: Framework, task: Task) -> Placed: ...
def place_without_ids(
    rows: Rows, options: PadOptions, framework: Framework, task: Task, lengths: list[int] | None
) -> Placed: ...
def place_choices(rows: Rows, options: PadOptions, framework: Framework) -> Placed: ...
def place_pairs(
    rows: Rows,
    framework: Framework,
    pad_id: int | None,
    multiple_of: int,
    has_prompts: bool,
    cut: Truncation | None,
) -> Placed: ...
def place_unpaired(
    rows: Rows,
    framework: Framework,
    pad_id: int | None,
    multiple_of: int,
    cut: Truncation | None,
) -> Placed: ...
def some_columns(
    rows: Rows, ids: str, only: Sequence[str]
) -> tuple[list[str], dict[str, list[Cell]]]: ...
def count_tokens(placed: Placed, id: int, hides: bool) -> list[int]: ...
def add_mrope(
    placed: Placed, media: list[tuple[int, list[tuple[int, int, int, float]]]]
) -> None: ...
def infill(
    placed: Placed, options: Infilling, layout: PadOptions, draws: Draws
) -> tuple[Placed, int | None]: ...
def add_boundaries(placed: Placed, options: Boundaries, framework: Framework) -> None: ...
def trim(placed: Placed, pad_id: int, is_bos: bool) -> Placed: ...
def causal_labels(placed: Placed, pad_id: float | None) -> list[int | None]: ...
def hide_labels(placed: Placed, mask: str) -> None: ...
def hide_first_labels(placed: Placed, separator: int) -> None: ...
def mask_tokens(placed: Placed, masking: Masking, vocabulary: Vocabulary, draws: Draws) -> None: ...
def permute(
    placed: Placed, options: tuple[int, float, int], vocabulary: Vocabulary, draws: Draws
) -> None: ...
def corrupt_spans(placed: Placed, spans: Spans, width: Width, draws: Draws) -> None: ...
def corrupted_length(length: int, ends_with_eos: bool, density: float, mean_span: float) -> int: ...
def reply_labels(
    placed: Placed, response: Marker, instructions: list[Marker], eos_id: int | None, ignore: int
) -> Iterator[tuple[int, list[int]]]: ...
def shrink(array: NDArray[Any]) -> tuple[bytes, int]: ...
def unshrink(data: bytes, code: int, dtype: str, shape: Sequence[int]) -> NDArray[Any]: ...
def fetch_add(counters: NDArray[np.uint64], index: int) -> int: ...

class ArrowColumn:
    def __init__(self, table: object) -> None: ...
    def lengths(self) -> NDArray[np.int64]: ...
    def take_rows(self, rows: NDArray[np.int64]) -> object: ...
    def take_tokens(
        self, rows: NDArray[np.int64], starts: NDArray[np.uint64], lengths: NDArray[np.uint32]
    ) -> object: ...

def pack_positions(lengths: NDArray[np.uint32]) -> object: ...
def reserve_space(descriptor: int, start: int, bytes: int) -> None: ...
def plan_packs(
    lengths: NDArray[np.int64] | Sequence[object], capacity: int, key: tuple[int, int] | None = None
) -> tuple[NDArray[np.int64], NDArray[np.int64], int]: ...
def plan_pieces(
    lengths: NDArray[np.uint64], capacity: int, strategy: str
) -> tuple[NDArray[np.int64], NDArray[np.uint64], NDArray[np.uint32], NDArray[np.int64]]: ...

class TokenPlan:
    sources: NDArray[np.int64]
    slots: NDArray[np.int64]
    keys: NDArray[np.int64]
    query_offsets: NDArray[np.int64]
    key_offsets: NDArray[np.int64]

def plan_tokens(
    kept: NDArray[np.uint8], starts: NDArray[np.uint8], features: NDArray[np.int64]
) -> TokenPlan: ...
def group_rows(
    queries: list[int],
    keys: list[int],
    *,
    call: float,
    query: float = 0.0,
    key: float = 0.0,
    pair: float = 0.0,
) -> list[list[int]]: ...

class SpecialIds:
    def __init__(
        self, *, pad: int | None = None, mask: int | None = None, blank: Sequence[int] = ()
    ) -> None: ...

class Contents:
    # For each document: its tokens, its labels, its last label or -1, its line, its first column
    # and the column after its last.
    documents: NDArray[np.int64]
    tokens: int
    # The tokens of the longest document.
    longest: int
    # The tokens that are in a prefix which another document has too.
    shared: int
    labelled: int
    labels_equal_to_id: int
    labels_on_mask_token: int
    largest_label: int

def contents_of(
    ids: NDArray[np.int64],
    mask: NDArray[np.int64] | None,
    positions: NDArray[np.int64] | None,
    labels: NDArray[np.int64] | None,
    special: SpecialIds,
) -> Contents: ...
def row_lengths(
    rows: Rows, fields: Sequence[str] | None, ids: str, names: Sequence[str]
) -> list[NDArray[np.int64] | None]: ...

class Memoized:
    def __init__(self, function: Callable[..., Any]) -> None: ...

def make_batch(
    batch_class: type[Batch], columns: Columns, wrap: Callable[[Array], Column] | None
) -> Batch: ...

class StockTokenizers:
    def __init__(
        self, is_stock_class: Callable[[type, int], bool], names: PrivateNames
    ) -> None: ...
    def includes(self, tokenizer: object) -> bool: ...
    def id_of(self, tokenizer: object, name: str) -> int | None: ...
    def traits_of(self, tokenizer: object) -> Traits | None: ...
