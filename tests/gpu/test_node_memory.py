"""Faults that meet the snapshots in node memory, and the spares."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest
from gpu.jobs import NO_STANDBY, train
from support.runs import damage, events, keepers, restores, snapshot_files, story


def processes_on(job, node):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            place = map(process.environ().get, ("SLURM_JOB_ID", "SLURMD_NODENAME"))
            found += [process] * (list(place) == [job.id, node])
    return found


def lose(job, *nodes):
    """To the rest of the job, a node whose processes stand still is dead."""
    for process in [one for node in nodes for one in processes_on(job, node)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()


def working():
    return list(events("launch")[-1]["nodes"])


def test_faults_that_meet_snapshots_and_spares_change_no_bit():
    faults = ["put-3:kill:rank=1", "fetch-5:kill:rank=2", "8:block", "10:block", "12:block"]
    options = [*NO_STANDBY, "--snapshot-every=1", "--spare-nodes=4"]
    rough = train("loop-fsdp", "--steps=14", *(f"--fault={one}" for one in faults), options=options, nodes=7)
    calm = train("loop-fsdp", "--steps=14", run="calm", nodes=3)

    rough.reaches("8-block")
    lose(rough, events("start")[-1]["idle"][-1])
    rough.wait_until(lambda: events("spare-dropped"), "the spare's loss")
    (keeper,) = keepers(one.pid for one in processes_on(rough, working()[1]))
    for path in snapshot_files(keeper):
        damage(path)
    os.kill(int(Path("fired/8-block.1").read_text()), signal.SIGKILL)
    rough.reaches("10-block")
    lose(rough, working()[1])
    rough.reaches("12-block")
    lose(rough, *working()[1:])
    rough.completes()
    calm.completes()

    assert rough.results() == calm.results()
    assert story() == [*["crashed restart"] * 3, *["node-lost restart"] * 2, "finished finish"], rough.log()
    in_snapshot, in_transfer, *later = restores()
    assert in_snapshot == (2, True) and in_transfer in [(4, True), (5, True)], rough.log()
    assert later == [(7, True), (9, True), (10, False)], rough.log()


def test_a_run_with_a_range_of_nodes_goes_on_from_its_snapshot_on_fewer():
    """Three nodes do not divide the batch, so two go on."""
    options = [*NO_STANDBY, "--snapshot-every=1", "--nodes=2-4"]
    job = train("loop-fsdp", "--any-ranks", "--fault=6:block", options=options, nodes="2-4")
    job.reaches("6-block")
    job.wait_until(lambda: any(event["step"] == 5 for event in events("snapshot")), "the snapshot")
    lose(job, working()[2])
    job.completes()

    assert story() == ["node-lost restart", "finished finish"], job.log()
    assert [len(event["nodes"]) for event in events("launch")] == [4, 2]
    assert restores() == [(5, False)], job.log()
    assert [result["accumulation"] for result in job.results()] == [2, 2]
    for result in job.results():
        assert result["loss"] == pytest.approx(result["loss_of_one_process"], rel=1e-3)
