"""What tests run in other processes, which must be able to import it."""

import datetime
import multiprocessing
import os
import pickle

import numpy as np

import fastcollate as fc
from tiny import TOKENIZER


def on_two_ranks(work, folder):
    """The results of `work(rank)` in two processes joined by gloo on loopback."""
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=_rank, args=(work, rank, folder)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]
    return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(2)]


def _rank(work, rank, folder):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=180)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, rank)
    (folder / f"result{rank}").write_bytes(pickle.dumps(work(rank)))
    dist.barrier()
    dist.destroy_process_group()


def send_mask(collator, row, pipe):
    pipe.send(collator([row])["labels"].tobytes())


def masks_of_workers(_rank):
    from torch.utils.data import DataLoader

    masks = []
    for method, epochs in (("fork", 2), ("spawn", 1)):
        collator = fc.DataCollatorForLanguageModeling(TOKENIZER, seed=epochs, return_tensors="np")
        rows = [list(range(100, 300))] * 2
        loader = DataLoader(
            rows, collate_fn=collator, num_workers=1, multiprocessing_context=method
        )
        masks += [batch["labels"].tobytes() for _ in range(epochs) for batch in loader]
    return masks


def gatherings(rank):
    """Several calls of `gather`, each giving its result or its error."""
    import torch
    from torch.utils.data import DistributedSampler

    indices = list(DistributedSampler(range(5), shuffle=False))
    parts = [indices] if rank else [indices[:1], indices[1:]]
    steps = [
        {
            "index": torch.tensor(part),
            "tokens": torch.from_numpy(fc.pad([[n] * (n + 1) for n in part], -1)),
            "score": np.array(part) / 2,
            "text": [str(n) for n in part],
        }
        for part in parts
    ]
    cases = {
        "sampled": (steps, {"by": "index", "pad_values": {"tokens": -1}}),
        "idle": ([{"x": ["a"]}] * rank, {}),
        "names": ([{f"x{rank}": [1]}], {}),
        "dtypes": ([{"x": np.zeros(1, ["int64", "float32"][rank])}], {}),
        "one bad": ([{"x": [[1], 2][rank]}], {}),
        "unsendable": ([{"x": [[1, lambda: 1][rank]]}], {}),
    }
    results = {}
    for name, (outputs, options) in cases.items():
        try:
            results[name] = fc.gather(outputs, **options)
        except ValueError as error:
            results[name] = str(error)
    return results


class Unwrapped:
    """`lambda rows: collator(rows).data`, in a form that spawned workers can unpickle."""

    def __init__(self, collator):
        self.collator = collator

    def __call__(self, rows):
        return self.collator(rows).data
