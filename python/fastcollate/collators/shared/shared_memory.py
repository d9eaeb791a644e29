"""Memory that a process shares with the workers that it starts."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import weakref
from multiprocessing import reduction
from multiprocessing.sharedctypes import RawArray
from typing import Any


def shared_bytes(size: int) -> Any:
    """A writable buffer of zeros. It can be pickled only while a process is being started."""
    try:
        return RawArray(ctypes.c_uint8, size)
    except OSError:  # There is no /dev/shm, as on AWS Lambda.
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return _mapped(os.dup(file.fileno()))


class _MappedFile(mmap.mmap):
    descriptor: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (reduction.DupFd(self.descriptor),)


def _mapped(descriptor: int) -> _MappedFile:
    memory = _MappedFile(descriptor, 0)
    memory.descriptor = descriptor
    weakref.finalize(memory, os.close, descriptor)
    return memory


def _received(handle: Any) -> _MappedFile:
    return _mapped(handle.detach())
