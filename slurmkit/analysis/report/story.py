"""What happened in each attempt, in the same terms whatever it was read from. None means unknown."""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from slurmkit.core.logfile import LogFile


class Stride(NamedTuple):
    """Steps in a row, of which only the mean time is known."""

    last: int
    size: int
    each_s: float
    ended_at: float  # NaN if unknown.


class Steps:
    """Kept in one flat array, since a run can have millions."""

    def __init__(self) -> None:
        self._values = array("d")

    def add(self, last: int, size: int, each_s: float, ended_at: float | None) -> None:
        if size > 0 and each_s >= 0:
            self._values.extend((last, size, each_s, math.nan if ended_at is None else ended_at))

    def __len__(self) -> int:
        return len(self._values) // 4

    def __getitem__(self, index: int) -> Stride:
        at = index % len(self) * 4
        last, size, each_s, ended_at = self._values[at : at + 4]
        return Stride(int(last), int(size), each_s, ended_at)

    def __iter__(self) -> Iterator[Stride]:
        return map(self.__getitem__, range(len(self)))


class Span(NamedTuple):
    kind: str
    start: float
    seconds: float
    name: str = ""

    @property
    def end(self) -> float:
        return self.start + self.seconds


@dataclass
class Story:
    start: float | None = None
    end: float | None = None
    job_id: str | None = None
    nodes: list[str] | None = None
    gpus: int | None = None
    ending: str | None = None
    detail: str = ""
    stopped_s: float = 0  # The part of the wait before it in which nobody had asked for it.
    resumed_from: int | None = None
    lost_after: int | None = None  # If it failed, and its checkpoints are known: the last step in one.
    last_step: int | None = None
    logs: list[LogFile] = field(default_factory=list)  # The plain logs that end with it.
    steps: Steps = field(default_factory=Steps)
    losses: dict[int, float] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)  # All that is not a step.
    knows: set[str] = field(default_factory=set)  # The kinds of span that would be there if they happened.

    def stretch_to(self, start: float, end: float) -> None:
        """Take a start and an end from a better source than the log, whose time zone may be another."""
        if self.start is None or self.end is None or self.start < start - 2 or self.end > end + 2:
            timed, self.steps, self.spans = self.steps, Steps(), []
            for stride in timed:
                self.steps.add(stride.last, stride.size, stride.each_s, None)
        elif self.steps:
            ready = next((span.end for span in self.spans if span.kind == "startup"), self.start)
            others = [span for span in self.spans if span.kind != "startup"]
            self.spans = [Span("startup", start, max(0, ready - start)), *others]
        self.start, self.end = start, end

    def adopt(self, logged: "Story") -> None:
        """Add what the script's own log tells. Its steps are preferred, as they leave out its saves."""
        self.losses = logged.losses
        if logged.steps and self.start is not None and self.end is not None:
            logged.stretch_to(self.start, self.end)
            kinds = ("hung",) if logged.spans else ("hung", "startup")
            self.spans = [*logged.spans, *(span for span in self.spans if span.kind in kinds)]
            self.steps, self.resumed_from, self.last_step = (
                logged.steps,
                logged.resumed_from,
                logged.last_step,
            )


@dataclass
class Record:
    """All that a report is made from."""

    name: str
    source: str  # "run", or the name of a log profile.
    stories: list[Story]
    result: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    failed_nodes: list[dict[str, Any]] = field(default_factory=list)


def percentile(weighted: Iterable[tuple[float, int]], share: float) -> float | None:
    """The smallest value with at least this share of the weight at or below it."""
    ordered = sorted(weighted)
    left = share * sum(weight for _, weight in ordered)
    for value, weight in ordered:
        if (left := left - weight) <= 0:
            return value
    return None


def step_time_s(stories: Iterable[Story], share: float = 0.5) -> float | None:
    return percentile(((one.each_s, one.size) for story in stories for one in story.steps), share)
