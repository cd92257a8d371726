"""A real Slurm cluster that a test starts and owns."""

import os
import random
import re
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import execute, wait_for

LAB = Path(__file__).with_name("lab")
LAB_EXISTS = 3


class Cluster:
    def __init__(self, conf="", *, hold_s=5, accounting=True):
        if os.geteuid() != 0:
            reason = "the Slurm tests start their own cluster, which needs root: run `sudo make test`"
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
        settings = {"LAB_CONF": conf, "LAB_CRED_EXPIRE": str(hold_s), "LAB_ACCOUNTING": str(int(accounting))}
        for self.number in random.SystemRandom().sample(range(10, 250), 20):
            started = execute(LAB, "up", self.number, env=os.environ | settings, expect=None)
            if started.returncode != LAB_EXISTS:
                break
        assert started.returncode == 0, started.stderr
        self.folder = Path(f"/tmp/slurmkit-lab-{self.number}")
        self.conf = str(self.folder / "slurm.conf")

    def remove(self):
        execute(LAB, "down", self.number)

    def slurm(self, *command, **options):
        return execute(*command, env=os.environ | {"SLURM_CONF": self.conf}, **options).stdout.strip()

    def sbatch(self, *arguments, **options):
        return self.slurm("sbatch", "--parsable", *arguments, **options)

    def show(self, job_id):
        """The fields of `scontrol show job`."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.slurm("scontrol", "show", "job", job_id)))

    def wait_for_end(self, job_id, timeout_s=600):
        def ended():
            job = self.show(job_id)
            return job if job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT") else None

        return wait_for(ended, lambda: f"job {job_id} to end:\n{self.log(job_id)}", timeout_s)

    def log(self, job_id):
        path = Path(self.show(job_id)["StdOut"].replace("%x", self.show(job_id)["JobName"]))
        return path.read_text(errors="replace") if path.exists() else ""

    def warn(self, job_id):
        self.slurm("scancel", "--batch", "--signal=USR1", job_id)

    def cancel_all(self):
        self.slurm("scancel", "--me", expect=None)
        wait_for(lambda: not self.slurm("squeue", "--noheader"), "an empty queue")

    def crash(self, node):
        execute(LAB, "crash", self.number, node)

    def boot(self, node):
        execute(LAB, "boot", self.number, node)

    def pids_on(self, node):
        return [int(pid) for pid in execute("ip", "netns", "pids", f"sk{self.number}-{node}").stdout.split()]

    @contextmanager
    def stalled_controller(self):
        pid = int((self.folder / "slurmctld.pid").read_text())
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)
