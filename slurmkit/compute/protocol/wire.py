"""How reports travel: as marked lines among the text that srun already carries.

srun copies its stdin to every agent and merges their stderr. So a stop needs no polling of shared storage,
and storage that stalls does not look like a node that died.
"""

import contextlib
import json
import os
import re
import select
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from slurmkit.compute.protocol.orders import Order

SUPERVISOR_GONE_S = 300  # Slurm's own patience with a node. Stalled storage under the log silences srun too.
_MARK = b"\x1eslurmkit"
_MESSAGE = re.compile(re.escape(_MARK) + rb"(\{.*\})\n")
_LONGEST_LINE = 1000  # srun may put another node's text in the middle of a line over 1024 bytes.


def encode_report(message: Mapping[str, Any]) -> bytes:
    """An agent's message as one short line. Its longest text or table is halved until it fits."""
    while len(line := _MARK + json.dumps(message).encode() + b"\n") > _LONGEST_LINE:
        message = _shortened(message)
    return line


def _shortened(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value[: len(value) // 2]
    name = max(value, key=lambda name: len(json.dumps(value[name])))
    if isinstance(value[name], Mapping | str | list) and value[name]:
        return {**value, name: _shortened(value[name])}
    return dict(list(value.items())[: len(value) // 2])


def split_reports(lines: bytes) -> tuple[list[dict[str, Any]], bytes]:
    """The messages among whole lines of stderr, and all the other text."""
    if _MARK not in lines:
        return [], lines
    messages = []

    def take(found: re.Match[bytes]) -> bytes:
        try:
            messages.append(json.loads(found[1]))
        except ValueError:
            return found[0]
        return b""

    return messages, _MESSAGE.sub(take, lines)


def read_orders(gives_up: Callable[[int], bool]) -> Iterator[Order]:
    """From stdin, until it ends or `gives_up` on so many seconds of silence.

    They are counted one by one, so that a suspension is not.
    """
    unread, silent_s = b"", 0
    while True:
        if not select.select([0], [], [], 1)[0]:
            if gives_up(silent_s := silent_s + 1):
                return
        elif chunk := os.read(0, 1 << 16):
            (*lines, unread), silent_s = (unread + chunk).split(b"\n"), 0
            yield from filter(None, (Order.from_json(json.loads(line)) for line in lines))
        else:
            return


def write_all(descriptor: int, data: bytes) -> None:
    """A log that is full or closed loses text, and must not stop the training."""
    with contextlib.suppress(OSError):
        view = memoryview(data)
        while view:
            view = view[os.write(descriptor, view) :]
