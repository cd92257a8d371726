"""An endless DataLoader whose position is one number."""

import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from slurmkit.core.errors import CheckpointError, UsageError, say
from slurmkit.train.peers import rank_and_world_size
from slurmkit.train.rank_state import seed_cpu_generators


class Batches:
    """Batches from a dataset, epoch after epoch, that resume exactly where they were.

    All ranks walk one sequence of samples, each taking its slice of every global batch. So a run that
    resumes with another number of ranks repeats and skips nothing.

    Args:
        dataset: Anything with `__len__` and `__getitem__`.
        batch_size: Samples in each batch on each rank.
        seed: Decides the order, and the random numbers that the dataset draws in workers.
        shuffle: Whether each epoch has a new order.
        drop_last: Whether to skip an epoch's last samples when they do not fill a global batch. Otherwise
            the next epoch's first samples fill it.
        collate_fn: Turns a list of samples into a batch.
        num_workers: Processes that load ahead. Their number does not change the order.
        device: Where to move each batch's tensors.
        group: The data-parallel process group, where that is not all ranks.
        multiprocessing_context: How workers start, such as "spawn".
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batch_size: int,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        device: torch.device | str | int | None = None,
        group: Any = None,
        multiprocessing_context: Any = None,
    ) -> None:
        if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
            raise UsageError(
                f"Batches needs a dataset with a length and indices, not {type(dataset).__name__}"
            )
        rank, world_size = rank_and_world_size(group)
        self._order = Order(len(dataset), batch_size, rank, world_size, seed, shuffle, drop_last)
        self._source = _Source(dataset, collate_fn or default_collate)
        self._workers = {"num_workers": num_workers, "multiprocessing_context": multiprocessing_context}
        self._device = None if device is None else torch.device(device)
        self._position = 0  # Samples handed out on all ranks together, over all epochs.
        self._loaded: Iterator[Any] | None = None

    @property
    def epoch(self) -> int:
        """The epoch in which the next batch begins, from 0."""
        return self._order.align(self._position) // self._order.size

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._loaded is None:
            loader: DataLoader[Any] = DataLoader(
                self._source,
                batch_size=None,
                sampler=self._order.batches(self._position),
                collate_fn=_unchanged,
                pin_memory=self._device is not None and self._device.type == "cuda",
                generator=torch.Generator(),  # Or starting the loader would draw from the global one.
                **self._workers,
            )
            self._loaded = iter(loader)
        try:
            batch = next(self._loaded)
        finally:  # The loader has moved on even if a sample raised, and a script may catch that.
            self._position = self._order.align(self._position) + self._order.global_batch_size
        return batch if self._device is None else _move(batch, self._device)

    def state_dict(self) -> dict[str, Any]:
        return {
            "position": self._position,
            "global_batch_size": self._order.global_batch_size,
            **self._identity(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._identity().items():
            if state[name] != value:
                raise CheckpointError(
                    f"the data's {name} was {state[name]} at the checkpoint, and is now {value}",
                    "Resume with the same data, or start a new run.",
                )
        before, now = state["global_batch_size"], self._order.global_batch_size
        if before != now and self._order.rank == 0:
            say(f"warning: one batch over all ranks had {before} samples and now has {now}; none is lost")
        self._position, self._loaded = state["position"], None

    def _identity(self) -> dict[str, Any]:
        return {"length": self._order.size, "seed": self._order.seed, "shuffle": self._order.shuffle}


@dataclass(frozen=True)
class Order:
    """Which samples one rank gets. A position counts the samples of all ranks and epochs."""

    size: int
    batch_size: int
    rank: int
    world_size: int
    seed: int
    shuffle: bool
    drop_last: bool

    def __post_init__(self) -> None:
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise UsageError(f"Batches' batch_size is {self.batch_size!r}", "Give a whole number from 1 up.")
        if self.size < (self.global_batch_size if self.drop_last else 1):
            raise UsageError(
                f"the dataset has {self.size} samples, too few for a batch of {self.global_batch_size}",
                "Check that the data loaded. For a very small dataset, use drop_last=False.",
            )

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    def align(self, position: int) -> int:
        left = self.size - position % self.size
        return position + left if self.drop_last and left < self.global_batch_size else position

    def batches(self, position: int) -> Iterator[tuple[int, list[int]]]:
        """Without end: a seed for this rank's batch, and its indices."""
        shuffled_epoch, shuffled = -1, torch.empty(0)
        while True:
            position = self.align(position)
            first = position + self.rank * self.batch_size
            indices: list[int] = []
            while len(indices) < self.batch_size:
                epoch, start = divmod(first + len(indices), self.size)
                stop = min(self.size, start + self.batch_size - len(indices))
                if self.shuffle and epoch != shuffled_epoch:
                    generator = torch.Generator().manual_seed(self._derive("epoch", epoch))
                    shuffled_epoch, shuffled = (
                        epoch,
                        torch.randperm(self.size, generator=generator, device="cpu"),
                    )
                indices += shuffled[start:stop].tolist() if self.shuffle else range(start, stop)
            yield self._derive("batch", first), indices
            position += self.global_batch_size

    def _derive(self, purpose: str, number: int) -> int:
        return random.Random(f"{self.seed} {purpose} {number}").getrandbits(63)


class _Source(Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self.collate = dataset, collate

    def __getitem__(self, request: tuple[int, list[int]]) -> Any:
        seed, indices = request
        # A worker runs ahead of the checkpoint, so its draws must depend on the batch alone.
        if get_worker_info():
            seed_cpu_generators(seed)
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return self.collate(fetch_many(indices) if fetch_many else [self.dataset[index] for index in indices])


def _unchanged(batch: Any) -> Any:
    return batch


def _move(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, MutableMapping):
        moved = copy(batch)  # Keeps the type, such as a tokenizer's BatchEncoding.
        moved.update({key: _move(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        items = [_move(item, device) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch.to(device) if hasattr(batch, "to") else batch
