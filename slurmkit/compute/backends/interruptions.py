"""Turns signals, requests and the time limit into one question: should the ranks pause, and why?"""

import math
import signal
import threading
import time
from collections.abc import Callable
from functools import partial

from slurmkit.compute.backends.base import Backend, JobState
from slurmkit.compute.backends.deadlines import Clock
from slurmkit.compute.backends.event_loop import EventLoop
from slurmkit.core.errors import say
from slurmkit.core.rank.signals import INTERRUPTS
from slurmkit.core.runs import requests
from slurmkit.core.runs.directory import RunDir
from slurmkit.core.slurm import QueuedJob
from slurmkit.core.units import format_duration


class Interruptions:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.loop = EventLoop(self._make_round)
        self.run: RunDir | None = None  # Once it is ours, its requests are too.
        self.clock = Clock()
        self.job: QueuedJob | None = None  # As last seen.
        self.warning: str | None = None
        self.instant = False
        self.ending = False  # TERM or Ctrl-C has reached the supervisor itself.
        self.impatient = False  # A second Ctrl-C, or `stop --now`.
        self.wants_restart: Callable[[], bool] = lambda: False
        self.restarting = False  # Apart from `warning`, so that it can hide none.
        self.wanted_stacks: list[str] = []
        self._looking = threading.Lock()
        self._looked_at = -math.inf
        self._limit_s = math.inf
        self._checked_up_to_s = 2.0
        for number in INTERRUPTS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                signal.signal(number, lambda number, _: self.loop.post(partial(self._on_own_signal, number)))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)

    @property
    def told_to_leave(self) -> bool:
        return self.ending or self.warning == "stop"

    @property
    def kill_follows(self) -> bool:
        """Some of the ranks are about to be killed, whether or not they can save."""
        return self.ending or self._is_evicted

    @property
    def _is_evicted(self) -> bool:
        return self.backend.replaces_nodes and self.warning == "preempted"

    @property
    def reason_to_pause(self) -> str | None:
        return self.warning or ("restart" if self.restarting else None)

    @property
    def cause(self) -> str | None:
        """Some sites announce a preemption with the time limit's signal."""
        preempted = self.warning == "signal" and self.job and self.job.preempted
        return "preempted" if preempted else self.reason_to_pause

    def wait(self, seconds: float) -> bool:
        """Returns False, and sooner, if the supervisor is told to leave."""
        deadline = time.monotonic() + seconds
        self.loop.run_until(lambda: self.told_to_leave or time.monotonic() > deadline)
        return not self.told_to_leave

    def look(self) -> None:
        """Ask the scheduler about the job. This blocks for as long as a stalled controller likes."""
        if (job := self.backend.look()) and job.state in ("RUNNING", "SIGNALING"):
            self.clock.start, self.clock.end = job.start_time or -math.inf, job.end_time or math.inf
            if not job.preempted:
                self._limit_s = self.clock.limit_s
        self.job, self._looked_at = job or self.job, time.time()

    def find_state(self) -> JobState:
        """What has become of the job, as `look` finds it now."""
        self.look()
        return self.backend.state(self.job, self.ending)

    def is_coming_back(self) -> bool:
        """Whether the scheduler is ending this supervisor, and will start another."""
        if self.warning == "stop":
            return False
        return self._is_evicted or (self.ending and self.find_state() == JobState.REQUEUED)

    def look_soon(self) -> None:
        def look() -> None:
            try:
                self.look()
            finally:
                self._looking.release()

        if self._looking.acquire(blocking=False):
            threading.Thread(target=look, daemon=True).start()

    def _on_own_signal(self, number: int) -> None:
        if number == signal.SIGUSR1:
            self._on_usr1()
            return
        self.impatient |= self.ending and number == signal.SIGINT
        self.ending = True
        if self.backend.in_slurm and number == signal.SIGTERM:
            self.clock.terminate(time.time())
        self.warn(self.backend.cause_of_signal(number))

    def on_agent_signal(self, number: int) -> None:
        if number == signal.SIGUSR1:
            self._on_usr1()
        elif self.warning in (None, "signal"):
            self.warning = self.backend.cause_of_agents_term
            self.look_soon()  # A preemption moves the job's end forward.

    def _on_usr1(self) -> None:
        if self.warning:
            return
        self.look_soon()  # It may stand in for a preemption's TERM.
        instant = self.clock.is_instant(time.time())
        lead_s = (self.backend.warning_lead_s() or 0) if instant else 0
        # A lead that suits the full time can take up nearly all of a gap.
        fills_gap = self._limit_s / 2 <= lead_s and self.backend.has_time_min()
        if instant and (lead_s >= self._limit_s or fills_gap):
            say(
                f"warning: --signal asks for the warning {lead_s} s before the end, but the limit is only "
                f"{format_duration(self.clock.limit_s)}, so it came at once. Ignoring it, and pausing "
                f"{format_duration(self.clock.end - self.clock.own_warning_at)} before the end instead. "
                f"Raise --time{'-min' * fills_gap}, or lower N in --signal=B:USR1@N."
            )
        else:
            self.instant = instant
            self.warn("signal")

    def warn(self, cause: str) -> None:
        if self.warning is None or cause == "stop":
            self.warning = cause

    def stop(self, now: bool) -> None:
        self.warn("stop")
        self.impatient |= now

    def _make_round(self) -> None:
        due = self.clock.own_warning_at
        if self.warning is None and time.time() >= due:
            if self._looked_at < due:  # The limit may have been raised.
                self.look_soon()
            else:
                self.warn("time-limit")
        elif self.job is None and time.time() - self._looked_at > 30:
            self.look_soon()
        self.restarting = self.restarting or self.wants_restart()
        for kind, name in requests.take(self.run, self.backend.job_id) if self.run else ():
            if kind in (requests.STOP, requests.STOP_NOW):
                self.stop(now=kind == requests.STOP_NOW)
            elif kind == requests.STACKS:
                self.wanted_stacks.append(name)

    def check_time_to_save(self, needed_s: float) -> None:
        """Say so if a step and a save take longer than the notice that this job gets."""

        def check() -> None:
            for problem in self.backend.short_notice(needed_s, self.job):
                say(f"warning: {problem}")

        if needed_s > self._checked_up_to_s:
            self._checked_up_to_s = 2 * needed_s
            threading.Thread(target=check, daemon=True).start()

    def clear(self) -> None:
        """Forget what the last attempt was warned of. An order to leave may have come since, and stays."""
        if self.told_to_leave:
            return
        self.warning, self.instant = None, False
        if self.backend.replaces_nodes:  # The end that was near was another node's.
            self.clock = Clock()
