import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from support.cluster import Cluster
from support.hub import hub  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Not in /tmp, of which each node has its own.
os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/var/tmp")


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and every command under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Starting a cluster of its own ends the shared one, so those tests wait until the others have run."""
    places = [place for place, item in enumerate(items) if {"cluster", "new_cluster"} & {*item.fixturenames}]
    ordered = sorted((items[place] for place in places), key=lambda item: "new_cluster" in item.fixturenames)
    for place, item in zip(places, ordered, strict=True):
        items[place] = item


@pytest.fixture(scope="session", autouse=True)
def sealed_environment(tmp_path_factory):
    """Keep every test away from the user's own cluster, runs and settings."""
    root = tmp_path_factory.mktemp("sealed")
    (root / "slurm.conf").touch()  # Slurm's commands refuse an empty file, and so reach nothing.
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("SLURM", "SBATCH_", "SRUN_", "SALLOC_")) or name == "SCRATCH":
                patch.delenv(name)
        patch.setenv("SLURM_CONF", str(root / "slurm.conf"))
        patch.setenv("XDG_CONFIG_HOME", str(root / "config"))
        patch.setenv("SLURMKIT_COMPILE_CACHE", str(root / "compiled"))
        patch.setenv("OMP_NUM_THREADS", "1")
        # Otherwise the step that a test resumes from would depend on the machine's speed.
        patch.setenv("SLURMKIT_SNAPSHOT_EVERY", os.environ.get("TEST_SNAPSHOT_EVERY", "never"))
        patch.setenv("SLURMKIT_STANDBY", os.environ.get("TEST_STANDBY", "false"))  # They double the imports.
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


class OneCluster:
    """A test process has one cluster at a time, and is logged in to it while a test uses it."""

    def __init__(self, work):
        self.work, self.alive, self.is_shared = work, None, False

    def start(self, *arguments, **options):
        self.remove()
        self.alive = Cluster(*arguments, work=self.work, **options)

    def log_in(self, folder, patch):
        owner = self.alive.home.stat()
        os.chown(self.work, owner.st_uid, owner.st_gid)
        self.alive.log_in(folder, os.environ["XDG_STATE_HOME"])
        own = {"XDG_CONFIG_HOME": ".config", "SLURMKIT_COMPILE_CACHE": "compiled"}
        for name, value in (
            self.alive.environment | {key: self.alive.home / own[key] for key in own}
        ).items():
            patch.setenv(name, str(value))
        return self.alive

    def remove(self):
        if self.alive:
            self.alive.remove()
        self.alive, self.is_shared = None, False


@pytest.fixture(scope="session")
def one_cluster(tmp_path_factory):
    one = OneCluster(tmp_path_factory.getbasetemp())
    yield one
    one.remove()


@pytest.fixture
def cluster(one_cluster, tmp_path, monkeypatch):
    """This test process's cluster, with an empty queue. To harm or configure one, use `new_cluster`.

    The test runs as an ordinary user on the login node. `cluster.admin` and `cluster.on` act as root.
    """
    if not one_cluster.is_shared:
        one_cluster.start()
        one_cluster.is_shared = True
    shared = one_cluster.log_in(tmp_path, monkeypatch)
    yield shared
    shared.log_out()
    shared.cancel_all()


@pytest.fixture
def new_cluster(one_cluster, tmp_path, monkeypatch):
    """Starts a cluster for this test alone, from the arguments of `Cluster`, in place of any other."""

    def start(*arguments, **options):
        one_cluster.start(*arguments, **options)
        return one_cluster.log_in(tmp_path, monkeypatch)

    yield start
    one_cluster.remove()
