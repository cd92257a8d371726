"""Refuses at the start, and on any number of nodes, a training that `-N MIN-MAX` could not resize."""

import os
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from slurmkit.core.errors import UsageError
from slurmkit.core.runs.accumulation import (
    Size,
    cannot_resize,
    current_size,
    set_in_frameworks,
    told_to_script,
)
from slurmkit.train.checkpoint.rank_state import holds_shards
from slurmkit.train.checkpoint.training_state import TrainingState
from slurmkit.train.checkpoint.weights.ddp import TorchWeights
from slurmkit.train.checkpoint.weights.zero_reshard import obstacle_to_resharding
from slurmkit.train.data.batches import Batches
from slurmkit.train.data.loader_position import has_shared_order, tell
from slurmkit.train.data.loaders import LoaderBatches
from slurmkit.train.session.metrics import Recorder


def require_resizable(obstacle: str | None, remedy: str = "") -> None:
    if obstacle and current_size():
        raise cannot_resize(obstacle, remedy)


def require_resizable_loader(loader: Any) -> None:
    if current_size() and not has_shared_order(loader):
        raise cannot_resize(
            "its loader would repeat or skip samples",
            "Use a plain DataLoader with a DistributedSampler, or in a Loop, slurmkit.Batches of the dataset",
        )


class NodeRange:
    """It does nothing for a run that has no range."""

    def __init__(self, state: TrainingState, world_size: int, recorder: Recorder) -> None:
        self._state, self._size = state, current_size()
        self._engine = getattr(state.weights, "engine", None)
        self._world_size, self._recorder = world_size, recorder
        self._micro_steps = self._engine.micro_steps if self._engine else 0

    def check_start(self) -> None:
        if not (size := self._size):
            return
        if int(os.environ.get("LOCAL_WORLD_SIZE", 0)) * size.nodes not in (0, self._world_size):
            raise cannot_resize("its nodes have unequal numbers of ranks")
        weights = self._state.weights
        is_apart = isinstance(weights, TorchWeights) and weights.module is not None and not weights.replicated
        if is_apart and self._world_size > 1:
            raise cannot_resize("each rank has a model of its own", "Wrap it in DDP or FSDP over all ranks")
        self._check_state()
        if self._state.progress is None:
            _check_data(self._state.rank_state.parts.get("data"))
        written = _as_written(self._passes(), size)
        self._recorder.progress(accumulation=written, written_for=size.sizing.written_for)

    def check_first_step(self) -> None:
        """Only now has the optimizer a state."""
        if not self._size:
            return
        self._check_state()
        if self._engine and self._state.progress is None:
            made, passes = self._engine.micro_steps - self._micro_steps, self._passes()
            if made != passes:
                raise UsageError(
                    f"on these nodes a step has {passes} passes, and the script made {made}",
                    "In each step, repeat the pass `engine.gradient_accumulation_steps()` times.",
                )

    def _check_state(self) -> None:
        if self._engine and (what := obstacle_to_resharding(self._engine)):
            raise cannot_resize(f"slurmkit cannot reshard {what}")
        for name, part in self._state.rank_state.parts.items():
            if name == "data" or isinstance(part, torch.Generator):
                continue
            if isinstance(part, DataLoader | IterableDataset | Batches):
                _check_data(part)
            elif holds_shards(part.state_dict()):
                raise cannot_resize(f"{name} holds sharded tensors, which each rank saves for itself")

    def _passes(self) -> int | None:
        if self._engine:
            return int(self._engine.gradient_accumulation_steps())
        if self._state.progress:
            return int(self._state.progress.accumulation())
        return told_to_script[-1] if told_to_script else None


def _check_data(data: Any) -> None:
    if data is None:
        tell("warning: the Loop has no data=, so it is up to the script to keep each step's samples the same")
    elif not isinstance(data, Batches):
        raise cannot_resize(f"its {type(data).__name__} would repeat or skip samples", "Use slurmkit.Batches")
    elif isinstance(data._source, LoaderBatches):
        require_resizable_loader(data._source.loader)


def _as_written(passes: int | None, size: Size) -> int:
    """The script's own accumulation, which is for the size that it is written for."""
    before = size.sizing
    if passes is None or passes not in (*told_to_script, *set_in_frameworks):
        raise UsageError(
            "the run has a range of nodes, and the script's gradient accumulation does not follow it",
            "Before the training begins, take the passes in each step from slurmkit.accumulation(N), "
            f"where N is right for {before.written_for} nodes.",
        )
    written = size.as_written(passes)
    if before.accumulation not in (None, written) and before.told_on != size.nodes:
        raise UsageError(
            f"the script asked for a gradient accumulation of {before.accumulation} on {before.told_on} "
            f"nodes and asks for {written} on {size.nodes}, so the global batch size would change",
            f"Have it ask for {before.accumulation} on any number of nodes: slurmkit makes up for them.",
        )
    if size.nodes != before.written_for:
        tell(
            f"the gradient accumulation is {passes} in place of {written}, which keeps the global batch of "
            f"{before.written_for} nodes on {size.nodes}. The result will not be bit-identical"
        )
    return written
