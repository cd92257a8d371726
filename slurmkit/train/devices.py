"""Where a rank's tensors lie."""

from typing import Any

import torch


def gpu_of(module: torch.nn.Module | None, optimizer: Any = None) -> int | None:
    """A script that never calls `set_device` leaves every rank's current GPU at 0."""
    groups = getattr(optimizer, "param_groups", ())
    tensors = module.parameters() if module is not None else (v for group in groups for v in group["params"])
    if (device := next((value.device for value in tensors if value.is_cuda), None)) is not None:
        return int(device.index)
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def storage_of(value: Any) -> torch.UntypedStorage | None:
    """The memory behind a plain tensor, or behind this rank's share of a DTensor."""
    tensor = getattr(value, "_local_tensor", value)
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain else None
