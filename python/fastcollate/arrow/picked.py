"""Some of the columns of Arrow rows, for the extension to read in place."""

from __future__ import annotations

from fastcollate.arrow.rows import ArrowRows
from fastcollate.arrow.source import InPlace


class PickedRows(ArrowRows):
    def __init__(self, parts: InPlace) -> None:
        self._parts, self._pending = parts, None

    def in_place(self) -> InPlace:
        return self._parts
