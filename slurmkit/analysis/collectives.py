"""Finds the ranks that hold up the others, from each rank's record of its collectives. Pure.

NCCL's calls return at once, so ranks that wait for the same collective can be anywhere in their code, and
some have queued many more. Only the oldest unfinished call of each process group says who waits for whom.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    group: str
    backend: str
    number: int | None  # Counts the group's collectives. None for a send or a receive.
    operation: str
    elements: int  # 0 where ranks need not agree on it.

    def __str__(self) -> str:
        size = f" of {self.elements} elements" if self.elements else ""
        group = self.group.rpartition("@")[0]
        return f"{self.operation}{size} ({self.backend} collective {self.number} of process group {group})"


@dataclass(frozen=True)
class Record:
    groups: Collection[str]
    entered: Mapping[str, int]  # The last number, by "BACKEND GROUP".
    pending: tuple[Call, ...]  # Oldest first.

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> "Record":
        return cls(data["groups"], data["entered"], tuple(Call(**call) for call in data["pending"]))

    def is_missing_from(self, call: Call) -> bool:
        last = self.entered.get(f"{call.backend} {call.group}", 0)
        return call.number is not None and call.group in self.groups and last < call.number

    @property
    def waits_in(self) -> list[Call]:
        oldest = {(call.backend, call.group): call for call in reversed(self.pending)}
        return list(oldest.values())


@dataclass(frozen=True)
class Verdict:
    ranks: frozenset[int]
    reason: str = ""
    blames_nodes: bool = False  # False for a guess, and where the script is at fault.


def never_entered(records: Mapping[int, Record], excused: Collection[int]) -> Verdict | None:
    """Ranks that others wait for, and that wait for nobody. The `excused` are known to wait for a peer."""
    awaited = dict.fromkeys(call for record in records.values() for call in record.waits_in)
    idle = {rank: record for rank, record in records.items() if not record.pending and rank not in excused}
    missed = {
        rank: call
        for call in reversed(awaited)
        for rank, record in idle.items()
        if record.is_missing_from(call)
    }
    if not missed:
        return None
    return Verdict(frozenset(missed), f"never entered {missed[min(missed)]}", blames_nodes=True)


def entered_another(records: Mapping[int, Record]) -> Verdict | None:
    """The minority, where ranks made different calls as the same collective."""
    callers: dict[Hashable, dict[Call, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, record in records.items():
        for call in record.waits_in:
            if call.number is not None:
                callers[call.backend, call.group, call.number][call].append(rank)
    for ranks_by_call in callers.values():
        if len(ranks_by_call) > 1:
            return _minority(ranks_by_call, ())
    return None


def deadlocked(records: Mapping[int, Record], between_steps: Collection[int]) -> Verdict | None:
    """The minority, where every rank waits in a collective that another, also waiting, has not entered."""
    blocked = _left_out(records)
    # Ranks in one group are on one side, even if some have got further than others.
    newest_first = sorted(blocked, key=lambda call: call.number or 0, reverse=True)
    oldest = {(call.backend, call.group): call for call in newest_first}
    ranks_by_call = defaultdict(list)
    for rank, record in records.items():
        # A call that all have entered is held up by a GPU or the network, and the record cannot say whose.
        if not record.pending or not blocked.issuperset(record.waits_in):
            return None
        ranks_by_call[oldest[record.pending[0].backend, record.pending[0].group]].append(rank)
    return _minority(ranks_by_call, between_steps) if len(ranks_by_call) > 1 else None


def none_can_end(records: Mapping[int, Record], between_steps: Collection[int]) -> bool:
    """Whether each rank waits only in calls that another has left out, or has made otherwise.

    Ranks that are between steps wait for all the others.
    """
    calls = {call for record in records.values() for call in record.waits_in if call.number is not None}
    versions = Counter((call.backend, call.group, call.number) for call in calls)
    made_otherwise = {call for call in calls if versions[call.backend, call.group, call.number] > 1}
    blocked = _left_out(records) | made_otherwise
    in_step = [record for rank, record in records.items() if rank not in between_steps]
    return bool(in_step) and all(record.pending and blocked.issuperset(record.waits_in) for record in in_step)


def _left_out(records: Mapping[int, Record]) -> set[Call]:
    """The calls that one rank waits in and another has not entered."""
    calls = {call for record in records.values() for call in record.waits_in}
    return {call for call in calls if any(record.is_missing_from(call) for record in records.values())}


def _minority(ranks_by_call: Mapping[Call, list[int]], between_steps: Collection[int]) -> Verdict:
    def suspicion(call: Call) -> tuple[int, bool]:
        # Between equal sides, the one that reached the step's end skipped the other's collective.
        return -len(ranks_by_call[call]), _all_in(ranks_by_call[call], between_steps)

    odd, usual, *_ = sorted(ranks_by_call, key=suspicion, reverse=True)
    if suspicion(odd) == suspicion(usual):
        sides = (f"rank {min(ranks_by_call[call])} entered {call}" for call in (odd, usual))
        return Verdict(frozenset(), ", but ".join(sides))
    if _all_in(ranks_by_call[odd], between_steps):
        return Verdict(frozenset(ranks_by_call[odd]), f"ended the step without entering {usual}")
    return Verdict(frozenset(ranks_by_call[odd]), f"entered {odd}, while others entered {usual}")


def _all_in(ranks: Iterable[int], others: Collection[int]) -> bool:
    return all(rank in others for rank in ranks)
