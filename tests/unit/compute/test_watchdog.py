import pytest

from slurmkit.analysis import stacks
from slurmkit.compute.attempt.watchdog import Watchdog
from slurmkit.compute.backends.deadlines import Clock, short_notice
from slurmkit.compute.protocol.reports import Beat


def beat(stages, beats=1, longest_step_s=1, output=0):
    return Beat(node="n1", beats=beats, output=output, longest_step_s=longest_step_s, stages=stages)


def first_verdicts(stages, chosen_s=None, **more):
    """After how many quiet seconds there is a warning, and a kill."""
    watchdog, warned = Watchdog(chosen_s, 0), []
    for now in range(0, 20_000, 10):
        watchdog.observe(beat(stages, **more), now)
        if stall := watchdog.check():
            if stall.fatal:
                return warned, now - 10
            warned.append(now - 10)
    return warned, None


@pytest.mark.parametrize(
    ("stages", "options", "expected"),
    [
        ([("step", 0)], {}, ([], 480)),
        ([("step", 0)], {"longest_step_s": 200}, ([480], 2000)),
        ([("step", 0)], {"chosen_s": 30}, ([], 30)),
        ([("save", 0)], {}, ([480], 3600)),
        ([("step", 0), ("phase", 1800)], {"chosen_s": 30}, ([], 1800)),
        ([("step", 0), ("phase", 0)], {"chosen_s": 30}, ([], 30)),
        ([("phase", 60)], {}, ([], 60)),
        ([("step", 0), ("phase", 0)], {}, ([480], None)),
        *(([(stage, 0)], {}, ([480], None)) for stage in ("no-loop", "restore", "first-step", "after-loop")),
        ([], {"chosen_s": 30}, ([], 30)),
    ],
)
def test_how_long_silence_is_tolerated(stages, options, expected):
    assert first_verdicts(stages, **options) == expected


@pytest.mark.parametrize(("beats", "hung"), [(0, False), (5, True)])
def test_output_is_a_sign_of_life_only_where_no_step_is_counted(beats, hung):
    watchdog = Watchdog(30, 0)
    for now in range(100):
        watchdog.observe(beat([("no-loop", 0)], beats=beats, output=now), now)
    assert (watchdog.check() is not None) == hung


def dump(*files, stopped=False):
    frames = "".join(f'  File "{file}", line 1 in f\n' for file in files)
    text = f'Thread 0x2:\n  File "other.py", line 1 in f\n\nCurrent thread 0x1:\n{frames}'
    return {"stopped": stopped, "step": 4, "dump": text if files else ""}


IN_COLLECTIVE = dump("torch/distributed/distributed_c10d.py", "train.py")
BETWEEN_STEPS = dump("torch/distributed/distributed_c10d.py", "slurmkit/train/peers.py", "train.py")
LOADING = dump("torch/utils/data/dataloader.py", "train.py")


@pytest.mark.parametrize(
    ("dumps", "odd"),
    [
        ([IN_COLLECTIVE, dump(stopped=True)], [1]),
        ([IN_COLLECTIVE, LOADING], [1]),
        ([BETWEEN_STEPS, IN_COLLECTIVE], [0]),
        ([BETWEEN_STEPS, BETWEEN_STEPS, IN_COLLECTIVE], [2]),
        ([dump("a.py"), dump("b.py"), dump("a.py")], [1]),
        ([dump("a.py"), dump("b.py")], None),
        ([IN_COLLECTIVE, IN_COLLECTIVE], None),
        ([], None),
    ],
)
def test_the_odd_rank(dumps, odd):
    found = stacks.odd_one(stacks.group({"n1": {str(rank): one for rank, one in enumerate(dumps)}}))
    assert (found and list(found.nodes_by_rank)) == odd


def test_ranks_are_named_in_spans():
    assert stacks.name_ranks([5, 0, 1, 2, 7, 8]) == "ranks 0-2,5,7-8"


def test_deadlines_leave_time_to_requeue_but_do_not_cut_a_save_short():
    clock = Clock(start=0, end=3600)
    assert (clock.own_warning_at, clock.deadline(saving=False), clock.deadline(saving=True)) == (
        3540,
        3595,
        3625,
    )
    clock.terminate(100)
    assert clock.deadline(saving=False) == 125


def test_a_save_that_does_not_fit_the_notice_is_pointed_out():
    assert short_notice(50, lead_s=120, grace_s=30) == short_notice(100, lead_s=120, grace_s=None) == []
    lead, grace = short_notice(130, lead_s=120, grace_s=30)
    assert "--signal=B:USR1@300" in lead
    assert "preemption leaves only 55 s" in grace
