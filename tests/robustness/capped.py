"""Runs tests where a crash, a hang or a huge allocation harms nothing else."""

import atexit
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest

ROOM = 96 << 20
CPU_SECONDS, WALL_SECONDS = 30, 240


def capped(*cases):
    """Makes a test of `check(case)`, which gets a process for each case, under the caps."""

    def decorate(check):
        def test(pytestconfig):
            if sys.platform != "linux":
                pytest.skip("only Linux enforces a cap on memory")
            server = _server()
            seconds = CPU_SECONDS * (5 if pytestconfig.getoption("--emulated") else 1)
            print(Path(check.__code__.co_filename).stem, check.__name__, seconds, file=server.stdin)
            try:
                failures = json.loads(server.stdout.readline())
            except BaseException:
                # Its late answer would be taken for the next test's.
                server.kill()
                _server.cache_clear()
                raise
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)

        test.check, test.cases, test.__doc__ = check, cases, check.__doc__
        return test

    return decorate


@functools.cache
def _server():
    """An interpreter to fork from, which has collated nothing and poisons freed memory."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONMALLOC": "debug",
        "OPENBLAS_NUM_THREADS": "1",
        # Another arena would have room that was mapped before the cap.
        "MALLOC_ARENA_MAX": "1",
        "RUST_BACKTRACE": "0",
    }
    command = [sys.executable, "-X", "faulthandler", "-m", "robustness.capped"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    server = subprocess.Popen(command, env=environment, **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    warnings.simplefilter("ignore")
    for module, name, seconds in map(str.split, sys.stdin):
        test, failures = getattr(import_module(f"robustness.{module}"), name), []
        for case in test.cases:
            with tempfile.TemporaryFile("w+", errors="replace") as log:
                if code := _in_child(functools.partial(test.check, case), log, int(seconds)):
                    log.seek(0)
                    failures.append(f"{case!r}: exit code {code}\n{log.read()[-3000:]}")
        print(json.dumps(failures), flush=True)


def _in_child(work, log, seconds):
    import resource

    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        signal.alarm(WALL_SECONDS)
        with room_for(ROOM):
            work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@contextmanager
def room_for(size):
    """Lets the process map only `size` more bytes."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


if __name__ == "__main__":
    _serve()
