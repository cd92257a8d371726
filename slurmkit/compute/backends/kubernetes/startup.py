"""What a pod does before it supervises or relays."""

import os
import signal
from dataclasses import replace

from slurmkit.compute.node import machine
from slurmkit.core.config.workload import Workload
from slurmkit.core.rank.signals import INTERRUPTS
from slurmkit.core.runs.pod import Pod


def settle(pod: Pod, workload: Workload) -> Workload:
    """The workload as a pod runs it, whatever a slurmkit.toml in the image says."""
    if os.getpid() == 1:
        _stay_as_init()
    os.environ[machine.NAME_VARIABLE] = pod.name
    return replace(
        workload,
        container=None,
        container_runtime=None,
        mounts=(),
        standby=False,
        freeze=False,
        check_nodes=False,
    )


def _stay_as_init() -> None:
    """Returns in a child. PID 1 inherits every orphan, so it does nothing but reap and pass signals on."""
    awaited = {*INTERRUPTS, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])  # The rest wait for their handlers.
        return
    while True:
        if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
            os.kill(child, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(128 - code if code < 0 else code)
