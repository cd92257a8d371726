"""Trainings whose batch settings are written for two ranks: `ranged.py SHAPE RESULTS [FAULT...]`.

Each notes the samples of every step in the folder RESULTS, and leaves its weights there.
"""

import os
import sys
from pathlib import Path

import torch
from faults import strike

sys.path.append(str(Path(__file__).parents[1]))
from support import tiny

import slurmkit

shape, results, *faults = sys.argv[1:]
STEPS, BATCH, PASSES, RANK = 7, 2, 2, os.environ["RANK"]
data = torch.utils.data.Subset(tiny.Tokens(), range(40))
torch.manual_seed(0)
net, step = tiny.Net(dropout=0), 0
Path(results).mkdir(exist_ok=True)


def begin(number):
    global step
    step = number
    strike(faults, step)


def note(_module, _, inputs):
    with Path(results, f"samples-{RANK}").open("a") as file:
        print(step, *inputs["input_ids"][:, 0].tolist(), file=file)


def with_ddp():
    torch.distributed.init_process_group("gloo")
    model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.SGD(net.parameters(), 0.5)
    batches, passes = slurmkit.Batches(data, batch_size=BATCH), slurmkit.accumulation(PASSES)
    with slurmkit.Loop(model=model, optimizer=optimizer, data=batches) as loop:
        for number in loop.steps(STEPS):
            begin(number)
            for _ in range(passes):
                (model(**next(batches))["loss"] / passes).backward()
            optimizer.step()
            optimizer.zero_grad()


def with_deepspeed(**sizes):
    import deepspeed

    config = tiny.deepspeed_config(2) | {"train_micro_batch_size_per_gpu": BATCH} | sizes
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    engine, *_ = deepspeed.initialize(
        model=net, optimizer=optimizer, config=config | {"zero_allow_untested_optimizer": True}
    )
    batches = slurmkit.Batches(data, batch_size=BATCH)
    with slurmkit.Loop(model=engine, data=batches) as loop:
        for number in loop.steps(STEPS):
            begin(number)
            for _ in range(engine.gradient_accumulation_steps()):
                engine.backward(engine(**next(batches))["loss"])
                engine.step()


def with_trainer(**more):
    import transformers

    class Begin(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            begin(state.global_step + 1)

    sizes = {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": PASSES, "max_steps": STEPS}
    args = transformers.TrainingArguments(
        "output", use_cpu=not more, save_strategy="no", optim="sgd", learning_rate=0.5, **sizes, **more
    )
    transformers.Trainer(net, args, train_dataset=data, callbacks=[Begin()]).train()


def with_trainer_and_deepspeed():
    tiny.share_data_without_gpus()
    sizes = {"gradient_accumulation_steps": PASSES, "train_batch_size": 2 * BATCH * PASSES}
    with_trainer(deepspeed=tiny.deepspeed_config(2) | sizes | {"zero_allow_untested_optimizer": True})


def with_accelerate(zero=None, split_batches=False):
    import accelerate

    tiny.share_data_without_gpus()
    config = zero and tiny.deepspeed_config(zero) | {"gradient_accumulation_steps": "auto"}
    accelerator = accelerate.Accelerator(
        cpu=not zero,
        gradient_accumulation_steps=slurmkit.accumulation(PASSES),
        deepspeed_plugin=zero and accelerate.DeepSpeedPlugin(hf_ds_config=config),
        dataloader_config=accelerate.DataLoaderConfiguration(split_batches=split_batches),
    )
    loader = torch.utils.data.DataLoader(data, BATCH)
    model, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.5), loader)
    with slurmkit.Loop(model=model, optimizer=optimizer, data=(batches := slurmkit.Batches(loader))) as loop:
        for number in loop.steps(STEPS):
            begin(number)
            batch = next(batches)
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            begin(self.global_step + 1)
            return self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    sizes = {"num_nodes": 2, "devices": 1, "accumulate_grad_batches": PASSES, "max_steps": STEPS}
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", **sizes, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(data, BATCH, shuffle=True))


net.register_forward_pre_hook(note, with_kwargs=True)
{
    "ddp": with_ddp,
    "deepspeed": lambda: with_deepspeed(gradient_accumulation_steps=PASSES),
    "deepspeed-total": lambda: with_deepspeed(train_batch_size=2 * BATCH * PASSES),
    "trainer": with_trainer,
    "trainer-deepspeed": with_trainer_and_deepspeed,
    "accelerate": with_accelerate,
    "accelerate-deepspeed": lambda: with_accelerate(zero=2),
    "accelerate-split": lambda: with_accelerate(split_batches=True),
    "lightning": with_lightning,
}[shape]()
if RANK == "0":
    torch.save(tiny.weights_of(net), Path(results, "weights.pt"))
torch.distributed.is_initialized() and torch.distributed.destroy_process_group()
