"""Starting processes that Slurm's signals cannot kill, and making sure that none is left behind."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from slurmkit.core.rank.signals import INTERRUPTS, WARNINGS

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Keep every descendant in this process's tree, even one whose parent dies or that detaches itself."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def spawn(
    command: Sequence[str],
    env: Mapping[str, str],
    stdout: Path,
    stderr: Path,
    blocked: Iterable[int] = WARNINGS,
) -> int:
    return os.posix_spawnp(
        command[0],
        list(command),
        env,
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, str(stdout), os.O_WRONLY, 0),
            (os.POSIX_SPAWN_OPEN, 2, str(stderr), os.O_WRONLY, 0),
        ],
        setpgroup=0,
        setsigmask=list(blocked),
        setsigdef=[*INTERRUPTS, signal.SIGPIPE, signal.SIGXFSZ],
    )


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended, by pid. A signal's is negative."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def kill_descendants(timeout_s: float = 60) -> list[int]:
    """Kill until none is left. Returns the pids that would not die, as when stuck in a GPU driver."""
    import psutil

    deadline = time.monotonic() + timeout_s
    while (living := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in living:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
        reap()
    return [process.pid for process in living]


def _status(pid: int, name: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith(f"{name}:"):
                return line.split()[1]
    return ""


def is_running(pid: int) -> bool:
    return _status(pid, "State") not in ("", "Z", "X")


def is_stopped(pid: int) -> bool:
    return _status(pid, "State") in ("T", "t")


def times_slept(thread_id: int) -> int:
    return int(_status(thread_id, "voluntary_ctxt_switches") or 0)


def has_handler(pid: int, number: int) -> bool:
    return bool(int(_status(pid, "SigCgt") or "0", 16) >> (number - 1) & 1)


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
