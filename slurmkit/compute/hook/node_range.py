"""`-N MIN-MAX`: sets the gradient accumulation of DeepSpeed, Trainer and Lightning for this attempt's nodes.

It is set as each reads its settings, so that whatever the script derives from them is right too.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from slurmkit.compute.hook.after_import import after_import
from slurmkit.core.errors import UsageError
from slurmkit.core.patches import table
from slurmkit.core.patches.patching import require
from slurmkit.core.runs.accumulation import (
    Size,
    cannot_resize,
    current_size,
    set_in_frameworks,
    told_to_script,
)

Original = Callable[..., Any]
_handed_on: list[int] = []  # Trainer's or Lightning's number, which reaches DeepSpeed as a plain one.


class _Scaled(int):
    """A number that must not be scaled again when a script copies its settings."""

    def __deepcopy__(self, _memo: object) -> "_Scaled":
        return self

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def refuse_step_without_loop() -> None:
    if "slurmkit.train" not in sys.modules:  # Lightning's tuner takes steps before the callback begins.
        raise cannot_resize("the script has no Loop or callback", "Add a slurmkit.Loop or --resumable")


def install() -> None:
    size = current_size()
    assert size

    def wrap(module_name: str, owner: str, method: str, patch: table.Patch, wrapper: Original) -> None:
        def on_import(module: Any) -> None:
            require(patch, module=module)
            original = getattr(kind := getattr(module, owner), method)

            @functools.wraps(original)
            def for_this_size(*arguments: Any, **options: Any) -> Any:
                return wrapper(size, original, *arguments, **options)

            setattr(kind, method, for_this_size)

        after_import(module_name, on_import)

    config = "deepspeed.runtime.config", "DeepSpeedConfig", "_configure_train_batch_size"
    wrap(*config, table.DEEPSPEED_BATCH, _deepspeed)
    wrap("transformers.training_args", "TrainingArguments", "__post_init__", table.TRAINER_BATCH, _trainer)
    config = "transformers.integrations.deepspeed", "HfTrainerDeepSpeedConfig", "trainer_config_process"
    wrap(*config, table.TRAINER_DEEPSPEED_BATCH, _trainers_deepspeed)
    wrap("accelerate.accelerator", "Accelerator", "prepare_data_loader", table.ACCELERATE_BATCH, _accelerate)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        wrap(f"{package}.trainer.trainer", "Trainer", "__init__", table.LIGHTNING_BATCH, _lightning)


def _is_scaled(passes: int) -> bool:
    return isinstance(passes, _Scaled) or passes in told_to_script


def _for_framework(size: Size, passes: int) -> _Scaled:
    given = _Scaled(passes if _is_scaled(passes) else size.accumulation(passes))
    set_in_frameworks.append(given)
    _handed_on[:] = [given]
    return given


def _deepspeed(size: Size, original: Original, config: Any) -> None:
    total, micro = config.train_batch_size, config.train_micro_batch_size_per_gpu
    passes = config.gradient_accumulation_steps or 1
    # zero.Init reads the config before the ranks have met, and does not use the batch sizes.
    if config.world_size == int(os.environ.get("WORLD_SIZE", 1)):
        if total:
            ranks = size.scaled(config.world_size)
            micro = config.train_micro_batch_size_per_gpu = micro or max(1, total // (passes * ranks))
            if total % (micro * ranks):
                raise UsageError(
                    f"DeepSpeed's train_batch_size {total} is no multiple of {micro} samples on each of the "
                    f"{ranks} ranks of {size.sizing.written_for} nodes",
                    "Change it, or leave it out and DeepSpeed works it out.",
                )
            passes = size.accumulation(total // (micro * ranks))
        elif not _is_scaled(passes) and passes not in _handed_on:
            passes = size.accumulation(passes)
        config.gradient_accumulation_steps = int(passes)
        set_in_frameworks.append(int(passes))
    original(config)


def _trainer(size: Size, original: Original, args: Any) -> None:
    args.gradient_accumulation_steps = _for_framework(size, args.gradient_accumulation_steps)
    original(args)


def _trainers_deepspeed(size: Size, original: Original, own: Any, args: Any, *rest: Any, **more: Any) -> Any:
    """Trainer insists that a number in DeepSpeed's config equals its own."""
    passes = args.gradient_accumulation_steps
    if own.config.get("gradient_accumulation_steps", "auto") == size.as_written(passes):
        own.config["gradient_accumulation_steps"] = passes
    return original(own, args, *rest, **more)


def _accelerate(_size: Size, original: Original, accelerator: Any, *arguments: Any, **options: Any) -> Any:
    """On one rank, the prepared loader no longer shows this setting."""
    if accelerator.split_batches:
        raise cannot_resize("Accelerate's split_batches makes the batch size a global one", "Turn that off")
    return original(accelerator, *arguments, **options)


def _lightning(size: Size, original: Original, trainer: Any, /, *arguments: Any, **options: Any) -> None:
    written = options.get("accumulate_grad_batches", 1)
    options |= {"accumulate_grad_batches": _for_framework(size, written), "num_nodes": size.nodes}
    for name in ("limit_train_batches", "val_check_interval"):  # These count one rank's batches.
        if type(options.get(name)) is int and options[name] > 0:
            options[name] = max(1, size.scaled(options[name]))
    original(trainer, *arguments, **options)
