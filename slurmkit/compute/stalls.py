"""Collects every rank's stack, for a person who asks or when the watchdog sees no progress."""

import contextlib
import time
from dataclasses import dataclass

from slurmkit.analysis import stacks
from slurmkit.compute.watchdog import Stall
from slurmkit.core.errors import say
from slurmkit.core.events import EventLog
from slurmkit.core.files import read_json
from slurmkit.core.history import End, Outcome
from slurmkit.core.rundir import AttemptDir
from slurmkit.core.units import format_duration

_PATIENCE_S = 10


@dataclass
class StackDump:
    attempt: AttemptDir
    name: str
    nodes: list[str]
    stall: Stall | None  # None when a person asked.

    def __post_init__(self) -> None:
        self.waiting_for = set(self.nodes)
        self._deadline = time.monotonic() + _PATIENCE_S

    @property
    def ready(self) -> bool:
        return not self.waiting_for or time.monotonic() > self._deadline

    def conclude(self) -> Outcome | None:
        """Sum up what the agents wrote. Returns an outcome if the attempt has to end."""
        folder = self.attempt.stacks(self.name)
        groups = stacks.group({node: read_json(folder / f"{node}.json") or {} for node in self.nodes})
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".summary").write_text(stacks.render(groups) + "\n")
            (folder / ".summary").replace(folder / "summary.txt")
        if (stall := self.stall) is None:
            return None
        odd = stacks.odd_one(groups)
        culprits = odd.nodes_by_rank if odd else {}
        detail = f"no progress for {format_duration(stall.quiet_s)}"
        detail += f"; the odd one out is {stacks.headline(odd)}" if odd else "; no rank stands out"
        EventLog(self.attempt.events).write(
            "stall", quiet_s=stall.quiet_s, fatal=stall.fatal, ranks=sorted(culprits), stacks=self.name
        )
        if not stall.fatal:
            advice = "Nothing is killed at this stage unless --hang-timeout is given."
            say(f"warning: {detail}. {advice}\n{stacks.render(groups)}")
            return None
        advice = "If this is slow work, wrap it in loop.phase() or raise --hang-timeout."
        say(f"hang: {detail}. {advice}\n{stacks.render(groups)}")
        nodes = sorted(set(culprits.values()))
        return Outcome(End.HUNG, f"hung: {detail}", rank=min(culprits, default=None), nodes=nodes)
