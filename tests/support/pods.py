"""Plays the kubelet: runs the containers of rendered manifests as local processes, on loopback.

As root, each is PID 1 of its own namespace. Claims are not mounted, so tests give them paths that exist.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import yaml

from support import slurmkit, wait_for

_OF_THE_IMAGE = re.compile("PATH|HOME|SLURM_CONF|XDG_CONFIG_HOME|(?i:.*_proxy)")
_ISOLATE = [
    *("unshare", "--pid", "--fork", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "-"),
]


@functools.cache
def can_isolate():
    return subprocess.run([*_ISOLATE, "true"], capture_output=True).returncode == 0


def expand(text, variables):
    """As Kubernetes does in a container's command and variables."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]),
        text,
    )


def render(*command, options=(), **keys):
    """The objects for a job whose runs go to ./runs."""
    here = Path.cwd()
    keys = {"name": "job", "container": "image", "runs_dir": str(here / "runs"), **keys}
    lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    lines += ["[kubernetes]", f'workdir = "{here}"', f'claims.all = {{path = "{here}"}}']
    Path("job.toml").write_text("\n".join(lines))
    words = ["render", "kubernetes", "-f", "job.toml", "--env", "GLOO_SOCKET_IFNAME=lo", *options, *command]
    return list(yaml.safe_load_all(slurmkit(*words).stdout))


class Pods:
    """Use it in a `with` block."""

    def __init__(self, objects):
        self.job = objects[-1]
        self.processes = {}
        self._started = 0

    def _spec_and_injected(self, index):
        """A pod's spec, and the variables that its controller adds."""
        spec = self.job["spec"]
        if self.job["kind"] == "Job":
            indexed = spec.get("completionMode") == "Indexed"
            return spec["template"]["spec"], {"JOB_COMPLETION_INDEX": str(index)} if indexed else {}
        roles = spec["pytorchReplicaSpecs"]
        count = str(sum(role["replicas"] for role in roles.values()))
        added = {"RANK": str(index), "PET_NODE_RANK": str(index), "WORLD_SIZE": count, "PET_NNODES": count}
        added |= {f"{pet}MASTER_ADDR": "job-master-0" for pet in ("", "PET_")}
        added |= {f"{pet}MASTER_PORT": "23456" for pet in ("", "PET_")}
        return roles["Worker" if index else "Master"]["template"]["spec"], added

    def start(self, *indices, container="containers"):
        for index in indices:
            spec, injected = self._spec_and_injected(index)
            (wanted,) = spec[container]
            self._started += 1  # A replacement has another address.
            fields = {"status.podIP": f"127.0.1.{self._started}", "spec.nodeName": f"machine-{self._started}"}
            env = {}
            for entry in wanted["env"]:
                source = entry.get("valueFrom")
                env[entry["name"]] = (
                    fields[source["fieldRef"]["fieldPath"]] if source else expand(entry["value"], env)
                )
            env |= injected
            with Path(f"pod-{index}.log").open("ab") as log:
                self.processes[index] = subprocess.Popen(
                    [
                        *(_ISOLATE if can_isolate() else []),
                        *(expand(word, env) for word in wanted["command"]),
                    ],
                    env={name: os.environ[name] for name in filter(_OF_THE_IMAGE.fullmatch, os.environ)}
                    | env,
                    cwd=wanted["workingDir"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )

    def main_process(self, index):
        started = psutil.Process(self.processes[index].pid)
        return wait_for(started.children, "the pod to start")[0] if can_isolate() else started

    def evict(self, *indices):
        for index in indices:
            self.main_process(index).terminate()

    def kill(self, index):
        if self.processes[index].poll() is None:
            started = psutil.Process(self.processes[index].pid)
            for process in [started, *started.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.processes[index].wait()

    def wait(self, *indices):
        return [self.processes[index].wait(300) for index in indices]

    def log(self, index=0):
        return Path(f"pod-{index}.log").read_text(errors="replace")

    def await_log(self, text, index=0, times=1):
        wait_for(lambda: self.log(index).count(text) >= times, lambda: f"{text!r} in\n{self.log(index)}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for index in self.processes:
            self.kill(index)
            print(f"--- pod {index}\n{self.log(index)}")
