"""Any pod but the first: for each attempt it starts an agent, and relays between that and pod 0."""

import contextlib
import os
import signal
import socket
import threading
import time
from queue import Empty, SimpleQueue

from slurmkit.compute.backends.agents import Fleet, Step
from slurmkit.compute.backends.container import Entrance
from slurmkit.compute.backends.kubernetes.connection import Wire
from slurmkit.compute.protocol import orders, reports
from slurmkit.compute.protocol.message import Message
from slurmkit.core.config.workload import Workload
from slurmkit.core.errors import EXIT_PAUSED, say
from slurmkit.core.hub import hub_cache
from slurmkit.core.rank.signals import INTERRUPTS
from slurmkit.core.runs import owners
from slurmkit.core.runs.directory import RunDir
from slurmkit.core.runs.history import Action, End, read_attempt
from slurmkit.core.runs.pod import EXIT_REPLACE, Pod, read_beacon

_EXIT_BY_ACTION: dict[str, int] = {Action.FAIL: 1, Action.STOP: EXIT_PAUSED}
_CONNECT_S = 3
_LOOK_S = 10
_AGENT_LEAVES_S = 70  # It spends up to a minute on ranks that will not die.


class Relay:
    def __init__(self, pod: Pod, run: RunDir, workload: Workload) -> None:
        self.pod, self.run_dir, self.workload = pod, run, workload
        self.inbox: SimpleQueue[Message | None] = SimpleQueue()
        self.evicted = False
        self._followed_claim = self._next_look = 0.0
        for number in INTERRUPTS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)
        self._owner_at_first = next(owners.newest_first(run), None)

    def _on_signal(self, number: int, _: object) -> None:
        self.evicted |= number != signal.SIGUSR1
        self.inbox.put(reports.Signal(node=self.pod.name, number=signal.SIGTERM if self.evicted else number))

    def run(self) -> int:
        say(f"{self.pod.name} follows pod-0, whose log tells the story of {self.run_dir.path}")
        while True:
            with contextlib.suppress(OSError):  # Storage that fails now may answer at the next look.
                if (code := self._verdict()) is not None:
                    return code
            if self.evicted:
                return EXIT_REPLACE
            if wire := self._call():
                self._serve(wire)
            else:
                time.sleep(0.5)

    def _verdict(self) -> int | None:
        """The exit code, if the run is over. An earlier job's failure or stop does not bind this one."""
        run = self.run_dir
        if not run.exists() or not run.has_command(self.workload.command):
            return None
        if not (attempts := run.attempts()) or (last := read_attempt(attempts[-1])).reopened:
            return None
        if last.outcome and last.outcome.end == End.FINISHED:
            say("the run has finished")
            return 0
        owner = next(owners.newest_first(run), None)
        left = owner and owner.released and owner != self._owner_at_first
        return _EXIT_BY_ACTION.get(last.decision.action) if left and last.decision else None

    def _call(self) -> Wire | None:
        """The address comes from the volume, since DNS goes on naming a replaced pod for a while."""
        try:
            if not (beacon := read_beacon(self.run_dir)) or not beacon.fresh or not beacon.port:
                return None
            wire = Wire(socket.create_connection((beacon.ip, beacon.port), _CONNECT_S))
            self._followed_claim = beacon.claimed_at
        except OSError:
            return None
        about = {"job": self.pod.job, "name": self.pod.name, "machine": self.pod.machine}
        if wire.introduce(self.run_dir, about):
            return wire
        wire.close()
        return None

    def _serve(self, wire: Wire) -> None:
        """One attempt, which lasts until pod 0 hangs up."""
        self.inbox = inbox = SimpleQueue[Message | None]()
        threading.Thread(target=_read_orders, args=(wire, inbox), daemon=True).start()
        fleet: Fleet | None = None
        while (fleet or not self.evicted) and (message := self._next_message()):
            if fleet and isinstance(message, orders.Order):
                fleet.order(message)
            elif fleet:
                wire.send(message.as_json())
            elif isinstance(message, orders.StartAgent):
                env = {**os.environ, **hub_cache.job_environment(os.environ, in_slurm=False)}
                entrance = Entrance(self.workload, self.run_dir)
                fleet = Fleet([Step([self.pod.name], [])], env, inbox.put, entrance, head=self.pod.names[0])
        wire.close()
        if fleet:
            fleet.close(_AGENT_LEAVES_S)
        else:
            time.sleep(0.5)  # Pod 0 may have turned this pod away.

    def _next_message(self) -> Message | None:
        """None once pod 0 has hung up. A frozen one never does, so the beacon tells that it was replaced."""
        while True:
            if time.monotonic() >= self._next_look:
                self._next_look = time.monotonic() + _LOOK_S
                with contextlib.suppress(OSError):
                    if (beacon := read_beacon(self.run_dir)) and beacon.claimed_at > self._followed_claim:
                        return None
            with contextlib.suppress(Empty):
                return self.inbox.get(timeout=_LOOK_S)


def _read_orders(wire: Wire, inbox: SimpleQueue[Message | None]) -> None:
    for order in filter(None, map(orders.Order.from_json, wire)):
        inbox.put(order)
    inbox.put(None)
