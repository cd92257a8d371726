from types import SimpleNamespace

from slurmkit.train import agreement


def answers(turn_s, asked_from, monkeypatch):
    """What a rank is told at each step, when a flag is raised from one step on."""
    now = SimpleNamespace(s=0)
    monkeypatch.setattr(agreement, "time", SimpleNamespace(monotonic=lambda: now.s))
    agreed = agreement.Agreement(SimpleNamespace(world_size=2, start_union=lambda flags: lambda: flags))
    told = []
    while not any(told):
        now.s += turn_s
        told.append(agreed.reach(int(len(told) >= asked_from)))
    return [*told, agreed.reach(0), agreed.reach(0)]


def test_slow_steps_act_at_once_and_quick_ones_a_step_later_but_only_once(monkeypatch):
    assert answers(1.0, 2, monkeypatch) == [0, 0, 1, 0, 0]
    assert answers(0.05, 2, monkeypatch) == [0, 0, 0, 1, 0, 0]
    assert answers(0.05, 0, monkeypatch) == [1, 0, 0]
