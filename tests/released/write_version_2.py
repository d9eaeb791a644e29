"""Writes the folder version-2. It is run with commit b2af036 installed, as write.py explains.

PYTHONPATH=tests python -m released.write_version_2
"""

import pickle

import torch

import fastcollate as fc
from released import objects, pickles, version_2
from released.inputs import Tokenizer
from released.stored import FOLDER_2
from released.write import state_in_second_epoch, write_checkpoints, write_json


def write_pickles():
    folder, results = FOLDER_2 / "pickles", {}
    folder.mkdir()
    for name, (make, _) in version_2.COLLATORS.items():
        collator = make()
        results[name] = {"first": version_2.next_batch(name, collator)}
        if hasattr(collator, "set_epoch"):
            collator.set_epoch(2)
            version_2.next_batch(name, collator)
            results[name]["state"] = collator.state_dict()
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(collator, protocol=4))
        results[name]["next"] = version_2.next_batch(name, collator)
    write_json("pickles", results, FOLDER_2)

    collator = fc.DataCollatorWithPadding(Tokenizer(), return_tensors="np")
    batch = collator(pickles.ROWS)
    batch.source = "train"
    (folder / "batch.pickle").write_bytes(pickle.dumps(batch, protocol=4))
    torch.save(collator(pickles.ROWS, return_tensors="pt"), folder / "batch.pt")


def loader_results(case):
    """A state saved on two ranks and, for numbered rows, one saved after going on with three."""
    states = [(2, state_in_second_epoch(version_2.ranks_of(case, 2)[0], 2))]
    if not case.startswith("stream"):
        loader = version_2.ranks_of(case, 3, states[0][1])[0]
        batches = iter(loader)
        next(batches)
        states += [(3, states[0][1]), (3, loader.state_dict())]
    resumed = [[size, state, version_2.passes(case, size, state)] for size, state in states]
    return {"batches": version_2.passes(case, 2), "resumed": resumed}


if __name__ == "__main__":
    FOLDER_2.mkdir()
    write_pickles()
    objects.write(FOLDER_2)
    write_json("loaders", {case: loader_results(case) for case in version_2.LOADER_CASES}, FOLDER_2)
    write_checkpoints(FOLDER_2)
