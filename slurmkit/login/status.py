"""Gathers what is known about runs, with one query to Slurm however many they are."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from slurmkit.analysis.state import Evidence, state_of
from slurmkit.core import owners, slurm
from slurmkit.core.checkpoints import Store
from slurmkit.core.errors import SlurmError
from slurmkit.core.history import Progress, read_attempt
from slurmkit.core.rundir import RunDir

_SLURM_PATIENCE_S = 5


@dataclass(frozen=True)
class Status:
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


def statuses(runs: Sequence[RunDir]) -> list[Status]:
    last_owners = [next(reversed(owners.all_owners(run)), None) for run in runs]
    job_ids = {owner.job_id for owner in last_owners if owner and owner.job_id and not owner.released}
    queue, accounted = None, {}
    with contextlib.suppress(SlurmError):
        queue = slurm.queue(job_ids, _SLURM_PATIENCE_S)
        accounted = slurm.final_states(job_ids - queue.keys())
    return [_status(run, owner, queue, accounted) for run, owner in zip(runs, last_owners, strict=True)]


def _status(
    run: RunDir,
    owner: owners.Owner | None,
    queue: dict[str, slurm.QueuedJob] | None,
    accounted: dict[str, str],
) -> Status:
    folders = run.attempts()
    last = read_attempt(folders[-1]) if folders else None
    job_id = owner.job_id if owner else None
    evidence = Evidence(
        owner,
        last,
        supervisor_lives=owner is not None and job_id is None and owners.process_lives(run, owner),
        slurm_answered=queue is not None,
        job=(queue or {}).get(job_id or ""),
        accounted_state=accounted.get(job_id or ""),
    )
    state, note = state_of(evidence)
    progress = last.progress if last else Progress()
    checkpoint_step = Store(run.path).last_committed_step()
    return Status(
        name=run.job()["name"],
        state=state,
        note=note,
        step=max(progress.step, checkpoint_step or 0) if not progress.used_loop else progress.step,
        max_steps=progress.max_steps,
        loss=progress.metrics.get("loss"),
        checkpoint_step=checkpoint_step,
        attempts=len(folders),
        job_id=job_id,
        run_dir=str(run.path),
    )
