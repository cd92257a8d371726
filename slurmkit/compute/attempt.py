"""One attempt: start the agents, then listen until every one of them has left."""

import contextlib
import queue
import time
from dataclasses import asdict, replace
from typing import Any

from slurmkit.analysis.usage import Usage
from slurmkit.compute.channel import Message
from slurmkit.compute.interruptions import Interruptions
from slurmkit.compute.launch import Launch, Plan, Standby
from slurmkit.compute.stalls import StackDump
from slurmkit.compute.tally import Tally
from slurmkit.compute.watchdog import Stall, Watchdog
from slurmkit.core import requests, slurm
from slurmkit.core.errors import say
from slurmkit.core.events import EventLog
from slurmkit.core.files import write_json
from slurmkit.core.history import End, Fault, Outcome, Progress
from slurmkit.core.link import Stage
from slurmkit.core.workload import SMOKE_STEPS

NODE_SILENCE_S = 20
_LONGEST_GAP_S = 3
_LAST_WORDS_S = 1  # For the other ranks' errors, and the failing rank's own exit.
_EXIT_AFTER_PAUSE_S = 5  # For trackers to flush.
_WARNINGS = {
    "signal": "got the warning signal",
    "time-limit": "the time limit is near",
    "preempted": "Slurm is ending this allocation",
    "terminated": "told to terminate",
    "stop": "asked to stop",
}


class Attempt:
    def __init__(self, plan: Plan, interruptions: Interruptions) -> None:
        self.plan, self.interruptions = plan, interruptions
        self.allocation = interruptions.allocation
        self.events = EventLog(plan.folder.events)
        self.began = self.heard_at = time.monotonic()
        self.listened_s = 0.0
        self.tally = Tally(plan.nodes(self.allocation), has_image=bool(plan.workload.container))
        self.watchdog = Watchdog(plan.workload.hang_timeout_s, 0)
        self.dumps: dict[str, StackDump] = {}
        self.saving_nodes: set[str] = set()
        self.ordered: set[str] = set()
        self.usage = Usage()
        self.standby: Standby | None = None  # For the next attempt; the caller has to use or end it.

    def run(self, standby: Standby | None = None) -> tuple[Outcome, Progress]:
        pod = self.interruptions.pod
        where = {"kubernetes": pod.job} if pod else {}
        self.events.write("start", job_id=slurm.own_job_id(), nodes=self.tally.nodes, **where)
        inbox = self.interruptions.inbox
        self.launch = (standby and standby.call(inbox)) or Launch(self.plan, self.allocation, inbox)
        self.fleet = self.launch.fleet
        try:
            if self.launch.layout:
                self.fleet.order("go")
                self._begin()
            self._listen()
        finally:
            self.fleet.close(patience_s=1 if self.tally.lost or not self.tally.launched else 20)
        if usage := self.usage.news(time.monotonic(), final=True):
            self.events.write("usage", **usage)
        outcome = self.tally.outcome()
        if pod and outcome.end == End.NOT_LAUNCHED and self.interruptions.warning:
            outcome = replace(outcome, detail="interrupted before all the pods had started")
        if self._overran_smoke_test():
            detail = (
                f"the script ignores --max-steps {SMOKE_STEPS}: it reached step {self.tally.progress.step}"
            )
            outcome = Outcome(End.CRASHED, detail, fault=Fault.SCRIPT)
        interruptions = self.interruptions
        return replace(
            outcome, warning=interruptions.cause, warned_at_once=interruptions.instant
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
        if message["at"] < self.began or not self.tally.includes(message["node"]):
            return  # From the attempt before.
        if kind == "lost":  # The stream to a pod has broken.
            if message["node"] not in self.tally.waited_for():
                return
            self.tally.lost.add(message["node"])
            message = {**message, "kind": "agent-ended", "t": time.time()}
        # While nothing at all gets through, as when the log's storage stalls, no node's silence counts.
        self.listened_s += min(max(0, message["at"] - self.heard_at), _LONGEST_GAP_S)
        self.heard_at = message["at"]
        self.tally.add(message, self.listened_s)
        self.usage.add(message)
        if kind == "hello":
            self.launch.greet(message)
            if self.launch.layout:
                self._begin()
        elif kind == "signal":
            self.interruptions.on_agent_signal(message["number"])
        elif kind == "beat" and self.tally.launched:
            self.watchdog.observe(message, self.listened_s)
            self.saving_nodes.discard(message["node"])
            if any(stage == Stage.SAVE for stage, _ in message["stages"]):
                self.saving_nodes.add(message["node"])
        elif kind == "stacks" and message["name"] in self.dumps:
            self.dumps[message["name"]].waiting_for.discard(message["node"])

    def _begin(self) -> None:
        self.tally.launched = True
        self.watchdog = Watchdog(self.plan.workload.hang_timeout_s, self.listened_s)
        self.launch.record()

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
        for name in [name for name, dump in self.dumps.items() if dump.ready]:
            self.tally.hang = self.dumps.pop(name).conclude() or self.tally.hang
        if (progress := self.tally.progress).save_s:
            self.interruptions.check_time_to_save(progress.save_s + (progress.step_time_s or 0))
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
        if tally.progress.step > tally.progress.first_step and self._order_once("share-cache"):
            self._start_standby()  # Only now, so that it does not slow this attempt's start.
        if interruptions.warning and not tally.completed:
            self._heed_warning(interruptions.warning)
        if tally.paused or tally.completed:
            self._order_once("halt", grace_s=_EXIT_AFTER_PAUSE_S)
        elif tally.failed and not (tally.cut_off and not tally.lost and interruptions.kill_follows):
            self._order_once("halt", grace_s=0 if tally.rank_was_killed else _LAST_WORDS_S)

    def _start_standby(self) -> None:
        if self.plan.workload.standby:
            self.standby = Standby(replace(self.plan, folder=self.plan.folder.successor), self.allocation)

    def _heed_warning(self, warning: str) -> None:
        tally, interruptions = self.tally, self.interruptions
        resumes = self.plan.resumes(tally.progress)
        no_way_on = interruptions.kill_follows or warning == "stop"
        if not tally.launched:
            if no_way_on or tally.setting_up:
                self._order_once("halt", grace_s=0)
            return
        if self._order_once("pause"):
            self.events.write("warning", cause=warning)
            why = "a pod is ending" if interruptions.pod and warning == "preempted" else _WARNINGS[warning]
            say(f"{why}: {'saving, then pausing' if resumes else 'no Loop is there to save'}")
        can_save = tally.progress.used_loop or self.plan.workload.forward_signal
        if no_way_on and not can_save and self._order_once("terminate"):
            tally.cut_off = not tally.failed
            interruptions.clock.terminate(time.time())
        saving = bool(self.saving_nodes) or tally.forwarded
        late = time.time() > interruptions.clock.deadline(saving)
        overdue = late and (resumes or interruptions.kill_follows)
        if (overdue or interruptions.impatient) and self._order_once("halt", grace_s=0):
            tally.cut_off = True

    def _order_once(self, kind: str, **fields: Any) -> bool:
        if kind in self.ordered:
            return False
        self.ordered.add(kind)
        self.fleet.order(kind, **fields)
        return True

    def _ask_for_stacks(self, name: str, stall: Stall | None) -> None:
        self.dumps[name] = StackDump(self.plan.folder, name, self.tally.nodes, stall)
        self.fleet.order("stacks", name=name)

    def _now(self) -> Progress:
        return replace(self.tally.progress, runtime_s=round(time.monotonic() - self.began, 3))
