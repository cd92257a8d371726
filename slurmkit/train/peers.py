"""The ranks of a job, agreeing with one another. Every method here is collective."""

import datetime
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from slurmkit.core.errors import SlurmkitError, UsageError

Result = TypeVar("Result")
_NO_TIMEOUT = datetime.timedelta(
    days=7
)  # Ranks may wait here through a long evaluation; hangs have a watchdog.


class PeerFailed(ConnectionError):
    """Another rank raised during work that all share."""


def rank_and_world_size(group: Any = None) -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(group), dist.get_world_size(group)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UsageError(
            f"this is one of {os.environ['WORLD_SIZE']} ranks, but torch.distributed is not initialised",
            "Call torch.distributed.init_process_group() or deepspeed.initialize() first, "
            "or ask for one rank with --procs-per-node 1.",
        )
    return 0, 1


class Peers:
    """Talks over a gloo group of its own, so it never waits for a GPU or mixes with the model's calls."""

    def __init__(self) -> None:
        self.rank, self.world_size = rank_and_world_size()
        self.group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT) if self.world_size > 1 else None

    def start_union(self, flags: int) -> Callable[[], int]:
        """Returns a function that waits for the bits that any rank has set."""
        if self.group is None:
            return lambda: flags
        bits = torch.full([1], flags, dtype=torch.int32, device="cpu")
        work = dist.all_reduce(bits, dist.ReduceOp.BOR, self.group, async_op=True)

        def answer() -> int:
            work.wait()
            return int(bits)

        return answer

    def gather(self, value: Result) -> list[Result]:
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self.group)
        return values

    def together(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank's result. If the work raises on any rank, it raises on all, and none is left waiting."""
        try:
            result = work()
        except Exception as error:
            # Only slurmkit's own errors are sure to survive pickling.
            text = f"rank {self.rank} raised {type(error).__name__}: {error}"
            self.gather(error if isinstance(error, SlurmkitError) else PeerFailed(text))
            raise
        results = self.gather(result)
        for raised in results:
            if isinstance(raised, Exception):
                raise raised
        return results

    def from_first(self, work: Callable[[], Result]) -> Result:
        """Do the work on rank 0 alone, and share its result or its error."""
        result: Result = self.together(work if self.rank == 0 else lambda: None)[0]  # type: ignore[assignment]
        return result

    def close(self) -> None:
        if self.group is not None and dist.is_initialized():
            dist.destroy_process_group(self.group)
        # Its threads end with the last reference. One still busy when Python exits aborts the process.
        self.group = None
