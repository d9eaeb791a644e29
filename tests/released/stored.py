"""Where the release's results lie, and the forms in which batches are compared with them."""

import hashlib
import json
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("version-1")


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def spelled(batch):
    """The columns in their order, each with its dtype and values."""
    arrays = {name: np.asarray(column) for name, column in batch.items()}
    return [[name, array.dtype.name, array.tolist()] for name, array in arrays.items()]


def digest(batch):
    return hashlib.sha256(json.dumps(spelled(batch)).encode()).hexdigest()[:8]
