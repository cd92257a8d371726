"""How a model and its optimizer get into a checkpoint folder and back, in the framework's own format."""

import contextlib
import glob
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from slurmkit.train.checkpoint.snapshot import Snapshot
from slurmkit.train.devices import storage_of

Getters = Mapping[str, Callable[[], Any]]  # Each returns a state, under the name that messages give it.


@contextlib.contextmanager
def without_wildcards(folder: Path) -> Iterator[str]:
    """Another name for the folder where one is needed: DeepSpeed takes its path for a glob pattern."""
    if glob.escape(str(folder)) == str(folder):
        yield str(folder)
        return
    with tempfile.TemporaryDirectory(prefix="slurmkit-") as plain:
        (link := Path(plain, "checkpoint")).symlink_to(folder.absolute())
        yield str(link)


class Weights(Protocol):
    """`save` and `load` are collective. A rank whose write fails raises only after its last collective."""

    kind: str
    module: torch.nn.Module | None  # Whose buffers may differ between ranks.
    optimizer: Any  # The one whose `step` changes the saved state.

    def size_bytes(self) -> int:
        """About how much this rank adds to a snapshot. Not collective."""

    def getters(self) -> Getters:
        """For a rehearsal of `save`. A getter may be collective."""

    def save(self, snapshot: Snapshot) -> None: ...

    def load(self, folder: Path, saved_world_size: int) -> None: ...


@contextlib.contextmanager
def thawed(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """For loading that takes a parameter which was once trained to be trained still."""
    frozen = [value for value in parameters if not value.requires_grad]
    for value in frozen:
        value.requires_grad_(True)
    try:
        yield
    finally:
        for value in frozen:
            value.requires_grad_(False)


def bytes_held(module: torch.nn.Module | None, optimizer: Any) -> int:
    """The size of the module's and the optimizer's tensors, with shared memory counted once."""
    tensors: list[Any] = [*module.parameters(), *module.buffers()] if module else []
    for parameter, state in getattr(optimizer, "state", {}).items():
        tensors += [parameter, *state.values()]
    storages = (storage for storage in map(storage_of, tensors) if storage is not None)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def read(path: Path) -> Any:
    # These files are the run's own, checked against their manifest, and may hold any of its objects.
    return torch.load(path, map_location="cpu", weights_only=False)


def mapped(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=False, mmap=True)


def read_for_copying(path: Path) -> Any:
    """Like `read`, but what was on a GPU stays in the page cache, for a caller that copies it back."""
    if not torch.cuda.is_available():
        return read(path)

    def locate(storage: Any, location: str) -> Any:
        # What stays on the CPU must not depend on a file that will be pruned.
        return storage if location.startswith("cuda") else storage.clone()

    return torch.load(path, map_location=locate, mmap=True, weights_only=False)
