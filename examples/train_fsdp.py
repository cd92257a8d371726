"""Train a small language model with FSDP2, resumably, on any number of GPUs.

slurmkit run --procs-per-node 2 examples/train_fsdp.py --max-steps 200
slurmkit checkpoints --export model
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from byte_model import ByteModel
from text_data import blocks, encode_bytes, read_documents
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import slurmkit


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help='a text file, or JSON Lines with a "text" field')
    parser.add_argument("--max-steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--batch-size", type=int, default=24, help="samples in each step, over all ranks")
    parser.add_argument("--seq-len", type=int, default=64, help="bytes in each sample")
    parser.add_argument("--save-every", default="10m", help="a duration, a number of steps, or auto")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def shard(model: ByteModel, device: torch.device) -> ByteModel:
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(torch.bfloat16 if device.type == "cuda" else None, torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def main() -> None:
    args = parse_args()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    torch.manual_seed(args.seed)
    model = shard(ByteModel(args.seq_len), device)
    torch.manual_seed(args.seed + dist.get_rank())  # The same weights on every rank, but different dropout.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    dataset = blocks(read_documents(args.data), encode_bytes, args.seq_len)
    # Dividing here keeps the global batch size when the run resumes on another number of GPUs.
    batch_size = max(1, args.batch_size // dist.get_world_size())
    batches = slurmkit.Batches(dataset, batch_size=batch_size, seed=args.seed, device=device)

    with slurmkit.Loop(model=model, optimizer=optimizer, data=batches, save_every=args.save_every) as loop:
        for _step in loop.steps(args.max_steps):
            loss = model(next(batches))
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            loop.log(loss=loss)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
