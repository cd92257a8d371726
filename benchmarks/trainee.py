"""The script that cpu.py and goodput.py run: DDP with sleeping steps, with a Loop or by hand.

By hand it does what an expert would: atomic periodic saves, and an agreed save on TERM or a flag file.
Both ways note each step's end in ./steps, and meet each fault of --faults once.
"""

import argparse
import datetime
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("mode", choices=["loop", "by-hand"])
parser.add_argument("--steps", type=int, default=1)
parser.add_argument("--step-s", type=float, default=0)
parser.add_argument("--save-every", type=int, default=10**9)
parser.add_argument("--state-mb", type=int, default=1)
parser.add_argument("--timeout-s", type=int, default=600)
parser.add_argument("--faults", nargs="*", default=[], help="STEP:kill or STEP:hang, on rank 1")
parser.add_argument("--local_rank")
args = parser.parse_args()

rank, restarts = int(os.environ["RANK"]), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
# torchrun's store outlives its restarts, so each needs a prefix, or ranks read their dead peers' addresses.
store, _, world_size = next(dist.rendezvous("env://"))
timeout = datetime.timedelta(seconds=args.timeout_s)
dist.init_process_group(
    "gloo", store=dist.PrefixStore(restarts, store), rank=rank, world_size=world_size, timeout=timeout
)
network = torch.nn.Linear(8, 8)
network.bulk = torch.nn.Parameter(torch.ones(args.state_mb * 250_000), requires_grad=False)
model = torch.nn.parallel.DistributedDataParallel(network, init_sync=False)
optimizer = torch.optim.AdamW([network.weight, network.bias])


def note(line):
    with Path("steps").open("a") as file:
        file.write(f"{line} {time.time()}\n")


def take(step):
    for action in ("kill", "hang"):
        if rank == 1 and f"{step}:{action}" in args.faults and not Path(f"met-{step}").exists():
            Path(f"met-{step}").touch()
            note(action)
            os.kill(os.getpid(), signal.SIGKILL) if action == "kill" else time.sleep(1e6)
    time.sleep(args.step_s)
    model(torch.rand(8)).sum().backward()
    optimizer.step()
    if rank == 0:
        note(step)


def with_loop():
    import slurmkit

    with slurmkit.Loop(model=model, optimizer=optimizer, save_every=args.save_every, keep=2) as loop:
        for step in loop.steps(args.steps):
            take(step)


def by_hand():
    signal.signal(signal.SIGTERM, lambda *_: Path("save-now").touch())
    first = 1
    if Path("state.pt").exists():
        state = torch.load("state.pt")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"] + 1
    Path("save-now").unlink(missing_ok=True)
    for step in range(first, args.steps + 1):
        take(step)
        dist.all_reduce(stop := torch.tensor(int(Path("save-now").exists())))
        if rank == 0 and (stop or step % args.save_every == 0 or step == args.steps):
            with Path("draft.pt").open("wb") as file:
                torch.save(
                    {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, file
                )
                os.fsync(file.fileno())
            Path("draft.pt").replace("state.pt")
        if stop:
            dist.barrier()
            sys.exit()
    Path("finished").touch()


with_loop() if args.mode == "loop" else by_hand()
dist.destroy_process_group()
