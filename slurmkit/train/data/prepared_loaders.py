"""Loaders from Accelerate's `prepare`. Each poses as a DataLoader, and reads a real one a batch ahead."""

from typing import Any

from slurmkit.core.errors import UsageError
from slurmkit.core.patches.patching import require
from slurmkit.core.patches.table import ACCELERATE_LOADER
from slurmkit.train.class_names import is_a


def is_prepared(loader: Any) -> bool:
    return "base_dataloader" in getattr(loader, "__dict__", ())


def base_of(loader: Any) -> Any:
    return loader.base_dataloader if is_prepared(loader) else loader


def is_dispatched(loader: Any) -> bool:
    """Whether rank 0 reads for all, so that the base loader's batches are not this rank's."""
    return is_a(loader, "DataLoaderDispatcher")


def check_prepared(loader: Any) -> None:
    require(ACCELERATE_LOADER, loader=loader)
    if hasattr(loader.base_dataloader, "load_state_dict"):
        raise UsageError(
            "Batches cannot follow a loader that Accelerate has made with use_stateful_dataloader=True",
            "Turn that off. Batches saves the position in the data itself.",
        )
