"""Fine-tune a causal language model with Hugging Face's Trainer, resumably. TRL's trainers work alike.

    slurmkit prefetch Qwen/Qwen3-0.6B
    slurmkit run examples/finetune_trainer.py --model Qwen/Qwen3-0.6B --data my_text.jsonl --zero 2

With no arguments it trains a small model from scratch, which needs no download.
"""

import argparse
from pathlib import Path

import torch
from text_data import blocks, encode_bytes, read_documents
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    Trainer,
    TrainingArguments,
    set_seed,
)

import slurmkit


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a Hugging Face model's name or folder")
    parser.add_argument("--data", type=Path, help='a text file, or JSON Lines with a "text" field')
    parser.add_argument("--max-steps", type=int, default=100, help="optimizer steps")
    parser.add_argument("--seq-len", type=int, default=128, help="tokens in each sample")
    parser.add_argument("--zero", type=int, choices=range(4), help="use DeepSpeed with this ZeRO stage")
    parser.add_argument("--save-every", default="10m", help="a duration, a number of steps, or auto")
    return parser.parse_args()


def deepspeed_config(stage: int) -> dict:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Saves a minute of compiling on a CPU.
    from_trainer = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    zero = {"stage": stage, "reduce_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": True}
    return {**dict.fromkeys(from_trainer, "auto"), "bf16": {"enabled": "auto"}, "zero_optimization": zero}


def load_model(name: str | None):
    if name:
        return AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(
            name
        )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    return AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, attention_dropout=0.1, **sizes)), None


def main() -> None:
    args = parse_args()
    resumable = slurmkit.TrainerCallback(save_every=args.save_every)
    on_gpu, with_deepspeed = torch.cuda.is_available(), args.zero is not None
    training = TrainingArguments(
        output_dir=resumable.directory / "model",
        max_steps=args.max_steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        warmup_steps=10,
        bf16=on_gpu,
        use_cpu=not on_gpu and not with_deepspeed,
        deepspeed=deepspeed_config(args.zero) if with_deepspeed else None,
        save_strategy="no",  # The callback keeps the checkpoints.
        logging_steps=10,
        disable_tqdm=True,
    )

    set_seed(training.seed)
    model, tokenizer = load_model(args.model)
    encode = (lambda text: [*tokenizer.encode(text), tokenizer.eos_token_id]) if tokenizer else encode_bytes
    tokens = blocks(read_documents(args.data), encode, args.seq_len)
    dataset = torch.utils.data.StackDataset(input_ids=tokens, labels=tokens)

    trainer = Trainer(
        model, training, train_dataset=dataset, processing_class=tokenizer, callbacks=[resumable]
    )
    trainer.train()

    # Reached only when training has finished. A pause leaves train() by SystemExit.
    trainer.save_model()
    trainer.accelerator.print(f"The model is in {training.output_dir}")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
