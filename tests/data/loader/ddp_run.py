"""A small masked-LM run on two ranks, once unbroken and once resumed. Writes into a directory."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

from fastcollate import DataCollatorForLanguageModeling, Loader

ROWS = [{"input_ids": [3 + n * k % 29 for k in range(4 + n % 13)], "row": n} for n in range(61)]


class Tokenizer:
    pad_token_id, mask_token_id, mask_token = 0, 1, "[MASK]"
    all_special_ids = (0, 1)

    def __len__(self):
        return 32


def train(rank, directory, phase):
    meeting, patience = (directory / f"meeting-{phase}").as_uri(), timedelta(minutes=2)
    torch.distributed.init_process_group("gloo", meeting, patience, world_size=2, rank=rank)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Embedding(32, 8), torch.nn.Linear(8, 32))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    collator = DataCollatorForLanguageModeling(Tokenizer(), mlm_probability=0.5)
    loader = Loader(ROWS, collator, max_tokens=64, shuffle=True)
    if phase == "resumed":
        checkpoint = torch.load(directory / "checkpoint.pt", weights_only=True)
        network.load_state_dict(checkpoint["network"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(checkpoint["loader"])
    model, seen = DistributedDataParallel(network), []

    def steps():
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            yield from ((epoch, batch) for batch in loader)

    for done, (epoch, batch) in enumerate(steps(), 1):
        logits = model(batch.input_ids).transpose(1, 2)
        loss = torch.nn.functional.cross_entropy(logits, batch.labels, reduction="sum") / 64
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seen += [[epoch, row] for row in batch.row.tolist()]
        if phase == "stopped" and done == len(loader) + 2:
            break
    if phase == "stopped" and rank == 0:
        parts = {"network": network, "optimizer": optimizer, "loader": loader}
        states = {name: part.state_dict() for name, part in parts.items()}
        torch.save(states, directory / "checkpoint.pt")
    weights = [parameter.tolist() for parameter in network.parameters()]
    (directory / f"{phase}-{rank}.json").write_text(json.dumps({"weights": weights, "seen": seen}))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    # Each phase has two new processes. They are forked, so that torch is imported only once.
    import torch._dynamo

    for phase in ("unbroken", "stopped", "resumed"):
        arguments = Path(sys.argv[1]), phase
        torch.multiprocessing.start_processes(train, arguments, nprocs=2, start_method="fork")
