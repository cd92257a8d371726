"""Who is named when a job stalls, and what is concluded when dumps are late or lost."""

import pytest

from slurmkit.analysis.plight import Plight
from slurmkit.analysis.stacks import group, is_deadlock, judge, render
from slurmkit.compute.agent import rank_dumps
from slurmkit.compute.attempt import stack_dumps
from slurmkit.compute.attempt.watchdog import Stall
from slurmkit.compute.hook.flight_recorder import summarize
from slurmkit.core.files import write_json
from slurmkit.core.runs.directory import AttemptDir

C10D = "torch/distributed/distributed_c10d.py"
AGREEING = ("slurmkit/train/peers.py", "train.py")


def done(number, operation="nccl:all_reduce", group="0", size=8, **more):
    """An entry as torch writes it."""
    return {
        "process_group": (group, "undefined"),
        "profiling_name": operation,
        "collective_seq_id": number,
        "p2p_seq_id": 0,
        "is_p2p": False,
        "input_sizes": [[size]],
        "state": "scheduled",
        "retired": True,
        **more,
    }


def waits(*arguments, **more):
    return done(*arguments, retired=False, **more)


def rank(*entries, at=("train.py",), groups=None, **more):
    dump = "".join(f'  File "{file}", line 1 in f\n' for file in at)
    record = {"collectives": summarize(entries, groups or {"0": 0, "1": 0})} if entries else {}
    return {"stopped": False, "step": 4, "dump": dump, "on_gpu": True, **record, **more}


def verdict(*ranks, complete=True):
    found = judge({f"n{index}": {str(index): one} for index, one in enumerate(ranks)}, complete)
    return sorted(found.ranks), found.blames_nodes


IN_ITEM = rank(done(4), waits(5), at=["logging.py"])
RAN_AHEAD = rank(done(4), waits(5), waits(6), waits(3, "gloo:all_reduce", "1"))
BEHIND = rank(done(4))
NOBODY = ([], False)


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        pytest.param([IN_ITEM, RAN_AHEAD, BEHIND], ([2], True), id="never entered"),
        pytest.param([IN_ITEM, BEHIND, BEHIND], ([1, 2], True), id="the majority never entered"),
        pytest.param([IN_ITEM, rank(done(1, group="1"))], ([1], True), id="never used the group"),
        pytest.param([IN_ITEM, BEHIND | {"stage": "phase"}], ([1], False), id="at work in a phase"),
        pytest.param([IN_ITEM, rank(done(4), at=[C10D]), BEHIND], ([2], True), id="one sets up a group"),
        pytest.param([IN_ITEM, rank(waits(5, "nccl:broadcast")), RAN_AHEAD], ([1], False), id="another call"),
        pytest.param([IN_ITEM, IN_ITEM, rank(waits(5, size=9))], ([2], False), id="another size"),
        pytest.param([IN_ITEM, rank(waits(5, size=9))], NOBODY, id="one against one"),
        pytest.param(
            [rank(waits(5, "nccl:all_to_all", size=size)) for size in (1, 1, 2)],
            NOBODY,
            id="sizes may differ",
        ),
        pytest.param(
            [IN_ITEM, IN_ITEM, rank(done(4), waits(1, group="1"))], ([2], False), id="another group"
        ),
        pytest.param(
            [IN_ITEM, rank(done(4), waits(3, "gloo:all_reduce", "1"), at=AGREEING)],
            ([1], False),
            id="skipped",
        ),
        pytest.param([IN_ITEM, rank(done(4), at=AGREEING)], ([1], False), id="skipped, and waits in no call"),
        pytest.param([IN_ITEM, rank(at=(), stopped=True), RAN_AHEAD], ([1], True), id="stopped"),
        pytest.param(
            [IN_ITEM, rank(done(5), waits(6)), rank(done(4), waits(1, group="1"))],
            ([2], False),
            id="another group, while its peers are one call apart",
        ),
        pytest.param([IN_ITEM, rank(at=())], ([1], True), id="silent"),
        pytest.param([rank(at=(), stopped=True)] * 2, NOBODY, id="all stopped"),
        pytest.param([IN_ITEM, RAN_AHEAD, RAN_AHEAD], NOBODY, id="all entered"),
        pytest.param([IN_ITEM, *[rank(done(5), waits(6))] * 2], NOBODY, id="one has not finished it"),
        pytest.param([BEHIND, BEHIND, rank(done(4), at=["a.py"])], NOBODY, id="nobody waits"),
        pytest.param([rank(at=["logging.py"]), rank(), rank()], NOBODY, id="no recorder"),
        pytest.param([IN_ITEM, IN_ITEM, rank(at=["a.py"])], NOBODY, id="one holds the GIL"),
        pytest.param(
            [rank(at=[file], on_gpu=False) for file in ("a.py", "b.py", "a.py")], ([1], False), id="CPU guess"
        ),
    ],
)
def test_the_verdict(ranks, expected):
    assert verdict(*ranks) == expected


def test_a_rank_that_waits_in_another_group_is_passed_over_for_the_one_it_waits_for():
    low, high = {"0": 0, "pair": 0}, {"0": 0, "pair": 2}
    everyone = rank(done(4), done(9, group="pair"), waits(5), groups=low)
    ranks = [
        everyone,
        everyone,
        rank(done(4), waits(9, group="pair"), groups=high),
        rank(done(4), done(8, group="pair"), groups=high),
    ]
    assert verdict(*ranks) == ([3], True)


