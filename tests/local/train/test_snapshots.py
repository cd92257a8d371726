"""Snapshots in node memory, on one machine."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import SLURMKIT, WORKERS, runnable, slurmkit, wait_for
from support.runs import (
    TRAIN,
    LocalRun,
    damage,
    events,
    fired,
    keepers,
    release,
    restores,
    results,
    saved_steps,
    snapshot_files,
    status,
    story,
    undisturbed,
)

from slurmkit.core.runs import requests
from slurmkit.core.runs.directory import RunDir
from slurmkit.train.session.save_schedule import snapshot_interval_s

full = pytest.mark.full
EACH_STEP = "--snapshot-every=1"


def keeper_of(run):
    (keeper,) = keepers(child.pid for child in psutil.Process(run.process.pid).children(recursive=True))
    return keeper


def test_a_crash_goes_on_from_memory_and_a_damaged_snapshot_from_the_checkpoint():
    script = [TRAIN, "--save-every=4", "--padding=20000000", "--max-steps=12"]
    with LocalRun("--procs-per-node=2", EACH_STEP, *script, "--fault=7:block", "--fault=11:block") as run:
        rank = fired("7-block.1", run.log)
        for path in Path("run/checkpoints/step-4").glob("rank-*.pt"):
            path.unlink()  # So it cannot have been read.
        os.kill(rank, signal.SIGKILL)
        rank = fired("11-block.1", run.log)
        held = snapshot_files(keeper_of(run))
        assert len(held) == 2
        damage(held[0])
        os.kill(rank, signal.SIGKILL)
        run.wait()
    assert restores() == [(6, True), (8, False)]
    assert "the snapshot of step 10 is not whole" in run.log()
    assert results() == undisturbed(2, *script[1:])


def test_a_run_that_fails_for_good_first_saves_what_is_in_memory():
    script = [TRAIN, "--save-every=100", "--fault=6:raise"]
    said = slurmkit("run", "--run-dir=run", EACH_STEP, "--max-restarts=0", *script, expect=1).stderr
    assert "saved step 5 from node memory" in said and saved_steps() == [5]
    slurmkit("run", "--run-dir=run", *script)
    assert restores() == [(5, False)]
    assert results() == undisturbed(1)


@full
def test_a_restart_whose_save_is_cut_short_hands_the_new_code_a_checkpoint_and_no_snapshot():
    with LocalRun(EACH_STEP, TRAIN, "--save-every=100", "--fault=6:block") as run:
        rank = fired("6-block.1", run.log)
        wait_for(lambda: status()["step"] == 5, run.log)
        with subprocess.Popen([SLURMKIT, "restart", "run"]) as restart:
            wait_for(lambda: "asked to restart" in run.log(), run.log)
            os.kill(rank, signal.SIGKILL)
        run.wait()
    assert restart.returncode == 0 and restores() == [(5, False)]
    assert results() == undisturbed(1)


@full
def test_snapshots_that_outlast_their_steps_do_not_put_off_saves_by_the_clock():
    script = [TRAIN, "--framework=plain", "--save-every=0.001s", "--padding=20000000", "--max-steps=8"]
    slurmkit("run", "--run-dir=run", EACH_STEP, *script)
    assert {save["step"] for save in events("save")} >= {4, 5, 6, 7, 8}


@full
def test_a_rollback_goes_back_only_to_the_last_snapshot():
    script = [TRAIN, "--framework=plain", "--save-every=100"]
    slurmkit("run", "--run-dir=run", EACH_STEP, "--on-divergence=rollback", *script, "--fault=6:nan")
    assert story() == ["diverged restart", "finished finish"]
    assert restores() == [(5, True)]
    assert results() == undisturbed(1, "--framework=plain")


@full
def test_a_stop_is_obeyed_that_comes_while_a_snapshot_is_saved_between_two_attempts():
    script = [TRAIN, "--framework=plain", "--save-every=100", "--max-steps=20"]
    faults = "--fault=7:block", "--fault=8:nan", "--fault=15:hold"
    with LocalRun("--snapshot-every=5", "--on-divergence=rollback", *script, *faults) as run:
        fired("7-block.1", run.log)
        wait_for(lambda: events("snapshot"), run.log)
        (keeper := keeper_of(run)).suspend()
        release()
        wait_for(lambda: events("decision"), run.log)
        requests.send(RunDir(Path("run")), requests.STOP, job_id=None)
        wait_for(lambda: not any(Path("run/requests").iterdir()), run.log)
        keeper.resume()
        wait_for(run.process.poll, run.log)
        run.wait(expect=75)
    assert story()[0] == "diverged restart" and status()["state"] == "stopped"


@full
def test_without_clear_room_it_says_once_an_attempt_what_memory_would_do(monkeypatch):
    script = [TRAIN, "--save-every=4", "--padding=300000000", "--fault=7:kill"]
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    said = slurmkit("run", "--run-dir=run", EACH_STEP, *script).stderr
    assert said.count("no clear room for them. --mem=2G would allow them") == len(story()) == 2
    assert restores() == [(4, False)] and not events("snapshot")


TWO_LOOPS = """
import contextlib, torch, slurmkit
def train(accumulation):
    model = torch.nn.Linear(2, accumulation)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with slurmkit.Loop(model=model, optimizer=optimizer, save_every=None) as loop:
        for step in loop.steps(6):
            model(torch.ones(2)).sum().backward()
            if step % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
            assert step < 5 or accumulation > 1
with contextlib.suppress(AssertionError):
    train(accumulation=1)
train(accumulation=2)
"""


def test_a_second_loop_starts_afresh_and_gradients_that_outlast_a_step_rule_snapshots_out():
    Path("script.py").write_text(TWO_LOOPS)
    said = slurmkit("run", "--run-dir=run", EACH_STEP, "script.py").stderr
    first, second = events("restore")
    assert second["step"] == 0
    assert events("snapshot") and all(first["t"] < one["t"] < second["t"] for one in events("snapshot"))
    assert "no snapshots are kept in node memory, as the script adds up gradients" in said


TRAINER = {"with": "trainer", "gradient_accumulation_steps": 2}
FRAMEWORKS = {
    **{kind: {"with": "loop", "kind": kind} for kind in ("fsdp1", "fsdp2", "tensor-parallel")},
    **{f"zero{stage}": {"with": "loop", "kind": "deepspeed", "zero": stage} for stage in (2, 3)},
    "lightning": {"with": "lightning", "accumulate_grad_batches": 2},
    "trainer": {**TRAINER, "ddp_find_unused_parameters": False},
}


@full
@pytest.mark.parametrize("name", runnable(FRAMEWORKS))
def test_each_framework_goes_on_from_memory_bit_for_bit(name):
    import torch

    for run, faults in (("calm", []), ("run", ["4:kill"])):
        training = json.dumps(
            [{"name": f"{run}-weights", "faults": faults, "save_every": 2, **FRAMEWORKS[name]}]
        )
        slurmkit(
            "run", f"--run-dir={run}", "--procs-per-node=2", EACH_STEP, WORKERS / "frameworks.py", training
        )
    assert restores() == [(3, True)]
    torch.testing.assert_close(
        *(torch.load(f"{run}-weights/weights.pt") for run in ("calm", "run")), rtol=0, atol=0
    )


def test_snapshots_come_less_often_where_they_would_cost_over_a_hundredth():
    assert snapshot_interval_s(15, cost_s=0.05, took_s=2) == 13
    assert snapshot_interval_s(15, cost_s=0.6, took_s=2) == 60
    assert snapshot_interval_s(15, cost_s=0.05, took_s=20) == 60
