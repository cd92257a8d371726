"""Keeps a run's mirror up to date while its supervisor lives.

Child processes do all the talking, so that the supervisor stays small and can always walk away from a hang.
"""

import contextlib
import json
import math
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from slurmkit.compute.backends.deadlines import Clock
from slurmkit.compute.backends.interruptions import Interruptions
from slurmkit.core.checkpoints.mirror import identity
from slurmkit.core.checkpoints.mirror.pull import is_purged
from slurmkit.core.checkpoints.mirror.push import push_command, release_pins
from slurmkit.core.checkpoints.mirror.restore import depends_on_mirror
from slurmkit.core.checkpoints.store import Store
from slurmkit.core.config.mirror_url import require_library
from slurmkit.core.config.workload import Workload
from slurmkit.core.errors import CheckpointError, say
from slurmkit.core.rank.signals import WARNINGS
from slurmkit.core.runs import history, owners
from slurmkit.core.runs.directory import RunDir
from slurmkit.core.runs.events import EventLog
from slurmkit.core.runs.history import Action, Decision, End, Outcome, Progress
from slurmkit.core.versions import PYTHON

FINAL_WAIT_S = 600
SHORT_WAIT_S = 15  # Well inside the 30 s between Slurm's TERM and its KILL.
_RESPAWN_S = 30
_MARGIN_S = 5


@contextlib.contextmanager
def mirrored(
    run: RunDir, workload: Workload, interruptions: Interruptions, me: owners.Owner
) -> Iterator[Callable[[], None]]:
    """Gives the function to call before each attempt, which raises if the run's checkpoints are lost."""
    if not workload.mirror or workload.smoke:
        yield lambda: None
        return
    require_library(workload.mirror)
    mirror = _Mirror(run, workload.mirror, interruptions, me)
    try:
        yield mirror.before_attempt
        mirror.finish()
    finally:
        mirror.close()


class _Worker:
    def __init__(self, task: str, run: RunDir, url: str) -> None:
        self.result: dict[str, Any] | None = None
        self.ended = threading.Event()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)  # Slurm signals every descendant.
        try:
            self._process = subprocess.Popen(
                [*PYTHON, "-m", "slurmkit.compute.sidecars.mirror_worker", task, run.path, url],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        threading.Thread(target=self._await_result, daemon=True).start()

    def _await_result(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output, contextlib.suppress(ValueError, IndexError):
            self.result = json.loads(output.read().splitlines()[-1])
        self._process.wait()
        self.ended.set()

    def ask_to_finish(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"\n")

    def kill(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.stdin.close()
        self.ended.wait(1)  # No longer: it may be stuck in a file system.


class _Mirror:
    def __init__(self, run: RunDir, url: str, interruptions: Interruptions, me: owners.Owner) -> None:
        self.run, self.url, self.interruptions, self._me = run, url, interruptions, me
        self._follower: _Worker | None = None
        self._respawner = threading.Thread(target=self._keep_following, daemon=True)
        self._leaving = threading.Event()
        self._starting = threading.Lock()

    def before_attempt(self) -> None:
        store = Store(self.run.path)
        lost_its_record = store.last_committed_step() is None and bool(store.committed())
        if identity.current(self.run, self.url) is None or is_purged(self.run) or lost_its_record:
            self._restore()
        if self._respawner.ident is None:
            self._respawner.start()

    def _restore(self) -> None:
        vital = depends_on_mirror(self.run, self.url)
        worker = _Worker("restore", self.run, self.url)
        try:
            # For what looks like a new run this is only a precaution, and not worth a long wait.
            patience_s = math.inf if vital or is_purged(self.run) else SHORT_WAIT_S
            self._wait(worker, time.time() + patience_s, lambda: self.interruptions.told_to_leave)
        finally:
            worker.kill()
        result = worker.result
        if result and "error" in result:
            self._give_up(Action.FAIL, CheckpointError(result["error"], result["hint"]))
        if result is None and vital:
            error = CheckpointError(
                f"the checkpoints in {self.run.path} are gone or damaged, and fetching one was cut short",
                "Start the run again: what has arrived is kept.",
            )
            leaving = Action.REQUEUE if self.interruptions.is_coming_back() else Action.STOP
            self._give_up(leaving if self.interruptions.told_to_leave else Action.FAIL, error)

    def _give_up(self, action: Action, error: CheckpointError) -> NoReturn:
        """As an attempt of its own, so that `status` has the reason."""
        owners.require_newest(self.run, self._me)
        with contextlib.suppress(OSError):  # A full disk may be the reason.
            folder = self.run.new_attempt()
            EventLog(folder.events).write("start", job_id=self.interruptions.backend.job_id, nodes=[])
            history.record_end(folder, Outcome(End.NOT_LAUNCHED, error.message), Progress())
            history.record_decision(folder, Decision(action))
        raise error

    def _wait(self, worker: _Worker, deadline: float, give_up: Callable[[], bool]) -> None:
        def is_over() -> bool:
            nonlocal deadline
            if self.interruptions.ending:
                deadline = min(deadline, time.time() + SHORT_WAIT_S)
            return worker.ended.is_set() or time.time() > deadline or give_up()

        self.interruptions.loop.run_until(is_over)

    def _keep_following(self) -> None:
        told = False
        while follower := self._start_follower():
            follower.ended.wait()
            if not self._leaving.is_set() and not told:
                told = True
                reason = (follower.result or {}).get("error", "it was killed")
                say(f"warning: the mirror's uploader has ended, and is started again: {reason}")
            self._leaving.wait(_RESPAWN_S)

    def _start_follower(self) -> _Worker | None:
        with self._starting:
            if self._leaving.is_set():
                return None
            self._follower = _Worker("follow", self.run, self.url)
            return self._follower

    def _stop_respawning(self) -> None:
        with self._starting:
            self._leaving.set()

    def finish(self) -> None:
        """Give the last checkpoint a bounded time to get there. Any requeue has been asked for by now."""
        self._stop_respawning()
        if (step := Store(self.run.path).last_committed_step()) is None:
            return
        if self._follower is None or self._follower.ended.is_set():
            self._follower = _Worker("follow", self.run, self.url)
        self._follower.ask_to_finish()
        last = history.read_attempt(self.run.attempts()[-1]).decision if self.run.attempts() else None
        coming_back = last is not None and last.action == Action.REQUEUE
        deadline = last_moment(
            time.time(), self.interruptions.clock, coming_back or self.interruptions.ending
        )
        self._wait(self._follower, deadline, lambda: self.interruptions.impatient)
        if (self._follower.result or {}).get("mirrored"):
            say(f"step {step} is in the mirror")
        elif not coming_back:
            say(f"warning: the mirror may lack step {step}. To copy it: {push_command(self.run)}")

    def close(self) -> None:
        self._stop_respawning()
        if self._follower:
            self._follower.kill()
            release_pins(self.run, "job")


def last_moment(now: float, clock: Clock, hurried: bool) -> float:
    """Until when the last upload may take. A job that waits into its time limit would end as TIMEOUT."""
    return min(now + (SHORT_WAIT_S if hurried else FINAL_WAIT_S), clock.deadline(saving=False) - _MARGIN_S)
