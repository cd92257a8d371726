"""Runs that are interrupted, and end as if they had not been."""

import os

import pytest
from gpu.jobs import HANG_TIMEOUT, NO_STANDBY, needs_nccl, train
from support import slurmkit
from support.runs import events, history, restores, saved_steps, story


@pytest.mark.parametrize(
    ("mode", "nodes"),
    [
        ("loop-ddp", 3),  # From three ranks on, the order of DDP's buckets decides the last bits.
        ("loop-fsdp", 2),
        ("loop-zero2", 2),
        ("loop-zero3", 2),
        ("trainer-ddp", 2),
        pytest.param("trainer-fsdp", 2, marks=needs_nccl),
        pytest.param("trainer-zero3", 2, marks=needs_nccl),
        ("trainer-unedited", 2),
        ("accelerate-ddp", 2),
        ("accelerate-fsdp", 2),
        ("accelerate-zero2", 2),
        ("lightning-ddp", 2),
        pytest.param("lightning-fsdp", 2, marks=needs_nccl),
        pytest.param("lightning-deepspeed_stage_2", 2, marks=needs_nccl),
    ],
)
def test_a_warning_a_kill_and_a_frozen_rank_change_no_bit(mode, nodes):
    faults = ["--fault=2:hold", "--fault=6:kill:rank=1", "--fault=9:freeze:rank=0"]
    options = HANG_TIMEOUT if mode in ("loop-ddp", "loop-zero2") else HANG_TIMEOUT + NO_STANDBY
    rough = train(mode, *faults, options=[*options, "--snapshot-every=1"], nodes=nodes)
    rough.reaches("2-hold")
    rough.warn()
    rough.reaches("9-freeze")
    calm = train(mode, run="calm", nodes=nodes)
    rough.completes()
    calm.completes()

    outcomes = [attempt.outcome for attempt in history()]
    assert [outcome.end for outcome in outcomes] == ["paused", "crashed", "hung", "finished"], outcomes
    assert history()[0].decision.action == "requeue"
    assert [outcome.rank for outcome in outcomes[1:3]] == [1, 0], outcomes
    assert rough.results() == calm.results()
    assert len(calm.results()) == nodes
    assert os.environ["GPU_TEST_BACKEND"] in calm.results()[0]["backend"]
    # Step 5 was only in node memory. Step 8 was saved too.
    assert restores() == [(events("pause")[0]["step"], False), (5, True), (8, True)], rough.log()


@pytest.mark.parametrize("mode", ["loop-ddp", "lightning-ddp"])
def test_scores_on_the_gpu_outlive_two_kills(mode):
    job = train(mode, "--best-at=3", "--fault=6:kill:rank=1", "--fault=10:kill:rank=0")
    job.completes()

    assert story() == [*["crashed restart"] * 2, "finished finish"], job.log()
    assert [step for step in saved_steps() if step % 2] == [3]
    if mode == "lightning-ddp":  # Each rank has its own. EarlyStopping took its own as the epoch ended.
        assert [(one["best_score"], one["stopping_score"]) for one in job.results()] == [(1, 6), (2, 7)]


@pytest.mark.parametrize(
    ("mode", "before", "after"), [("loop-ddp", 1, 2), ("loop-fsdp", 2, 3), ("loop-zero3", 3, 2)]
)
def test_a_run_goes_on_with_another_number_of_ranks(mode, before, after):
    first = train(mode, "--any-ranks", "--fault=4:hold", nodes=before)
    first.reaches("4-hold")
    slurmkit("stop", "run")
    first.wait()
    second = train(mode, "--any-ranks", "--fault=4:hold", nodes=after)
    second.completes()

    restored = events("restore")[-1]
    assert (restored["step"], restored["world_size"]) == (events("pause")[0]["step"], after)
    assert len(second.results()) == after
    for result in second.results():
        assert result["loss"] == pytest.approx(result["loss_of_one_process"], rel=1e-3)
