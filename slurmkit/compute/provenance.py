"""What an attempt ran with, for whoever later asks what changed."""

import contextlib
import os
import platform
import subprocess
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from slurmkit import __version__
from slurmkit.compute.frozen_imports import COPY_VARIABLE
from slurmkit.core.freezing import Frozen
from slurmkit.core.secrets import is_secret_name, redact_text

_LIBRARIES = ("torch", "deepspeed", "triton", "transformers", "accelerate", "lightning", "huggingface-hub")
_NETWORK_SETTINGS = ("NCCL_", "TORCH_NCCL_", "GLOO_", "UCX_", "FI_")


def versions() -> dict[str, str]:
    found = {"slurmkit": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def git_state() -> dict[str, Any] | None:
    if COPY_VARIABLE in os.environ and (frozen := Frozen.at(Path(os.environ[COPY_VARIABLE]))):
        return frozen.git  # The checkout may have moved on since.
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, capture_output=True, timeout=5, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    commit = next(line.split()[-1].decode() for line in lines if line.startswith(b"# branch.oid"))
    return {"commit": commit, "dirty": any(not line.startswith(b"#") for line in lines)}


def network_settings(environ: Mapping[str, str]) -> dict[str, str]:
    names = sorted(
        name for name in environ if name.startswith(_NETWORK_SETTINGS) and not is_secret_name(name)
    )
    return {name: redact_text(environ[name]) for name in names}
