"""Expands shell words as far as the script's own text allows.

What only the running job could know stays in the result as a marker that names its origin. A rule then sees
both that a value is unknown and, say, that it came from SLURM_NODEID.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from tree_sitter import Node

_OPEN, _CLOSE = "\ue000", "\ue001"  # Private-use characters, which the parser takes for letters.
_LONGEST_VALUE = 100_000  # `A=$A$A` doubles with each line.
Variables = dict[str, tuple[str, ...]]  # A plain variable is an array of one, as in bash.


def unknown(origin: str = "") -> str:
    return _OPEN + origin + _CLOSE


def is_known(word: str) -> bool:
    return _OPEN not in word


def is_opaque(word: str) -> bool:
    """Whether nothing is known of the word, so that it could be several words, or none."""
    return bool(re.fullmatch(f"({_OPEN}\\w*{_CLOSE})+", word))


def text_of(node: Node | None) -> str:
    return node.text.decode(errors="replace") if node and node.text else ""


def merge(one: Variables, other: Variables) -> Variables:
    """What holds after either of two branches: the words with which both values begin."""
    merged = {}
    for name in one.keys() & other.keys():
        if one[name] == other[name]:
            merged[name] = one[name]
        elif len(one[name]) == len(other[name]) == 1:
            merged[name] = (" ".join(_shared_start(one[name][0].split(" "), other[name][0].split(" "))),)
        else:
            merged[name] = _shared_start(one[name], other[name])
    return merged


def _shared_start(one: Sequence[str], other: Sequence[str]) -> tuple[str, ...]:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return (*(word for word, _ in same), unknown())


@dataclass(frozen=True)
class Expander:
    variables: Mapping[str, tuple[str, ...]]
    in_step: bool = False  # In a shell that srun started, where Slurm's variables differ from task to task.

    def words(self, node: Node) -> list[str]:
        """The arguments that one word of the script becomes."""
        if array := re.fullmatch(r'"\$\{(\w+)\[@\]\}"', text_of(node)):
            return list(self._value(array[1]))
        words: list[str] = []
        joined = False
        for part in node.children if node.type == "concatenation" else [node]:
            text = self.text(part)
            splits = part.type in ("simple_expansion", "expansion")
            for piece in re.split(r"(\s+)", text) if splits else [text]:
                if splits and not piece.strip():
                    joined = joined and not piece
                    continue
                words.append(words.pop() + piece if joined else piece)
                joined = True
        return words

    def text(self, node: Node) -> str:
        source = text_of(node)
        if node.type == "word":
            return re.sub(r"\\(.)", r"\1", source.replace("\\\n", ""))
        if node.type == "raw_string":
            return source[1:-1]
        if node.type in ("number", "variable_name") or not node.is_named:
            return source
        if node.type in ("concatenation", "command_name"):
            return _capped("".join(map(self.text, node.children)))
        if node.type == "string":
            return _capped(self.quoted(node)[1:-1])
        if node.type in ("simple_expansion", "expansion"):
            return self._expansion(source)
        return unknown()

    def quoted(self, node: Node) -> str:
        """The text of a double-quoted string or a here-document."""
        source, pieces, done = node.text or b"", [], 0
        for child in node.named_children:
            if not child.type.endswith("_content"):
                # The parser counts the blanks before an expansion as part of it.
                inner = text_of(child)
                start = child.end_byte - len(inner.lstrip().encode()) - node.start_byte
                expanded = self._expansion(inner.lstrip())
                pieces += [_unescape(source[done:start]), expanded]
                done = child.end_byte - node.start_byte
        return "".join([*pieces, _unescape(source[done:])])

    def _expansion(self, source: str) -> str:
        if plain := re.fullmatch(r"\$(\w+)|\$\{(\w+)(\[[@*]\])?\}", source):
            value = self._value(plain[1] or plain[2])
            return _capped(" ".join(value if plain[3] else value[:1]))
        if default := re.fullmatch(r"\$\{(\w+):?[-=?].*\}", source, re.DOTALL):
            return "".join(self._value(default[1])[:1]) or unknown()
        return unknown()

    def _value(self, name: str) -> tuple[str, ...]:
        return self.variables.get(name, (unknown("" if self.in_step else name),))


def _unescape(source: bytes) -> str:
    return re.sub(r'\\(?:\n|([$`"\\]))', r"\1", source.decode(errors="replace"))


def _capped(text: str) -> str:
    return text if len(text) < _LONGEST_VALUE else unknown()
