"""Rules about what becomes of the launch's exit code, and of Slurm's warning signal."""

import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from tree_sitter import Node

from slurmkit.analysis.lint.findings import ERROR, WARNING, Finding
from slurmkit.analysis.lint.script import Script, runs_other_code
from slurmkit.analysis.lint.shell import Command
from slurmkit.analysis.lint.words import is_known, text_of

_SEQUENCES = ("program", "compound_statement", "subshell", "do_group", "case_item")
_CLAUSES = ("if_statement", "elif_clause", "else_clause")
_ENDS_WITH_A_VERDICT = re.compile(r"(^|\n)\s*(\[[^\n]*\]|test [^&|;\n]*|false)\s*$")


class _Fate(Enum):
    KEPT = auto()  # Or looked at by the script, which is then taken to know what it does.
    PIPED = auto()
    OVERWRITTEN = auto()
    BACKGROUND = auto()


@dataclass(frozen=True)
class _Ending:
    fate: _Fate
    by: Node | None = None


def hidden_exit_code(script: Script) -> Iterator[Finding]:
    main = script.main
    if main is None or "ERR" in _traps(script) or _ENDS_WITH_A_VERDICT.search(script.code[-1000:]):
        return
    later = script.shell.commands[script.shell.commands.index(main) + 1 :]
    ending = _follow(main)
    # A script that sets no shell options of its own may get `set -e` from a file that it sources.
    inherits = not script.shell.named("set") and any(line < main.line for line in script.sourced_on)
    severity = WARNING if inherits else ERROR
    if ending.fate == _Fate.BACKGROUND and not later and "wait" not in script.code:
        message = "nothing waits for this, so the job ends at once and Slurm records COMPLETED"
        yield Finding(main.line, "hidden-exit-code", severity, message, "Remove the &.")
    if ending.fate == _Fate.BACKGROUND:
        waits = [one for one in later if one.words[0] == "wait"]
        if not (chosen := [one for one in waits if one.words[1:]]):
            if waits and not _can_fail(later):
                message = "a bare wait returns 0 even if the launch failed, so Slurm records COMPLETED"
                fix = 'Save pid=$! after the launch, and end with wait "$pid".'
                yield Finding(waits[-1].line, "hidden-exit-code", ERROR, message, fix)
            return
        main, ending = chosen[-1], _follow(chosen[-1])
    if ending.fate == _Fate.PIPED and "PIPESTATUS" not in script.code:
        message = "a pipeline returns its last command's exit code, so a failure here counts as success"
        yield Finding(main.line, "hidden-exit-code", severity, message, "Put `set -eo pipefail` above it.")
    elif ending.fate == _Fate.OVERWRITTEN and not _can_fail(later):
        message = "a later command replaces this one's exit code, so Slurm records a failure as COMPLETED"
        fix = 'Put `set -e` above it, or save code=$? right after it and end with exit "$code".'
        # The script may deal with a failure in a way of its own, or do its real work later.
        doubtful = "$?" in text_of(ending.by) or any(map(runs_other_code, later))
        yield Finding(main.line, "hidden-exit-code", WARNING if doubtful else severity, message, fix)


def _can_fail(commands: list[Command]) -> bool:
    """Whether the script goes on to choose an exit code of its own."""
    return any(one.words[0] in ("exit", "return") and one.words[1:] not in ((), ("0",)) for one in commands)


def _follow(command: Command) -> _Ending:
    """Climb from the command to the top of the script, as its failure would."""
    node, options = command.node, command.shell_options
    while (parent := node.parent) and parent.type != "function_definition":
        following = _next_statement(node)
        if _is_piped(node):
            if _is_in_background(node):
                return _Ending(_Fate.BACKGROUND)
            if "pipefail" not in options:
                return _Ending(_Fate.PIPED)
        elif parent.type == "list" and following and parent.children[1].type == "||":
            only_prints = re.fullmatch(r"echo [^;&|]*", text_of(following))
            return _Ending(_Fate.OVERWRITTEN if only_prints else _Fate.KEPT, following)
        elif parent.type == "negated_command" or _is_condition(node):
            return _Ending(_Fate.KEPT)
        elif parent.type in _SEQUENCES + _CLAUSES and node.type not in _CLAUSES[1:]:
            if _is_in_background(node):
                return _Ending(_Fate.BACKGROUND)
            if (
                "errexit" in options
                or command.call.replaces_shell
                or text_of(following) in ("exit", "return")
            ):
                break
            if following:
                return _Ending(_Fate.OVERWRITTEN, following)
        node = parent
    caller = command.place.caller
    if caller and ("errexit" not in options or command.place.line):
        return _follow(caller)
    return _Ending(_Fate.BACKGROUND if _runs_in_background(command) else _Fate.KEPT)


