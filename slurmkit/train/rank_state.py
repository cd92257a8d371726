"""What can differ between ranks: random generators, the data's position, buffers and the user's extras."""

import random
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from slurmkit.core.errors import CheckpointError, UsageError, say
from slurmkit.train.weights import read, write


def capture_generators() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state()
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def restore_generators(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        import numpy

        numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])


def seed_cpu_generators(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


class RankState:
    def __init__(
        self, rank: int, data: Any, extra: Mapping[str, Any], module: torch.nn.Module | None
    ) -> None:
        self.rank, self.module = rank, module
        self.parts = {f"extra[{name!r}]": part for name, part in extra.items()}
        if data is not None:
            self.parts["data"] = data
        for name, part in self.parts.items():
            if not isinstance(part, torch.Generator) and not hasattr(part, "load_state_dict"):
                raise UsageError(
                    f"Loop's {name} is a {type(part).__name__}, which has no state_dict and load_state_dict",
                    "Use slurmkit.Batches for data, and give any other object those two methods.",
                )
        self.generators: Mapping[str, Any] | None = None  # As restored.

    def _buffers(self) -> dict[str, torch.Tensor]:
        """Running statistics and the like. Those that are not in the state dict can be computed again."""
        return {
            f"{prefix}.{name}": buffer
            for prefix, module in (self.module.named_modules() if self.module else ())
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set and type(buffer) is torch.Tensor
        }

    def save(self, folder: Path) -> None:
        parts = {
            name: part.get_state() if isinstance(part, torch.Generator) else part.state_dict()
            for name, part in self.parts.items()
        }
        state = {"parts": parts, "buffers": self._buffers(), "generators": capture_generators()}
        write(state, folder / f"rank-{self.rank}.pt")

    def load(self, folder: Path, step: int, saved_world_size: int) -> None:
        state = read(folder / f"rank-{self.rank % saved_world_size}.pt")
        if missing := self.parts.keys() - state["parts"].keys():
            raise CheckpointError(
                f"{folder} has no state for Loop's {', '.join(sorted(missing))}",
                "Pass the same data= and extra= as when the run began, or start a new run.",
            )
        if (unused := state["parts"].keys() - self.parts.keys()) and self.rank == 0:
            say(f"warning: the checkpoint's {', '.join(sorted(unused))} is no longer given to the Loop")
        for name, part in self.parts.items():
            load = part.set_state if isinstance(part, torch.Generator) else part.load_state_dict
            load(state["parts"][name])
        with torch.no_grad():
            for name, buffer in self._buffers().items():
                if name in state["buffers"] and state["buffers"][name].shape == buffer.shape:
                    buffer.copy_(state["buffers"][name])
        if self.rank < saved_world_size:
            restore_generators(state["generators"])
        else:  # A new rank must not repeat an old one's dropout.
            seed = random.Random(f"{step} {self.rank}").getrandbits(63)
            seed_cpu_generators(seed)
            torch.manual_seed(seed)
        self.generators = capture_generators()
