"""Times `slurmkit diagnose` on large logs, and measures its memory.

python benchmarks/diagnose.py [--gigabytes 1]
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

FAILURE = (
    "[rank5]: Traceback (most recent call last):\n"
    '[rank5]:   File "train.py", line 9, in <module>\n'
    "[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
)
MEGATRON = (
    " [2026-02-05 16:03:52.{n:06}] iteration {n:8}/ 9000000 | consumed samples: {n} | elapsed time per "
    "iteration (ms): 1750.{n} | learning rate: 6.0E-04 | global batch size: 64 | lm loss: 1.{n}E+01 |\n"
)
ECHO = FAILURE.replace("5", "{n}").replace("torch.OutOfMemoryError: CUDA out of memory", "Error: Broken pipe")
SHAPES: dict[str, tuple[str, bool]] = {  # A line, and whether the failure comes before all of them.
    "Megatron steps": (MEGATRON, False),
    "coloured progress bars": (
        "\r\x1b[32m 45%|████▌     | {n}/9000000 [01:02<01:15,  2.5it/s]\x1b[0m",
        False,
    ),
    "NCCL debug output": ("n{n}:1:2 [3] NCCL INFO Channel {n}/0 : 3[3] -> 4[4] via P2P/CUMEM\n", False),
    "echoes after the cause": (ECHO, True),
    "no line breaks": ("token{n} ", False),
    "Megatron steps, gzip": (MEGATRON, False),
}


def write(path: Path, name: str, size_bytes: float) -> None:
    line, failure_first = SHAPES[name]
    block = "".join(line.format(n=n) for n in range(10_000)).encode()
    pack: Callable[[bytes], bytes] = gzip.compress if name.endswith("gzip") else bytes
    packed, failure = pack(block), pack(f"\n{FAILURE}".encode())
    with path.open("wb") as file:
        file.write(failure * failure_first)
        for _ in range(round(size_bytes / len(block))):
            file.write(packed)
        file.write(failure * (not failure_first))


def measure(path: Path) -> tuple[float, float, float]:
    """Seconds on the clock and of CPU, and peak megabytes."""
    began = time.monotonic()
    command = [sys.executable, "-m", "slurmkit", "diagnose", "--json", str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        found = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    assert (found["cause"], found["rank"]) == ("gpu-oom", 5), found
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    size_bytes = parser.parse_args().gigabytes * 1e9
    print(f"{'log':<24}{'clock s':>9}{'CPU s':>8}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        for name in SHAPES:
            write(path := Path(folder, "job.log"), name, size_bytes)
            print("{:<24}{:>9.1f}{:>8.1f}{:>9.0f}".format(name, *measure(path)), flush=True)


if __name__ == "__main__":
    main()
