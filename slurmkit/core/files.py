"""Small files that a reader on another node sees whole or not at all."""

import codecs
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

Record = TypeVar("Record")


def typed_path(text: str | Path) -> Path:
    """With `~` filled in. Path's own method raises for the home of a user who does not exist."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def decode_text(data: bytes, errors: str = "strict") -> str:
    """A file that a person saved: UTF-8 or UTF-16, with any byte order mark and any line ends."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\r\n?", "\n", data.decode("utf-16" if utf16 else "utf-8-sig", errors))


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, data: Any, *, durable: bool = False, exclusive: bool = False) -> None:
    """Put `data` at `path` in one step. With `exclusive`, raise FileExistsError rather than replace."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        draft.write_text(json.dumps(data, indent=1) + "\n")
        if durable:
            fsync(draft)
        if exclusive:
            os.link(draft, path)  # Atomic on NFS and Lustre too, where file locks may be off.
        else:
            draft.replace(path)
        if durable:
            fsync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in `path`, or None if the file is absent or holds anything else."""
    try:
        data = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return data if isinstance(data, dict) else None


def from_fields(kind: type[Record], data: Mapping[str, Any]) -> Record:
    """A dataclass from a stored record, which may have more keys than this release knows."""
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{name: value for name, value in data.items() if name in known})


def numbered(folder: Path, prefix: str = "", suffix: str = "") -> list[tuple[int, Path]]:
    """The entries named PREFIX + number + SUFFIX, in the order of their numbers."""
    try:
        entries = list(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    found = []
    for entry in entries:
        digits = entry.name.removeprefix(prefix).removesuffix(suffix)
        if digits.isascii() and digits.isdigit() and entry.name == prefix + digits + suffix:
            found.append((int(digits), entry))
    return sorted(found)
