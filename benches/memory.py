"""Measures the memory that a call adds, on Linux."""

import ctypes
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

STATUS = Path("/proc/self/status")


def private_bytes():
    """Resident memory that is no mapped file's."""
    return int(STATUS.read_text().partition("RssAnon:")[2].split()[0]) * 1024


def in_new_process(function, *arguments):
    """So that it reuses no memory that an earlier call has freed. A fork would inherit Arrow's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def with_peak(call):
    """The call's result, and the most bytes that it added, sampled each millisecond."""
    # Otherwise the call would reuse, unseen, what malloc has kept of earlier work.
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [private_bytes()], threading.Event()

    def watch():
        while not done.wait(0.001):
            samples.append(private_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()
        samples.append(private_bytes())
    finally:
        done.set()
        watcher.join()
    return result, max(samples) - samples[0]
