"""Gathers what is known about runs, with one query to Slurm however many they are."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from slurmkit.analysis.reasons import in_plain_words
from slurmkit.analysis.state import Evidence, state_of
from slurmkit.core import owners, slurm
from slurmkit.core.checkpoints import Store
from slurmkit.core.errors import SlurmError
from slurmkit.core.history import Progress, read_attempt
from slurmkit.core.rundir import RunDir

_SLURM_PATIENCE_S = 5
_EXIT_PAUSED = 75


@dataclass(frozen=True)
class Status:
    """A run at one moment. The fields are the keys of `slurmkit status --json`."""

    name: str
    state: str
    note: str
    step: int
    max_steps: int | None
    loss: float | None
    checkpoint_step: int | None
    attempts: int
    job_id: str | None
    run_dir: str
    time_left_s: float | None = None  # Of training, at the latest pace.
    expected_start: float | None = None  # Slurm's estimate, in seconds since the epoch.
    exit_code: int | None = None  # As of `slurmkit run`, once the run has ended.

    @property
    def ended(self) -> bool:
        return self.state not in ("pending", "running")

    @property
    def succeeded(self) -> bool:
        return self.state == "finished"


class SlurmView:
    """Slurm's answer about some jobs, which is asked for again only once it is `max_age_s` old."""

    def __init__(self, max_age_s: float = 0) -> None:
        self.max_age_s = max_age_s
        self.queue: dict[str, slurm.QueuedJob] | None = {}  # None if Slurm did not answer.
        self.accounted: dict[str, str] = {}
        self._asked: set[str] = set()
        self._asked_at = -math.inf

    def refresh(self, job_ids: set[str]) -> None:
        leaving = any(job.state == "COMPLETING" for job in (self.queue or {}).values())
        max_age_s = self.max_age_s / 3 if leaving else self.max_age_s
        if job_ids <= self._asked and time.monotonic() - self._asked_at < max_age_s:
            return
        try:
            self.queue = slurm.queue(job_ids, _SLURM_PATIENCE_S)
            self.accounted = slurm.final_states(job_ids - self.queue.keys())
        except SlurmError:
            self.queue = None
        self._asked, self._asked_at = job_ids, time.monotonic()


def last_owner(run: RunDir) -> owners.Owner | None:
    return next(owners.newest_first(run), None)


def statuses(runs: Sequence[RunDir], view: SlurmView | None = None) -> list[Status]:
    last_owners = [last_owner(run) for run in runs]
    view = view or SlurmView()
    view.refresh({owner.job_id for owner in last_owners if owner and owner.job_id and not owner.released})
    return [_status(run, owner, view) for run, owner in zip(runs, last_owners, strict=True)]


def _status(run: RunDir, owner: owners.Owner | None, view: SlurmView) -> Status:
    folders = run.attempts()
    last = read_attempt(folders[-1]) if folders else None
    job_id = owner.job_id if owner else None
    job = (view.queue or {}).get(job_id or "")
    evidence = Evidence(
        owner,
        last,
        supervisor_lives=owner is not None and job_id is None and owners.process_lives(run, owner),
        slurm_answered=view.queue is not None,
        job=job,
        accounted_state=view.accounted.get(job_id or ""),
        missing_pods=owners.beacon_of(run, owner).waiting_for if owner and owner.kubernetes else (),
    )
    state, note = state_of(evidence)
    waits = job is not None and job.state == "PENDING" and state == "pending"
    if job and waits:
        note = in_plain_words(job.reason)
    elif job and state == "stopped" and job.reason.startswith("Dependency"):
        note += ", as the job that it waited for had not finished"
    progress = last.progress if last else Progress()
    checkpoint_step = Store(run.path).last_committed_step()
    step = progress.step if progress.used_loop else max(progress.step, checkpoint_step or 0)
    time_left_s = None
    if progress.max_steps and progress.step_time_s and state != "finished":
        from_step = step if state == "running" else checkpoint_step or 0
        time_left_s = round(max(0, progress.max_steps - from_step) * progress.step_time_s, 1)
    failure = (last.outcome.exit_code if last and last.outcome and not last.reopened else 1) or 1
    return Status(
        name=run.job()["name"],
        state=state,
        note=note,
        step=step,
        max_steps=progress.max_steps,
        loss=progress.metrics.get("loss"),
        checkpoint_step=checkpoint_step,
        attempts=len(folders),
        job_id=job_id,
        run_dir=str(run.path),
        time_left_s=time_left_s,
        expected_start=job.start_time if job and waits else None,
        exit_code={"finished": 0, "failed": failure, "paused": _EXIT_PAUSED, "stopped": _EXIT_PAUSED}.get(
            state
        ),
    )
