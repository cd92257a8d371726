"""Batches from the user's own loader, epoch after epoch."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from slurmkit.core.errors import UsageError
from slurmkit.train.class_names import is_a
from slurmkit.train.data.loader_position import LoaderPosition, batch_size_of, sampler_of, splits_batches
from slurmkit.train.data.prepared_loaders import check_prepared
from slurmkit.train.peers import rank_and_world_size


def as_loader(source: Any) -> DataLoader[Any] | None:
    """DeepSpeed's loader is no DataLoader: for each epoch it makes one like this."""
    if not is_a(source, "DeepSpeedDataLoader"):
        return source if isinstance(source, DataLoader) else None
    if source.curriculum_learning_enabled:
        raise UsageError(
            "Batches cannot follow a DeepSpeed loader with curriculum learning",
            "The engine saves that sampler's place itself: leave out data=, and use loop.steps().",
        )
    return DataLoader(
        source.dataset,
        batch_size=source.batch_size,
        sampler=source.data_sampler,
        collate_fn=source.collate_fn,
        num_workers=source.num_local_io_workers,
        pin_memory=source.pin_memory,
        drop_last=source.dataloader_drop_last,
    )


class LoaderBatches:
    of = "DataLoader"

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.position = loader, LoaderPosition()
        self.global_batch_size = (loader.batch_size or 1) * rank_and_world_size()[1]
        self._epoch, self._length, self._ended = -1, -1, False
        self._batches: Iterator[Any] = iter(())

    @property
    def epoch(self) -> int:
        return max(0, self._epoch + (self._ended or self.position.taken == self._length))

    def _set_epoch(self, epoch: int) -> None:
        self._epoch, loader = epoch, self.loader
        inner = getattr(loader.batch_sampler, "sampler", None)
        for part in (loader.dataset, loader.sampler, loader.batch_sampler, inner):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(epoch)

    def __next__(self) -> Any:
        if (batch := next(self._batches, self)) is not self:
            return batch
        self._set_epoch(self._epoch + 1)
        self.position.begin(self.loader)
        self._batches, self._ended = self.position.follow(iter(self.loader)), False
        self._length = -1 if isinstance(self.loader.dataset, IterableDataset) else len(self.loader)
        if (batch := next(self._batches, self)) is self:
            raise UsageError(
                f"the DataLoader gave no batch in epoch {self._epoch}", "Check that the data loaded."
            )
        return batch

    def next_in_epoch(self) -> Any:
        """Raises StopIteration where a loader with no length turns out to be at its end."""
        return next(self._batches) if self.epoch == self._epoch else next(self)

    def end_epoch(self) -> None:
        self._batches, self._ended = iter(()), True

    def state_dict(self) -> dict[str, Any]:
        position = self.position.state_dict() if self._epoch >= 0 else None
        return {"epoch": self._epoch, "place": position, "ended": self._ended}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if position := state["place"]:
            self._set_epoch(state["epoch"])
            self._batches = self.position.resume(self.loader, position, self.loader.__iter__)
            self._ended = False
            if not isinstance(self.loader.dataset, IterableDataset):
                self._length = self.position.taken + self.position.batches_left(self.loader, position)
            if state.get("ended"):
                self.end_epoch()


class PreparedBatches(LoaderBatches):
    """From a loader that Accelerate has prepared."""

    loader: Any

    def __init__(self, loader: Any) -> None:
        check_prepared(loader)
        super().__init__(loader)
        ranks = 1 if splits_batches(loader) else rank_and_world_size()[1]
        self.global_batch_size = (batch_size_of(loader) or 1) * ranks

    def _set_epoch(self, epoch: int) -> None:
        super()._set_epoch(epoch)
        self.loader.set_epoch(epoch)  # Or it would set its own count on the sampler.

    def leave_epoch(self) -> None:
        """Until the loader ends, `gather_for_metrics` takes everything for its last batch, and cuts it."""
        self.loader.end()

    def state_dict(self) -> dict[str, Any]:
        # A seedable sampler takes torch's seed, which differs at each start unless the script sets it.
        return super().state_dict() | {"seed": getattr(sampler_of(self.loader), "initial_seed", None)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("seed") is not None and hasattr(sampler := sampler_of(self.loader), "initial_seed"):
            sampler.initial_seed = state["seed"]
        super().load_state_dict(state)
