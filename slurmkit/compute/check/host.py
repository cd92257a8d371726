"""Probes of a node's network ports, limits and storage. They read settings and change none."""

import errno
import os
import re
import resource
import tempfile
import time
from collections.abc import Collection, Mapping
from pathlib import Path

import psutil

from slurmkit.analysis.check.results import Failure
from slurmkit.compute.check.order import Reporter
from slurmkit.core.units import format_size

INFINIBAND = Path("/sys/class/infiniband")
_ENOUGH_LOCKED_BYTES = 1 << 30
_BLOCK_BYTES = 1 << 22
_WRITE_S = 2


def infiniband_rates(root: Path = INFINIBAND) -> dict[str, float]:
    """Gb/s by port, and 0 for one that is not active. RoCE and EFA ports are listed there too."""
    rates = {}
    for port in sorted(root.glob("*/ports/*")):
        try:
            active = "ACTIVE" in (port / "state").read_text()  # "4: ACTIVE"
            rate = float((port / "rate").read_text().split()[0]) if active else 0  # "400 Gb/sec (4X NDR)"
        except (OSError, ValueError, IndexError):
            rate = 0
        rates[f"{port.parents[1].name}:{port.name}"] = rate
    return rates


def missing_interfaces(environ: Mapping[str, str], up: Collection[str]) -> list[str]:
    """The settings that select no working interface. NCCL takes prefixes, and gloo whole names."""
    missing = []
    if (nccl := environ.get("NCCL_SOCKET_IFNAME", "")) and not nccl.startswith("^"):
        names = "|".join(map(re.escape, nccl.removeprefix("=").split(",")))
        if not any(re.fullmatch(names if nccl[0] == "=" else f"({names}).*", name) for name in up):
            missing.append(f"NCCL_SOCKET_IFNAME={nccl}")
    if (gloo := environ.get("GLOO_SOCKET_IFNAME")) and not set(gloo.split(",")) <= set(up):
        missing.append(f"GLOO_SOCKET_IFNAME={gloo}")
    return missing


def check_network(report: Reporter, infiniband: Path = INFINIBAND) -> None:
    up = sorted(name for name, state in psutil.net_if_stats().items() if state.isup)
    report.facts(interfaces=" ".join(up[:30]))
    for setting in missing_interfaces(os.environ, up):
        report.problem(f"{setting} names no interface that is up; these are: {', '.join(up)}")
    rates = infiniband_rates(infiniband)
    active = [rate for rate in rates.values() if rate]
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    unlimited = locked == resource.RLIM_INFINITY
    report.facts(
        infiniband_ports=len(active),
        infiniband_gbit_s=sum(active),
        locked_memory_bytes=None if unlimited else locked,
    )
    if down := [port for port, rate in rates.items() if not rate]:
        report.note(f"InfiniBand is not active on {', '.join(down)}")
    if active and not unlimited and locked < _ENOUGH_LOCKED_BYTES:
        reason = f"locked memory is limited to {format_size(locked)}, too little for InfiniBand (ulimit -l)"
        report.problem(reason, Failure.THRESHOLD)


def check_storage(report: Reporter, folder: str, quick: bool) -> None:
    block = os.urandom(4096 if quick else _BLOCK_BYTES)  # Zeros would be compressed away.
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".check-") as file:
            began = time.perf_counter()
            for _ in range(1 if quick else 4):
                for _ in range(16):
                    file.write(block)
                file.flush()
                os.fsync(file.fileno())
                if time.perf_counter() - began > _WRITE_S:
                    break
            if not quick:
                report.metric("write_gb_s", file.tell() / (time.perf_counter() - began) / 1e9)
    except OSError as error:
        # A full disk is full on every node, so moving to another would not help.
        tell = report.note if error.errno in (errno.ENOSPC, errno.EDQUOT) else report.problem
        tell(f"cannot write in {folder}: {error.strerror}")
