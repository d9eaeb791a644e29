import gc
import importlib.util

import pytest

if not importlib.util.find_spec("accelerate"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _cheap_collections():
    """Each `train` collects garbage, which takes longer than a tiny run if it walks all imports."""
    gc.freeze()
    yield
    gc.unfreeze()
