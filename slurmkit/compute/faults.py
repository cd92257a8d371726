"""From the ranks' failures to the one that came first, and what it points to. Pure."""

import re
import signal
from collections.abc import Collection
from dataclasses import dataclass

from slurmkit.core.history import End, Fault, Outcome
from slurmkit.core.secrets import redact_text

# Matched against "every class of the exception: its message". The first match decides.
_PATTERNS = (
    (Fault.SHORTAGE, r"SaveError|MemoryError|out of memory|No space left|quota exceeded"),
    (
        Fault.MACHINE,
        r"NoGpuError|\bECC\b|\bXid\b|fallen off the bus|NVLink|No CUDA GPUs are available|CUDA driver"
        r"|CUDA error: (unspecified launch failure|unknown error|.*busy or unavailable)|CUDA unknown error"
        r"|ncclSystemError|ncclUnhandledCudaError|Input/output error|Stale file handle",
    ),
    (
        Fault.PEER,
        r"Dist(Network|Store|Backend)Error|ConnectionError|Connection (closed|reset) by peer|Broken pipe"
        r"|ncclRemoteError|gloo/transport|Gloo connectFullMesh|collective operation timeout",
    ),
    (Fault.KILLED, r"DataLoader worker .*(killed by signal|exited unexpectedly)"),
    (Fault.SCRIPT, r"^[^:]*(FileNotFoundError|PermissionError|NotImplementedError|SlurmkitError)"),
    (Fault.UNCLEAR, r"^[^:]*(RuntimeError|OSError)"),
)


@dataclass(frozen=True)
class Failure:
    node: str
    rank: int | None  # None for a launcher, or for the command under `exec`.
    t: float
    code: int = 1  # Negative for a signal.
    error_types: str = ""  # The exception's class, then its bases.
    message: str = ""
    place: str = ""

    @property
    def fault(self) -> Fault:
        if self.error_types:
            text = f"{self.error_types}: {self.message}"
            return next((fault for fault, pattern in _PATTERNS if re.search(pattern, text)), Fault.SCRIPT)
        if self.code == -signal.SIGABRT:  # How NCCL and gloo react to a peer that has gone.
            return Fault.PEER
        return Fault.KILLED if self.code < 0 else Fault.UNCLEAR

    def describe(self) -> str:
        who = f"the command on {self.node}" if self.rank is None else f"rank {self.rank} on {self.node}"
        if self.error_types:
            name, ours = self.error_types.split()[0], "SlurmkitError" in self.error_types
            what = f"{name} at {self.place}" if self.place and not ours else name
            return redact_text(f"{who} raised {what}: {self.message}".removesuffix(": "))
        if self.message:
            return f"on {self.node}, {self.message} (exit code {self.code})"
        if self.code < 0:
            return f"{who} was killed by signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"{who} exited with code {self.code}"


def crash(failures: Collection[Failure]) -> Outcome:
    """One rank's failure breaks the others' connections, and those errors can even be reported first."""
    causes = [failure for failure in failures if failure.fault != Fault.PEER]
    first = min(causes or failures, key=lambda failure: (failure.rank is None, failure.t))
    return Outcome(
        end=End.CRASHED,
        detail=first.describe(),
        exit_code=128 - first.code if first.code < 0 else first.code,
        fault=first.fault,
        rank=first.rank,
        nodes=sorted({failure.node for failure in causes}),
    )
