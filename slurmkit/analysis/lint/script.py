"""Everything that the rules know about one script, and about the site that would run it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from slurmkit.analysis.lint.calls import LAUNCHERS, SHELLS
from slurmkit.analysis.lint.directives import Header
from slurmkit.analysis.lint.shell import Command, Shell
from slurmkit.analysis.lint.words import is_known

_CHORES = re.compile(
    "cat|cd|chmod|cp|date|df|echo|env|export|find|free|hostname|ln|ls|mkdir|mv|nvidia-smi|pip|printenv|printf"
    "|rm|rocm-smi|rsync|set|sleep|source|tar|tee|touch|true|ulimit|unzip|which"
)
_ONLY_ACTIVATES = re.compile(r"activate|conda|bashrc|profile|modules?|lmod")


@dataclass(frozen=True)
class Limits:
    """The most that one job can have in a partition."""

    partition: str
    time_s: float = math.inf
    nodes: float = math.inf
    gpus_per_node: float = math.inf


@dataclass(frozen=True)
class Site:
    """Answers that a script's text cannot give. Each is asked for only when a rule needs it."""

    folder_exists: Callable[[str], bool] = lambda _: False
    limits: Callable[[str], Limits | None] = lambda _: None  # "" is the default partition.
    appends_logs: Callable[[], bool] = lambda: False
    shell_error: Callable[[str], tuple[int, str] | None] = lambda _: None  # Its line and bash's words.


@dataclass(frozen=True)
class Script:
    lines: list[str]
    header: Header
    shell: Shell
    site: Site

    @cached_property
    def code(self) -> str:
        return "\n".join(text for text in self.lines if not text.lstrip().startswith("#"))

    @cached_property
    def work(self) -> list[Command]:
        """The commands that the job exists for, as far as their looks tell."""
        read_through = {command.place.caller for command in self.shell.commands}
        return [one for one in self.shell.commands if one not in read_through and _is_work(one)]

    @property
    def main(self) -> Command | None:
        """The last launch. A plain Python script counts only where there is no other."""
        launches = [one for one in self.work if one.call.srun or one.call.program != "python"]
        return next(reversed(launches or self.work), None)

    @property
    def launchers(self) -> list[Command]:
        return [command for command in self.work if command.call.program in LAUNCHERS]

    @property
    def exclusive(self) -> bool:
        return "exclusive" in self.header.options

    @cached_property
    def sourced_on(self) -> list[int]:
        """The lines that read in a file, which may hold a trap, a `set -e` or new values."""
        commands = self.shell.named("source", ".")
        return [one.line for one in commands if not _ONLY_ACTIVATES.search("".join(one.words[1:2]))]

    def sets(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, one.name) for one in self.shell.assignments)


def runs_other_code(command: Command) -> bool:
    """Whether it starts a program of the user's own, or one that cannot be named."""
    return "/" in command.words[0] or not is_known(command.words[0]) or command.call.program in SHELLS


def _is_work(command: Command) -> bool:
    call = command.call
    if command.place.captured or {"--version", "--help"} & set(call.arguments[:1]):
        return False
    if call.program in LAUNCHERS:
        return True
    if call.program == "python":
        return bool(call.arguments) and not {"-c", "-V", "pip", "venv"} & set(call.arguments[:2])
    if command.place.line and call.program not in SHELLS:  # One of the commands in `srun bash -c`.
        return call.srun is not None and runs_other_code(command)
    started = call.srun is not None or command.words[0] in ("mpirun", "mpiexec")
    return started and not _CHORES.fullmatch(call.program)
