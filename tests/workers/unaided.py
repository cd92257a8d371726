"""Training that knows nothing of slurmkit, and goes wrong in the way that its argument names."""

import datetime
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def ddp(fault=lambda step: None, timeout_s=600):
    dist.init_process_group("gloo")
    group = dist.new_group(timeout=datetime.timedelta(seconds=timeout_s))
    model = torch.nn.Linear(4, 4)
    for step in range(1, 7):
        if dist.get_rank() == 1:
            fault(step)
        loss = model(torch.ones(4)).square().mean().detach()
        dist.all_reduce(loss, group=group)
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.3f}", flush=True)


def engine(**config):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = torch.nn.Linear(4, 4)
    config |= {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}, "steps_per_print": 5}
    config |= {"zero_optimization": {"stage": 1, "reduce_bucket_size": 1e3, "allgather_bucket_size": 1e3}}
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def with_deepspeed():
    """Twenty steps of 0.1 s and 8 samples."""
    model = engine(train_batch_size=8, log_level="info")
    model.load_checkpoint("saved")
    for _ in range(20):
        loss = model(torch.ones(4, 4)).square().mean()
        time.sleep(0.1)
        model.backward(loss)
        model.step()
    model.save_checkpoint("saved")


def with_trainer():
    """Thirty steps of 0.2 s and 4 samples, with evaluations in between."""
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            time.sleep(0.2 if self.training else 0)
            return {"loss": (super().forward(x) - labels).square().mean()}

    data = [{"x": torch.ones(4), "labels": torch.zeros(4)}] * 24
    every = {"logging_steps": 5, "eval_steps": 10, "eval_strategy": "steps", "save_strategy": "no"}
    settings = TrainingArguments(
        "out", max_steps=30, per_device_train_batch_size=4, learning_rate=0.1, **every
    )
    Trainer(Model(4, 4), settings, train_dataset=data, eval_dataset=data).train()


def load_torn():
    torch.save(torch.ones(10), "torn.pt")
    os.truncate("torn.pt", 600)
    torch.load("torn.pt")


def load_offline():
    from transformers import AutoConfig

    AutoConfig.from_pretrained("some-org/some-model")


def join_nobody():
    patience = datetime.timedelta(seconds=2)
    dist.init_process_group("gloo", "tcp://127.0.0.1:29777", patience, world_size=2, rank=1)


{
    "healthy": ddp,
    "bug": lambda: ddp(lambda step: step == 4 and {}["labels"]),
    "kill": lambda: ddp(lambda step: step == 4 and os.kill(os.getpid(), signal.SIGKILL)),
    "segfault": lambda: ddp(lambda step: step == 4 and os.kill(os.getpid(), signal.SIGSEGV)),
    "straggle": lambda: ddp(lambda step: step == 4 and time.sleep(60), timeout_s=3),
    "fill-disk": lambda: ddp(lambda step: step == 4 and Path("/dev/full").write_text("weights")),
    "join-nobody": join_nobody,
    "torn": load_torn,
    "offline": load_offline,
    "batch": lambda: engine(
        train_batch_size=32, train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=2
    ),
    "deepspeed": with_deepspeed,
    "trainer": with_trainer,
}[sys.argv[1]]()
