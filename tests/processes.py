"""What tests run in other processes, which must be able to import it."""

import datetime
import itertools
import multiprocessing
import os
import pickle
import warnings

import numpy as np

import fastcollate as fc
from tiny import TOKENIZER


def on_two_ranks(work, folder):
    """The results of `work(rank)` in two processes joined by gloo on loopback."""
    # Each rank is forked from a clean process that has imported these, which saves seconds.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "datasets", "transformers.trainer"])
    shared = work, folder, dict(os.environ)
    ranks = [context.Process(target=_rank, args=(rank, *shared)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]
    return [pickle.loads((folder / f"result{rank}").read_bytes()) for rank in range(2)]


def _rank(rank, work, folder, environment):
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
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


def streamed_training(rank):
    """A causal LM on a stream of which rank 0 has two thirds; then resumed."""
    import torch

    rows = [{"input_ids": [(n + k) % 8 for k in range(2 + n % 9)], "n": n} for n in range(300)]
    shard = rows[200:] if rank else rows[:200]
    collator = fc.DataCollatorWithFlattening()

    def train(checkpoint=None):
        torch.manual_seed(0)
        network, seen, losses = torch.nn.Embedding(8, 8), [], []

        def collate(rows):
            seen.extend(row["n"] for row in rows)
            return collator(rows)

        loader = fc.Loader(iter(shard), collate, pack=32, window=30, shuffle=True, sharded=True)
        if checkpoint:
            network.load_state_dict({"weight": checkpoint[0]})
            loader.load_state_dict(checkpoint[1])
        for batch in loader:
            logits = network(batch.input_ids[0, :-1])
            loss = torch.nn.functional.cross_entropy(logits, batch.labels[0, 1:])
            (gradient,) = torch.autograd.grad(loss, network.weight)
            torch.distributed.all_reduce(gradient)
            network.weight.data -= 2.5 * gradient
            losses.append(loss.item())
            if len(losses) == 9:
                checkpoint = network.weight.detach().clone(), loader.state_dict()
        return {"weights": network.weight.tolist(), "seen": seen, "losses": losses}, checkpoint

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "epoch")
        result, checkpoint = train()
        result["resumed"] = train(checkpoint)[0]["weights"]
        endless = itertools.islice(itertools.count(), None if rank else 5)
        assert list(fc.Loader(endless, len, batch_size=5, sharded=True)) == [5]
    return result | {"warnings": [str(one.message) for one in caught]}
