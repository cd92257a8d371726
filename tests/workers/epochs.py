"""Epochs over the loader that DeepSpeed makes. The arguments are the batches at which a rank is killed."""

import os
import signal
import sys
from pathlib import Path

import deepspeed
import torch

import slurmkit

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes a minute to compile.
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
engine, _, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    training_data=torch.utils.data.TensorDataset(torch.randn(19, 4)),
    config={"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3},
)
with slurmkit.Loop(model=engine, data=slurmkit.Batches(loader), save_every=1) as loop:
    for epoch, batches in loop.epochs(3):
        for index, (inputs,) in batches:
            number = str(epoch * len(loader) + index)
            if engine.global_rank == 0 and number in sys.argv[1:] and not Path(f"killed-{number}").exists():
                Path(f"killed-{number}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            engine.backward(engine(inputs).square().mean())
            engine.step()
weights = [parameter.tolist() for parameter in model.parameters()]
(loop.directory / f"result-{engine.global_rank}").write_text(str(weights))
