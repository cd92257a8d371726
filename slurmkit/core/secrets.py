"""Keeps tokens and keys out of everything that slurmkit writes."""

import re
from collections.abc import Sequence

HIDDEN = "<hidden>"
# The end of a name decides, so that --hf-token is a secret and --max-tokens or --eos-token is not.
_SECRET_NAME = re.compile(
    r"(^-*|(hf|hub|api|auth|access|session|github|gh|wandb)[-_]?)token$"
    r"|(api|access|secret|private|wandb)[-_]?key$|(secret|password|passwd|credentials)$",
    re.IGNORECASE,
)
# In a variable, unlike an option such as --eos-token, such a name nearly always means a credential.
_SECRET_VARIABLE = re.compile(r"_(TOKEN|KEY|PASS|PAT)$|WEBHOOK")
_SECRET_VALUE = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|AKIA[0-9A-Z]{16})"
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_secret(name: str, value: str) -> bool:
    by_name = is_secret_name(name) or bool(_SECRET_VARIABLE.search(name))
    return bool(value) and (by_name or redact_text(value) != value)


def redact_text(text: str) -> str:
    return _SECRET_VALUE.sub(HIDDEN, text)


def redact_command(words: Sequence[str]) -> tuple[str, ...]:
    redacted = []
    for previous, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if previous.startswith("-") and "=" not in previous and is_secret_name(previous):
            redacted.append(word if word.startswith("--") else HIDDEN)
        elif equals and (is_secret_name(name) or (name.isupper() and _SECRET_VARIABLE.search(name))):
            redacted.append(f"{name}={HIDDEN}")
        else:
            redacted.append(redact_text(word))
    return tuple(redacted)
