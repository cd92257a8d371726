"""Train a small language model with PyTorch DDP, resumably.

sbatch --nodes=2 sbatch/run_torchrun.sh --max-steps 200
slurmkit run --procs-per-node 2 examples/train_ddp.py      # Without Slurm.
"""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from byte_model import ByteModel
from text_data import blocks, encode_bytes, read_documents

import slurmkit


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help='a text file, or JSON Lines with a "text" field')
    parser.add_argument("--max-steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--batch-size", type=int, default=4, help="samples on each rank in one pass")
    parser.add_argument("--accumulation", type=int, default=2, help="passes in one optimizer step")
    parser.add_argument("--seq-len", type=int, default=64, help="bytes in each sample")
    parser.add_argument("--save-every", default="10m", help="a duration, a number of steps, or auto")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    torch.manual_seed(args.seed + dist.get_rank())  # DDP copies rank 0's weights; dropout stays different.
    model = torch.nn.parallel.DistributedDataParallel(ByteModel(args.seq_len).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=20)
    dataset = blocks(read_documents(args.data), encode_bytes, args.seq_len)
    batches = slurmkit.Batches(
        dataset, batch_size=args.batch_size, seed=args.seed, num_workers=2, device=device
    )
    passes = slurmkit.accumulation(args.accumulation)  # More on fewer nodes, if the job asked for a range.

    with slurmkit.Loop(
        model=model, optimizer=optimizer, data=batches, extra={"warmup": warmup}, save_every=args.save_every
    ) as loop:
        for _step in loop.steps(args.max_steps):
            for passes_left in reversed(range(passes)):
                with model.no_sync() if passes_left else nullcontext():
                    with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                        loss = model(next(batches))
                    (loss / passes).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            warmup.step()
            loop.log(loss=loss)

    # Reached only when training has finished. A pause leaves the block above by SystemExit.
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), loop.directory / "model.pt")
        print(f"The model is in {loop.directory / 'model.pt'}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
