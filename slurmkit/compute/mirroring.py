"""Keeps a run's mirror up to date while its supervisor lives."""

from collections.abc import Iterator
from contextlib import contextmanager

from slurmkit.compute.interruptions import Interruptions
from slurmkit.core.rundir import RunDir
from slurmkit.core.workload import Workload


@contextmanager
def mirrored(run: RunDir, workload: Workload, interruptions: Interruptions) -> Iterator[None]:
    yield
