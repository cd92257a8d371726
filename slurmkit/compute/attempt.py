"""One attempt: start the agents, then listen until every one of them has left."""

import contextlib
import os
import queue
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from slurmkit.analysis import stacks
from slurmkit.analysis.usage import Usage
from slurmkit.compute import node, provenance
from slurmkit.compute.allocation import Step, step_environment
from slurmkit.compute.channel import Message
from slurmkit.compute.fleet import Fleet
from slurmkit.compute.interruptions import Interruptions
from slurmkit.compute.launchers import Layout, hostfile_text
from slurmkit.compute.tally import Tally
from slurmkit.compute.watchdog import Stall, Watchdog
from slurmkit.core import requests, slurm
from slurmkit.core.errors import say
from slurmkit.core.events import EventLog
from slurmkit.core.files import read_json, write_json
from slurmkit.core.history import End, Fault, Outcome, Progress
from slurmkit.core.link import Stage
from slurmkit.core.rundir import AttemptDir, RunDir
from slurmkit.core.units import format_duration
from slurmkit.core.workload import SMOKE_STEPS, Workload

NODE_SILENCE_S = 20
_LAST_WORDS_S = 1  # For the other ranks' errors, and the failing rank's own exit.
_EXIT_AFTER_PAUSE_S = 5  # For trackers to flush.
_STACKS_S = 10


@dataclass(frozen=True)
class Plan:
    run: RunDir
    folder: AttemptDir
    workload: Workload
    env: Mapping[str, str]
    for_ranks: Mapping[str, Any]
    resumes: Callable[[Progress], bool]


@dataclass
class _StackDump:
    waiting_for: set[str]
    deadline: float
    stall: Stall | None  # None when a person asked.


