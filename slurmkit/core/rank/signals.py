"""Keeps a rank and its worker processes alive through Slurm's TERM and USR1, which reach all of them.

A rank gets handlers that only take note. A worker blocks both signals and lets through those from its own
family, so `Pool.terminate()` and a DataLoader's shutdown work as they always do.
"""

import _thread
import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

WARNINGS = (signal.SIGTERM, signal.SIGUSR1)
INTERRUPTS = (*WARNINGS, signal.SIGINT, signal.SIGHUP)  # With those from a terminal.
FAMILY_VARIABLE = "SLURMKIT_FAMILY"  # The pids, besides a worker's parent, whose signals it obeys.

_masks_before_fork: dict[int, Any] = {}


class Listener:
    """A signal handler that remembers being called, then calls `then`."""

    def __init__(self, then: Callable[[int, FrameType | None], Any] | None = None) -> None:
        self.heard = False
        self.then = then

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.heard = True
        if self.then:
            self.then(number, frame)


def listen(number: int, then: Callable[[int, FrameType | None], Any] | None = None) -> Listener:
    _watch_forks()
    listener = Listener(then)
    signal.signal(number, listener)
    signal.siginterrupt(number, False)
    return listener


@contextlib.contextmanager
def listening() -> Iterator[Callable[[], bool]]:
    """Take note of warnings for a while. A handler that the script has installed is still called."""
    listeners, replaced = [], {}
    for number in WARNINGS:
        current = signal.getsignal(number)
        if isinstance(current, Listener):
            listeners.append(current)
            continue
        with contextlib.suppress(ValueError):  # Only the main thread may install handlers.
            listeners.append(listen(number, current if callable(current) else None))
            replaced[number] = current
    try:
        yield lambda: any(listener.heard for listener in listeners)
    finally:
        for number, previous in replaced.items():
            if signal.getsignal(number) in listeners:
                signal.signal(number, previous or signal.SIG_DFL)


def script_has_handler() -> bool:
    """Whether the script itself acts on a warning. Lightning's handler is every Lightning script's."""
    handlers = (getattr(handler, "then", handler) for handler in map(signal.getsignal, WARNINGS))
    modules = (getattr(handler, "__module__", None) or "" for handler in handlers if callable(handler))
    return any(not module.startswith(("slurmkit.", "lightning.")) for module in modules)


def shield_worker() -> None:
    """Call this while the process has a single thread, as later threads inherit the mask."""
    _watch_forks()
    signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)
    signal.signal(_wake_signal(), lambda *_: None)
    _thread.start_new_thread(_relay, (_thread.get_ident(),))


def _wake_signal() -> int:
    return signal.SIGRTMIN + 8


def _relay(main_thread: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The rest are the main thread's.
    nudges = 0
    while True:
        received = signal.sigtimedwait(WARNINGS, 0.1) if nudges else signal.sigwaitinfo(WARNINGS)
        if received is None:
            nudges -= 1
            signal.pthread_kill(main_thread, _wake_signal())
            continue
        family = {os.getpid(), os.getppid(), *map(int, os.environ.get(FAMILY_VARIABLE, "").split())}
        if received.si_pid not in family:
            continue
        loading = sys.modules.get("torch.utils.data")
        if received.si_signo == signal.SIGTERM and getattr(loading, "get_worker_info", lambda: None)():
            os._exit(0)  # As torch's own handler does, when it sees that the parent sent it.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [received.si_signo])
        signal.raise_signal(received.si_signo)
        signal.pthread_sigmask(signal.SIG_BLOCK, [received.si_signo])
        # A Python handler runs once the main thread wakes, and one nudge can land just before it sleeps.
        nudges = 50


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(before=_before_fork, after_in_parent=_restore_mask, after_in_child=_in_child)


def _before_fork() -> None:
    # Otherwise a TERM sent right after the fork would meet the rank's handler, and be lost.
    _masks_before_fork[_thread.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, WARNINGS)


def _restore_mask() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _masks_before_fork.pop(_thread.get_ident(), ()))


def _in_child() -> None:
    for number in WARNINGS:
        if isinstance(current := signal.getsignal(number), Listener):
            signal.signal(number, current.then or signal.SIG_DFL)
    caller = sys._getframe().f_back
    forked_by = caller.f_globals.get("__name__", "") if caller else ""
    if forked_by.startswith("multiprocess") and hasattr(signal, "sigwaitinfo"):
        shield_worker()
    else:  # It may be about to become another program, which would inherit the mask.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, WARNINGS)
