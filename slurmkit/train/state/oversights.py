"""Warns, after the first step, of state that a script needs and has not given to its Loop."""

import contextlib
import functools
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from slurmkit.train.data.loader_position import tell
from slurmkit.train.state.inner_optimizers import inner_optimizers
from slurmkit.train.state.module_attributes import named_parameters
from slurmkit.train.state.parts import Parts


class Oversights:
    def __init__(self, parts: Parts, engine: Any, patches: contextlib.ExitStack) -> None:
        self._parts, self._engine, self._tell = parts, engine, functools.cache(tell)
        self._hook = patches.enter_context(contextlib.ExitStack())
        self._stepped: list[Any] | None = None
        self._idle_calls_before = 0
        self.leaves_gradients = False

    def watch(self) -> None:
        """Look at the next step."""
        self._hook.close()
        self._stepped = stepped = []
        self._idle_calls_before = self._idle_calls() if self._parts.flattened else 0
        self._hook.enter_context(register_optimizer_step_post_hook(lambda one, *_: stepped.append(one)))

    def end_step(self) -> None:
        if self._stepped is not None:
            self._hook.close()
            stepped, self._stepped = self._stepped, None
            self._warn(stepped)

    def _warn(self, stepped: list[Any]) -> None:
        if self._adds_up_on(stepped):
            self.leaves_gradients = True
            self._tell(
                "warning: this step has left gradients that no optimizer has applied. A checkpoint holds no "
                "gradients, so accumulate within one iteration of loop.steps(), or use loop.epochs()"
            )
        # An object of an unknown kind may hold either.
        opaque = [
            one for one in self._parts.others if not isinstance(one, torch.amp.GradScaler | torch.Generator)
        ]
        if opaque or self._parts.flattened:
            return
        for optimizer in filter(self._is_unknown, stepped):
            self._tell(
                f"warning: the model is trained by an optimizer that the Loop was not given "
                f"({type(optimizer).__name__}), whose state a resume would lose. Create it before the Loop, "
                "and put it in extra="
            )
        if not self._parts.schedulers and any(hasattr(one.step, "_wrapped_by_lr_sched") for one in stepped):
            self._tell(
                "warning: the optimizer has a scheduler that the Loop was not given, so a resume would "
                "start its schedule over. Add extra={'scheduler': scheduler}"
            )

    def _adds_up_on(self, stepped: list[Any]) -> bool:
        if self._parts.flattened:
            # Accelerate calls the engine's step() only for an update, so micro_steps counts no passes there.
            counts_passes = self._idle_calls() > self._idle_calls_before
            return counts_passes and self._engine.micro_steps % self._engine.gradient_accumulation_steps() > 0
        optimizers = self._parts.optimizers.values()
        if stepped or not all(isinstance(one, torch.optim.Optimizer) for one in optimizers):
            return False
        values = (value for one in optimizers for group in one.param_groups for value in group["params"])
        gradients = [value.grad for value in values if type(value.grad) is torch.Tensor]
        # A scaler skips the step if one is not finite.
        return bool(gradients) and all(gradient.sum().isfinite() for gradient in gradients)

    def _idle_calls(self) -> int:
        """Goes up with each call of the engine's step() that updates nothing."""
        return int(self._engine.micro_steps - self._engine.global_steps)

    def _is_unknown(self, optimizer: Any) -> bool:
        given = self._parts.optimizers.values()
        if any(optimizer is known for one in given for known in (one, *inner_optimizers(one).values())):
            return False
        return any(value in optimizer.state for _, value in named_parameters(self._parts.modules))
