"""Going back to an earlier step: the store and the mirror never mix two generations."""

import random
import shutil
from pathlib import Path

import pytest

from slurmkit.core.checkpoints.checksums import fingerprint
from slurmkit.core.checkpoints.going_back import go_back
from slurmkit.core.checkpoints.mirror import identity
from slurmkit.core.checkpoints.mirror.pull import is_purged, pull, reached_step
from slurmkit.core.checkpoints.mirror.push import Pusher
from slurmkit.core.checkpoints.mirror.remote import Remote
from slurmkit.core.checkpoints.store import Store
from slurmkit.core.config.workload import Workload
from slurmkit.core.errors import CheckpointError
from slurmkit.core.runs.directory import RunDir
from slurmkit.core.runs.lease import Superseded


@pytest.fixture
def run(tmp_path):
    made = RunDir(tmp_path / "run")
    made.create("run", Workload(command=("train.py",)))
    return made


def train(run: RunDir, *steps: int, text: str = "first") -> None:
    store = Store(run.path, run.new_attempt().lease)
    for step in steps:
        checkpoint = store.begin(step)
        (checkpoint.path / "model.pt").write_text(text)
        files = {"model.pt": fingerprint(checkpoint.path / "model.pt")}
        store.commit(checkpoint, files, keep=3, keep_every=None)
        store.prune(3, None)


def held(run: RunDir) -> dict[int, str]:
    return {one.step: (one.path / "model.pt").read_text() for one in Store(run.path).committed()}


def push(run: RunDir) -> Remote:
    url = f"file://{run.path.parent}/mirror"
    pusher = Pusher(run, identity.current(run, url) or identity.create(run, url), "test")
    pusher.push()
    return Remote(pusher.remote.url)


def test_later_checkpoints_are_set_aside_and_their_steps_can_be_saved_again(run):
    train(run, 10, 20, 30)
    assert go_back(run, 10, "asked") == go_back(run, 10, "asked")
    store = Store(run.path)
    assert (store.last_committed_step(), store.lineage().generation, is_purged(run)) == (10, 1, False)
    train(run, 20, text="second")
    assert held(run) == {10: "first", 20: "second"}
    assert [(one.step, one.damage(one.manifest())) for _, one in store.abandoned()] == [(20, []), (30, [])]
    assert go_back(run, 10, "diverged", {"skip": [12]}).branches[1].facts == {"skip": [12]}


def test_a_kill_after_the_one_write_leaves_the_run_gone_back(run, monkeypatch):
    train(run, 10, 20, 30)
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(Path, "rename", lambda *_: 1 / 0)
        go_back(run, 10, "asked")
    assert (run.path / "checkpoints/step-30").exists() and held(run) == {10: "first"}
    train(run, 20, text="second")
    assert held(run) == {10: "first", 20: "second"}


def test_an_unknown_or_damaged_step_changes_nothing(run):
    train(run, 10, 20, 30)
    (run.path / "checkpoints/step-10/model.pt").write_text("cut")
    with pytest.raises(CheckpointError, match="no checkpoint of step 15") as caught:
        go_back(run, 15, "asked")
    assert "10, 20, 30" in caught.value.hint
    with pytest.raises(CheckpointError, match="has 3 bytes"):
        go_back(run, 10, "asked")
    assert [*held(run)] == [10, 20, 30] and not Store(run.path).lineage().branches


def test_ranks_of_the_last_attempt_cannot_save_into_the_new_generation(run):
    train(run, 10, 20)
    go_back(run, 10, "asked")
    with pytest.raises(Superseded):
        Store(run.path, run.attempts()[-1].lease).begin(30)


def test_an_early_stop_does_not_end_the_next_generation(run):
    train(run, 10, 20)
    (store := Store(run.path)).note_early_stop(note := {"step": 20, "max_steps": 50})
    assert store.early_stop() == note
    go_back(run, 10, "asked")
    assert store.early_stop() is None


def test_step_0_is_no_purge(run):
    train(run, 10)
    remote = push(run)
    go_back(run, 0, "diverged")
    assert Store(run.path).starts_over() and reached_step(run) is None
    assert pull(run, remote, "test", after=None) is None


@pytest.mark.parametrize("seed", range(8))
def test_any_history_stays_bounded_and_comes_back_from_the_mirror(run, seed):
    chance = random.Random(seed)
    for turn in range(6):
        last = max(held(run), default=0)
        train(run, *range(last + 1, last + chance.randint(2, 5)), text=f"turn {turn}")
        if chance.random() < 0.7:
            push(run)
        go_back(run, chance.choice([*held(run)]), "asked")
        remote = push(run)
        assert len(Store(run.path).abandoned()) <= 5 and len(remote.copies()) <= 6
    step, text = max(held(run).items())
    generation = Store(run.path).lineage().generation
    shutil.rmtree(run.path)
    pull(run, remote, "test", after=None)
    assert held(run) == {step: text} and Store(run.path).lineage().generation == generation
