"""Who holds a run. Claims are numbered files, because shared file systems often have no locks."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace

import psutil

from slurmkit.core import slurm
from slurmkit.core.errors import SlurmkitError, SlurmUnavailable
from slurmkit.core.files import from_fields, numbered, read_json, write_json
from slurmkit.core.pod import Beacon, read_beacon
from slurmkit.core.rundir import RunDir

SILENT_FOR_DEAD_S = 120


@dataclass(frozen=True)
class Owner:
    job_id: str | None
    restart_count: int = 0
    host: str | None = None  # With `pid`, absent while the job is only queued.
    pid: int | None = None
    time: float = field(default_factory=time.time)
    released: bool = False  # The supervisor has left, and its job will not come back.
    kubernetes: str | None = None  # The name of the Kubernetes job whose pod 0 this is.


def this_process() -> Owner:
    restart_count = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    return Owner(slurm.own_job_id(), restart_count, socket.gethostname(), os.getpid())


def _claims(run: RunDir) -> list[tuple[int, Owner]]:
    records = ((number, read_json(path)) for number, path in numbered(run.owners, suffix=".json"))
    return [(number, from_fields(Owner, record)) for number, record in records if record]


def all_owners(run: RunDir) -> list[Owner]:
    return [owner for _, owner in _claims(run)]


def newest_first(run: RunDir) -> Iterator[Owner]:
    """Each claim is read only when it is reached."""
    records = (read_json(path) for _, path in reversed(numbered(run.owners, suffix=".json")))
    return (from_fields(Owner, record) for record in records if record)


def beacon_of(run: RunDir, owner: Owner) -> Beacon:
    """A pod's last sign of life, which at first is its claim."""
    with contextlib.suppress(OSError):
        if (beacon := read_beacon(run)) and beacon.claimed_at == owner.time:
            return beacon
    return Beacon(owner.time, owner.time)


def process_lives(run: RunDir, owner: Owner) -> bool:
    """Whether the owner's supervisor runs. On another host, its progress file stands in for a pulse."""
    if owner.kubernetes:  # A pod and its replacement have the same host name and pids.
        return beacon_of(run, owner).fresh
    if owner.host != socket.gethostname() or owner.pid is None:
        pulses = [owner.time]
        with contextlib.suppress(OSError, IndexError):
            pulses.append(run.attempts()[-1].progress.stat().st_mtime)
        return time.time() - max(pulses) < SILENT_FOR_DEAD_S
    try:
        process = psutil.Process(owner.pid)
        reused_pid = process.create_time() > owner.time + 2
        return not reused_pid and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def holds(run: RunDir, owner: Owner, queue: Mapping[str, slurm.QueuedJob]) -> bool:
    """Whether the owner is still at work on the run, or queued to come back to it."""
    if owner.released:
        return False
    if owner.job_id is None:
        return process_lives(run, owner)
    return owner.job_id in queue and not queue[owner.job_id].ended


def _blocks(run: RunDir, owner: Owner, newcomer: Owner) -> bool:
    if owner.released or owner.job_id is None:
        return holds(run, owner, {})
    if owner.job_id == newcomer.job_id:
        same_allocation = owner.pid is not None and owner.restart_count == newcomer.restart_count
        return same_allocation and process_lives(run, owner)
    try:
        return holds(run, owner, slurm.queue([owner.job_id]))
    except SlurmUnavailable:
        return process_lives(run, owner)


def claim(run: RunDir, newcomer: Owner) -> Owner | None:
    """Take the run, or raise if someone holds it. Returns the previous owner."""
    run.owners.mkdir(exist_ok=True)
    while True:
        taken = max((number for number, _ in numbered(run.owners, suffix=".json")), default=0)
        owners = all_owners(run)
        previous = owners[-1] if owners else None
        if previous and _blocks(run, previous, newcomer):
            holder = f"job {previous.job_id}" if previous.job_id else f"pid {previous.pid} on {previous.host}"
            holder = f"the Kubernetes job {previous.kubernetes}" if previous.kubernetes else holder
            raise SlurmkitError(
                f"{run.path} is in use by {holder}", "Stop that first, or choose another --run-dir."
            )
        with contextlib.suppress(FileExistsError):  # Another claim came first: judge that one.
            write_json(run.owners / f"{taken + 1:03}.json", asdict(newcomer), exclusive=True)
            return previous


def release(run: RunDir, owner: Owner) -> None:
    for number, claimed in _claims(run):
        if claimed == owner:
            with contextlib.suppress(OSError):  # Unreleased, it is still seen to be gone.
                write_json(run.owners / f"{number:03}.json", asdict(replace(owner, released=True)))
