"""Real tokenizers, and the comparison of a batch with transformers'."""

import functools
import importlib.util
import sysconfig
from pydoc_data.topics import topics

import numpy as np
import pytest

from textless import WITHOUT_TEXT

NAMES = {
    "bert": "google-bert/bert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
}
MODULES = {"np": "numpy", "pt": "torch", "tf": "tensorflow", "jax": "jax"}
INSTALLED = [name for name, module in MODULES.items() if importlib.util.find_spec(module)]
HAS_TORCH = "pt" in INSTALLED
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

# The environment with torch has transformers 5.27, the reference for "pt" and "np". The other has
# 4.57, the reference for "tf".
REFERENCED = ["pt", "np"] if HAS_TORCH else ["tf"]

needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="needs torch")


def load(name):
    """A tokenizer of its own, for a test that changes it."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(NAMES.get(name, name))


@functools.cache
def shared(name, side="right"):
    """A tokenizer that no test changes. GPT-2's pads with its EOS."""
    if name in WITHOUT_TEXT and not importlib.util.find_spec("transformers"):
        return WITHOUT_TEXT[name](side)
    tokenizer = load(name)
    tokenizer.padding_side = tokenizer.truncation_side = side
    if name == "gpt2":
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def sentences(count, shortest=4, longest=40):
    """Stretches of Python's own documentation."""
    words = iter(" ".join(topics.values()).split())
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, count)
    return [" ".join(next(words) for _ in range(length)) for length in lengths]


def assert_same(batch, expected):
    """The same keys in the same order, and the same type, dtype, shape and values for each."""
    assert list(batch) == list(expected)
    for name, column in expected.items():
        assert type(batch[name]) is type(column), name
        if hasattr(column, "dtype"):
            assert (name, batch[name].dtype) == (name, column.dtype)
            assert (name, tuple(batch[name].shape)) == (name, tuple(column.shape))
        assert listed(batch[name]) == listed(column), name


def listed(column):
    if hasattr(column, "tolist"):
        return column.tolist()
    return column.numpy().tolist() if hasattr(column, "numpy") else column


def values(batch):
    return {name: listed(column) for name, column in batch.items()}
