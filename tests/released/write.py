"""Writes the folder version-1, to which the tests beside this file hold every later release.

It is run with commit fa95940 installed, and never again for version 1: files that later code wrote
would prove nothing. If a test here fails, change the code, not the files or the cases.

    PYTHONPATH=tests python -m released.write

It needs torch, transformers, accelerate and datasets, and refuses to replace the folder.
"""

import itertools
import json
import pickle
import tempfile
import warnings
from pathlib import Path

import torch

import fastcollate as fc
from released import caches, checkpoints, loaders, masks, objects, pickles
from released.inputs import Tokenizer
from released.stored import FOLDER, spelled


def write_json(name, cases, folder=FOLDER):
    """One case to a line."""
    lines = (
        f"{json.dumps(case)}: {json.dumps(value, separators=(',', ':'))}"
        for case, value in cases.items()
    )
    (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def write_masks():
    write_json("masks", {case: masks.two_epochs(case) for case in masks.CASES})
    in_loaders = {case: masks.two_epochs_in_a_loader(case) for case in masks.LOADER_CASES}
    write_json("masks-in-loaders", in_loaders)
    states = {}
    for case in masks.STATE_CASES:
        collator = masks.collator_for(case)
        collator.set_epoch(2)
        masks.draw(collator, case)
        states[case] = {"state": collator.state_dict(), "next": masks.draw(collator, case)}
    write_json("collator-states", states)


def write_pickles():
    folder, results = FOLDER / "pickles", {}
    folder.mkdir()
    for name, (make, _) in pickles.COLLATORS.items():
        collator = make()
        first = pickles.next_batch(name, collator)
        if hasattr(collator, "set_epoch"):
            collator.set_epoch(2)
            pickles.next_batch(name, collator)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(collator, protocol=4))
        results[name] = {"first": first, "next": pickles.next_batch(name, collator)}

    collator = fc.DataCollatorWithPadding(Tokenizer(), return_tensors="np")
    batch = collator(pickles.ROWS)
    batch.source = "train"
    (folder / "batch.pickle").write_bytes(pickle.dumps(batch, protocol=4))
    torch.save(collator(pickles.ROWS, return_tensors="pt"), folder / "batch.pt")
    write_json("pickles", results | {"batch": spelled(batch)})


def state_in_second_epoch(loader, step):
    loaders.one_pass(loader)
    batches = iter(loader)
    for _ in range(step):
        next(batches)
    return loader.state_dict()


def loader_results(case, sources):
    """All the sources gave the same batches. Each has a state from two thirds into epoch 1."""
    batches = loaders.two_epochs(case, sources[0])
    step, states = len(batches[0][1]) * 2 // 3, {}
    assert 0 < step < len(batches[0][1])
    for source in sources:
        assert loaders.two_epochs(case, source) == batches
        states[source] = state_in_second_epoch(loaders.loaders_for(case, source)[0], step)
    return {"batches": batches, "step": step, "states": states}


def write_loaders():
    results = {case: loader_results(case, list(loaders.NUMBERED)) for case in loaders.CASES}
    for result in results.values():
        states = result.pop("states")
        assert states["list"] == states["dataset"]
        result["state"] = states["list"]
    write_json("loaders", results)
    streams = {case: loader_results(case, list(loaders.STREAMS)) for case in loaders.STREAM_CASES}
    write_json("streams", streams)

    loader = loaders.loader_of_passages()
    batches = iter(loader)
    seen = [n for batch in itertools.islice(batches, 4) for n in loaders.row_numbers(batch)]
    write_json("passages", {"state": loader.state_dict(), "seen": seen})


def write_checkpoints(folder=FOLDER):
    results = {}
    for run in checkpoints.RUNS:
        with tempfile.TemporaryDirectory() as name:
            batches = checkpoints.train(run, Path(name))
            entry = checkpoints.read_state(Path(name))["stateful_callbacks"]["fastcollate"]
        results[run] = {"entry": entry, "later": batches[checkpoints.STEP :]}
    write_json("checkpoints", results, folder)


def write_caches():
    folder, tokenizer = FOLDER / "cached", caches.tokenizer()
    for key, build in caches.VALUES.values():
        fc.cached(folder, build, key)
    fc.cached(folder, lambda: [[1, 2]], {"tokenizer": tokenizer})
    for lock in folder.glob("*.lock"):
        lock.unlink()
    write_json("tokenizer", json.loads(tokenizer.to_str()))

    caches.pack("bfd", FOLDER / "packed.arrow")
    write_json("packs", {name: caches.pack(name).to_dict() for name in caches.PACKINGS})


if __name__ == "__main__":
    FOLDER.mkdir()
    warnings.filterwarnings("ignore", ".*(returns no attention_mask|of the rows over)")
    write_masks()
    write_pickles()
    objects.write(FOLDER)
    write_loaders()
    write_checkpoints()
    write_caches()
