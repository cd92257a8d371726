"""One small model under each way of training it, with the faults of workers/faults.py and a few for GPUs."""

import argparse
import copy
import ctypes
import hashlib
import json
import os
import threading
import time
from pathlib import Path

from faults import ACTIONS, await_saves, strike

parser = argparse.ArgumentParser()
parser.add_argument("mode")
parser.add_argument("run_dir", type=Path)
parser.add_argument("--fault", action="append", default=[])
parser.add_argument(
    "--any-ranks", action="store_true", help="train so that the number of ranks is immaterial"
)
parser.add_argument("--spin", action="store_true", help="wait for the GPU as CUDA does by default")
parser.add_argument("--best-at", type=int, help="log a score that is lowest at this step, and keep the best")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()
STEPS, SAVE_EVERY = args.steps, 2
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
stepping = threading.Event()


def show_life():
    """With dozens of ranks starting at once, a start can outlast the tests' short hang limit."""
    while not stepping.is_set():
        print("starting")
        stepping.wait(10)


threading.Thread(target=show_life, daemon=True).start()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import slurmkit  # noqa: E402
from slurmkit.core.checkpoints.memory.channel import Channel  # noqa: E402

ON_GPU = os.environ["GPU_TEST_BACKEND"] == "nccl"
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
BF16 = ON_GPU and not args.any_ranks
DROPOUT = 0 if args.any_ranks else 0.1
SAVING = {"save_every": SAVE_EVERY, "keep_best": args.best_at and "min:score"}


class Net(torch.nn.Module):
    """Stands in for a Llama where transformers, which is slow to import, is not needed."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(512, 256)
        self.block = torch.nn.Sequential(
            torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Dropout(DROPOUT), torch.nn.Linear(1024, 256)
        )
        self.head = torch.nn.Linear(256, 512)

    def forward(self, tokens):
        hidden = self.embedding(tokens[:, :-1])
        logits = self.head(hidden + self.block(hidden))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    config = LlamaConfig(
        num_attention_heads=4, attention_dropout=DROPOUT, attn_implementation="eager", **sizes
    )
    return LlamaForCausalLM(config)


def sleep_in_synchronisations():
    """Otherwise each waiting rank spins on a core that the others need."""
    driver, blocking_sync = ctypes.CDLL("libcuda.so.1"), 4
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxSetFlags_v2(0, blocking_sync)


def break_gpu():
    """A kernel fails before a queued collective, so NCCL's watchdog meets the error before Python does."""
    if not ON_GPU:  # A rehearsal can only imitate the watchdog.
        os.write(2, b"watchdog thread terminated with exception: CUDA error: unspecified launch failure\n")
        os.abort()
    source = 'template <typename T> T trap(T x) { if (x == 0) asm volatile("trap;"); return x; }'
    trap_on_zero = torch.cuda.jiterator._create_jit_fn(source)
    one, zero = torch.ones(1, device=DEVICE), torch.zeros(1, device=DEVICE)
    trap_on_zero(one)  # Loading a kernel synchronises.
    torch.cuda._sleep(10**9)
    trap_on_zero(zero)
    dist.all_reduce(one, group=second_group)
    time.sleep(600)


def reduce_alone():
    value = torch.ones(7, device=DEVICE)
    dist.all_reduce(value, group=second_group)
    value.sum().item()


def evaluate_alone():
    """On one line, and for longer than it takes to find a hang."""
    square, end = torch.ones(1024, 1024, device=DEVICE), time.monotonic() + 80
    while time.monotonic() < end:
        (square @ square).sum().item()


def lock_twice():
    lock = threading.Lock()
    with lock, lock:
        pass


ACTIONS["evaluate"] = evaluate_alone
ACTIONS["lock"] = lock_twice
ACTIONS["trap"] = break_gpu
ACTIONS["reduce-alone"] = reduce_alone


def send_and_strike(channel, message, *more, send=Channel.send):
    """The moments `put-STEP` and `fetch-STEP`: a rank hands over a snapshot's file, or asks for a copy."""
    send(channel, message, *more)
    strike(args.fault, f"{message.get('request')}-{message.get('id', '').rpartition('-')[2]}")


Channel.send = send_and_strike


def strike_between_saves(step):
    """No save is in flight when a fault strikes, so the step to resume from is known."""
    stepping.set()
    if any(fault.startswith(f"{step}:") for fault in args.fault):
        await_saves()
    first_node = Path("first-node-of-rank-1")
    if RANK == 1 and not first_node.exists():
        first_node.write_text(os.environ["SLURMD_NODENAME"])
    if any("node=first" in fault for fault in args.fault) and first_node.exists():
        strike([fault.replace("node=first", f"node={first_node.read_text()}") for fault in args.fault], step)
    else:
        strike(args.fault, step)


def score_at(step):
    return torch.tensor(abs(step - args.best_at) + 1.0, device=DEVICE)


