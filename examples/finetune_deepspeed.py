"""Fine-tune a causal language model with DeepSpeed, resumably.

    slurmkit prefetch Qwen/Qwen3-0.6B
    sbatch sbatch/run_deepspeed.sh --model Qwen/Qwen3-0.6B --data my_text.jsonl --max-steps 1000

With no arguments it trains a small model from scratch, which needs no download.
"""

import argparse
import json
from pathlib import Path

import deepspeed
import torch
from text_data import blocks, encode_bytes, read_documents
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, set_seed

import slurmkit


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a Hugging Face model's name or folder")
    parser.add_argument("--data", type=Path, help='a text file, or JSON Lines with a "text" field')
    parser.add_argument("--max-steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--seq-len", type=int, default=128, help="tokens in each sample")
    parser.add_argument("--save-every", default="10m", help="a duration, a number of steps, or auto")
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("ds_config.json"))
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def load_model(name: str | None):
    if name:
        return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, attention_dropout=0.1, **sizes)), None


def main() -> None:
    args = parse_args()
    config = json.loads(args.config.read_bytes())
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        config["bf16"] = {"enabled": False}
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a minute of compiling.

    set_seed(args.seed)
    model, tokenizer = load_model(args.model)
    encode = (lambda text: [*tokenizer.encode(text), tokenizer.eos_token_id]) if tokenizer else encode_bytes
    dataset = blocks(read_documents(args.data), encode, args.seq_len)

    model = model.train() if on_gpu else model.float().train()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    set_seed(args.seed + engine.global_rank)  # The same weights on every rank, but different dropout.
    batch_size = engine.train_micro_batch_size_per_gpu()
    batches = slurmkit.Batches(
        dataset, batch_size=batch_size, seed=args.seed, num_workers=2, device=engine.device
    )

    with slurmkit.Loop(model=engine, data=batches, save_every=args.save_every, keep=3) as loop:
        for _step in loop.steps(args.max_steps):
            for _ in range(engine.gradient_accumulation_steps()):
                tokens = next(batches)
                loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
                engine.backward(loss)
                engine.step()
            loop.log(loss=loss)

    # Reached only when training has finished. A pause leaves the block above by SystemExit.
    export(engine, tokenizer, loop.directory / "model")


def export(engine: deepspeed.DeepSpeedEngine, tokenizer, folder: Path) -> None:
    """Write a folder that `from_pretrained` loads. ZeRO-3 needs every rank to gather the weights."""
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        if engine.global_rank == 0:
            engine.module.save_pretrained(folder)
            if tokenizer:
                tokenizer.save_pretrained(folder)
            print(f"The model is in {folder}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
