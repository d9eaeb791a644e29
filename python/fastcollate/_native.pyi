"""Types of the Rust extension. Private: the public API is `fastcollate.__all__`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastcollate.batch import Batch
from fastcollate.collators.flattening import DataCollatorWithFlattening
from fastcollate.collators.layout import Layout, Task, Width
from fastcollate.collators.spans import Spans
from fastcollate.masking.draws import Draws
from fastcollate.masking.tokens import Masking
from fastcollate.masking.vocabulary import Vocabulary

__version__: str
READS_INTEGERS_DIRECTLY: bool

class Padded:
    columns: dict[str, Any]
    is_bare: bool
    has_padding: bool
    has_own_mask: bool
    ragged: list[str]
    ambiguous: list[str]
    def __init__(self, columns: dict[str, Any]) -> None: ...
    def with_columns(self, columns: dict[str, Any]) -> Padded: ...

class ArrowNumbers:
    def __init__(self, table: Any, format: str | None) -> None: ...

class Marker:
    def __init__(self, ids: Sequence[int]) -> None: ...

class Spelling:
    def __init__(self, tokens: Sequence[bytes]) -> None: ...
    def marker(self, text: bytes) -> Marker: ...

def use_baseline(only: bool) -> None: ...
def pad(
    rows: Any, pad_value: Any, is_left: bool, multiple_of: int, dtype: np.dtype[Any] | None
) -> NDArray[Any]: ...
def cast(
    name: str, values: Any, framework: str, dtype: np.dtype[Any] | None = None
) -> NDArray[Any]: ...
def columns(rows: Any, fields: Sequence[str] | None, main: str) -> dict[str, list[Any]]: ...
def stack(
    rows: Any, fields: Sequence[str] | None, framework: str, keeps_strings: bool
) -> dict[str, Any]: ...
def pad_columns(
    rows: Any,
    layout: Layout,
    framework: str,
    task: Task,
    label_pad: int | None = None,
    is_long: bool = False,
) -> Padded: ...
def pad_usual(
    rows: list[Any],
    layout: Layout,
    framework: str,
    wrap: Callable[[Any], Any],
    batch_type: type[Batch],
) -> Batch | None: ...
def pad_choices(rows: Any, layout: Layout, framework: str) -> Padded: ...
def flatten(
    rows: Any,
    options: DataCollatorWithFlattening,
    fields: Sequence[str] | None,
    framework: str,
    capacity: int | None,
    is_causal: bool | None,
) -> tuple[dict[str, Any], list[str]]: ...
def pad_sft(
    rows: Any,
    framework: str,
    pad_id: int | None,
    multiple_of: int,
    is_padding_free: bool,
    wants_positions: bool,
) -> dict[str, Any]: ...
def pad_pairs(
    rows: Any,
    framework: str,
    pad_id: int | None,
    multiple_of: int,
    has_prompts: bool,
    cut: tuple[int, bool] | None,
) -> dict[str, Any]: ...
def trim(padded: Padded, pad_id: int, is_left: bool) -> Padded: ...
def causal_labels(padded: Padded, pad_id: int | None) -> int | None: ...
def hide_labels(padded: Padded, mask: str) -> None: ...
def mask_tokens(padded: Padded, masking: Masking, vocabulary: Vocabulary, draws: Draws) -> None: ...
def permute(
    padded: Padded, options: tuple[int, float, int], vocabulary: Vocabulary, draws: Draws
) -> None: ...
def corrupt_spans(padded: Padded, spans: Spans, width: Width, draws: Draws) -> None: ...
def corrupted_length(length: int, ends_with_eos: bool, density: float, mean_span: float) -> int: ...
def reply_labels(
    padded: Padded, response: Marker, instruction: Marker | None, eos_id: int | None, ignore: int
) -> list[tuple[int, list[int]]]: ...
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
    lengths: NDArray[np.int64] | Sequence[object], capacity: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], int]: ...
def plan_pieces(
    lengths: NDArray[np.uint64], capacity: int, strategy: str
) -> tuple[NDArray[np.int64], NDArray[np.uint64], NDArray[np.uint32], NDArray[np.int64]]: ...