def test_a_rank_outside_the_group_is_not_missing_from_it():
    assert verdict(rank(waits(1, group="1")), rank(done(4), groups={"0": 0})) == NOBODY


def test_a_batch_is_done_with_its_last_entry_and_a_send_has_no_number():
    batch = [waits(4, "nccl:send 0->1", is_p2p=True, p2p_seq_id=1), done(4, "nccl:coalesced", p2p_seq_id=1)]
    assert verdict(IN_ITEM, rank(*batch)) == ([1], True)
    assert verdict(rank(waits(7, "nccl:recv 0<-1", is_p2p=True)), BEHIND) == NOBODY


def test_without_every_node_only_direct_evidence_counts():
    assert verdict(IN_ITEM, BEHIND, complete=False) == ([1], True)
    assert verdict(IN_ITEM, IN_ITEM, rank(waits(5, size=9)), complete=False) == NOBODY
    assert verdict(rank(on_gpu=False), complete=False) == NOBODY


@pytest.fixture
def asked(tmp_path):
    """Both agents have reported, and only the first one's file is visible."""
    dump = stack_dumps.StackDump(AttemptDir(tmp_path), "stall", ["n1", "n2"], Stall(480, fatal=True))
    dump.attempt.stacks("stall").mkdir(parents=True)
    write_json(dump.attempt.stacks("stall") / "n1.json", {0: IN_ITEM | {"on_gpu": False}})
    dump.waiting_for.clear()
    return dump


def test_a_late_file_is_waited_for(asked):
    assert not asked.ready
    write_json(asked.attempt.stacks("stall") / "n2.json", {1: BEHIND})
    assert asked.ready
    outcome = asked.conclude()
    assert (outcome.rank, outcome.nodes) == (1, ["n2"])
    assert "rank 1 on n2: never entered all_reduce of 8 elements (nccl collective 5 of" in outcome.detail


def test_a_file_that_never_comes_blames_nobody(asked):
    (asked.attempt.stacks("stall") / "n2.json").mkdir()  # Reading it fails, as with a stale handle.
    outcome = asked.conclude()
    assert (outcome.end, outcome.rank, outcome.nodes) == ("hung", None, [])
    assert "no stacks came from n2" in outcome.detail


def test_a_guess_names_a_rank_and_no_node(asked):
    write_json(asked.attempt.stacks("stall") / "n2.json", {1: rank(at=[C10D], on_gpu=False)})
    outcome = asked.conclude()
    assert (outcome.rank, outcome.nodes) == (0, [])


def test_a_stack_that_was_cut_short_gives_way_to_the_one_from_the_socket():
    other, main = "Thread 0x2:\n  in accept\n", "  in step\n  in <module>\n"
    assert rank_dumps.whole_stack(other + main, main) == other + main
    assert rank_dumps.whole_stack(other, main) == rank_dumps.whole_stack("", main) == main
    assert rank_dumps.whole_stack(other, "") == other


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        pytest.param([IN_ITEM, rank(waits(5, "nccl:broadcast"))], True, id="another call"),
        pytest.param([IN_ITEM, IN_ITEM, rank(waits(5, size=9))], True, id="another size"),
        pytest.param([IN_ITEM, rank(done(4), waits(1, group="1"))], True, id="another group"),
        pytest.param([IN_ITEM, rank(done(4), at=AGREEING)], True, id="ended the step without it"),
        pytest.param([IN_ITEM, BEHIND], False, id="one is still on its way"),
        pytest.param([IN_ITEM, IN_ITEM], False, id="a long collective"),
        pytest.param([IN_ITEM, rank(done(5), waits(6))], False, id="one has not finished it"),
        pytest.param(
            [IN_ITEM, rank(done(4), waits(1, "nccl:recv", "1", is_p2p=True))], False, id="a receive"
        ),
        pytest.param([rank(done(4), at=AGREEING)] * 2, False, id="all between steps"),
        pytest.param([IN_ITEM, rank(waits(5, size=9)), rank()], False, id="one gave no record"),
    ],
)
def test_waiting_ranks_are_a_deadlock_only_if_their_records_prove_it(ranks, expected):
    assert is_deadlock({"n1": {str(index): one for index, one in enumerate(ranks)}}) == expected


def test_a_suspicion_that_the_records_do_not_bear_out_ends_nothing_and_is_not_told(tmp_path, capsys):
    attempt = AttemptDir(tmp_path / "001")
    attempt.stacks("stall").mkdir(parents=True)
    write_json(attempt.stacks("stall") / "n1.json", {"0": IN_ITEM, "1": IN_ITEM})
    assert (
        stack_dumps.StackDump(attempt, "stall", ["n1"], Stall(60, False, Plight.WAITING)).conclude() is None
    )
    assert not capsys.readouterr().err and not attempt.events.exists()


def test_a_rank_that_is_importing_shows_the_modules_and_not_the_import_system():
    system = ("<frozen importlib._bootstrap_external>", "<frozen importlib._bootstrap>")
    importing = rank(at=(*system, "torch/__init__.py", *system, "train.py"))
    assert render(group({"n1": {"0": importing}})).splitlines()[1:] == [
        '    File "torch/__init__.py", line 1 in f',
        '    File "train.py", line 1 in f',
    ]
