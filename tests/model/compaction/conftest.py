import importlib.util

if not importlib.util.find_spec("accelerate"):
    collect_ignore_glob = ["test_*.py"]
