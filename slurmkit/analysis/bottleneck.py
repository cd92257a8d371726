"""What holds a run back, judged from a few seconds of samples from its nodes. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

NEARLY_FULL = 0.95
NEARLY_FULL_HOST = 0.9
BUSY_GPU = 0.7
MOSTLY = 0.4
# A GPU that waits in an NCCL kernel counts as fully used, yet moves little memory and draws little power.
QUIET_MEMORY = 0.1
QUIET_POWER = 0.35


@dataclass(frozen=True)
class Gpu:
    """Shares are from 0 to 1, and None where the GPU does not report them."""

    index: int
    name: str
    memory_bytes: int
    memory_total_bytes: int
    use: float | None = None
    memory_traffic: float | None = None
    power: float | None = None


@dataclass(frozen=True)
class NodeSample:
    node: str
    ranks: int = 0
    workers: int = 0  # The ranks' child processes, which are mostly the data loader's.
    cpu_cores: float = 0
    worker_cpu_cores: float = 0
    rss_bytes: int = 0
    memory_limit_bytes: int = 0
    # Shares of the time that the ranks' main threads ran, and slept on a pipe or a disk, or on a lock.
    running: float = 0
    reading: float = 0
    locked: float = 0
    stage: str = ""
    gpus: list[Gpu] = field(default_factory=list)
    gpu_note: str = ""


@dataclass(frozen=True)
class Verdict:
    verdict: str  # near-oom, data-starved, communication-bound, compute-bound or unclear.
    evidence: str
    advice: str = ""


_FEED = "Raise num_workers and --cpus-per-task, or prepare the data beforehand."
_TALK = "Raise the batch size or gradient accumulation, and check that NCCL uses the fast network."


def judge(nodes: Sequence[NodeSample]) -> Verdict:
    if full := _near_oom(nodes):
        return full
    if not (nodes := [node for node in nodes if node.ranks]):
        return Verdict("unclear", "no rank is running")
    if stages := sorted({node.stage for node in nodes} - {"", "step", "no-loop"}):
        return Verdict("unclear", f"the ranks are not in a steady step, but in: {', '.join(stages)}")
    with_gpus = [node for node in nodes if any(gpu.use is not None for gpu in node.gpus)]
    return _from_gpus(with_gpus) if with_gpus else _from_processes(nodes)


def _near_oom(nodes: Sequence[NodeSample]) -> Verdict | None:
    for node in nodes:
        for gpu in node.gpus:
            if (share := gpu.memory_bytes / max(1, gpu.memory_total_bytes)) >= NEARLY_FULL:
                advice = "Lower the micro-batch size, checkpoint activations, or use a higher ZeRO stage."
                return Verdict(
                    "near-oom", f"GPU {gpu.index} on {node.node} has {share:.0%} of its memory taken", advice
                )
        if (
            node.memory_limit_bytes
            and (share := node.rss_bytes / node.memory_limit_bytes) >= NEARLY_FULL_HOST
        ):
            evidence = f"the job holds {share:.0%} of the memory that it may use on {node.node}"
            return Verdict("near-oom", evidence, "Raise --mem, or lower num_workers.")
    return None


def _from_gpus(nodes: Sequence[NodeSample]) -> Verdict:
    # One starved GPU makes all the others wait in a collective, so the idlest is the one that tells.
    uses = [(gpu.use, node) for node in nodes for gpu in node.gpus if gpu.use is not None]
    use, node = min(uses, key=lambda pair: pair[0])
    if use < BUSY_GPU:
        idle = f"a GPU on {node.node} is idle {1 - use:.0%} of the time"
        if node.workers and (node.reading >= MOSTLY / 2 or node.worker_cpu_cores >= BUSY_GPU * node.workers):
            return Verdict("data-starved", f"{idle}, while its rank waits for the loader's workers", _FEED)
        if node.workers and node.locked >= MOSTLY:  # With pinned memory, batches arrive through a lock.
            return Verdict("data-starved", f"{idle}, while its rank waits for input", _FEED)
        if not node.workers and (node.running + node.reading) >= MOSTLY and use > 0:
            return Verdict("data-starved", f"{idle}, and its rank has no loader workers to feed it", _FEED)
        return Verdict("unclear", idle, "`slurmkit attach --stacks` shows what the ranks are doing.")
    gpus = [gpu for node in nodes for gpu in node.gpus]
    busy = f"the GPUs are busy {fmean(use for use, _ in uses):.0%} of the time"
    traffic = fmean(1 if gpu.memory_traffic is None else gpu.memory_traffic for gpu in gpus)
    power = fmean(gpu.power or 0 for gpu in gpus)
    if len(gpus) > 1 and traffic < QUIET_MEMORY and power < QUIET_POWER:
        evidence = f"{busy}, but move memory only {traffic:.0%} of it, as when they wait in NCCL"
        return Verdict("communication-bound", evidence, _TALK)
    return Verdict("compute-bound", busy)


def _from_processes(nodes: Sequence[NodeSample]) -> Verdict:
    hungriest = max(nodes, key=lambda node: node.reading * bool(node.workers))
    if hungriest.workers and hungriest.reading >= MOSTLY:
        evidence = f"the ranks on {hungriest.node} wait for their workers {hungriest.reading:.0%} of the time"
        return Verdict("data-starved", evidence, _FEED)
    running, locked = fmean(node.running for node in nodes), fmean(node.locked for node in nodes)
    if sum(node.ranks for node in nodes) > 1 and locked >= MOSTLY:
        return Verdict(
            "communication-bound", f"the ranks wait for one another {locked:.0%} of the time", _TALK
        )
    if running >= BUSY_GPU:
        return Verdict("compute-bound", f"the ranks compute {running:.0%} of the time")
    return Verdict(
        "unclear", f"the ranks sleep {1 - running:.0%} of the time", "See `slurmkit attach --stacks`."
    )
