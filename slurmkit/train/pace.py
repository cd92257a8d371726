"""Times this rank's own part of a step, so that the supervisor can tell which rank the others wait for.

Collectives make every rank's step equally long. What differs is the time up to the start of the backward
pass, where nothing has been waited for yet, and the time after the last collective.
"""

import statistics
import time
from collections import deque
from typing import Any

import torch

from slurmkit.core.link import Link

_WARM_UP_STEPS = 2
_FEWEST_SAMPLES = 4
_EARLY_REPORTS = (8, 32, 128)  # Until the last of these steps, each is timed.
_SAMPLE_EVERY = 8
_REPORT_EVERY = 512


def _now() -> Any:
    """With a GPU, a mark in its own queue of work, which is read only once the GPU has passed it."""
    if not torch.cuda.is_initialized():
        return time.monotonic()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds(start: Any, end: Any) -> float:
    return float(end - start if isinstance(end, float) else start.elapsed_time(end) / 1000)


class Pace:
    def __init__(self, link: Link | None, world_size: int) -> None:
        self._link = link if world_size > 1 else None
        self._hook: Any = None
        self._steps = 0
        self._start: Any = None
        self._backward: Any = None
        self._pending: tuple[Any, Any, Any] | None = None
        self._forward_s: deque[float] = deque(maxlen=101)
        self._step_s: deque[float] = deque(maxlen=101)

    def watch(self, module: torch.nn.Module | None) -> None:
        """The last parameter's gradient is the first to be computed."""
        if self._link and module is not None:
            for parameter in [one for one in module.parameters() if one.requires_grad][-1:]:
                self._hook = parameter.register_hook(self._on_backward)

    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def _on_backward(self, _gradient: torch.Tensor) -> None:
        if self._start is None or self._backward is not None:
            return
        if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
            self._backward = _now()

    def begin_step(self) -> None:
        """Counts of steps decide, and not the clock, so that all ranks speak of the same steps."""
        self._steps += 1
        skipped = self._steps <= _WARM_UP_STEPS or (
            self._steps > _EARLY_REPORTS[-1] and self._steps % _SAMPLE_EVERY
        )
        if self._link is None or skipped:
            return
        self._collect()
        if self._steps in _EARLY_REPORTS or self._steps % _REPORT_EVERY == 0:
            self._report()
        if self._pending is None:
            self._start, self._backward = _now(), None

    def end_step(self, interrupted: bool) -> None:
        """`interrupted` by a save or a phase."""
        if self._start is not None and not interrupted:
            self._pending = self._start, self._backward, _now()
        self._start = None

    def _collect(self) -> None:
        marks = [mark for mark in self._pending or () if mark is not None]
        if self._pending is None or not all(isinstance(mark, float) or mark.query() for mark in marks):
            return
        (start, backward, end), self._pending = self._pending, None
        if len({(type(mark), getattr(mark, "device", None)) for mark in marks}) > 1:  # On different clocks.
            return
        self._step_s.append(_seconds(start, end))
        if backward is not None:
            self._forward_s.append(_seconds(start, backward))

    def _report(self) -> None:
        if self._link and len(self._step_s) >= _FEWEST_SAMPLES:
            forward_s = statistics.median(self._forward_s) if self._forward_s else None
            self._link.send(
                "pace", steps=self._steps, forward_s=forward_s, step_s=statistics.median(self._step_s)
            )

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        self._report()
