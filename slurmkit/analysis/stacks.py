"""Groups the ranks' Python stacks, and names the ranks that a stall is due to."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from slurmkit.analysis import collectives
from slurmkit.analysis.collectives import Record, Verdict
from slurmkit.core.rank.agent_link import Stage

_IN_COLLECTIVE = re.compile(
    r"torch/distributed/|deepspeed/comm/|torch/autograd/|slurmkit/train/(peers|rank_tree)"
)
_LONE_WORK = (Stage.PHASE, Stage.AFTER_LOOP, Stage.EXITING)  # Where a healthy rank keeps others waiting.


@dataclass(frozen=True)
class Group:
    """Ranks at the same step and the same place."""

    nodes_by_rank: Mapping[int, str]
    step: int
    frames: tuple[str, ...]  # The main thread's, innermost first. Empty if the rank gave none.
    stopped: bool

    @property
    def between_steps(self) -> bool:
        return any("slurmkit/train/peers" in frame for frame in self.frames)

    @property
    def waits_for_others(self) -> bool:
        return bool(self.frames and _IN_COLLECTIVE.search(self.frames[0]))


def main_thread(dump: str) -> tuple[str, ...]:
    """faulthandler lists the main thread last."""
    threads = re.split(r"(?m)^(?:Current thread|Thread) 0x.*$", dump)
    return tuple(line.strip() for line in threads[-1].splitlines() if line.strip().startswith("File "))


def group(dumps_by_node: Mapping[str, Mapping[str, Any]]) -> list[Group]:
    """The smallest group first."""
    members: dict[tuple[int, tuple[str, ...], bool], dict[int, str]] = {}
    for node, ranks in dumps_by_node.items():
        for rank, seen in ranks.items():
            members.setdefault((seen["step"], main_thread(seen["dump"]), seen["stopped"]), {})[int(rank)] = (
                node
            )
    groups = [Group(nodes, *key) for key, nodes in members.items()]
    return sorted(groups, key=lambda group: (len(group.nodes_by_rank), min(group.nodes_by_rank)))


def judge(dumps_by_node: Mapping[str, Mapping[str, Any]], complete: bool = True) -> Verdict:
    """Who holds up the job. Unless the dumps are `complete`, being in a minority means nothing."""
    groups = group(dumps_by_node)
    seen = _by_rank(dumps_by_node)
    records = _records(seen)

    def ranks_that(holds: Callable[[Group], bool]) -> frozenset[int]:
        return frozenset(rank for group in groups if holds(group) for rank in group.nodes_by_rank)

    frozen = ranks_that(lambda group: group.stopped) or ranks_that(lambda group: not group.frames)
    if frozen and len(frozen) < len(seen):
        reason = "stopped by a signal" if seen[min(frozen)]["stopped"] else "does not answer"
        return Verdict(frozen, reason, blames_nodes=True)
    # Setting up a process group waits for peers too, and leaves no record.
    in_c10d = ranks_that(lambda group: any("distributed_c10d.py" in frame for frame in group.frames[:1]))
    verdict = collectives.never_entered(records, excused=in_c10d)
    between_steps = ranks_that(lambda group: group.between_steps)
    if verdict and verdict.ranks <= between_steps:  # They are healthy, and the script has skipped a call.
        verdict = replace(verdict, blames_nodes=False)
    if not verdict and complete and len(records) == len(seen):
        verdict = collectives.entered_another(records) or collectives.deadlocked(records, between_steps)
    if verdict and any(seen[rank].get("stage") in _LONE_WORK for rank in verdict.ranks):
        return replace(verdict, blames_nodes=False)
    if verdict:
        return verdict
    # Any line can wait for a GPU that waits for a peer, so there a stack that differs proves nothing.
    stacks_tell = complete and not any(one.get("on_gpu") for one in seen.values())
    odd = odd_one(groups) if stacks_tell else None
    return Verdict(frozenset(odd.nodes_by_rank), "going by the stacks alone") if odd else Verdict(frozenset())


def is_deadlock(dumps_by_node: Mapping[str, Mapping[str, Any]]) -> bool:
    """For ranks that all wait for others: whether their records show that none of the waits can end."""
    seen = _by_rank(dumps_by_node)
    records = _records(seen)
    between_steps = {rank for one in group(dumps_by_node) if one.between_steps for rank in one.nodes_by_rank}
    return len(records) == len(seen) and collectives.none_can_end(records, between_steps)


def _by_rank(dumps_by_node: Mapping[str, Mapping[str, Any]]) -> dict[int, Any]:
    return {int(rank): one for ranks in dumps_by_node.values() for rank, one in ranks.items()}


def _records(seen: Mapping[int, Any]) -> dict[int, Record]:
    return {rank: Record.parse(one["collectives"]) for rank, one in seen.items() if "collectives" in one}


def odd_one(groups: list[Group]) -> Group | None:
    """The group that the others are most likely waiting for, or None where nothing tells them apart."""

    def suspicion(group: Group) -> tuple[bool, bool, int, bool]:
        # Between equal groups, the one that reached the step's end skipped the others' collective.
        return not group.frames, not group.waits_for_others, -len(group.nodes_by_rank), group.between_steps

    ranked = sorted(groups, key=suspicion, reverse=True)
    if len(ranked) == 1:
        return ranked[0] if len(ranked[0].nodes_by_rank) == 1 else None
    return ranked[0] if ranked and suspicion(ranked[0]) > suspicion(ranked[1]) else None


def name_ranks(ranks: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for rank in (ordered := sorted(ranks)):
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    listed = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
    return f"rank{'s' if len(ordered) > 1 else ''} {listed}"


def name_nodes(nodes: Collection[str]) -> str:
    return ", ".join(nodes) if len(nodes) < 5 else f"{len(nodes)} nodes"


def headline(nodes_by_rank: Mapping[int, str]) -> str:
    return f"{name_ranks(nodes_by_rank)} on {name_nodes(sorted(set(nodes_by_rank.values())))}"


def render(groups: list[Group]) -> str:
    lines = []
    for group in groups:
        lines.append(f"{headline(group.nodes_by_rank)}, after step {group.step} (innermost call first):")
        silence = "stopped by a signal" if group.stopped else "gave no stack: stuck in the kernel or a driver"
        # Python's tracebacks leave these out too: each import adds about five.
        frames = [frame for frame in group.frames if "<frozen importlib._bootstrap" not in frame]
        lines += [f"    {frame}" for frame in frames or group.frames or [silence]]
    return "\n".join(lines)
