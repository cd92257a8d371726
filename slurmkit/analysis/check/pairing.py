"""Splits nodes into groups, and regroups the members of a failed one until the culprit stands alone.

A node is cleared by any group that passes. It is a culprit once it has failed twice among cleared nodes only.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from slurmkit.analysis.check.results import Trial

Group = tuple[str, ...]
MOST_ROUNDS = 24
_BLIND_TRIES = 3  # For each node, while no group at all has passed. Four nodes pair up in three ways.


@dataclass(frozen=True)
class Evidence:
    nodes: Sequence[str]
    trials: Sequence[Trial]

    @cached_property
    def failed(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.problem]

    @cached_property
    def cleared(self) -> set[str]:
        return {node for trial in self.trials if not trial.problem for node in trial.nodes}

    @cached_property
    def culprits(self) -> dict[str, list[Trial]]:
        alone: dict[str, list[Trial]] = {}
        for trial in self.failed if self.cleared else []:  # What fails everywhere is no node's fault.
            if len(doubtful := set(trial.nodes) - self.cleared) == 1:
                alone.setdefault(doubtful.pop(), []).append(trial)
        return {node: trials for node, trials in alone.items() if len(trials) > 1}

    @cached_property
    def undecided(self) -> list[str]:
        return [node for node in self.nodes if node not in self.cleared and node not in self.culprits]

    @cached_property
    def unexplained(self) -> list[Trial]:
        """Failures of groups that never passed, although each member did so elsewhere."""
        passed = {trial.nodes for trial in self.trials if not trial.problem}
        return [one for one in self.failed if one.nodes not in passed and self.cleared >= set(one.nodes)]

    def times_tried(self, group: Group) -> int:
        return sum(trial.nodes == group for trial in self.trials)


def next_round(evidence: Evidence, size: int, smallest: int) -> list[Group]:
    """Groups with no node in common, or none when there is no more to learn.

    They have `size` nodes, or as few as `smallest` if there are too few nodes to compare groups otherwise.
    """
    nodes = evidence.nodes
    size = min(size, len(nodes))
    if size < smallest:
        return []
    if not evidence.trials:
        return _cut(nodes, size)  # Neighbours first, as jobs mostly get them. Any left over come later.
    if not evidence.cleared:
        return _blind(evidence, max(smallest, min(size, len(nodes) // 2)))
    if evidence.undecided:
        return _among_cleared(evidence, size)
    if again := [one.nodes for one in evidence.unexplained if evidence.times_tried(one.nodes) == 1]:
        return _disjoint(again)
    # Two groups that overlap may share one slow node, and then neither looks slow.
    return _untried(evidence, size) if size < len(nodes) < 2 * size and len(evidence.trials) < 3 else []


def _cut(nodes: Sequence[str], size: int) -> list[Group]:
    return [tuple(sorted(nodes[start : start + size])) for start in range(0, len(nodes) - size + 1, size)]


def _blind(evidence: Evidence, size: int) -> list[Group]:
    tries = sum(len(trial.nodes) for trial in evidence.trials if len(trial.nodes) == size)
    if tries >= _BLIND_TRIES * len(evidence.nodes):
        return []
    # Where no other grouping exists, a second try still tells a fault from an accident.
    once = [group for group in _cut(evidence.nodes, size) if evidence.times_tried(group) == 1]
    return _untried(evidence, size) or (once if size in (1, len(evidence.nodes)) else [])


def _untried(evidence: Evidence, size: int) -> list[Group]:
    shuffler, tried = random.Random(len(evidence.trials)), {trial.nodes for trial in evidence.trials}
    for _ in range(100):
        groups = _cut(shuffler.sample(evidence.nodes, len(evidence.nodes)), size)
        if fresh := [group for group in groups if group not in tried]:
            return fresh
    return []


def _among_cleared(evidence: Evidence, size: int) -> list[Group]:
    """Halve each set of suspects, and fill the halves up with cleared nodes."""
    latest = {node: trial.nodes for trial in evidence.failed for node in trial.nodes}
    suspects: dict[Group, list[str]] = {}
    for node in evidence.undecided:
        suspects.setdefault(latest.get(node, ()), []).append(node)
    size = min(size, len(evidence.cleared) + 1)
    spare = [node for node in evidence.nodes if node in evidence.cleared]
    groups = []
    for failed_together, members in suspects.items():
        step = min(size, -(-len(members) // 2) if failed_together else size)
        for part in (members[start : start + step] for start in range(0, len(members), step)):
            spare.sort(key=lambda node: node in failed_together)  # New partners first.
            if len(spare) >= (missing := size - len(part)):
                groups.append(tuple(sorted([*part, *spare[:missing]])))
                del spare[:missing]
    return groups


def _disjoint(groups: Sequence[Group]) -> list[Group]:
    taken: set[str] = set()
    chosen = []
    for group in groups:
        if taken.isdisjoint(group):
            chosen.append(group)
            taken.update(group)
    return chosen
