"""Every number here is a small multiple of a power of two, so the result is the same on any machine."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import slurmkit

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
layer = torch.nn.Linear(4, 1, bias=False, dtype=torch.float64)
torch.nn.init.zeros_(layer.weight)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), lr=1 / 64, momentum=0.5)
batches = slurmkit.Batches(torch.arange(112.0, dtype=torch.float64).reshape(28, 4), batch_size=2)

with slurmkit.Loop(model=model, optimizer=optimizer, data=batches, save_every=4, keep=2) as loop:
    for step in loop.steps(20):
        loss = model(next(batches) + torch.randint(8, (2, 4))).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loop.log(loss=loss)
        print("step", step, flush=True)
        if rank == 1 and Path(f"kill-at-{step}").exists():
            time.sleep(1)
            Path(f"kill-at-{step}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 0 and Path(f"stop-at-{step}").exists():
            subprocess.Popen([sys.executable, "-m", "slurmkit", "stop", loop.directory])
            time.sleep(3)
Path(loop.directory, f"result-{rank}").write_text(f"{layer.weight.tolist()}\n")
dist.destroy_process_group()
