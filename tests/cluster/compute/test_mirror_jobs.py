"""Mirrors under a real Slurm."""

import json
import shutil
from pathlib import Path

import pytest
from support import slurmkit, wait_for
from support.mirrors import folder_url, minio, new_run, no_cloud, save  # noqa: F401
from support.runs import TRAIN, events, fired, results, story, submit, undisturbed

from slurmkit import Run

# ruff: noqa: F811 - pytest finds fixtures by name.
pytestmark = pytest.mark.full


def test_air_gapped_nodes_leave_both_directions_to_the_login_node(cluster, minio):
    """The nodes have a loopback of their own, so the server is out of their reach."""
    script = (TRAIN, "--max-steps", 4)
    done = slurmkit("submit", "--run-dir", "run", "--no-freeze", "--mirror", minio.url, "--json", *script)
    assert cluster.wait_for_end(json.loads(done.stdout)["job_id"])["JobState"] == "COMPLETED"
    assert Path("run/slurm.log").read_text().count("cannot use the mirror") == 1
    assert "Pushed steps 2, 4" in slurmkit("checkpoints", "run", "--push").stdout
    shutil.rmtree("run/checkpoints")
    assert "--pull" in slurmkit("resume", "run", "--force", "--dry-run").stderr
    assert "Pulled step 4" in slurmkit("checkpoints", "run", "--pull").stdout
    slurmkit("resume", "run", "--", "--max-steps", 8)
    assert Run("run").wait().succeeded
    assert [event["step"] for event in events("restore")] == [0, 4]
    assert results() == undisturbed(1)


def test_a_job_is_purged_while_it_waits_in_the_queue(cluster):
    job_id = submit(cluster, "--mirror", folder_url(), TRAIN, "--fault", "5:hold")
    fired("5-hold.1", lambda: cluster.log(job_id))
    cluster.slurm("scontrol", "requeuehold", job_id)
    wait_for(lambda: cluster.show(job_id)["JobState"] == "PENDING", lambda: cluster.log(job_id))
    assert "step 5 is in the mirror" in cluster.log(job_id)
    shutil.rmtree("run")
    cluster.slurm("scontrol", "release", job_id)
    cluster.ends_as("COMPLETED", job_id)
    assert cluster.log(job_id).count("to try another node") == 2, "a missing mount looks the same at first"
    assert story() == ["finished finish"] and events("restore")[0]["step"] == 5
    assert results() == undisturbed(1)


def test_a_requeue_during_a_fetch_is_no_end_and_a_cancellation_is_no_failure(cluster):
    def is_fetching(times):
        return cluster.log(job_id).count("The run needs it") == times

    save(new_run(url := "s3://bucket/unserved"), 3)
    shutil.rmtree("run/checkpoints")
    Path("train.py").touch()
    tell = '--on-end=echo "$SLURMKIT_END_STATE $SLURMKIT_END_CAUSE" >>told'
    job_id = submit(cluster, "--mirror", url, tell, "train.py")
    wait_for(lambda: is_fetching(1), lambda: cluster.log(job_id))
    cluster.slurm("scontrol", "requeuehold", job_id)
    wait_for(lambda: cluster.show(job_id)["JobState"] == "PENDING", lambda: cluster.log(job_id))
    assert story() == ["not-launched requeue"] and not Path("told").exists()
    cluster.slurm("scontrol", "release", job_id)
    wait_for(lambda: is_fetching(2), lambda: cluster.log(job_id))
    cluster.slurm("scancel", job_id)
    cluster.ends_as("CANCELLED", job_id)
    assert Path("told").read_text() == "stopped cancelled\n"
