"""Interrupt a DeepSpeed run with a real SIGUSR1, resume it, and compare its weights with a calm run's.

It needs no Slurm, GPU or download: `make demo`.
"""

import hashlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("finetune_deepspeed.py")
EXIT_PAUSED = 75


def train(run: Path, interrupt: bool = False) -> int:
    command = [sys.executable, "-m", "slurmkit", "run", "--procs-per-node", "2", "--run-dir", run]
    command += [SCRIPT, "--max-steps", "60", "--seq-len", "64"]
    on_cpu = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    with subprocess.Popen(
        command, env=on_cpu, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        other_lines = []
        for line in job.stdout:
            if line.startswith(("slurmkit: ", "step ")):
                print("   ", line, end="", flush=True)
            else:
                other_lines.append(line)
            if interrupt and line.startswith("step "):
                print(f"    $ kill -USR1 {job.pid}", flush=True)
                job.send_signal(signal.SIGUSR1)
                interrupt = False
    if job.returncode not in (0, EXIT_PAUSED):
        sys.exit("".join(other_lines) + f"The run failed with exit code {job.returncode}.")
    return job.returncode


def weights_digest(run: Path) -> str:
    return hashlib.sha256((run / "model" / "model.safetensors").read_bytes()).hexdigest()


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="slurmkit-demo-") as folder:
        os.environ["XDG_STATE_HOME"] = folder  # Keeps these runs out of `slurmkit status`.
        calm, interrupted = Path(folder, "calm"), Path(folder, "interrupted")
        print("1. DeepSpeed ZeRO-2 on two ranks, undisturbed", flush=True)
        train(calm)
        print("2. The same again, with the signal that Slurm sends before a time limit", flush=True)
        if train(interrupted, interrupt=True) != EXIT_PAUSED:
            sys.exit("The run finished before the signal reached it.")
        print("3. The same command, as a requeued job would run it", flush=True)
        train(interrupted)
        print("SHA-256 of the final weights")
        print("    undisturbed:", weights_digest(calm))
        print("    interrupted:", weights_digest(interrupted))
        if weights_digest(calm) != weights_digest(interrupted):
            sys.exit("They differ.")
        print("They are identical, bit for bit.")


if __name__ == "__main__":
    main()
