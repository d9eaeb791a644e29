"""Whole epochs through torch's DataLoader."""

from functools import partial

import datasets
import pytest
import transformers
from torch.utils.data import DataLoader

import fastcollate
import workloads


def epoch(loader):
    for _ in loader:
        pass


def loaders(data, batch_size, ours=None, **options):
    tokenizer = workloads.tokenizer()
    return {
        name: DataLoader(
            rows, batch_size, collate_fn=library.DataCollatorWithPadding(tokenizer), **options
        )
        for name, library, rows in [
            ("fastcollate", fastcollate, data if ours is None else ours),
            ("transformers", transformers, data),
        ]
    }


def assert_first_batches_agree(contenders):
    ours, theirs = (next(iter(loader)) for loader in contenders.values())
    assert list(ours) == list(theirs)
    assert all(ours[name].equal(theirs[name]) for name in theirs)


@pytest.mark.parametrize("workers", [1, 0])
@pytest.mark.parametrize(("size", "count"), [("short", 600), ("medium", 150)])
def test_epoch_from_a_list(race, size, count, workers):
    """Starting the worker is part of the epoch."""
    batch_size = workloads.SIZES[size][0]
    contenders = loaders(workloads.rows(size, count * batch_size), batch_size, num_workers=workers)
    assert_first_batches_agree(contenders)
    calls = {name: partial(epoch, loader) for name, loader in contenders.items()}
    targets = {"transformers": 10} if (size, workers) == ("short", 1) else {}
    race(
        f"epoch of {count} {size} batches, num_workers={workers}",
        calls,
        targets,
        per=count,
        rounds=3,
    )


def test_shuffled_epoch_from_a_dataset(race, tmp_path):
    count = 200
    datasets.Dataset.from_list(workloads.rows("medium", count * 64)).save_to_disk(tmp_path)
    data = datasets.load_from_disk(tmp_path)
    direct = fastcollate.zero_copy(data)
    assert_first_batches_agree(loaders(data, 64, direct))
    contenders = loaders(data, 64, direct, shuffle=True)
    contenders["ours, without zero_copy"] = loaders(data, 64, shuffle=True)["fastcollate"]
    calls = {name: partial(epoch, loader) for name, loader in contenders.items()}
    title = "shuffled epoch of a dataset, DataLoader(zero_copy(data))"
    race(title, calls, {"transformers": 100}, per=count, rounds=3)
