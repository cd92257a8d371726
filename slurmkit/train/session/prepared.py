"""What a Loop makes of the objects that come from Accelerate's `prepare`."""

import sys
from collections.abc import Mapping
from typing import Any

from slurmkit.core.errors import UsageError
from slurmkit.core.patches.patching import require
from slurmkit.core.patches.table import ACCELERATE
from slurmkit.train.class_names import is_a
from slurmkit.train.data.prepared_loaders import is_prepared
from slurmkit.train.session.node_range import require_resizable
from slurmkit.train.state.parts import unwrapped


class Prepared:
    """Leaves objects that Accelerate has not touched as they are."""

    def __init__(self, model: Any, optimizer: Any, data: Any, extra: Mapping[str, Any]) -> None:
        is_model_prepared = hasattr(model, "_is_accelerate_prepared")
        if is_model_prepared and is_a(model, "DeepSpeedEngine"):
            obstacle = "Accelerate and its DeepSpeed engine each keep a gradient accumulation of their own"
            require_resizable(obstacle, "Use Trainer, or make the engine with deepspeed.initialize")
        for name, part in {"data": data, **extra}.items():
            if is_prepared(part):
                raise UsageError(
                    f"Loop's {name} is a loader from Accelerate, which cannot save its position in the data",
                    "Pass data=slurmkit.Batches(loader).",
                )
            if is_a(part, "AcceleratedScheduler") and part.step_with_optimizer and not part.split_batches:
                obstacle = f"Accelerate steps the scheduler {name!r} once for each rank"
                require_resizable(obstacle, "Keep it out of prepare(), and step it after the optimizer")
        self.optimizer = unwrapped(optimizer)
        self.extra = {
            name: unwrapped(part)
            for name, part in extra.items()
            if not is_a(part, "DeepSpeedSchedulerWrapper")  # The engine saves it.
        }
        self._gradients: Any = None
        self._turns_in_step = 0
        if self.optimizer is not optimizer or is_model_prepared:
            self._gradients = sys.modules["accelerate.state"].GradientState()
            require(ACCELERATE, gradients=self._gradients)
        if self.optimizer is not optimizer and optimizer.scaler is not None:
            self.extra["Accelerate's scaler"] = optimizer.scaler

    @property
    def is_adding_up(self) -> bool:
        """Whether `accelerator.accumulate` holds gradients that no optimizer step has used yet."""
        return self._gradients is not None and not self._gradients.sync_gradients

    def turn_ends_step(self) -> bool:
        """Call it after each turn. Gradients are in no checkpoint, so a step lasts until they are used."""
        self._turns_in_step = self._turns_in_step + 1 if self.is_adding_up else 0
        if self._turns_in_step and self._turns_in_step >= self._gradients.num_steps:
            raise UsageError(
                f"{self._turns_in_step} iterations in a row have ended while Accelerate was accumulating "
                "gradients, so there is no moment at which to save",
                "Enter accelerator.accumulate() once in each iteration, with one batch. "
                "loop.steps() repeats a step's number until the optimizer has stepped.",
            )
        return not self._turns_in_step