class Attempt:
    def __init__(self, plan: Plan, interruptions: Interruptions) -> None:
        self.plan, self.interruptions = plan, interruptions
        self.allocation = interruptions.allocation
        self.events = EventLog(plan.folder.events)
        self.began = time.monotonic()
        self.tally = Tally(self.allocation.nodes if self.allocation else [node.name()])
        self.watchdog = Watchdog(plan.workload.hang_timeout_s, self.began)
        self.dumps: dict[str, _StackDump] = {}
        self.saving_nodes: set[str] = set()
        self.ordered: set[str] = set()
        self.usage = Usage()

    def run(self) -> tuple[Outcome, Progress]:
        self.events.write("start", job_id=slurm.own_job_id(), nodes=self.tally.nodes)
        steps = self.allocation.steps() if self.allocation else [Step(self.tally.nodes, [])]
        self.fleet = Fleet(steps, step_environment(self.plan.env), self.interruptions.inbox)
        try:
            self.context = {"versions": provenance.versions(), "git": provenance.git_state()}
            self._listen()
        finally:
            self.fleet.close(patience_s=1 if self.tally.lost or not self.tally.launched else 20)
        if usage := self.usage.news(time.monotonic(), final=True):
            self.events.write("usage", **usage)
        outcome = self.tally.outcome()
        if self._overran_smoke_test():
            detail = (
                f"the script ignores --max-steps {SMOKE_STEPS}: it reached step {self.tally.progress.step}"
            )
            outcome = Outcome(End.CRASHED, detail, fault=Fault.SCRIPT)
        interruptions = self.interruptions
        return replace(
            outcome, warning=interruptions.warning, warned_at_once=interruptions.instant
        ), self._now()

    def _listen(self) -> None:
        next_round = 0.0
        while self.tally.waited_for():
            with contextlib.suppress(queue.Empty):
                self._receive(self.interruptions.inbox.get(timeout=0.5))
            if time.monotonic() >= next_round:
                next_round = time.monotonic() + 1
                self._make_round()
            self._steer()
            if "halt" in self.ordered and not self.tally.launched:
                return  # srun may be waiting for a controller or a node that will never answer.

    def _receive(self, message: Message) -> None:
        kind = message["kind"]
        if kind == "own-signal":
            self.interruptions.on_own_signal(message["number"])
            return
        if message["at"] < self.began or message["node"] not in self.tally.nodes:
            return  # From the attempt before.
        self.tally.add(message, message["at"])
        self.usage.add(message)
        if kind == "hello" and len(self.tally.hellos) == len(self.tally.nodes):
            self._launch()
        elif kind == "signal":
            self.interruptions.on_agent_signal(message["number"])
        elif kind == "beat" and self.tally.launched:
            self.watchdog.observe(message, message["at"])
            self.saving_nodes.discard(message["node"])
            if any(stage == Stage.SAVE for stage, _ in message["stages"]):
                self.saving_nodes.add(message["node"])
        elif kind == "stacks" and message["name"] in self.dumps:
            self.dumps[message["name"]].waiting_for.discard(message["node"])

    def _launch(self) -> None:
        workload, hellos = self.plan.workload, self.tally.hellos
        slots = {name: workload.procs_per_node or hellos[name]["gpus"] or 1 for name in self.tally.nodes}
        head = hellos[self.tally.nodes[0]]
        address = "127.0.0.1"
        if self.allocation and len(slots) > 1:
            address = self.allocation.address_of_head() or head["host"]
        layout = Layout(slots, address, head["port"])
        self.fleet.order(
            "start",
            attempt=str(self.plan.folder.path),
            workload=asdict(workload),
            layout=asdict(layout),
            versions=self.context["versions"],
            merge_streams=_one_destination(),
            for_ranks=self.plan.for_ranks,
        )
        self.tally.launched = True
        self.watchdog = Watchdog(workload.hang_timeout_s, time.monotonic())
        nodes = {
            name: {
                "ranks": slots[name],
                **{key: hellos[name][key] for key in ("gpus", "gpu_ids", "gpu_name")},
            }
            for name in slots
        }
        network = provenance.network_settings(self.plan.env)
        self.events.write("launch", launcher=workload.launcher, nodes=nodes, network=network, **self.context)
        with contextlib.suppress(OSError):
            self.plan.folder.hostfile.write_text(hostfile_text(slots))
        where = stacks.name_nodes(slots)
        say(f"attempt {self.plan.folder.number}: {stacks.name_ranks(range(layout.world_size))} on {where}")

    def _make_round(self) -> None:
        """What is done once a second, however many nodes report."""
        self.interruptions.tick()
        self.tally.find_lost(NODE_SILENCE_S)
        for kind, name in requests.take(self.plan.run, slurm.own_job_id()):
            if kind in (requests.STOP, requests.STOP_NOW):
                self.interruptions.warn("stop")
                self.interruptions.impatient |= kind == requests.STOP_NOW
            elif kind == requests.STACKS:
                self._ask_for_stacks(name, None)
        watching = self.tally.launched and "halt" not in self.ordered and not self.dumps
        if watching and (stall := self.watchdog.check()):
            self._ask_for_stacks(f"stall-{round(time.time())}", stall)
        for name, dump in list(self.dumps.items()):
            if not dump.waiting_for or time.monotonic() > dump.deadline:
                self._read_stacks(name, self.dumps.pop(name).stall)
        if usage := self.usage.news(time.monotonic()):
            self.events.write("usage", **usage)
        with contextlib.suppress(OSError):
            write_json(self.plan.folder.progress, asdict(self._now()))

    def _overran_smoke_test(self) -> bool:
        return self.plan.workload.smoke and self.tally.progress.step > SMOKE_STEPS

    def _steer(self) -> None:
        tally, interruptions = self.tally, self.interruptions
        if self._overran_smoke_test():
            self._order_once("halt", grace_s=0)
        if tally.progress.step > tally.progress.first_step:
            self._order_once("share-cache")
        if interruptions.warning and not tally.completed:
            self._heed_warning(interruptions.warning)
        if tally.paused or tally.completed:
            self._order_once("halt", grace_s=_EXIT_AFTER_PAUSE_S)
        elif tally.failed and not (tally.cut_off and not tally.lost and interruptions.ending):
            self._order_once("halt", grace_s=_LAST_WORDS_S)

    def _heed_warning(self, warning: str) -> None:
        tally, interruptions = self.tally, self.interruptions
        resumes = self.plan.resumes(tally.progress)
        if not tally.launched:
            if interruptions.ending or warning == "stop":
                self._order_once("halt", grace_s=0)
            return
        if self._order_once("pause"):
            self.events.write("warning", cause=warning)
            say(f"{_WARNINGS[warning]}: {'saving, then pausing' if resumes else 'no Loop is there to save'}")
        can_save = tally.progress.used_loop or self.plan.workload.forward_signal
        if (interruptions.ending or warning == "stop") and not can_save and self._order_once("terminate"):
            tally.cut_off = not tally.failed
            interruptions.clock.terminate(time.time())
        saving = bool(self.saving_nodes) or tally.forwarded
        overdue = (resumes or interruptions.ending) and time.time() > interruptions.clock.deadline(saving)
        if (overdue or interruptions.impatient) and self._order_once("halt", grace_s=0):
            tally.cut_off = True

    def _order_once(self, kind: str, **fields: Any) -> bool:
        if kind in self.ordered:
            return False
        self.ordered.add(kind)
        self.fleet.order(kind, **fields)
        return True

    def _ask_for_stacks(self, name: str, stall: Stall | None) -> None:
        self.dumps[name] = _StackDump(self.tally.waited_for(), time.monotonic() + _STACKS_S, stall)
        self.fleet.order("stacks", name=name)

    def _read_stacks(self, name: str, stall: Stall | None) -> None:
        folder = self.plan.folder.stacks(name)
        groups = stacks.group({node: read_json(folder / f"{node}.json") or {} for node in self.tally.nodes})
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".summary").write_text(stacks.render(groups) + "\n")
            (folder / ".summary").replace(folder / "summary.txt")
        if stall is None:
            return
        odd = stacks.odd_one(groups)
        culprits = odd.nodes_by_rank if odd else {}
        detail = f"no progress for {format_duration(stall.quiet_s)}"
        detail += f"; the odd one out is {stacks.headline(odd)}" if odd else "; no rank stands out"
        self.events.write(
            "stall", quiet_s=stall.quiet_s, fatal=stall.fatal, ranks=sorted(culprits), stacks=name
        )
        advice = "If this is slow work, wrap it in loop.phase() or raise --hang-timeout."
        if not stall.fatal:
            advice = "Nothing is killed at this stage unless --hang-timeout is given."
        say(f"{'hang' if stall.fatal else 'warning'}: {detail}. {advice}\n{stacks.render(groups)}")
        if stall.fatal:
            nodes = sorted(set(culprits.values()))
            self.tally.hang = Outcome(
                End.HUNG, f"hung: {detail}", rank=min(culprits, default=None), nodes=nodes
            )

    def _now(self) -> Progress:
        return replace(self.tally.progress, runtime_s=round(time.monotonic() - self.began, 3))


_WARNINGS = {
    "signal": "got the warning signal",
    "time-limit": "the time limit is near",
    "preempted": "Slurm is ending this allocation",
    "terminated": "told to terminate",
    "stop": "asked to stop",
}


def _one_destination() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):
        return True
