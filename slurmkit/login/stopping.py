"""Ends runs for good: by a request where a supervisor listens, and by scancel where none does."""

import contextlib
import time
from collections.abc import Sequence

from slurmkit.core import catalog, requests, slurm
from slurmkit.core.errors import SlurmError, SlurmkitError, say
from slurmkit.core.files import read_json
from slurmkit.core.rundir import RunDir
from slurmkit.login.status import Status, last_owner, statuses
from slurmkit.login.waiting import watch

_HEED_S = 15  # After which `--now` no longer waits for the supervisor.


def stop(runs: Sequence[RunDir], now: bool = False) -> list[Status]:
    """Returns when they have ended. A run that requeues in the meantime is caught in the queue."""
    asked: set[str] = set()
    cancelled: set[str] = set()
    began, found = time.monotonic(), []
    for found in watch(runs):
        overdue = now and time.monotonic() - began > _HEED_S
        to_cancel = set()
        for run, status in zip(runs, found, strict=True):
            in_pods = _kubernetes_job(run) is not None  # Pod 0 listens while it waits for the others, too.
            listens = status.state == "running" or (in_pods and status.state == "pending")
            if listens and status.run_dir not in asked:
                _request(run, requests.STOP_NOW if now else requests.STOP, status)
                asked.add(status.run_dir)
            elif not status.ended and not in_pods and (status.state == "pending" or overdue):
                if status.job_id is None:
                    raise SlurmkitError(
                        f"{run.path} has no supervisor that answers", "See `slurmkit status`."
                    )
                to_cancel.add(status.job_id)
        if fresh := sorted(to_cancel - cancelled):
            slurm.call("scancel", *fresh)
            cancelled.update(fresh)
    for status in found:
        if status.job_id and status.state == "stopped" and status.job_id not in cancelled:
            with contextlib.suppress(SlurmError):  # A preemption may have requeued it during the save.
                slurm.call("scancel", "--state=PENDING", status.job_id)
    for run, status in zip(runs, found, strict=True):
        if status.state == "paused" and (name := _kubernetes_job(run)):
            raise SlurmkitError(
                f"{run.path.name} has no pod to ask, and Kubernetes may start one",
                f"Keep it from coming back: kubectl delete job {name} (or pytorchjob {name}).",
            )
    return found


def _kubernetes_job(run: RunDir) -> str | None:
    return owner.kubernetes if (owner := last_owner(run)) else None


def warn_of_namesakes(names: Sequence[str], chosen: Sequence[RunDir]) -> None:
    """A name means its latest run alone, and whoever typed it may think that all have stopped."""
    others = [run for run in catalog.known_runs() if run not in chosen]
    others = [run for run in others if (read_json(run.job_file) or {}).get("name") in names]
    if live := [run.path.name for run, one in zip(others, statuses(others), strict=True) if not one.ended]:
        say(f"warning: earlier runs of that name go on: {' '.join(live[:10])}{' ...' * (len(live) > 10)}")


def _request(run: RunDir, kind: str, status: Status) -> None:
    try:
        requests.send(run, kind, status.job_id)
    except OSError as error:
        hint = f"`scancel {status.job_id}` ends it without slurmkit." if status.job_id else ""
        raise SlurmkitError(f"cannot leave a request in {run.requests}: {error.strerror}", hint) from None
    if kind == requests.STOP:
        say(f"asked {run.path.name} to save and stop. It will, even if you do not wait")
