"""Brings up one attempt's agents and, once all have said what they have, its ranks."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from slurmkit.analysis.stacks import name_nodes, name_ranks
from slurmkit.compute.backends.agents import Deliver, show_life
from slurmkit.compute.backends.base import Backend
from slurmkit.compute.backends.container import Entrance
from slurmkit.compute.node import provenance
from slurmkit.compute.node.launchers import Layout, hostfile_text
from slurmkit.compute.protocol import orders
from slurmkit.compute.protocol.reports import Hello, Report
from slurmkit.core.config.workload import Workload
from slurmkit.core.errors import say
from slurmkit.core.runs.directory import AttemptDir, RunDir
from slurmkit.core.runs.events import EventLog
from slurmkit.core.runs.history import Progress
from slurmkit.core.secrets import redact_command


@dataclass(frozen=True)
class AttemptPlan:
    run: RunDir
    folder: AttemptDir
    workload: Workload
    env: Mapping[str, str]
    for_ranks: Mapping[str, Any]
    resumes: Callable[[Progress], bool]
    needs_run: bool = False  # Every rank will read or write checkpoints.
    overhear: Callable[[Report], None] = lambda _: None
    has_spare: Callable[[], bool] = lambda: False
    would_replace: Callable[[str], bool] = lambda _: False  # A slow node, if the ranks paused for it.
    before: Mapping[str, str] | None = None  # For a standby: by node, its predecessor's folder there.


class Launch:
    def __init__(self, plan: AttemptPlan, backend: Backend, deliver: Deliver) -> None:
        self.plan, self.backend = plan, backend
        self.slots: dict[str, int] = {}  # Ranks by node, once they are started.
        self._gpus: dict[str, int] = {}
        self._agents = backend.start_agents(plan.env, Entrance(plan.workload, plan.run), deliver)
        self.order = self._agents.order
        self._closing = threading.Event()
        show_life(self._agents, until=self._closing)
        self._versions: Mapping[str, str] = provenance.versions()
        self._git, self._code = provenance.git_state(), provenance.code_digests(plan.workload, plan.run)

    def close(self, patience_s: float) -> None:
        self._closing.set()
        self._agents.close(patience_s)

    def _about(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "attempt": str(plan.folder.path),
            "workload": asdict(plan.workload),
            "versions": self._versions,
        }

    def prepare(self) -> None:
        self.order(orders.Prepare(**self._about()))

    def start_ranks(self, hellos: Mapping[str, Hello], hold: bool) -> None:
        nodes = self.backend.nodes
        head = hellos[nodes[0]]
        self._versions, self._gpus = head.versions or self._versions, self._count_gpus(hellos)
        self.slots = {name: self.plan.workload.procs_per_node or self._gpus[name] or 1 for name in nodes}
        first = second = None
        if len(nodes) > 1:
            first, second = (self.backend.address_of(name, hellos[name].host) for name in nodes[:2])
        start = orders.Start(
            **self._about(),
            layout=asdict(
                Layout(self.slots, first or "127.0.0.1", head.port or 0, second, self.backend.uses_part)
            ),
            needs_run=self.plan.needs_run,
            merge_streams=_one_destination(),
            # An older supervisor, which holds no lease, can start newer ranks after an upgrade.
            for_ranks={**self.plan.for_ranks, "hold": hold, "leased": True},
            before=(self.plan.before or {}) if hold else None,
        )
        self.order(start)

    def go(self, plan: AttemptPlan) -> None:
        """The run's history has grown since the standby ranks were started, and its code may have changed."""
        self.order(orders.Go(for_ranks=plan.for_ranks))
        self._git, self._code = provenance.git_state(), provenance.code_digests(plan.workload, plan.run)

    def _count_gpus(self, hellos: Mapping[str, Hello]) -> dict[str, int]:
        """Some sites leave GPUs out of Slurm, and give them away with the node."""
        given = {name: hello.gpus for name, hello in hellos.items()}
        idle = {
            name: hello.visible_gpus
            for name, hello in hellos.items()
            if hello.visible_gpus and not hello.gpus
        }
        if not idle or self.plan.workload.procs_per_node:
            return given
        if self.backend.schedules_gpus(min(idle)):
            say(f"warning: {min(idle)} has GPUs, but this job asked for none. Ask with --gpus-per-node")
            return given
        say(f"Slurm does not schedule the GPUs of {name_nodes(idle)}, so each one there gets a rank")
        return given | idle

    def record(self, hellos: Mapping[str, Hello]) -> None:
        plan = self.plan
        nodes = {
            name: {"ranks": ranks, "gpus": self._gpus[name], **self.backend.describe_node(name)}
            | {"gpu_ids": hellos[name].gpu_ids, "gpu_name": hellos[name].gpu_name}
            for name, ranks in self.slots.items()
        }
        EventLog(plan.folder.events).write(
            "launch",
            launcher=plan.workload.launcher,
            nodes=nodes,
            network=provenance.network_settings(plan.env),
            changed=provenance.record_changes(plan.run, plan.folder, self._code, self._versions),
            versions=self._versions,
            git=self._git,
            command=redact_command(plan.workload.command),
            code=provenance.digest_of(self._code),
        )
        with contextlib.suppress(OSError):
            plan.folder.hostfile.write_text(hostfile_text(self.slots))
        ranks = name_ranks(range(sum(self.slots.values())))
        say(f"attempt {plan.folder.number}: {ranks} on {name_nodes(self.slots)}")


def _one_destination() -> bool:
    try:
        return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
    except (OSError, ValueError):
        return True
