"""Where the releases' results lie, and the forms in which batches are compared with them."""

import hashlib
import json
from pathlib import Path

import numpy as np

FOLDER, FOLDER_2 = (Path(__file__).with_name(f"version-{number}") for number in (1, 2))


def read(name, folder=FOLDER):
    return json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))


def spelled(batch):
    """The columns in their order, each with its dtype and values."""
    arrays = {name: np.asarray(column) for name, column in batch.items()}
    return [[name, array.dtype.name, array.tolist()] for name, array in arrays.items()]


def digest(batch):
    return hashlib.sha256(json.dumps(spelled(batch)).encode()).hexdigest()[:8]
