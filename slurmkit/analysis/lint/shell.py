"""Reads a script into the commands that it would run, following variables, functions and `bash -c`."""

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from slurmkit.analysis.lint.calls import SHELLS, Call, unwrap
from slurmkit.analysis.lint.words import Expander, Variables, merge, text_of, unknown

_BASH = Language(tree_sitter_bash.language())
_BRANCHES = ("if_statement", "case_item", "for_statement", "c_style_for_statement", "while_statement")
_DEEPEST_CALL = 6
_MOST_COMMANDS = 5000


@dataclass(frozen=True)
class Place:
    """The circumstances in which a statement runs."""

    caller: "Command | None" = None  # The function call, `eval` or `bash -c` that leads here.
    line: int | None = None  # Inside a string, the line of the command that holds it.
    conditional: bool = False
    captured: bool = False  # Inside $(...).
    depth: int = 0


@dataclass(frozen=True, eq=False)
class Command:
    node: Node
    line: int
    words: tuple[str, ...]
    call: Call
    place: Place
    shell_options: frozenset[str]  # Of errexit and pipefail, those that are on.


@dataclass(frozen=True)
class Assignment:
    line: int
    name: str
    value: str
    source: str  # The value as it is written.


@dataclass
class Shell:
    commands: list[Command] = field(default_factory=list)
    assignments: list[Assignment] = field(default_factory=list)
    comment_lines: set[int] = field(default_factory=set)
    unread_line: int | None = None  # Where the parser lost its way, if it did.

    def named(self, *programs: str) -> list[Command]:
        return [command for command in self.commands if command.call.program in programs]


def read_shell(text: str) -> Shell:
    reader = _Reader()
    reader.set_options(text.partition("\n")[0].split()[1:] if text.startswith("#!") else [])
    try:
        reader.read(text, Place())
    except RecursionError:
        reader.shell.unread_line = 1
    return reader.shell


