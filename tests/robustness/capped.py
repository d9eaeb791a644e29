"""Runs tests where a crash, a hang or a huge allocation harms nothing else."""

import functools
import os
import signal
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

ROOM = 96 << 20
CPU_SECONDS, WALL_SECONDS = 30, 240


def capped(*cases):
    """Makes a test of `check(case)`, which gets a process for each case, under the caps.

    They are forked from a fresh interpreter, which has no threads and poisons freed memory.
    """

    def decorate(check):
        def test():
            import pytest

            if sys.platform != "linux":
                pytest.skip("only Linux enforces a cap on memory")
            program = f"import {check_module} as m; m.{check.__name__}.run()"
            environment = os.environ | {
                "PYTHONPATH": os.pathsep.join(sys.path),
                "PYTHONMALLOC": "debug",
                "OPENBLAS_NUM_THREADS": "1",
                "RUST_BACKTRACE": "0",
            }
            command = [sys.executable, "-X", "faulthandler", "-c", program]
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                pytest.fail(done.stderr[-20_000:], pytrace=False)

        def run():
            warnings.simplefilter("ignore")
            ends = [(case, _in_child(functools.partial(check, case))) for case in cases]
            failed = [f"{_name(case)}: exit code {code}" for case, code in ends if code]
            sys.exit("\n".join(failed) or None)

        check_module = f"robustness.{Path(check.__code__.co_filename).stem}"
        test.run, test.__doc__ = run, check.__doc__
        return test

    return decorate


def _name(case):
    return getattr(case, "__name__", repr(case))


def _in_child(work):
    import resource

    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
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
