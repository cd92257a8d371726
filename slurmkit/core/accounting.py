"""What Slurm remembers about a job: how it ended, what it asked for, and where it wrote."""

import contextlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from slurmkit.core import slurm
from slurmkit.core.errors import SlurmError

_PATIENCE_S = 5
_FIELDS = (
    "JobID,State,ExitCode,Start,End,TimelimitRaw,NodeList,AllocTRES,MaxRSS,User,JobName,WorkDir,SubmitLine"
)
_SEPARATOR = "\x1f"  # Names and command lines can hold Slurm's usual `|`.


@dataclass(frozen=True)
class Account:
    """One allocation. A job that was requeued has several."""

    job_id: str
    state: str
    exit_code: str = ""  # CODE:SIGNAL
    start: float | None = None
    end: float | None = None
    time_limit_s: float | None = None
    node_list: str = ""
    nodes: int | None = None
    gpus: int | None = None
    gpu_type: str | None = None
    memory_bytes: int | None = None  # Granted on each node.
    max_rss_bytes: int | None = None  # The largest single task's.
    name: str = ""
    work_dir: str = ""
    outputs: tuple[str, ...] = ()  # Where its logs should be. Empty if Slurm no longer knows.

    def describe(self) -> str:
        return f"Slurm: job {self.job_id} is {self.state}, exit code {self.exit_code}, on {self.node_list}"


def parse_size(text: str) -> int | None:
    found = re.fullmatch(r"(\d+(?:\.\d+)?)([KMGTP]?)", text)
    return int(float(found[1]) * 1024 ** " KMGTP".index(found[2] or " ")) if found else None


def format_memory(size_bytes: float) -> str:
    """In the binary units that --mem and GPU tools use."""
    return f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"


def _with_resources(account: Account, tres: str) -> Account:
    granted = dict(re.findall(r"([^,=]+)=([^,]*)", tres))
    typed = {name[9:]: count for name, count in granted.items() if name.startswith("gres/gpu:")}
    nodes, memory = parse_size(granted.get("node", "")), parse_size(granted.get("mem", ""))
    return replace(
        account,
        nodes=nodes,
        gpus=parse_size(granted.get("gres/gpu", "")),
        gpu_type=", ".join(typed) or None,
        memory_bytes=memory // nodes if memory and nodes else None,
    )


def _number(text: str, scale: int = 1) -> float | None:
    return float(text) * scale if text.isdigit() else None


def expand_log_name(pattern: str, account: Account, user: str) -> str:
    array, _, task = account.job_id.partition("_")
    values = {"%": "%", "A": array, "a": task, "u": user, "x": account.name, "j": "*" if task else array}

    def value(found: re.Match[str]) -> str:
        known = values.get(found[2])
        return known.zfill(int(found[1] or 0) * known.isdigit()) if known else "*"

    return str(Path(account.work_dir, re.sub(r"%(\d?\d?)(.)", value, pattern)))


def _named_outputs(submit_line: str) -> list[str]:
    """Slurm drops the quotes and keeps the script's own options, so only what looks like a log is taken."""
    return re.findall(
        r" (?:--(?:output|error)[= ]|-[oe] ?)(\S*%\S+|\S+\.(?:out|err|log))(?= |$)", submit_line
    )


def parse_accounts(output: str) -> list[Account]:
    accounts: list[Account] = []
    for line in output.split("\n"):
        if len(fields := line.split(_SEPARATOR)) != _FIELDS.count(",") + 1:
            continue
        job_id, state, code, start, end, limit, nodes, tres, rss, user, name, folder, submitted = fields
        if "." not in job_id:
            times = _number(start), _number(end), _number(limit, 60)
            account = Account(
                job_id, state.partition(" ")[0], code, *times, nodes, name=name, work_dir=folder
            )
            outputs = tuple(expand_log_name(pattern, account, user) for pattern in _named_outputs(submitted))
            accounts.append(_with_resources(replace(account, outputs=outputs), tres))
        elif accounts:  # Memory is on the steps' rows alone, and so can an OOM kill be.
            job = accounts[-1]
            peak = max(parse_size(rss) or 0, job.max_rss_bytes or 0) or None
            starved = state == "OUT_OF_MEMORY" and job.state == "FAILED"
            accounts[-1] = replace(job, max_rss_bytes=peak, state=state if starved else job.state)
    return accounts


def parse_shown(job_id: str, record: str) -> Account:
    def line(name: str) -> str:
        return next(iter(re.findall(rf"(?m)(?:^|\s){name}=(.*)$", record)), "")

    def word(name: str) -> str:
        return slurm.field(record, name)

    limit_s = None
    if limit := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", word("TimeLimit")):
        limit_s = sum(
            int(part or 0) * unit for part, unit in zip(limit.groups(), (86400, 3600, 60, 1), strict=True)
        )
    account = Account(job_id, word("JobState"), word("ExitCode"), time_limit_s=limit_s)
    account = replace(account, node_list=word("NodeList"), name=line("JobName"), work_dir=line("WorkDir"))
    if account.state != "PENDING":  # Both times are forecasts until they have passed.
        ended = slurm.QueuedJob(job_id, account.state).ended
        account = replace(
            account, start=_number(word("StartTime")), end=_number(word("EndTime")) if ended else None
        )
    user = word("UserId").partition("(")[0]
    outputs = {
        expand_log_name(path, account, user): None for path in (line("StdOut"), line("StdErr")) if path
    }
    resources = word("AllocTRES") or word("ReqTRES") or word("TRES")  # Slurm 22.05 shows only the last.
    return _with_resources(replace(account, outputs=tuple(outputs)), resources)


def accounts(job_id: str) -> list[Account]:
    """A job's allocations, oldest first. Empty if neither accounting nor the controller knows it."""
    found: list[Account] = []
    with contextlib.suppress(SlurmError):
        options = (f"--delimiter={_SEPARATOR}", f"--format={_FIELDS}", f"--jobs={job_id}")
        found = parse_accounts(slurm.call("sacct", "-nPD", *options, timeout_s=_PATIENCE_S))
    if found and found[-1].job_id != job_id:  # A whole array.
        return found
    with contextlib.suppress(SlurmError):
        shown = parse_shown(job_id, slurm.call("scontrol", "show", "job", job_id, timeout_s=_PATIENCE_S))
        found = [replace(account, outputs=shown.outputs) for account in found] or [shown]
    return found


def find_logs(account: Account) -> list[Path]:
    """Accounting forgets where a job wrote, so then look near its folder for files named after its id."""
    if named := [path for output in account.outputs for path in _matching(Path(output))]:
        return named
    if account.outputs or not account.work_dir:
        return []
    has_id = re.compile(rf"(^|\D){account.job_id}(\D.*)?\.(out|err|log)(\.gz)?$")
    folder = Path(account.work_dir)
    nearby = [path for depth in ("", "*/") for path in folder.glob(f"{depth}*{account.job_id}*")]
    return sorted(path for path in nearby if has_id.search(path.name) and path.is_file())


def _matching(path: Path) -> list[Path]:
    found = sorted(path.parent.glob(path.name)) if "*" in path.name else [path]
    return [one for one in found if one.is_file()]
