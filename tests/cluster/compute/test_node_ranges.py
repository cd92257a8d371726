"""Ranges of nodes."""

import json
from collections import defaultdict
from pathlib import Path

import pytest
from support import WORKERS, wait_for
from support.jobs import sent
from support.runs import TORCHLESS, events, fired, history, release, restores, story

RANGED = WORKERS / "ranged.py"
full = pytest.mark.full


def send(*arguments, run="run"):
    return sent("--run-dir", run, "--no-freeze", *arguments)["job_id"]


def occupy(cluster, nodes):
    job_id = cluster.sbatch(f"--nodelist={nodes}", "--exclusive", "--wrap=sleep 900")
    wait_for(lambda: cluster.show(job_id)["JobState"] == "RUNNING", "the other job")
    return job_id


def test_a_range_starts_on_the_nodes_that_are_free(cluster):
    occupy(cluster, "n4")
    job_id = send("-N", "1-4", TORCHLESS, "--accumulation=1")
    assert cluster.ends_as("COMPLETED", job_id)["NodeList"] == "n[1-2]"
    assert "giving back n3" in cluster.log(job_id) and "passes: 2 nodes: 2" in cluster.log(job_id)


@full
def test_a_range_takes_what_is_free_and_goes_on_without_a_lost_node(new_cluster, monkeypatch):
    monkeypatch.setenv("SLURMKIT_WAIT_SCALE", "0.3")
    cluster = new_cluster("SlurmdTimeout=3000")
    other = occupy(cluster, "n4")
    faults = [f"--fault={fault}" for fault in ("2:hold", "3:block", "4:hold", "5:block")]
    job_id = send("-N", "2-4", "-c", "3", "--gpus-per-node", "1", TORCHLESS, "--accumulation=3", *faults)

    def reach(fault, nodes):
        fired(fault, lambda: cluster.log(job_id))
        assert (job := cluster.show(job_id))["NodeList"] == nodes
        assert int(job["NumCPUs"]) == 3 * int(job["NumNodes"])

    reach("2-hold.1", "n[1-2]")  # Nobody knew yet that three nodes divide the batch.
    cluster.slurm("scancel", other)
    cluster.warn(job_id)
    reach("3-block.1", "n[1-4]")
    cluster.crash("n2")
    reach("4-hold.1", "n[1,3-4]")
    cluster.drain("n2")
    cluster.drain("n3")
    cluster.warn(job_id)
    reach("5-block.1", "n[1,4]")
    release()
    assert cluster.ends_as("COMPLETED", job_id)["Restarts"] == "2"
    assert story() == ["paused requeue", "node-lost restart", "paused requeue", "finished finish"]
    said = [line[line.index("passes:") :] for line in cluster.log(job_id).splitlines() if "passes:" in line]
    assert set(said) == {f"passes: {12 // nodes} nodes: {nodes}" for nodes in (2, 3, 4)}
    assert json.loads(Path("run/job.json").read_text())["job"]["nodes"] == "2-4"


@full
def test_a_node_that_is_left_over_first_saves_the_snapshot_of_the_dead_one(new_cluster):
    """Three nodes do not divide the batch, and n4 holds the copy of n3's state."""
    cluster = new_cluster()
    options = "-N", "2-4", "--snapshot-every=1", "--no-standby", "--mem=16G"
    job_id = send(*options, RANGED, "ddp", "found", "6:block")
    fired("6-block.1", lambda: cluster.log(job_id))
    wait_for(lambda: any(event["step"] == 5 for event in events("snapshot")), lambda: cluster.log(job_id))
    cluster.crash("n3")
    assert cluster.ends_as("COMPLETED", job_id)["NodeList"] == "n[1-2]"
    assert story() == ["node-lost restart", "finished finish"]
    assert restores() == [(5, False)], cluster.log(job_id)


