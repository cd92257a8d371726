"""Puts the job back in the queue, without undoing a cancellation and without a needless wait."""

import os
import tempfile
import time
from collections.abc import Sequence

from slurmkit.compute.allocation import Allocation
from slurmkit.compute.policy import JobState
from slurmkit.core import slurm
from slurmkit.core.errors import SlurmError, SlurmUnavailable, say

_PATIENCE_S = 600
_HOLD_S = 6  # A start in the same second as the requeue can have its credential refused.


def requeue(allocation: Allocation, exclude: Sequence[str], lost: Sequence[str]) -> JobState:
    """Returns the job's state afterwards: REQUEUED, CANCELLED, or any other if Slurm would not do it."""
    changes: dict[str, str] = {}
    asked = False
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        if (job := allocation.look_up()) is None:
            time.sleep(2)
            continue
        state = allocation.state_of(job)
        if state == JobState.REQUEUED:
            _update_pending(allocation.job_id, changes)
        if state in (JobState.REQUEUED, JobState.CANCELLED) or asked:
            return state
        try:
            if exclude and not changes:
                changes = _avoid(allocation, job.partition, exclude, lost)
            # Without `Incomplete`, a cancellation that lands just before would be undone.
            guard = [] if state == JobState.TIMED_OUT else ["Incomplete"]
            slurm.call("scontrol", "requeue", *guard, allocation.job_id)
            asked = True
        except SlurmUnavailable:
            pass  # It may have got through, so look before asking again.
        except SlurmError as error:
            say(error.message)
            asked = True
    return JobState.RUNNING


def affordable(exclude: Sequence[str], usable: set[str], needed: int) -> list[str]:
    """The latest suspects that can be left out of `usable` while enough nodes remain."""
    suspects = [node for node in exclude if node in usable]
    return suspects[max(0, len(suspects) - (len(usable) - needed)) :]


def _avoid(
    allocation: Allocation, partition: str, exclude: Sequence[str], lost: Sequence[str]
) -> dict[str, str]:
    """The job's new settings, which Slurm accepts only once it is pending."""
    record = slurm.show_job(allocation.job_id)
    required = [node for node in slurm.hostnames(slurm.field(record, "ReqNodeList")) if node not in lost]
    # The list is replaced as a whole, so the user's own exclusions have to be carried over.
    by_user = [node for node in slurm.hostnames(slurm.field(record, "ExcNodeList")) if node not in exclude]
    members = slurm.call("sinfo", "--noheader", "--Node", "--format=%N", f"--partition={partition}").split()
    usable = set(members) - set(by_user) - set(required)
    excluded = affordable(exclude, usable, len(allocation.nodes) - len(required))
    if kept := [node for node in exclude if node not in excluded]:
        say(f"not excluding {', '.join(kept)}: the job could not start without them")
    changes = {"ExcNodeList": ",".join([*by_user, *excluded])}
    if lost and _shrink(allocation, lost):
        changes |= {"NumNodes": f"{len(allocation.nodes)}-{len(allocation.nodes)}"}
        changes |= {"ReqNodeList": ",".join(required)}
    return changes


def _shrink(allocation: Allocation, lost: Sequence[str]) -> bool:
    """Give dead nodes back first. A requeued job waits for all its nodes to confirm, or to time out."""
    survivors = ",".join(node for node in allocation.nodes if node not in lost)
    with tempfile.TemporaryDirectory() as folder:  # scontrol writes two shell scripts where it runs.
        try:
            slurm.call(
                "scontrol", "update", f"JobId={allocation.job_id}", f"NodeList={survivors}", cwd=folder
            )
        except SlurmError as error:
            return isinstance(error, SlurmUnavailable)
    return True


def _update_pending(job_id: str, changes: dict[str, str]) -> None:
    if changes:
        try:
            slurm.call("scontrol", "update", f"JobId={job_id}", *(f"{key}={changes[key]}" for key in changes))
        except SlurmError as error:
            say(f"warning: could not set {changes} on the requeued job: {error.message}")
    if os.environ.get("SLURMKIT_FAST_REQUEUE", "1").lower() not in ("0", "false", "no", "off"):
        try:
            slurm.call("scontrol", "update", f"JobId={job_id}", f"StartTime=now+{_HOLD_S}")
        except SlurmError:
            say("Slurm holds a requeued job for about two minutes, and would not shorten that")