class _Reader:
    def __init__(self) -> None:
        self.shell = Shell()
        self.variables: Variables = {}
        self.functions: dict[str, Node] = {}
        self.options: frozenset[str] = frozenset()

    def read(self, text: str, place: Place) -> None:
        root = Parser(_BASH).parse(text.encode(errors="replace")).root_node
        if place.line is None or not root.has_error:
            self._visit(root, place)

    def set_options(self, words: list[str] | tuple[str, ...]) -> None:
        turn_on = True
        for word in words:
            if is_switch := bool(re.fullmatch(r"[-+][a-zA-Z]+", word)):
                turn_on = word[0] == "-"
            named = {"errexit"} if is_switch and "e" in word else {word} & {"errexit", "pipefail"}
            self.options = self.options | named if turn_on else self.options - named

    def _visit(self, node: Node, place: Place) -> None:
        line = place.line or node.start_point[0] + 1
        if node.is_error or node.is_missing or len(self.shell.commands) > _MOST_COMMANDS:
            self.shell.unread_line = self.shell.unread_line or line
        if node.type == "comment" and place.line is None:
            self.shell.comment_lines.add(line)
        elif node.type == "function_definition":
            self.functions[text_of(node.child_by_field_name("name"))] = node.children[-1]
            if node.has_error:
                self.shell.unread_line = self.shell.unread_line or line
        elif node.type in ("command_substitution", "process_substitution", "subshell"):
            before = dict(self.variables), self.options
            self._visit_children(node, replace(place, captured=place.captured or node.type != "subshell"))
            self.variables, self.options = before
        elif node.type in _BRANCHES:
            self._visit_branches(node, replace(place, conditional=True))
        elif node.type == "list":
            self._visit(node.children[0], place)
            before_right = dict(self.variables)
            for child in node.children[1:]:
                self._visit(child, replace(place, conditional=True))
            self.variables = merge(before_right, self.variables)
        elif node.type in ("compound_statement", "test_command") and node.children[0].type == "((":
            self._forget(r"(\w+)\s*(?:[-+*/%]?=(?!=)|\+\+|--)", node)
        elif node.type == "command":
            self._command(node, line, place)
        else:
            self._visit_children(node, place)
            if node.type == "variable_assignment":
                self._assign(node, line, place)
            elif node.type == "unset_command":
                for name in map(text_of, node.named_children):
                    self.variables.pop(name, None)
                    self.shell.assignments.append(Assignment(line, f"unset {name}", "", ""))

    def _visit_children(self, node: Node, place: Place) -> None:
        for child in node.children:
            self._visit(child, place)

    def _visit_branches(self, node: Node, place: Place) -> None:
        before = dict(self.variables)
        if node.type.endswith(("for_statement", "while_statement")):
            # A later turn of the loop sees what an earlier one assigned.
            self._forget(r"(\w+)(?:\+?=|\+\+| in\b)", node)
        after = before
        for child in node.children:
            if child.type in ("elif_clause", "else_clause"):
                after, self.variables = merge(after, self.variables), dict(before)
            self._visit(child, place)
        self.variables = merge(after, self.variables)

    def _forget(self, assigned: str, node: Node) -> None:
        for name in re.findall(assigned, text_of(node)):
            self.variables.pop(name, None)

    def _expander(self, place: Place) -> Expander:
        return Expander(self.variables, in_step=bool(place.caller and place.caller.call.srun))

    def _assign(self, node: Node, line: int, place: Place) -> None:
        name, value = text_of(node.child_by_field_name("name")), node.child_by_field_name("value")
        expander = self._expander(place)
        earlier = self.variables.get(name, (unknown(),)) if node.children[1].type == "+=" else ()
        if "[" in name:
            self.variables.pop(name.partition("[")[0], None)
        elif value and value.type == "array":
            items = [item for item in value.named_children if item.type != "comment"]
            words = (*earlier, *(word for item in items for word in expander.words(item)))
            self.variables[name] = words if len(words) < _MOST_COMMANDS else (unknown(),)
        else:
            text = "".join(earlier[:1]) + (expander.text(value) if value else "")
            self.variables[name] = (text,)
            self.shell.assignments.append(Assignment(line, name, text, text_of(value)))

    def _command(self, node: Node, line: int, place: Place) -> None:
        expander = self._expander(place)
        words = tuple(word for part in _word_nodes(node) for word in expander.words(part))
        before = dict(self.variables)
        self._visit_children(node, place)  # Substitutions, and assignments for this command alone.
        if not words:
            return
        call = unwrap(words)
        if place.caller:
            outer = place.caller.call
            call = replace(call, srun=call.srun or outer.srun, spread=call.spread or outer.spread)
        command = Command(node, line, words, call, place, self.options)
        self.shell.commands.append(command)
        if words[0] == "set":
            self.set_options(words[1:])
        elif words[0] in ("read", "mapfile", "readarray", "printf", "let"):
            before = {
                name: before[name] for name in before if name not in re.findall(r"\w+", " ".join(words))
            }
        elif place.depth < _DEEPEST_CALL and not self.shell.unread_line and self._enter(command):
            return
        self.variables = before

    def _enter(self, command: Command) -> bool:
        """Read the code that the command runs. Returns whether that was in this same shell."""
        place = replace(command.place, caller=command, depth=command.place.depth + 1)
        if body := self.functions.get(command.words[0]):
            self._visit(body, replace(place, line=None))
            self._forget(r"\blocal +(?:-\w+ +)?(\w+)", body)
            return True
        if command.words[0] == "eval":
            self.read(" ".join(command.words[1:]), replace(place, line=command.line))
            return True
        if command.call.program in SHELLS and (code := self._inline_code(command)):
            options, self.options = self.options, frozenset()
            self.set_options([word for word in command.call.arguments if word != code])
            self.read(code, replace(place, line=command.line, conditional=False))
            self.options = options
        return False

    def _inline_code(self, command: Command) -> str:
        arguments = command.call.arguments
        for option, code in pairwise(arguments):
            if re.fullmatch(r"-[a-z]*c[a-z]*", option):
                return code
        if all(word.startswith("-") for word in arguments):
            for redirect in _redirects(command.node):
                parts = {child.type: child for child in redirect.children}
                if body := parts.get("heredoc_body"):
                    literal = not text_of(parts["heredoc_start"]).isidentifier()
                    return text_of(body) if literal else self._expander(command.place).quoted(body)
        return ""


def _redirects(command: Node) -> list[Node]:
    parent = command.parent
    return (
        parent.children_by_field_name("redirect") if parent and parent.type == "redirected_statement" else []
    )


def _word_nodes(command: Node) -> list[Node]:
    name = command.child_by_field_name("name")
    # The parser takes the arguments that follow a redirection for more of its destinations.
    late = [word for one in _redirects(command) for word in one.children_by_field_name("destination")[1:]]
    return [*(name.children if name else []), *command.children_by_field_name("argument"), *late]
