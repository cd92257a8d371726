"""Reads a run's output, across attempts, and follows it as it grows."""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from slurmkit.core.errors import SlurmkitError, UsageError
from slurmkit.core.events import read_events
from slurmkit.core.history import read_attempt
from slurmkit.core.rundir import AttemptDir, RunDir


@dataclass(frozen=True)
class Selection:
    ranks: Collection[int] = ()
    node: str | None = None  # A name, or a position in the allocation.
    attempt: int | None = None
    slurm: bool = False


def job_log(run: RunDir) -> Path:
    return Path(run.job().get("log") or run.log)


def nodes_of(attempt: AttemptDir) -> list[str]:
    starts = (event for event in read_events(attempt.events) if event["event"] == "start")
    return list(next(starts, {}).get("nodes", []))


def pick_node(nodes: list[str], wanted: str) -> str | None:
    if wanted in nodes:
        return wanted
    return nodes[int(wanted)] if wanted.isdecimal() and len(wanted) < 9 and int(wanted) < len(nodes) else None


def check(run: RunDir, selection: Selection) -> None:
    """An empty answer must mean that nothing was printed, and not that the question was wrong."""
    attempts = run.attempts()
    if selection.slurm and attempts and not job_log(run).exists():
        raise SlurmkitError(f"{job_log(run)} does not exist", "Leave out --slurm to see the ranks' own logs.")
    if not attempts:
        return
    if selection.attempt is not None and selection.attempt not in [one.number for one in attempts]:
        raise UsageError(f"--attempt is {selection.attempt}", f"This run has attempts 1 to {len(attempts)}.")
    nodes = [nodes_of(attempt) for attempt in attempts]
    if selection.node is not None and not any(pick_node(names, selection.node) for names in nodes):
        known = ", ".join(sorted({name for names in nodes for name in names}))
        raise UsageError(f"--node is {selection.node!r}", f"This run has been on {known}.")
    launches = [event for one in attempts for event in read_events(one.events) if event["event"] == "launch"]
    sizes = [sum(node["ranks"] for node in launch["nodes"].values()) for launch in launches]
    if selection.ranks and launches and launches[-1]["launcher"] == "exec":
        raise UsageError("under --launcher exec, output is not kept by rank", "Use --node.")
    if sizes and max(selection.ranks, default=0) >= max(sizes):
        raise UsageError(f"--rank is {max(selection.ranks)}", f"This run has ranks 0 to {max(sizes) - 1}.")


class Reader:
    """Each call of `news` gives the lines written since the last, under headings that say whose they are."""

    def __init__(self, run: RunDir, selection: Selection) -> None:
        self.run, self.selection = run, selection
        self._offsets: dict[Path, int] = {}
        self._closed: set[int] = set()
        self._heading = b""
        self._labels = tuple(b"%d| " % rank for rank in selection.ranks)

    def news(self, tail: int | None = None, final: bool = True) -> Iterator[bytes]:
        """With `tail`, only that many lines of each log. Unless `final`, a half-written line is held back."""
        attempts = self.run.attempts()
        if self.selection.slurm or (final and not attempts):  # A job that died early has only this log.
            lines = self._lines(job_log(self.run), final)
            yield from lines if tail is None else deque(lines, tail)
            return
        for attempt in attempts:
            if self.selection.attempt in (None, attempt.number) and attempt.number not in self._closed:
                yield from self._attempt(attempt, tail, final)

    def skip_earlier_jobs(self) -> None:
        """Start the job's log where its latest submission did."""
        self._offsets[job_log(self.run)] = self.run.job().get("log_start", 0)

    def _attempt(self, attempt: AttemptDir, tail: int | None, final: bool) -> Iterator[bytes]:
        outcome, nodes = read_attempt(attempt).outcome, nodes_of(attempt)  # First, so that no line is missed.
        if self.selection.node is not None:
            nodes = list(filter(None, [pick_node(nodes, self.selection.node)]))
        for node in nodes:
            lines = self._of_ranks(self._lines(attempt.log(node), final or outcome is not None))
            heading = f"==> attempt {attempt.number} on {node} <==\n".encode()
            for line in lines if tail is None else deque(lines, tail):
                if heading != self._heading:
                    self._heading = heading
                    yield heading
                yield line
        if outcome:
            self._closed.add(attempt.number)
            yield f"==> attempt {attempt.number}: {outcome.detail} <==\n".encode(errors="replace")

    def _of_ranks(self, lines: Iterator[bytes]) -> Iterator[bytes]:
        if not self._labels:
            return lines
        start = len(self._labels[0]) if len(self._labels) == 1 else 0
        return (line[start:] for line in lines if line.startswith(self._labels))

    def _lines(self, path: Path, final: bool) -> Iterator[bytes]:
        try:
            file = path.open("rb")  # Anew each time, which also makes NFS look for more.
        except FileNotFoundError:
            return
        with file:
            offset = file.seek(self._offsets.get(path, 0))
            for line in file:
                if not line.endswith(b"\n") and not final:
                    break
                self._offsets[path] = offset = offset + len(line)
                yield line if line.endswith(b"\n") else line + b"\n"
