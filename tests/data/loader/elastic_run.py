"""An epoch under torchrun that saves every second step. With --kill, a rank dies in the sixth."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from fastcollate import Loader

ROWS = [{"input_ids": [n] * (1 + n * 7 % 13)} for n in range(200)]
path = Path(sys.argv[1], "checkpoint.json")

dist.init_process_group("gloo")
loader, steps = Loader(ROWS, list, max_tokens=48, shuffle=True, balance=True), []
if path.exists():
    checkpoint = json.loads(path.read_text())
    loader.load_state_dict(checkpoint["loader"])
    steps = checkpoint["steps"]

for rows in loader:
    if "--kill" in sys.argv and (len(steps), dist.get_rank()) == (5, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    steps.append([None] * dist.get_world_size())
    dist.all_gather_object(steps[-1], [row["input_ids"][0] for row in rows])
    if dist.get_rank() == 0 and (len(steps) % 2 == 0 or len(steps) == len(loader)):
        path.write_text(json.dumps({"loader": loader.state_dict(), "steps": steps}))
dist.barrier()
dist.destroy_process_group()
