"""Runs the user's `on_end` command, once the run will not go on by itself."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from slurmkit.compute.backends.base import JobState
from slurmkit.compute.backends.interruptions import Interruptions
from slurmkit.core.checkpoints.store import Store
from slurmkit.core.config.workload import Workload
from slurmkit.core.errors import SlurmkitError, say
from slurmkit.core.runs import owners
from slurmkit.core.runs.directory import RunDir
from slurmkit.core.runs.events import EventLog, read_events
from slurmkit.core.runs.history import FINAL_STATES, Action, Attempt, Decision
from slurmkit.core.secrets import redact_text
from slurmkit.core.waits import scaled

_PATIENCE_S = 60
_LEAVING_S = 10  # A finished job that is still there at its time limit ends as TIMEOUT.
_LONGEST_VALUE = 4096


def after_decision(
    workload: Workload, interruptions: Interruptions, last: Attempt, decision: Decision, diagnosed: str | None
) -> None:
    run, outcome = interruptions.run, last.outcome
    if not (workload.job.on_end and decision.action in FINAL_STATES and run and outcome):
        return
    if (workload.smoke and decision.action == Action.FINISH) or not _is_first_time(run):
        return
    if decision.action == Action.FAIL:
        cause = diagnosed or outcome.cause or outcome.end
    elif decision.action == Action.FINISH:
        cause = ""
    else:
        cause = "cancelled" if decision.cancelled else outcome.warning or outcome.end
    note = "; ".join(filter(None, [outcome.detail, decision.reason]))
    facts = {"STATE": FINAL_STATES[decision.action], "CAUSE": cause, "NOTE": note}
    _call(workload, _about(run, workload, last.progress.step) | facts, interruptions.clock.end)


@contextlib.contextmanager
def after_errors(workload: Workload, interruptions: Interruptions, run_dir: Path | None) -> Iterator[None]:
    """Also tell of a job that ends because the supervisor itself cannot go on."""
    try:
        yield
    except Exception as error:
        run = interruptions.run or (RunDir(run_dir.absolute()) if run_dir else None)
        if workload.job.on_end and not (run and _is_held_by_another(run, interruptions.backend.job_id)):
            note = error.message if isinstance(error, SlurmkitError) else repr(error)
            facts = _why_given_up(interruptions) | {"NOTE": note}
            _call(workload, _about(run, workload) | facts, interruptions.clock.end)
        raise


def _why_given_up(interruptions: Interruptions) -> dict[str, str]:
    if not interruptions.told_to_leave:
        return {"STATE": "failed", "CAUSE": "not-launched"}
    is_cancelled = interruptions.warning != "stop" and interruptions.find_state() == JobState.CANCELLED
    return {"STATE": "stopped", "CAUSE": "cancelled" if is_cancelled else str(interruptions.warning)}


def _is_first_time(run: RunDir) -> bool:
    """Slurm may start a job again after its end, so the last attempt records that the command has run."""
    with contextlib.suppress(OSError, IndexError):
        events = run.attempts()[-1].events
        if any(event["event"] == "on-end" for event in read_events(events)):
            return False
        EventLog(events).write("on-end")
    return True


def _is_held_by_another(run: RunDir, job_id: str | None) -> bool:
    with contextlib.suppress(OSError):
        if (owner := next(owners.newest_first(run), None)) and not owner.released:
            return owner.job_id != job_id or (job_id is None and owners.process_lives(run, owner))
    return False


def _about(run: RunDir | None, workload: Workload, step: int = 0) -> dict[str, str]:
    name = os.environ.get("SLURM_JOB_NAME") or workload.default_name
    with contextlib.suppress(OSError, SlurmkitError):  # The storage may be what has failed.
        if run:
            name, step = run.job()["name"], step or Store(run.path).last_committed_step() or 0
    return {"RUN": str(run.path) if run else "", "NAME": name, "STEP": str(step)}


def _call(workload: Workload, facts: dict[str, str], job_ends_at: float) -> None:
    variables = {
        f"SLURMKIT_END_{name}": redact_text(text).replace("\0", "")[:_LONGEST_VALUE]
        for name, text in facts.items()
    }
    patience_s = min(scaled(_PATIENCE_S, at_least=5), max(1, job_ends_at - time.time() - _LEAVING_S))
    try:
        process = subprocess.Popen(
            str(workload.job.on_end),
            shell=True,
            executable=shutil.which("bash"),
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        if code := process.wait(patience_s):
            say(f"warning: the on_end command exited with code {code}")
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        say(f"warning: the on_end command was killed after {patience_s:.0f} s")
    except (OSError, ValueError) as error:
        say(f"warning: the on_end command could not be started: {error}")
