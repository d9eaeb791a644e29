import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
gc.set_threshold(20_000)
# Every Python process that a test starts runs the `sitecustomize` in this folder.
_PATHS = os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("reference", "steps", "sweep")


def pytest_addoption(parser):
    parser.addoption(
        "--numpy-only",
        action="store_true",
        help="skip the tests that import a missing optional package, which otherwise fail",
    )
    parser.addoption(
        "--emulated", action="store_true", help="allow for qemu-user's speed and its limits"
    )
    parser.addoption(
        "--fast", action="store_true", help="run one case of each test, and none that is slow"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--fast"):
        cases = {}
        for item in items:
            if not item.get_closest_marker("slow"):
                cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
        items[:] = [all_cases[len(all_cases) // 2] for all_cases in cases.values()]


def pytest_collection_finish():
    # The imported libraries have millions of objects, which every full collection would walk.
    gc.freeze()


def pytest_configure(config):
    config.addinivalue_line("markers", "exhausts_memory: needs a limit on the address space")
    config.addinivalue_line("markers", "slow: is left out of `make test-fast`")
    if config.getoption("--fast"):
        settings.register_profile("fast", settings.get_profile("seeded"), max_examples=10)
        settings.load_profile("fast")
    if config.getoption("--numpy-only"):
        config.pluginmanager.import_plugin("numpy_only")


def pytest_runtest_setup(item):
    if item.config.getoption("--emulated") and item.get_closest_marker("exhausts_memory"):
        pytest.skip("qemu-user ignores a limit on the address space")


def _shared(*args):
    from reference import shared

    return shared(*args)


@pytest.fixture
def bert():
    return _shared("bert")


@pytest.fixture
def left_bert():
    return _shared("bert", "left")


@pytest.fixture
def gpt2():
    return _shared("gpt2")


@pytest.fixture
def t5():
    return _shared("t5")


@pytest.fixture(params=["np", "pt", "tf", "jax"])
def framework(request):
    from reference import MODULES

    pytest.importorskip(MODULES[request.param])
    return request.param
