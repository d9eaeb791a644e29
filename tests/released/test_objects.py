"""Loaders, datasets and reports that each release pickled, and the names in new pickles."""

import copy
import io
import pickle
import subprocess
import sys
import typing

import numpy as np
import pytest

import fastcollate as fc
from released import objects, pickles, version_2
from released.inputs import Tokenizer
from released.stored import FOLDER, FOLDER_2, digest

pytestmark = pytest.mark.filterwarnings("ignore:.*returns no attention_mask")
STORED = [
    pytest.param(name, path, id=f"{folder.name}-{name}")
    for folder in (FOLDER, FOLDER_2)
    for name in objects.OBJECTS
    if (path := folder / "pickles" / f"{name}.pickle").exists()
]


def behaviour(value):
    """What a user can get from the object."""
    if isinstance(value, fc.Loader):
        return [(value.epoch, list(map(digest, value))) for _ in range(2)]
    if isinstance(value, Exception):
        return value.args, vars(value)
    if isinstance(value, fc.PackingReport):
        return value
    if isinstance(value, fc.arrow.ArrowSource):
        return list(value.take(range(len(value))))
    if hasattr(value, "passes"):
        return value.passes, list(fc.Loader(value, list, batch_size=4))
    return repr(list(value))


@pytest.mark.parametrize(("name", "path"), STORED)
def test_a_released_object_behaves_as_a_new_one(name, path):
    if name == "packed_stream":  # With torch installed, `datasets` puts a tensor into its pickle.
        pytest.importorskip("torch")
    loaded, new = pickle.loads(path.read_bytes()), objects.OBJECTS[name]()
    again = pickle.loads(pickle.dumps(loaded))
    assert type(loaded) is type(again) is type(new)
    assert behaviour(loaded) == behaviour(again) == behaviour(new)


@pytest.mark.parametrize("folder", [FOLDER, FOLDER_2], ids=["1", "2"])
def test_a_released_pickle_may_be_what_first_imports_the_package(folder):
    code = "import pickle, sys; print(type(pickle.load(open(sys.argv[1], 'rb'))))"
    command = [sys.executable, "-c", code, folder / "pickles" / "plan.pickle"]
    assert subprocess.check_output(command, text=True) == "<class 'fastcollate.PackingPlan'>\n"


@pytest.mark.parametrize("folder", [FOLDER, FOLDER_2], ids=["1", "2"])
def test_a_released_sampler_finishes_its_epoch_on_the_plan_that_it_began_with(folder):
    sampler, rest = pickle.loads((folder / "pickles" / "sampler_and_its_rest.pickle").read_bytes())
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == rest


def our_names_in(value):
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Recording(io.BytesIO(pickle.dumps(value))).load()
    return {(module, name) for module, name in names if module.startswith("fastcollate")}


def _used(name, make):
    collator = make()
    pickles.next_batch(name, collator)
    return collator


NEW = {
    **objects.OBJECTS,
    **{name: lambda n=name, m=make: _used(n, m) for name, (make, _) in pickles.COLLATORS.items()},
    **{f"2-{name}": case[0] for name, case in version_2.COLLATORS.items()},
    "batch": lambda: fc.DataCollatorWithPadding(Tokenizer(), return_tensors="np")(objects.ROWS),
    "shards": lambda: fc.TokenRows([objects.TOKENS, objects.TOKENS], [0]).values,
}


@pytest.mark.parametrize("name", NEW)
def test_a_new_pickle_has_only_public_names(name):
    public = {(one.__name__, key) for one in (fc, fc.arrow, fc.trl) for key in one.__all__}
    names = our_names_in(NEW[name]())
    assert names or "subclass" in name
    assert names <= public | {("fastcollate", "WindowPacker")}


def test_what_functions_return_is_pickled_under_the_package(bert, tmp_path):
    pytest.importorskip("pyarrow")
    collator = fc.DataCollatorWithPadding(bert, return_tensors="np")
    rows = fc.cached(tmp_path, lambda: objects.ROWS, "rows")
    shown = fc.show(collator(objects.ROWS), bert)
    described = fc.describe(objects.ROWS, collator, batch_size=4)
    for value in (rows, rows[0], shown, described):
        assert {module for module, _ in our_names_in(value)} == {"fastcollate"}
        assert repr(pickle.loads(pickle.dumps(value))) == repr(value)
    loader = fc.Loader(rows, collator, max_tokens=16)
    assert behaviour(pickle.loads(pickle.dumps(loader))) == behaviour(loader)


def test_a_loader_and_its_sampler_still_share_their_position_after_pickling():
    loader = objects.OBJECTS["loader"]()
    loader, sampler = pickle.loads(pickle.dumps((loader, loader.batch_sampler)))
    sampler.set_epoch(3)
    assert (loader.epoch, loader.batch_sampler is sampler) == (3, True)


def test_a_deep_copy_of_a_loader_has_its_own_position():
    loader = objects.OBJECTS["resumed_loader"]()
    twin = copy.deepcopy(loader)
    assert behaviour(twin) == behaviour(loader)
    assert (twin.set_epoch(0), twin.epoch, loader.epoch) == (None, 0, 3)


def test_a_loader_in_the_middle_of_a_stream_is_saved_by_its_state():
    loader, resumed = (fc.Loader(objects.Stream(), list, batch_size=4) for _ in range(2))
    next(iter(loader))
    with pytest.raises(TypeError, match=r"save its state_dict\(\) instead"):
        pickle.dumps(loader)
    resumed.load_state_dict(pickle.loads(pickle.dumps(loader.state_dict())))
    assert next(iter(resumed)) == objects.ROWS[4:8]


def test_the_annotations_of_public_classes_can_be_resolved():
    assert typing.get_type_hints(fc.PackingPlan)["indices"] == np.typing.NDArray[np.int64]
    hints = typing.get_type_hints(fc.DataCollatorForLanguageModeling)
    assert hints["layout"] == fc.Packed | None
