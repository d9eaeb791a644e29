"""Progress bars for long work. They come from `datasets`, so disabling its bars disables ours."""

from __future__ import annotations

import time
from importlib.util import find_spec
from typing import Any

# Quick work draws nothing, and so doesn't wait for `datasets` to be imported.
_QUIET_SECONDS = 1.0


class Progress:
    """A bar that appears once the work has lasted a while, if `datasets` is installed."""

    def __init__(self, description: str, total: int | None, unit: str = " rows") -> None:
        self._options = {"desc": description, "total": total, "unit": unit}
        self._due: float | None = time.monotonic() + _QUIET_SECONDS
        self._done = 0
        self._bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif self._due is not None and time.monotonic() >= self._due:
            self._due = None
            if find_spec("datasets"):
                from datasets.utils import tqdm

                is_bytes = self._options["unit"] == "B"
                self._bar = tqdm(initial=self._done, unit_scale=is_bytes, **self._options)
