"""Lets an optimizer's state leave the GPU beside the next forward and backward pass.

Only the optimizer's step changes that state, so only the step has to wait for the copy. The model's own
parameters get no such trust: scripts clip, swap and renormalise them at any time.
"""

import threading
import time
from typing import Any

import torch

from slurmkit.core.errors import SlurmkitError
from slurmkit.train.devices import storage_of


class Disturbed(SlurmkitError):
    """Something besides the optimizer changed its state while that was being copied."""


class Overlap:
    def __init__(self, optimizer: Any = None, module: torch.nn.Module | None = None) -> None:
        # A step that is replayed from a CUDA graph runs no hooks.
        hooked = isinstance(optimizer, torch.optim.Optimizer) and not optimizer.defaults.get("capturable")
        self._optimizer: Any = optimizer if hooked else None
        self._module = module
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._hook: Any = None
        self._disturbed = False
        self.waited_s = 0.0  # By the optimizer, for the last copy.
        self._released = threading.Event()

    def resting(self) -> dict[int, torch.Tensor]:
        """By address: the moments, and master weights that are not the model's own."""
        if self._optimizer is None:
            return {}
        live = {_address(value) for value in self._module.parameters()} if self._module else None
        state = self._optimizer.state
        tensors = [value for values in state.values() for value in values.values()]
        tensors += [] if live is None else list(state)
        by_address = {_address(value): value for value in tensors if isinstance(value, torch.Tensor)}
        return {address: value for address, value in by_address.items() if address not in (live or ())}

    def hold_next_step(self, tensors: list[torch.Tensor]) -> None:
        """Keep the optimizer from stepping until `release`."""
        self._versions = [(value, value._version) for value in tensors]
        self._released.clear()
        self.waited_s = 0
        self._hook = self._hook or self._optimizer.register_step_pre_hook(torch.compiler.disable(self._wait))

    def _wait(self, *_: object) -> None:
        if not self._released.is_set():
            began = time.monotonic()
            self._released.wait()
            self.waited_s = time.monotonic() - began

    def release(self) -> None:
        self._disturbed = any(value._version != version for value, version in self._versions)
        self._versions = []
        self._released.set()

    def check_undisturbed(self) -> None:
        """After one failure, nothing overlaps any more."""
        if self._disturbed:
            self._optimizer, self._disturbed = None, False
            raise Disturbed("the script changed the optimizer's state while it was being copied")

    def close(self) -> None:
        if self._hook:
            self._hook.remove()


def _address(tensor: torch.Tensor) -> int:
    storage = storage_of(tensor)
    return 0 if storage is None else storage.data_ptr()
