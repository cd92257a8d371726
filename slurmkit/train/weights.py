"""How a model and its optimizer get into a checkpoint folder and back, in the framework's own format."""

import sys
from pathlib import Path
from typing import Any, Protocol

import torch

from slurmkit.core.errors import UsageError
from slurmkit.train.peers import Peers


class Weights(Protocol):
    """Both methods are collective. A rank whose write fails raises only after its last collective."""

    kind: str
    module: torch.nn.Module | None  # Whose buffers may differ between ranks.

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path, saved_world_size: int) -> None: ...


def weights_of(model: Any, optimizer: Any, peers: Peers) -> Weights:
    deepspeed = sys.modules.get("deepspeed")
    if deepspeed and isinstance(model, deepspeed.DeepSpeedEngine):
        from slurmkit.train.weights_deepspeed import DeepSpeedWeights

        return DeepSpeedWeights(model, peers)
    if model is not None and not isinstance(model, torch.nn.Module):
        raise UsageError(
            f"Loop's model= is a {type(model).__name__}, and not a torch module or a DeepSpeed engine",
            "Pass one module, and put further models in extra={...}.",
        )
    if model is not None and optimizer is None:
        raise UsageError(
            "Loop has a model but no optimizer, so a resumed run would lose the optimizer's state",
            "Add optimizer=. With DeepSpeed, pass the engine as model=.",
        )
    if model is not None and _is_sharded(model):
        from slurmkit.train.weights_fsdp import FsdpWeights

        return FsdpWeights(model, optimizer, peers)
    from slurmkit.train.weights_torch import TorchWeights

    return TorchWeights(model, optimizer, peers)


def _is_sharded(model: torch.nn.Module) -> bool:
    """FSDP of either generation, or tensor parallelism. A model cannot use what was never imported."""
    fsdp, tensor = sys.modules.get("torch.distributed.fsdp"), sys.modules.get("torch.distributed.tensor")
    if fsdp and any(isinstance(m, fsdp.FSDPModule | fsdp.FullyShardedDataParallel) for m in model.modules()):
        return True
    return tensor is not None and any(isinstance(value, tensor.DTensor) for value in model.parameters())


def write(state: Any, path: Path) -> None:
    """`torch.save`, but a full disk raises an OSError that says so, and not an error about zip offsets."""
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def read(path: Path) -> Any:
    # These files are the run's own, checked against their manifest, and may hold any of its objects.
    return torch.load(path, map_location="cpu", weights_only=False)
