"""How a node's agent is started: in the job's own environment, or inside its container."""

from collections.abc import Mapping, Sequence

from slurmkit.compute.launchers import PYTHON
from slurmkit.core.rundir import RunDir
from slurmkit.core.workload import Workload


class Entrance:
    def __init__(self, workload: Workload, run: RunDir) -> None:
        self.workload, self.run = workload, run

    def python(self, srun: Sequence[str]) -> list[str]:
        """The command that starts Python on the nodes of `srun`, which is empty outside Slurm."""
        return [*srun, *PYTHON]

    def environment(self, env: Mapping[str, str]) -> Mapping[str, str]:
        return env