@full
def test_a_spare_steps_in_before_the_run_shrinks(new_cluster, monkeypatch):
    monkeypatch.setenv("SLURMKIT_WAIT_SCALE", "0.3")
    cluster = new_cluster("SlurmdTimeout=3000")
    faults = "--fault=2:block", "--fault=4:block"
    job_id = send("-N", "2-3", "--spare-nodes=1", TORCHLESS, "--accumulation=2", *faults)
    for fault, node in (("2-block.1", "n2"), ("4-block.1", "n3")):
        fired(fault, lambda: cluster.log(job_id))
        cluster.crash(node)
    assert cluster.ends_as("COMPLETED", job_id)["Restarts"] == "0"
    launched = [list(event["nodes"]) for event in events("launch")]
    assert launched == [["n1", "n2", "n3"], ["n1", "n4", "n3"], ["n1", "n4"]]
    assert "passes: 3 nodes: 2" in cluster.log(job_id)


@full
def test_a_fork_keeps_the_global_batch_on_other_nodes(cluster):
    cluster.ends_as("COMPLETED", send("-N", "1-2", RANGED, "ddp", "found"))
    fork = sent("run", "--run-dir=fork", "-N", "1", command="fork")["job_id"]
    cluster.ends_as("COMPLETED", fork)
    assert "the gradient accumulation is 4 in place of 2" in cluster.log(fork)


def samples_by_step(folder):
    steps = defaultdict(list)
    for path in Path(folder).glob("samples-*"):
        for step, *samples in map(str.split, path.read_text().splitlines()):
            steps[int(step)] += samples
    return {step: sorted(samples) for step, samples in steps.items()}


@full
@pytest.mark.parametrize(
    "shape",
    [
        "ddp",
        "deepspeed",
        "deepspeed-total",
        "trainer",
        "trainer-deepspeed",
        "accelerate",
        "lightning",
    ],
)
def test_each_step_has_the_same_samples_on_any_number_of_nodes(cluster, shape):
    import torch

    options = "--resumable", "--cpus-per-task", "1"
    cluster.ends_as("COMPLETED", send("-N", "2", *options, RANGED, shape, "expected", run="calm"))
    other = occupy(cluster, "n[2-4]")
    job_id = send("-N", "1-2", *options, RANGED, shape, "found", "3:hold")
    fired("3-hold.1", lambda: cluster.log(job_id))
    cluster.slurm("scancel", other)
    cluster.warn(job_id)
    cluster.ends_as("COMPLETED", job_id)
    assert [len(event["nodes"]) for event in events("launch")] == [1, 2]
    expected = samples_by_step("expected")
    assert samples_by_step("found") == expected and {len(one) for one in expected.values()} == {8}
    torch.testing.assert_close(torch.load("found/weights.pt"), torch.load("expected/weights.pt"))
    assert "the gradient accumulation is 4 in place of 2" in (log := cluster.log(job_id))
    assert log.count("slurmkit: warning") == log.count("warning: the run had 1 ranks and now has 2") == 1, log


@full
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("with slurmkit.Loop(model=ddp, optimizer=sgd): pass", "accumulation does not follow it"),
        ("with slurmkit.Loop(model=net, optimizer=sgd): pass", "each rank has a model of its own"),
        (
            "with slurmkit.Loop(data=slurmkit.Batches(DataLoader([1, 2]))): pass",
            "would repeat or skip samples",
        ),
        ("sgd.step()", "has no Loop or callback"),
    ],
)
def test_what_cannot_be_resized_is_refused_even_on_the_most_nodes(cluster, body, words):
    Path("train.py").write_text(
        "import torch, slurmkit\nfrom torch.utils.data import DataLoader\n"
        "torch.distributed.init_process_group('gloo')\n"
        "ddp = torch.nn.parallel.DistributedDataParallel(net := torch.nn.Linear(1, 1))\n"
        f"sgd = torch.optim.SGD(net.parameters())\n{body}"
    )
    cluster.wait_for_end(send("-N", "1-2", "train.py"))
    assert story() == ["crashed fail"] and words in history()[0].outcome.detail


@full
@pytest.mark.parametrize(
    ("shape", "busy", "words"),
    [
        ("accelerate-deepspeed", "n[3-4]", "a gradient accumulation of their own"),
        ("accelerate-split", "n[2-4]", "split_batches"),
    ],
)
def test_what_accelerate_cannot_resize_is_refused(cluster, shape, busy, words):
    occupy(cluster, busy)
    cluster.wait_for_end(send("-N", "1-2", RANGED, shape, "found"))
    assert story() == ["crashed fail"] and words in history()[0].outcome.detail
