"""Train resumably from your own DataLoader or from a stream, with a scheduler, a loss scaler and an EMA.

slurmkit run --procs-per-node 2 examples/train_own_data.py
slurmkit run --procs-per-node 2 examples/train_own_data.py --stream      # Needs `datasets`.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from byte_model import ByteModel
from text_data import blocks, encode_bytes, read_documents
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, DistributedSampler, StackDataset

import slurmkit


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help='a text file, or JSON Lines with a "text" field')
    parser.add_argument("--stream", action="store_true", help="read the data as a streaming dataset")
    parser.add_argument("--max-steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--batch-size", type=int, default=8, help="samples on each rank in one step")
    parser.add_argument("--seq-len", type=int, default=64, help="bytes in each sample")
    parser.add_argument("--save-every", default="10m", help="a duration, a number of steps, or auto")
    return parser.parse_args()


def make_batches(args: argparse.Namespace, device: torch.device) -> slurmkit.Batches:
    tokens = blocks(read_documents(args.data), encode_bytes, args.seq_len)
    if args.stream:
        import datasets

        # This stands in for datasets.load_dataset(..., streaming=True).
        stream = datasets.Dataset.from_dict({"tokens": tokens}).to_iterable_dataset(num_shards=4)
        stream = stream.shuffle(seed=0, buffer_size=1000).with_format("torch")
        return slurmkit.Batches(stream, batch_size=args.batch_size, device=device)
    dataset = StackDataset(tokens=tokens)
    loader = DataLoader(dataset, args.batch_size, sampler=DistributedSampler(dataset), num_workers=2)
    return slurmkit.Batches(loader, device=device)  # It calls the sampler's set_epoch.


def main() -> None:
    args = parse_args()
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")

    torch.manual_seed(dist.get_rank())  # DDP copies rank 0's weights; dropout stays different.
    model = torch.nn.parallel.DistributedDataParallel(ByteModel(args.seq_len).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.max_steps)
    scaler = torch.amp.GradScaler(device.type)
    ema = AveragedModel(model.module, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    batches = make_batches(args, device)

    extra = {"scheduler": scheduler, "scaler": scaler, "ema": ema}
    with slurmkit.Loop(
        model=model, optimizer=optimizer, data=batches, extra=extra, save_every=args.save_every
    ) as loop:
        for _step in loop.steps(args.max_steps):
            with torch.autocast(device.type, torch.float16, enabled=on_gpu):
                loss = model(next(batches)["tokens"])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scheduler.step()
            ema.update_parameters(model.module)
            loop.log(loss=loss)

    # Reached only when training has finished. A pause leaves the block above by SystemExit.
    if dist.get_rank() == 0:
        torch.save(ema.module.state_dict(), loop.directory / "ema.pt")
        print(f"The averaged model is in {loop.directory / 'ema.pt'}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