def with_trainer(kind):
    import transformers

    class Faults(transformers.TrainerCallback):
        def on_step_begin(self, _arguments, state, _control, **_):
            strike_between_saves(state.global_step + 1)

    zero3 = {"train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": "auto"}}
    options = {
        "ddp": {},
        "unedited": {},
        "fsdp": {"fsdp": True, "fsdp_config": {"version": 2}},
        "zero3": {"deepspeed": zero3 | {"zero_optimization": {"stage": 3}}},
    }[kind]
    arguments = transformers.TrainingArguments(
        run_dir / "trainer",
        max_steps=STEPS,
        per_device_train_batch_size=4,
        bf16=BF16,
        use_cpu=not ON_GPU,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
        **options,
    )
    data = torch.utils.data.StackDataset(input_ids=rows, labels=rows)
    callbacks = [Faults(), *([] if kind == "unedited" else [slurmkit.TrainerCallback(save_every=SAVE_EVERY)])]
    trainer = transformers.Trainer(net, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train()


def with_lightning(strategy):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, tokens):
            strike_between_saves(step := self.global_step + 1)
            if args.best_at:
                self.log("score", score_at(step), sync_dist=True)
                self.log("own_score", score_at(step) + RANK)
            return self.net(tokens)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-3)

    scoring = []
    if args.best_at:
        best = ModelCheckpoint(run_dir / "best", monitor="own_score", save_top_k=2, every_n_train_steps=1)
        scoring = [best, stopping := EarlyStopping("own_score")]
    trainer = lightning.Trainer(
        strategy=strategy,
        devices=1,
        num_nodes=WORLD_SIZE,
        max_steps=STEPS,
        callbacks=[*scoring, slurmkit.LightningCallback(**SAVING)],
        enable_checkpointing=bool(scoring),
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(rows, 4, shuffle=True))
    if scoring:
        result.update(best_score=best.best_model_score.item(), stopping_score=stopping.best_score.item())


def with_accelerate(kind):
    """The config file, which jobs.py writes, chooses the plugin and the precision."""
    import accelerate

    if kind.startswith("zero"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    state = accelerate.PartialState(cpu=not ON_GPU)
    if kind == "fsdp" and not ON_GPU:  # Accelerate shards only on GPUs, though torch can on CPUs too.
        state.distributed_type = accelerate.DistributedType.MULTI_GPU
    accelerator = accelerate.Accelerator(gradient_accumulation_steps=3)
    assert accelerator.distributed_type.startswith(
        {"ddp": "MULTI", "fsdp": "FSDP", "zero2": "DEEPSPEED"}[kind]
    )
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    loader = torch.utils.data.DataLoader(rows, 4, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(net, optimizer, scheduler, loader)
    torch.manual_seed(RANK)
    batches, saving = slurmkit.Batches(loader), {"extra": {"scheduler": scheduler}, "save_every": SAVE_EVERY}
    with slurmkit.Loop(model=model, optimizer=optimizer, data=batches, **saving) as loop:
        for step in loop.steps(STEPS):
            strike_between_saves(step)
            tokens = next(batches)
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()


def wrap(kind):
    """The model, and its optimizer unless DeepSpeed has taken that over."""
    if kind.startswith("zero"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        zero = {"stage": int(kind[-1]), "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6}
        config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": BF16}, "zero_optimization": zero}
        optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
        return deepspeed.initialize(model=net, optimizer=optimizer, config=config | {"gradient_clipping": 0})[
            0
        ], None
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(net.block)
        model = fully_shard(net)
    else:  # Several buckets, whose order DDP changes after its first step.
        model = torch.nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.5)
    return model, torch.optim.AdamW(model.parameters(), 1e-3)


def take_step(model, optimizer, passes):
    for tokens in passes:
        loss = model(tokens)
        if optimizer:
            (loss / len(passes)).backward()
        else:
            model.backward(loss)
            model.step()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()
    return loss


def with_loop(kind):
    global second_group
    dist.init_process_group(os.environ["GPU_TEST_BACKEND"], device_id=DEVICE if ON_GPU else None)
    if any("reduce-alone" in fault or "trap" in fault for fault in args.fault):
        dist.all_reduce(torch.ones(7, device=DEVICE), group=(second_group := dist.new_group()))
    alone = copy.deepcopy(net.to(DEVICE))
    model, optimizer = wrap(kind)
    torch.manual_seed(RANK)
    batches = slurmkit.Batches(rows, batch_size=4, num_workers=1, device=DEVICE)
    same_rows = rows[:4].to(DEVICE)
    accumulation = slurmkit.accumulation()
    with slurmkit.Loop(model=model, optimizer=optimizer, data=batches, **SAVING) as loop:
        loop.state["sum"] = torch.zeros(1, device=DEVICE)
        for step in loop.steps(STEPS):
            strike_between_saves(step)
            passes = [next(batches) for _ in range(accumulation)]
            loss = take_step(model, optimizer, [same_rows] * accumulation if args.any_ranks else passes)
            loop.state["sum"] += loss.detach()
            if args.best_at:
                loop.log(score=score_at(step))
            if RANK == 0:
                print(step, loss.item())
    assert loop.state["sum"].device == DEVICE
    result.update(sum_of_losses=loop.state["sum"].item(), accumulation=accumulation)
    if args.any_ranks:
        optimizer = torch.optim.AdamW(alone.parameters(), 1e-3)
        losses = [take_step(alone, optimizer, [same_rows]).item() for _ in range(STEPS)]
        result.update(loss=loss.item(), loss_of_one_process=losses[-1])


def digest():
    """Of this rank's own share of the weights."""
    total = hashlib.sha256()
    for parameter in net.parameters():
        share = getattr(parameter, "ds_tensor", parameter)
        share = share.to_local() if hasattr(share, "to_local") else share
        total.update(share.detach().float().cpu().numpy().tobytes())
    return total.hexdigest()


run_dir, result = args.run_dir, {}
if ON_GPU and not args.spin:
    sleep_in_synchronisations()
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
framework, _, variant = args.mode.partition("-")
net = (llama() if framework == "trainer" else Net()).train()
rows = torch.randint(512, (61, 32))  # An epoch ends within the run.
globals()[f"with_{framework}"](variant)
result.update(weights=digest(), backend=dist.get_backend())
(run_dir / f"result-{RANK}").write_text(json.dumps(result))
dist.destroy_process_group()
