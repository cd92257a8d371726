"""`for epoch ...: for batch ...:` on top of a Loop's steps, each of which lasts until the optimizer steps."""

import contextlib
import sys
from collections.abc import Generator, Iterator, Mapping
from typing import Any

from slurmkit.core.errors import UsageError
from slurmkit.train.batches import Batches
from slurmkit.train.generators import capture_generators, restore_generators

Epoch = tuple[int, Iterator[tuple[int, Any]]]


class Epochs:
    def __init__(self, count: int, data: object, turns: Iterator[int], model: Any, optimizer: Any) -> None:
        if not hasattr(count, "__index__") or count < 0:
            raise UsageError(f"loop.epochs() got {count!r}", "Give the number of epochs.")
        if not isinstance(data, Batches):
            raise UsageError(
                f"loop.epochs() needs Batches, and Loop's data= is {type(data).__name__}",
                "Give the Loop data=slurmkit.Batches(loader).",
            )
        deepspeed = sys.modules.get("deepspeed")
        self._engine = model if deepspeed and isinstance(model, deepspeed.DeepSpeedEngine) else None
        self._count, self._data, self._turns = count, data, turns
        self._optimizer = None if self._engine else getattr(optimizer, "optimizer", optimizer)
        self._hook_calls = self._steps_before_turn = 0
        self._turn_is_used = self._was_read = False

    @property
    def are_past(self) -> bool:
        """Whether the data has gone on beyond the last of them."""
        return (self._data.epoch, self._data._index) > (self._count, 0)

    def walk(self) -> Generator[Epoch, None, bool]:
        """Returns whether it leaves a turn open in which work was done."""
        data, count = self._data, self._count
        if data.epoch >= count or not self._next_turn():
            return False
        with contextlib.ExitStack() as stack:
            if self._optimizer is not None:
                stack.callback(self._optimizer.register_step_post_hook(self._count_call).remove)
            while (epoch := data.epoch) < count:
                # Only now, so that no checkpoint lies between an epoch's last batch and its closing code.
                self._turn_if_stepped()
                self._was_read = False
                yield epoch, self._batches(epoch, capture_generators() if data._index else None)
                if not self._was_read:
                    raise UsageError(
                        f"epoch {epoch} took nothing from its batches, so its place cannot be saved",
                        "Write `for epoch, batches in loop.epochs(n):`, then `for i, batch in batches:`.",
                    )
                if data.epoch == epoch:  # The script broke out of the inner loop.
                    data._end_epoch()
        return self._turn_is_used

    def _batches(self, epoch: int, resumed_with: Mapping[str, Any] | None) -> Iterator[tuple[int, Any]]:
        self._was_read = True
        if resumed_with:  # The epoch's opening code has now run twice.
            restore_generators(resumed_with)
        while self._data.epoch == epoch:
            self._turn_if_stepped()
            if (numbered := self._data._next_in_epoch()) is None:
                return
            self._turn_is_used = True
            yield numbered

    def _turn_if_stepped(self) -> None:
        """Gradients that are still being added up are in no checkpoint, so until then nothing is saved."""
        has_optimizer = self._engine is not None or self._optimizer is not None
        if self._steps() != self._steps_before_turn if has_optimizer else self._turn_is_used:
            self._next_turn()

    def _next_turn(self) -> bool:
        self._steps_before_turn, self._turn_is_used = self._steps(), False
        return next(self._turns, None) is not None

    def _steps(self) -> int:
        return self._hook_calls if self._engine is None else int(self._engine.global_steps)

    def _count_call(self, *_: object) -> None:
        self._hook_calls += 1