def _next_statement(node: Node) -> Node | None:
    following = node.next_named_sibling
    while following and following.type == "comment":
        following = following.next_named_sibling
    return None if following and following.type in _CLAUSES[1:] else following


def _is_piped(node: Node) -> bool:
    if node.parent and node.parent.type == "pipeline":
        return _next_statement(node) is not None
    # The parser puts the pipe that follows a here-document inside the redirection.
    redirects = node.children_by_field_name("redirect")
    return any(child.type == "pipeline" for redirect in redirects for child in redirect.children)


def _is_condition(node: Node) -> bool:
    following = node.next_sibling
    while following and following.type not in ("then", "do_group"):
        following = following.next_sibling
    return following is not None


def _is_in_background(node: Node | None) -> bool:
    while node:
        if node.next_sibling and node.next_sibling.type == "&":
            return True
        node = node.parent
    return False


def _callers(command: Command | None) -> Iterator[Command]:
    while command:
        yield command
        command = command.place.caller


def _runs_in_background(command: Command) -> bool:
    return any(_is_in_background(one.node) for one in _callers(command))


def _works_in_background(script: Script) -> bool:
    return any(map(_runs_in_background, [*script.work, *filter(runs_other_code, script.shell.commands)]))


def signal_unhandled(script: Script) -> Iterator[Finding]:
    request = re.fullmatch(r"(?:([A-Z]*):)?(\w+)(@.*)?", script.header.options.get("signal").upper())
    name = _signal_name(request[2]) if request else "USR1"
    trap, main = _traps(script).get(name), script.main
    if any(one.call.replaces_shell and not one.place.line for one in script.shell.commands):
        return
    to_shell, acts = bool(request and "B" in (request[1] or "")), bool(trap and trap.call.arguments[0])
    if request and not to_shell:
        if trap and acts and name.startswith("USR"):
            message = f"without B:, --signal sends {name} to srun's tasks and never to this shell"
            yield Finding(
                trap.line, "signal-unhandled", WARNING, message, f"Write --signal=B:{name}@SECONDS."
            )
    elif to_shell and not trap and not re.search(rf"\btrap\b.*{name}", script.code, re.IGNORECASE):
        message = f"nothing handles {name}, so the warning kills the script, and the job with it"
        fix = f"Start the launch with exec, or trap {name}, run the launch with & and wait for it."
        unnamed = any(not is_known(one.words[-1]) for one in script.shell.named("trap"))
        severity = WARNING if script.sourced_on or unnamed or "EXIT" in _traps(script) else ERROR
        yield Finding(script.header.lines["signal"], "signal-unhandled", severity, message, fix)
    elif trap and main and (acts or to_shell) and not _works_in_background(script):
        message = f"bash holds back the trap on line {trap.line} until this command ends, which is too late"
        if not acts:
            message = f"line {trap.line} makes the shell ignore {name}, so this command never hears of it"
        fix = 'Start it with exec, or run it with & and then wait "$!".'
        yield Finding(main.line, "signal-unhandled", ERROR if to_shell else WARNING, message, fix)


def _traps(script: Script) -> dict[str, Command]:
    traps = [one for one in script.shell.named("trap") if not one.place.line]
    return {_signal_name(word): one for one in traps for word in one.call.arguments[1:] if is_known(word)}


def _signal_name(word: str) -> str:
    numbered = {str(one.value): one.name for one in signal.Signals}
    return numbered.get(word, word).upper().removeprefix("SIG")
