"""What to do after an attempt, from the run's history alone. Pure."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from slurmkit.core.history import Action, Attempt, Decision, End, Fault, Outcome

DEFAULT_MAX_RESTARTS = 3
MAX_CLUSTER_FAULTS = 8  # Lost nodes and failed launches in a row, with no progress.
MAX_FRUITLESS_PAUSES = 3
MAX_INSTANT_WARNINGS = 5
STRIKES = 3  # Failures in a row on one node.
WORTH_A_RESTART_S = 180
_OWN_CHECKPOINT_LIKELY_S = 600
_FAILURES = (End.CRASHED, End.HUNG)
_CLUSTER_FAULTS = (End.NODE_LOST, End.NOT_LAUNCHED, End.VANISHED)


class JobState(StrEnum):
    """What has become of the allocation."""

    RUNNING = "running"
    PREEMPTED = "preempted"  # In its grace time.
    REQUEUED = "requeued"
    TIMED_OUT = "timed-out"
    CANCELLED = "cancelled"


@dataclass(frozen=True)
class Situation:
    state: str = JobState.RUNNING
    in_slurm: bool = False
    can_requeue: bool = False
    in_pods: bool = False  # Then `state` is that of pod 0.
    seconds_left: float = float("inf")
    node_count: int = 1
    max_restarts: int | None = None
    forwards_signal: bool = False
    mentions_loop: bool = False  # The script's text does, so it was perhaps cut off on its way there.


@dataclass(frozen=True)
class _Past:
    """An attempt since a person last started the run."""

    outcome: Outcome
    stepped: bool
    progressed: bool  # It left something for the next attempt to build on.
    excluded: list[str] = field(default_factory=list)


def resumes(history: Sequence[Attempt], situation: Situation) -> bool:
    """Whether another attempt would carry on, or the user has asked for one regardless."""
    if situation.forwards_signal or situation.max_restarts or any(one.progress.used_loop for one in history):
        return True
    return situation.mentions_loop and not any(one.progress.step for one in history)


def decide(history: Sequence[Attempt], situation: Situation) -> Decision:
    past = _since_reopening(history)
    last = past[-1].outcome
    if last.end == End.FINISHED:
        return Decision(Action.FINISH)
    if situation.state == JobState.CANCELLED:
        return Decision(Action.STOP, "the job was cancelled")
    if last.warning == "stop":
        return Decision(Action.STOP, "it was asked to stop")
    if last.end != End.NOT_LAUNCHED and not resumes(history, situation):
        return Decision(Action.FAIL, _not_resumable(last))
    if reason := _hopeless(past, situation):
        return Decision(Action.FAIL, reason)
    if situation.in_pods:  # Kubernetes replaces the pods that have gone, and a restart waits for them.
        return Decision(Action.RESTART if situation.state == JobState.RUNNING else Action.REQUEUE)
    suspects = _suspects(past, situation.node_count)
    ending = last.warning is not None or situation.state != JobState.RUNNING
    must_move = ending or _has_bad_nodes(last)
    if situation.can_requeue and (must_move or suspects):
        excluded = [*dict.fromkeys([*_still_excluded(past), *suspects])]
        return Decision(Action.REQUEUE, f"leaving out {', '.join(suspects)}" if suspects else "", excluded)
    if not must_move:
        return Decision(Action.RESTART)
    if not situation.in_slurm:
        return Decision(Action.PAUSE)
    usable = situation.state == JobState.RUNNING and not _has_bad_nodes(last) and last.warning == "signal"
    if usable and situation.seconds_left > WORTH_A_RESTART_S:
        return Decision(Action.RESTART, "this job may not be requeued, so it uses the time that it has left")
    return Decision(Action.PAUSE, "this job may not be requeued")


def _since_reopening(history: Sequence[Attempt]) -> list[_Past]:
    past: list[_Past] = []
    steps_before = None
    for attempt in history:
        outcome, progress = attempt.outcome or Outcome(End.VANISHED), attempt.progress
        if progress.used_loop:
            progressed = progress.saved_step is not None
        else:
            # A script's own checkpoints cannot be seen. A bug would strike after the same number of steps.
            lasted = progress.runtime_s > _OWN_CHECKPOINT_LIKELY_S and progress.step != steps_before
            progressed = outcome.end == End.PAUSED or (lasted and progress.step > 0)
        steps_before = progress.step
        excluded = attempt.decision.exclude if attempt.decision else []
        past.append(_Past(outcome, progress.step > progress.first_step, progressed, excluded))
        if attempt.reopened and attempt is not history[-1]:
            past.clear()
    return past


def _not_resumable(last: Outcome) -> str:
    if last.end in _FAILURES and last.fault in (Fault.SCRIPT, Fault.UNCLEAR):
        return ""
    return (
        "it is not started again, because the script is not known to resume. "
        "Add a slurmkit.Loop, or pass --forward-signal or --max-restarts if it resumes by itself"
    )


def _hopeless(past: Sequence[_Past], situation: Situation) -> str:
    """Why more attempts are futile, if they are. Progress resets every count, so no long run is capped."""
    last = past[-1]
    since_progress = past[max((index for index, one in enumerate(past) if one.progressed), default=0) :]

    def count(matches: Callable[[_Past], bool]) -> int:
        return sum(map(matches, since_progress))

    if last.outcome.end == End.CRASHED and not last.stepped and _is_plain_bug(past, situation):
        return "it failed before its first step, so another attempt would fail too"
    allowed = DEFAULT_MAX_RESTARTS if situation.max_restarts is None else situation.max_restarts
    if (failures := count(lambda one: one.outcome.end in _FAILURES)) > allowed:
        return (
            f"{failures} attempts failed with no checkpoint in between" if allowed else "--max-restarts is 0"
        )
    faults = count(lambda one: one.outcome.end in _CLUSTER_FAULTS)
    if situation.in_pods:  # A queue may turn waiting pods out any number of times.
        faults -= count(lambda one: (one.outcome.end, one.outcome.warning) == (End.NOT_LAUNCHED, "preempted"))
    if faults >= MAX_CLUSTER_FAULTS:
        return f"the cluster failed it {faults} times with no checkpoint in between"
    fruitless = count(lambda one: not one.progressed and one.outcome.warning in ("signal", "time-limit"))
    recent = past[-MAX_INSTANT_WARNINGS:]
    instant = len(recent) == MAX_INSTANT_WARNINGS and all(one.outcome.warned_at_once for one in recent)
    if fruitless >= MAX_FRUITLESS_PAUSES or instant:
        return (
            "the time-limit warning keeps coming before the run gets anywhere. "
            "Raise --time, or lower N in --signal=B:USR1@N: the time limit must cover N, start-up and a step"
        )
    return ""


def _is_plain_bug(past: Sequence[_Past], situation: Situation) -> bool:
    fault = past[-1].outcome.fault
    if fault != Fault.UNCLEAR:
        return fault == Fault.SCRIPT
    steps_uncounted = situation.max_restarts and not situation.mentions_loop
    return not steps_uncounted and not any(one.stepped for one in past)


def _has_bad_nodes(outcome: Outcome) -> bool:
    """They were lost, or the node check refused them."""
    return outcome.end == End.NODE_LOST or (outcome.end == End.NOT_LAUNCHED and bool(outcome.nodes))


def _still_excluded(past: Sequence[_Past]) -> list[str]:
    """A node that died once is Slurm's to keep out, and may come back repaired."""
    deaths = Counter(node for one in past if one.outcome.end == End.NODE_LOST for node in one.outcome.nodes)
    failures = [one for one in past if one.outcome.end != End.NODE_LOST]
    blamed = [node for one in failures for node in one.outcome.nodes if node in one.excluded]
    return [*blamed, *(node for node in deaths if deaths[node] > 1)]


def _suspects(past: Sequence[_Past], node_count: int) -> list[str]:
    last = past[-1].outcome
    if _has_bad_nodes(last):
        return last.nodes
    # With one node, every failure is on it: only those that speak of hardware count.
    telling = {Fault.MACHINE} if node_count == 1 else {Fault.MACHINE, Fault.KILLED, Fault.UNCLEAR, None}
    strikes = [one.outcome for one in past if one.outcome.end in _FAILURES][-STRIKES:]
    if last.end not in _FAILURES or len(last.nodes) != 1 or len(strikes) < STRIKES:
        return []
    return last.nodes if all(one.nodes == last.nodes and one.fault in telling for one in strikes) else []
