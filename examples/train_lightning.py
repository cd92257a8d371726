"""Train a small language model with Lightning, resumably.

slurmkit run --procs-per-node 2 examples/train_lightning.py --max-steps 200
slurmkit checkpoints --export model
"""

import argparse
import os
from pathlib import Path

import lightning
import torch
from byte_model import ByteModel
from text_data import blocks, encode_bytes, read_documents
from torch.utils.data import DataLoader

import slurmkit


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help='a text file, or JSON Lines with a "text" field')
    parser.add_argument("--max-steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--batch-size", type=int, default=8, help="samples on each rank in one step")
    parser.add_argument("--seq-len", type=int, default=64, help="bytes in each sample")
    parser.add_argument("--save-every", default="10m", help="a duration, a number of steps, or auto")
    return parser.parse_args()


class LanguageModel(lightning.LightningModule):
    def __init__(self, seq_len: int) -> None:
        super().__init__()
        self.model = ByteModel(seq_len)

    def training_step(self, block: torch.Tensor) -> torch.Tensor:
        return self.model(block)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=20)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warmup, "interval": "step"}}


def main() -> None:
    args = parse_args()
    lightning.seed_everything(0, verbose=False)
    dataset = blocks(read_documents(args.data), encode_bytes, args.seq_len)
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),  # Lightning wants to be told what was launched.
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_steps=args.max_steps,
        gradient_clip_val=1.0,
        callbacks=[slurmkit.LightningCallback(save_every=args.save_every)],
        enable_checkpointing=False,  # The callback keeps the checkpoints, and prints the progress.
        enable_progress_bar=False,
        logger=False,
    )
    trainer.fit(
        LanguageModel(args.seq_len), DataLoader(dataset, args.batch_size, shuffle=True, num_workers=2)
    )


if __name__ == "__main__":
    main()
