"""What is installed in this Python environment, told without importing any of it."""

import os
import re
from importlib import util
from pathlib import Path
from typing import Any

RECORD_NAME = "slurmkit-env.json"  # In the environment's own folder. envsetup/build.sh writes it.


def torch_cuda() -> str | None:
    """The CUDA version that torch is built for. PyPI's builds leave it out of their version number."""
    spec = util.find_spec("torch")
    if not (spec and spec.origin):
        return None
    found = re.search(
        r"^cuda\b.*= *['\"](\d+\.\d+)", Path(spec.origin).with_name("version.py").read_text(), re.M
    )
    return found[1] if found else None


def site_setting(name: str) -> Any:
    return os.environ.get(f"SLURMKIT_{name.upper()}")
