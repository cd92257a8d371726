"""A Loop made of sleeps, which keeps its own ledger of where rank 0's time went.

Rank 1 is slow to get its data. The first attempt is killed in step 14, with step 10 saved.
"""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from faults import strike, wait_until

import slurmkit

dist.init_process_group("gloo")
rank, again = dist.get_rank(), Path("fired").exists()


@contextmanager
def booked(kind):
    began = time.monotonic()
    yield
    if rank == 0:
        with Path("ledger").open("a") as ledger:
            print(json.dumps([kind, time.monotonic() - began]), file=ledger)


class Slow:
    def state_dict(self):
        with booked("checkpoint"):
            time.sleep(0.5)
        return {}

    def load_state_dict(self, state):
        with booked("restore"):
            time.sleep(0.7)


ballast = torch.ones(25_000_000)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = slurmkit.Batches(torch.rand(64, 4), batch_size=3)
with slurmkit.Loop(
    model=model, optimizer=optimizer, data=batches, extra={"slow": Slow()}, save_every=10
) as loop:
    for step in loop.steps(20):
        if step == 14 and not again:
            with loop.phase("doomed"):  # The save is in the background.
                wait_until(Path(loop.directory, "checkpoints/step-10/manifest.json").exists)
                strike(["14:kill:rank=1"], step)
                dist.barrier()
        with booked("redone" if step > 10 and not again else "productive"):
            time.sleep(0.25 if os.environ["RANK"] == "1" else 0.05)
            loss = sum(model(next(batches)).square().mean() for _ in range(2))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loop.log(loss=loss, tokens=1200, flops=3e12)
        if step in (5, 20):
            with loop.phase("eval"), booked("phases"):
                time.sleep(0.6)
dist.destroy_process_group()
