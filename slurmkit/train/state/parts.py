"""The script's modules, optimizers and schedulers, by the names that messages give them."""

from collections.abc import Mapping
from typing import Any

import torch

from slurmkit.train.class_names import is_a
from slurmkit.train.state.plain_values import is_scheduler


def unwrapped(part: Any) -> Any:
    """Accelerate's wrappers have no state of their own, and its optimizer has none of torch's hooks."""
    if is_a(part, "AcceleratedOptimizer"):
        return part.optimizer
    return part.scheduler if is_a(part, "AcceleratedScheduler") else part


class Parts:
    def __init__(self, module: Any, named: Mapping[str, Any], extra: Mapping[str, Any], engine: Any = None):
        self.modules: dict[str, torch.nn.Module] = {}
        self.optimizers: dict[str, Any] = {}
        self.schedulers: dict[str, Any] = {}
        self.others: list[Any] = []
        self.settings: dict[str, tuple[Any, str]] = {}  # Single attributes that loading resets.
        # DeepSpeed's optimizer holds buffers of its own in place of the parameters.
        self.flattened = hasattr(engine, "zero_optimization_stage")
        given = {"model": module, **named} | {f"extra[{name!r}]": part for name, part in extra.items()}
        if self.flattened:
            given["DeepSpeed's scheduler"] = engine.lr_scheduler
            if hasattr(engine.optimizer, "clip_grad"):
                self.settings["DeepSpeed"] = engine.optimizer, "clip_grad"
        for name, part in given.items():
            self._add(name, unwrapped(part))

    def _add(self, name: str, part: Any) -> None:
        known = (*self.modules.values(), *self.optimizers.values(), *self.schedulers.values(), None)
        if any(part is one for one in known):
            return
        if isinstance(part, torch.nn.Module):
            self.modules[name] = part
        elif hasattr(part, "param_groups"):
            self.optimizers[name] = part
        elif is_scheduler(part):
            self.schedulers[name] = part
        else:
            self.others.append(part)
