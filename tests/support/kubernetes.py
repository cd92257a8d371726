"""A real etcd, kube-apiserver and Job controller on loopback. There is no kubelet, so no pod runs."""

import contextlib
import json
import os
import socket
import subprocess

from support import execute, wait_for
from support.tools import program


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class ApiServer:
    """Use it in a `with` block."""

    def __init__(self, folder):
        self.folder, self.kubeconfig, self._processes = folder, folder / "kubeconfig", []

    def __enter__(self):
        try:
            self._start_all()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start_all(self):
        folder, token, (client, peer, port) = self.folder, os.urandom(16).hex(), _free_ports(3)
        (folder / "tokens").write_text(f"{token},tests,1,system:masters\n")
        execute("openssl", "genrsa", "-out", key := folder / "accounts.key", "2048")
        cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "own", "cluster": cluster}],
            "users": [{"name": "own", "user": {"token": token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        }
        self.kubeconfig.write_text(json.dumps({"apiVersion": "v1", "current-context": "own", **config}))
        etcd, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        self._start(
            program("etcd"),
            f"--data-dir={folder}/etcd",
            *(f"--{name}-client-urls={etcd}" for name in ("listen", "advertise")),
            *(f"--{name}-peer-urls={peers}" for name in ("listen", "initial-advertise")),
            f"--initial-cluster=default={peers}",
        )
        self._start(
            server := program("kube-apiserver"),
            *(f"--etcd-servers={etcd}", f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer=https://127.0.0.1:{port}", "--service-cluster-ip-range=10.0.0.0/24"),
            *("--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"),
            "--authorization-mode=RBAC",
        )
        wait_for(
            lambda: self.kubectl("get", "--raw=/readyz", expect=None).returncode == 0,
            (folder / "kube-apiserver.log").read_text,
            timeout_s=120,
        )
        self._start(
            server.with_name("kube-controller-manager"),
            *(
                f"--kubeconfig={self.kubeconfig}",
                "--controllers=job",
                "--secure-port=0",
                "--leader-elect=false",
            ),
        )

    def _start(self, path, *arguments):
        with (self.folder / f"{path.name}.log").open("wb") as log:
            self._processes.append(subprocess.Popen([path, *arguments], stdout=log, stderr=log, env={}))

    def kubectl(self, *arguments, **options):
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/cache"]
        return execute(program("kubectl"), *own, *arguments, env={"HOME": str(self.folder)}, **options)

    def apply(self, text, **options):
        return self.kubectl(
            "apply", "--validate=strict", "--warnings-as-errors", "-f-", input=text, **options
        )

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json").stdout)

    def __exit__(self, *_):
        for process in reversed(self._processes):
            process.kill()
            process.wait()
