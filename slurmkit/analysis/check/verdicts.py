"""From answers and trials to a verdict on each node."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from slurmkit.analysis.check.pairing import Evidence
from slurmkit.analysis.check.results import Answer, Certificate, Failure, NodeVerdict, Problem, Trial
from slurmkit.analysis.check.thresholds import DURATION, Thresholds, best, medians, violations
from slurmkit.analysis.stacks import name_nodes

Answers = Mapping[str, Answer]
# Ports that are down may simply be unused, so only the other nodes can tell how many should be up.
_SAME_ON_PEERS = {"infiniband_ports": "active InfiniBand ports", "infiniband_gbit_s": "Gb/s of InfiniBand"}


def _kind(answer: Answer) -> tuple[object, ...]:
    return answer.facts.get("gpu_name"), answer.facts.get("gpus")


def node_problems(answers: Answers, thresholds: Thresholds) -> dict[str, list[Problem]]:
    """What is wrong with each node by itself, compared with nodes that have the same GPUs."""
    problems = {}
    for kind in {_kind(answer) for answer in answers.values()}:
        peers = [answer for answer in answers.values() if _kind(answer) == kind]
        usual = medians([{**one.metrics, **_fabric(one)} for one in peers])
        for one in peers:
            missing = [
                f"it has {value:g} {_SAME_ON_PEERS[name]}, and its peers have {usual[name]:g}"
                for name, value in _fabric(one).items()
                if value < usual[name]
            ]
            problems[one.node] = [
                *one.problems,
                *(Problem(Failure.HARDWARE, reason) for reason in missing[:1]),
                *(
                    Problem(Failure.THRESHOLD, reason)
                    for reason in violations(one.metrics, usual, thresholds)
                ),
            ]
    return problems


def _fabric(answer: Answer) -> dict[str, float]:
    return {name: answer.facts[name] for name in _SAME_ON_PEERS if name in answer.facts}


def trial_of(stage: str, answers: Sequence[Answer]) -> Trial:
    """A group is as fast as its slowest member."""
    problem = next(
        (replace(p, reason=f"{one.node}: {p.reason}") for one in answers for p in one.problems), None
    )
    metrics = {
        name: (max if name == DURATION else min)(one.metrics[name] for one in answers if name in one.metrics)
        for name in {name for one in answers for name in one.metrics}
    }
    return Trial(stage, tuple(sorted(one.node for one in answers)), {} if problem else metrics, problem)


def judged(trials: Sequence[Trial], answers: Answers, thresholds: Thresholds) -> list[Trial]:
    """The trials, of which those that were too slow now have a problem.

    The median is over each node's best, so that trying a slow node again and again does not lower it.
    """
    alike: dict[object, list[Trial]] = {}
    for trial in trials:
        alike.setdefault(_shape(trial, answers), []).append(trial)
    usual = {shape: medians(list(_best_by_node(same).values())) for shape, same in alike.items()}
    slow = [violations(trial.metrics, usual[_shape(trial, answers)], thresholds) for trial in trials]
    return [
        replace(trial, problem=Problem(Failure.THRESHOLD, reasons[0])) if reasons else trial
        for trial, reasons in zip(trials, slow, strict=True)
    ]


def _shape(trial: Trial, answers: Answers) -> object:
    return len(trial.nodes), frozenset(_kind(answers[node]) for node in trial.nodes)


def _best_by_node(trials: Iterable[Trial]) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {}
    for trial in trials:
        for node in trial.nodes:
            found[node] = best([found.get(node, {}), trial.metrics])
    return found


def certificate(
    answers: Answers, problems: Mapping[str, list[Problem]], stages: Sequence[Evidence], notes: Sequence[str]
) -> Certificate:
    wrong = {node: list(found) for node, found in problems.items()}
    doubts: dict[str, list[Problem]] = {}
    for evidence in stages:
        for node, trials in evidence.culprits.items():
            wrong[node].append(_conviction(node, trials))
        for trial in evidence.failed:
            twice = trial in evidence.unexplained and evidence.times_tried(trial.nodes) > 1
            for node in trial.nodes if twice else set(trial.nodes) & set(evidence.undecided):
                doubts[node] = [_doubt(trial)]
    groups = [trial for evidence in stages for trial in evidence.trials]
    together = _best_by_node(groups)
    verdicts = []
    for node, answer in answers.items():
        found = wrong[node] or doubts.get(node, [])
        failure = next((kind for kind in Failure if any(one.failure == kind for one in found)), None)
        result = "failed" if wrong[node] else "inconclusive" if found else "passed"
        reasons = [one.reason for one in found]
        facts = {name: value for name, value in answer.facts.items() if name != "port"}
        verdicts.append(
            NodeVerdict(node, result, failure, reasons, answer.metrics | together.get(node, {}), facts)
        )
    return Certificate(
        passed=all(one.result == "passed" for one in verdicts),
        exclude=",".join(one.node for one in verdicts if one.result == "failed"),
        nodes=verdicts,
        groups=groups,
        notes=[*_gathered_notes(answers), *notes, *_accidents(stages)],
    )


def _conviction(node: str, trials: Sequence[Trial]) -> Problem:
    last = trials[-1]
    assert last.problem
    partners = sorted({other for trial in trials for other in trial.nodes} - {node})
    company = f" with {name_nodes(partners)}, which passed without it" if partners else ""
    return replace(
        last.problem, reason=f"{last.stage} failed {len(trials)} times{company} ({last.problem.reason})"
    )


def _doubt(trial: Trial) -> Problem:
    assert trial.problem
    reason = f"{trial.stage} failed on {name_nodes(trial.nodes)}, and no node stands out"
    return replace(trial.problem, reason=f"{reason} ({trial.problem.reason})")


def _accidents(stages: Sequence[Evidence]) -> list[str]:
    return [
        f"{trial.stage} failed once on {name_nodes(trial.nodes)}, then passed ({trial.problem.reason})"
        for evidence in stages
        for trial in evidence.failed
        if trial.problem and evidence.cleared >= set(trial.nodes) and trial not in evidence.unexplained
    ]


def _gathered_notes(answers: Answers) -> list[str]:
    nodes_by_note: dict[str, list[str]] = {}
    for answer in answers.values():
        for note in answer.notes:
            nodes_by_note.setdefault(note, []).append(answer.node)
    return [f"{name_nodes(nodes)}: {note}" for note, nodes in nodes_by_note.items()]
