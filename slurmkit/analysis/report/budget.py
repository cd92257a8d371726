"""Where the time from the first start to the last end went."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from slurmkit.analysis.report.story import Span, Story

LABELS = {
    "productive": "productive",
    "queued": "queued",
    "startup": "start-up",
    "restore": "restore",
    "checkpoint": "checkpoint stalls",
    "phases": "phases",
    "redone": "redone steps",
    "hung": "hung",
    "other": "other",
}


@dataclass(frozen=True)
class Budget:
    wall_s: float | None
    seconds: dict[str, float | None]  # Time of an unknown kind is in `other`.
    phases: dict[str, float]
    redone_steps: int | None

    @property
    def goodput(self) -> float | None:
        return _share(self.seconds["productive"], self.wall_s)

    @property
    def runtime_goodput(self) -> float | None:
        return _share(self.seconds["productive"], self.wall_s and self.wall_s - (self.seconds["queued"] or 0))


def _share(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else min(1, part / whole)


def survivors(stories: Sequence[Story]) -> list[float | None]:
    """For each attempt, the last of its steps that the run kept. None where that cannot be told."""
    limits: list[float | None] = []
    later: float | None = math.inf
    resumed = False
    for story in reversed(stories):
        if not resumed and story.lost_after is not None:
            limits.append(story.lost_after)
        elif later is None:
            limits.append(math.inf if story.ending == "paused" or not story.steps else None)
        else:
            limits.append(later)
        if story.resumed_from is not None:
            later, resumed = min(story.resumed_from, math.inf if later is None else later), True
        elif story.steps:
            later = None
    return limits[::-1]


def _spent(story: Story, kept: float | None) -> tuple[dict[str, float], dict[str, float], int]:
    seconds: defaultdict[str, float] = defaultdict(float)
    phases: defaultdict[str, float] = defaultdict(float)
    redone_steps = 0
    for stride in story.steps if kept is not None else ():
        lost = int(min(stride.size, max(0, stride.last - (kept or 0))))
        redone_steps += lost
        seconds["redone"] += lost * stride.each_s
        seconds["productive"] += (stride.size - lost) * stride.each_s
    for span in story.spans:
        seconds[span.kind] += span.seconds
        if span.kind == "phases":
            phases[span.name] += span.seconds
    return seconds, phases, redone_steps


def budget(stories: Sequence[Story]) -> Budget:
    clock = [
        (story.start, story.end) for story in stories if story.start is not None and story.end is not None
    ]
    if not clock or len(clock) < len(stories):
        return Budget(None, dict.fromkeys(LABELS), {}, None)
    limits = survivors(stories)
    total = dict.fromkeys(LABELS, 0.0)
    all_phases: Counter[str] = Counter()
    redone_steps, reached = 0, clock[0][0]
    for story, kept, (start, end) in zip(stories, limits, clock, strict=True):
        total["queued"] += max(0, start - reached)
        length_s, reached = max(0, end - max(start, reached)), max(reached, start, end)
        seconds, phases, redone = _spent(story, kept)
        # Rounded timestamps, or two nodes' clocks, can make the parts a little longer than the whole.
        scale = min(1, length_s / (sum(seconds.values()) or 1))
        for kind, spent_s in seconds.items():
            total[kind] += spent_s * scale
        total["other"] += max(0, length_s - sum(seconds.values()))
        all_phases.update({name: spent_s * scale for name, spent_s in phases.items()})
        redone_steps += redone
    known = {"queued", "other", *itertools.chain.from_iterable(story.knows for story in stories)}
    known |= {span.kind for story in stories for span in story.spans}
    counted = any(story.steps or "steps" in story.knows for story in stories) and None not in limits
    if counted:
        known |= {"productive", "redone"}
    total["other"] += sum(spent_s for kind, spent_s in total.items() if kind not in known)
    told = {kind: total[kind] if kind in known else None for kind in LABELS}
    return Budget(reached - clock[0][0], told, dict(all_phases), redone_steps if counted else None)


def timeline(story: Story, kept: float | None) -> list[Span]:
    """Spans for a picture, to be drawn in this order, each over those before."""
    if story.start is None or story.end is None:
        return []
    spans = [Span("other", story.start, story.end - story.start)]
    timed = (stride for stride in story.steps if not math.isnan(stride.ended_at) and kept is not None)
    for lost, group in itertools.groupby(timed, lambda stride: stride.last - stride.size >= (kept or 0)):
        first = last = next(group)
        for last in group:  # noqa: B007, B031
            pass
        began = max(story.start, first.ended_at - first.size * first.each_s)
        spans.append(Span("redone" if lost else "productive", began, last.ended_at - began))
    return spans + story.spans
