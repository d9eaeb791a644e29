"""The private names of other libraries still exist, and only one module of ours spells them."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import fastcollate
from fastcollate.base import private_api

NAMES = {key: one for key, one in vars(private_api).items() if type(one) is private_api.Private}
# The arguments that we pass or read by name.
PARAMETERS = {
    "INNER_TRAINING_LOOP": {"resume_from_checkpoint"},
    "RUN_EPOCH": {"steps_in_epoch", "num_update_steps_per_epoch"},
    "REMOVE_UNUSED_COLUMNS": {"description"},
    "COLLATOR_WITH_REMOVED_COLUMNS": {"description"},
}
# Our own classes have attributes of these names too.
COMMON = {"_step", "_tokenizer"}


@pytest.mark.parametrize("key", NAMES)
def test_a_private_name_is_still_in_its_library(key):
    owner, name, since = NAMES[key]
    pytest.importorskip("torch")
    if int(pytest.importorskip("transformers").__version__[0]) < max(since, 5 * ("trl." in owner)):
        pytest.skip("needs transformers 5")
    package = owner.partition(".")[0]
    library, kind = pytest.importorskip(package), pkgutil.resolve_name(owner)
    classes = [one for one in kind.__mro__ if one.__module__.startswith(package)]
    source = "".join(map(inspect.getsource, classes))
    advice = f"in {package} {library.__version__}; update the uses of private_api.{key}"
    assert re.search(rf"(\.|def |class ){name}\b", source), f"{owner} has no {name} {advice}"
    if key in PARAMETERS:
        lacking = PARAMETERS[key] - inspect.signature(getattr(kind, name)).parameters.keys()
        assert not lacking, f"{owner}.{name} takes no {lacking} {advice}"


def test_no_other_module_spells_a_private_name():
    names, found = {one.name for one in NAMES.values()}, []
    for path in Path(fastcollate.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            name = getattr(node, "attr", None) or getattr(node, "name", getattr(node, "value", 0))
            if not isinstance(name, str):
                continue
            is_own = name in COMMON and ast.unparse(node).startswith("self.")
            if name in names and not is_own and path.name != "private_api.py":
                found.append(f"{path.name}:{node.lineno} {name}")
    assert found == []
