"""Text for the examples, cut into blocks of equal length."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

LARGEST_FILE_BYTES = 1_000_000_000  # Every rank holds all of it. Tokenize larger corpora beforehand.


def read_documents(path: Path | None) -> list[str]:
    """A text file, or JSON Lines with a "text" field. Without a path, the manual that comes with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return [topics[name] for name in sorted(topics)]
    try:
        if path.stat().st_size > LARGEST_FILE_BYTES:
            sys.exit(f"{path} is over 1 GB, which is too much for this example to hold in memory")
        with path.open("rb") as file:
            utf16 = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
        text = path.read_text("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read --data {path}: {error.strerror}")
    except UnicodeError:
        sys.exit(f"{path} is not UTF-8 text: save it as UTF-8")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [text]
    lines = enumerate(text.split("\n"), start=1)
    return [_text_field(line, f"{path}:{number}") for number, line in lines if line.strip()]


def _text_field(line: str, place: str) -> str:
    try:
        text = json.loads(line)["text"]
    except (ValueError, KeyError, TypeError):
        text = None
    if not isinstance(text, str):
        sys.exit(f'{place}: each line must be a JSON object like {{"text": "..."}}')
    return text


def encode_bytes(document: str) -> bytes:
    """The simplest tokenizer: 256 tokens and nothing to download."""
    return document.encode(errors="replace") + b"\n"


def blocks(documents: list[str], encode: Callable[[str], Iterable[int]], length: int) -> torch.Tensor:
    tokens = torch.tensor([token for document in documents for token in encode(document)])
    if len(tokens) < length:
        sys.exit(f"the data has {len(tokens)} tokens, fewer than one block of {length}: lower --seq-len")
    return tokens[: len(tokens) // length * length].view(-1, length)
