"""One rank of a small masked-LM run. Arguments: a directory, the rank, and the phases to run."""

import json
import sys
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


def train(directory, rank, phase):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Embedding(32, 8), torch.nn.Linear(8, 32))
    collator = DataCollatorForLanguageModeling(Tokenizer(), mlm_probability=0.5)
    loader = Loader(ROWS, collator, max_tokens=64, shuffle=True)
    if phase == "resumed":
        checkpoint = torch.load(directory / "checkpoint.pt", weights_only=True)
        network.load_state_dict(checkpoint["network"])
        loader.load_state_dict(checkpoint["loader"])
    model, seen = DistributedDataParallel(network), []

    def steps():
        for epoch in range(loader.epoch, 3):
            loader.set_epoch(epoch)
            yield from ((epoch, batch) for batch in loader)

    for done, (epoch, batch) in enumerate(steps(), 1):
        logits = model(batch.input_ids).transpose(1, 2)
        loss = torch.nn.functional.cross_entropy(logits, batch.labels, reduction="sum") / 64
        network.zero_grad()
        loss.backward()
        # By hand, since importing torch's optimizers takes longer than this whole run.
        for parameter in network.parameters():
            parameter.data -= 0.1 * parameter.grad
        seen += [[epoch, row] for row in batch.row.tolist()]
        if phase == "stopped" and done == len(loader) + 2:
            break
    if phase == "stopped" and rank == 0:
        states = {"network": network.state_dict(), "loader": loader.state_dict()}
        torch.save(states, directory / "checkpoint.pt")
    weights = [parameter.tolist() for parameter in network.parameters()]
    (directory / f"{phase}-{rank}.json").write_text(json.dumps({"weights": weights, "seen": seen}))


if __name__ == "__main__":
    directory, rank, phases = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    meeting = (directory / f"meeting-{phases[0]}").as_uri()
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    for phase in phases:
        train(directory, rank, phase)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
