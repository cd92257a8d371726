import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from support.cluster import Cluster
from support.hub import hub  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def own_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session")
def shared_cluster():
    cluster = Cluster()
    yield cluster
    cluster.remove()


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    """This test process's cluster, with an empty queue. To harm or configure one, use `new_cluster`."""
    monkeypatch.setenv("SLURM_CONF", shared_cluster.conf)
    yield shared_cluster
    shared_cluster.cancel_all()


@pytest.fixture
def new_cluster(monkeypatch):
    """Starts a cluster for this test alone, from the arguments of `Cluster`."""
    started = []

    def start(*arguments, **options):
        started.append(Cluster(*arguments, **options))
        monkeypatch.setenv("SLURM_CONF", started[-1].conf)
        return started[-1]

    yield start
    for cluster in started:
        cluster.remove()
