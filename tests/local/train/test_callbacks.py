"""Trainer and Lightning on one rank: after a crash at every step, the same bits as without one."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from support.runs import saved_steps

from slurmkit.core.errors import CheckpointError, UsageError
from slurmkit.core.runs.accumulation import Size
from slurmkit.core.runs.sizing import Sizing

pytestmark = pytest.mark.filterwarnings("ignore")
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


@pytest.fixture(autouse=True)
def tiny():
    from support import tiny

    return tiny


@pytest.fixture
def new_process(monkeypatch):
    return lambda: monkeypatch.setattr("slurmkit.train.frameworks.base._trained_in", set())


def calm(_):
    pass


def assert_exact(tiny, train, capsys, **options):
    expected = train("calm", calm, **options)
    assert tiny.same_bits(tiny.until_done(train, "run", tiny.crash_at(*range(1, 10)), **options), expected)
    said = capsys.readouterr().err
    assert "resumed from step 7" in said
    assert "slurmkit: warning" not in said


def trainer_cases(tiny):
    noisy = tiny.Tokens(noisy=True)
    return {
        "random data": {"data": noisy},
        "random workers": {"data": noisy, "dataloader_num_workers": 2},
        "persistent workers": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        "evaluation": {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "data": noisy},
        "epochs": {"max_steps": -1, "num_train_epochs": 2.5, "eval_strategy": "epoch"},
        "stream": {"data": tiny.hub_stream(shuffled=True)},
    }


def in_full(*cases):
    return [pytest.param(case, marks=pytest.mark.full) for case in cases]


@pytest.mark.parametrize(
    "case",
    ["evaluation", *in_full("random data", "random workers", "persistent workers", "epochs", "stream")],
)
def test_trainer_resumes_exactly(tiny, capsys, case):
    assert_exact(tiny, tiny.with_trainer, capsys, **trainer_cases(tiny)[case])


def lightning_cases(tiny):
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    return {
        "epochs": {},
        "steps": {"max_epochs": None, "max_steps": 8, "val_check_interval": 5},
        "persistent workers": {"workers": PERSISTENT, "num_sanity_val_steps": 0},
        "random workers": {"loader": lambda: DataLoader(tiny.Tokens(True), 4, shuffle=True, num_workers=2)},
        "stream": {"loader": lambda: DataLoader(tiny.TokenStream(), 4)},
        "stateful": {"loader": lambda: StatefulDataLoader(tiny.Tokens(True), 4, shuffle=True)},
        "stateful stream": {"loader": lambda: StatefulDataLoader(tiny.hub_stream(), 4)},
    }


@pytest.mark.parametrize(
    "case",
    [
        "epochs",
        "stateful",
        *in_full("steps", "random workers", "persistent workers", "stream", "stateful stream"),
    ],
)
def test_lightning_resumes_exactly(tiny, capsys, case):
    assert_exact(tiny, tiny.with_lightning, capsys, **lightning_cases(tiny)[case])


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_warning_saves_and_leaves(tiny, framework, number):
    with pytest.raises(SystemExit) as leaving:
        getattr(tiny, f"with_{framework}")("run", lambda step: step == 2 and signal.raise_signal(number))
    assert (leaving.value.code, saved_steps()) == (75, [1, 2])


@pytest.mark.parametrize(
    ("framework", "short", "long"),
    [
        ("trainer", {"max_steps": 4, "lr_scheduler_type": "constant"}, {"lr_scheduler_type": "constant"}),
        ("trainer", {"max_steps": 3, "lr_scheduler_type": "constant"}, {"lr_scheduler_type": "constant"}),
        ("lightning", {"max_steps": 4}, {"max_steps": 8}),
        ("lightning", {"max_steps": 3}, {"max_steps": 8}),
        ("lightning", {"max_epochs": 1}, {"max_epochs": 3}),
    ],
)
def test_a_finished_run_trains_no_more_until_it_is_extended(tiny, new_process, framework, short, long):
    train = getattr(tiny, f"with_{framework}")
    finished = train("run", calm, **short)
    new_process()
    assert tiny.same_bits(train("run", pytest.fail, **short), finished)
    new_process()
    assert tiny.same_bits(train("run", calm, **long), train("calm", calm, **long))


@pytest.mark.parametrize("from_a_mirror", [False, True])
def test_an_early_stop_holds(tiny, new_process, from_a_mirror):
    stopped = tiny.with_lightning("run", calm, stop_at=2, accumulate_grad_batches=1)
    if from_a_mirror:  # Which holds only the checkpoints.
        Path("run/early-stop.json").unlink()
    new_process()
    assert tiny.same_bits(tiny.with_lightning("run", pytest.fail, accumulate_grad_batches=1), stopped)


@pytest.mark.parametrize(
    ("framework", "method"),
    [
        ("trainer", "transformers.Trainer.get_resumed_dataloader"),
        ("lightning", "lightning.pytorch.loops.loop._Loop.on_iteration_done"),
    ],
)
def test_a_change_that_only_a_resume_would_meet_stops_the_first_start(tiny, monkeypatch, framework, method):
    monkeypatch.setattr(method, lambda self, renamed: None, raising=False)
    with pytest.raises(UsageError, match=rf"(?s){method.rpartition('.')[2]} does not take.*==[\d.]+ works"):
        getattr(tiny, f"with_{framework}")("run", pytest.fail)


def test_trainers_early_stopping_and_best_model_survive(tiny, new_process):
    from transformers import EarlyStoppingCallback

    def train(directory, on_step):
        return tiny.with_trainer(
            directory,
            on_step,
            callbacks=[EarlyStoppingCallback(3)],
            **{"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True},
            **{"metric_for_best_model": "loss", "greater_is_better": True},  # So the first is the best.
        )

    best = train("calm", calm)
    assert tiny.same_bits(tiny.until_done(train, "run", tiny.crash_at(3, 4)), best)
    assert saved_steps() == saved_steps("calm") == [2, 3, 4]
    new_process()
    assert tiny.same_bits(train("run", pytest.fail), best)


def test_a_run_can_begin_from_trainers_own_checkpoint(tiny):
    expected = tiny.with_trainer("calm", calm, save_steps=4, resume=True)
    own = "calm-output/checkpoint-4"
    assert json.loads(Path(own, "trainer_state.json").read_text())["global_step"] == 4
    steps, crash = [], tiny.crash_at(6)
    weights = tiny.until_done(
        tiny.with_trainer, "run", lambda step: (steps.append(step), crash(step)), resume=own
    )
    assert steps == [5, 6, 6, 7, 8]
    assert tiny.same_bits(weights, expected)


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_lost_checkpoints_and_second_trainings_are_refused(tiny, new_process, framework):
    train = getattr(tiny, f"with_{framework}")
    train("run", calm, max_steps=2)
    with pytest.raises(UsageError, match="trained once already"):
        train("run", pytest.fail)
    new_process()
    other = tiny.with_lightning if framework == "trainer" else tiny.with_trainer
    with pytest.raises(CheckpointError, match=f"was saved by {framework.title()}"):
        other("run", pytest.fail)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(CheckpointError, match="its folder is gone"):
        train("run", pytest.fail)


def test_trainer_arguments_that_break_a_resume_are_refused(tiny):
    with pytest.raises(UsageError, match="ignore_data_skip=True"):
        tiny.with_trainer("run", pytest.fail, ignore_data_skip=True)


def test_a_range_of_nodes_is_refused_under_a_subclass_of_lightnings_accumulation_schedule(tiny, monkeypatch):
    from lightning.pytorch.callbacks import GradientAccumulationScheduler

    class Ramp(GradientAccumulationScheduler):
        pass

    monkeypatch.setattr("slurmkit.train.session.node_range.current_size", lambda: Size(2, Sizing(1, 2, 2)))
    with pytest.raises(UsageError, match="controls its own gradient accumulation"):
        tiny.with_lightning("run", pytest.fail, callbacks=[Ramp({0: 2})], accumulate_grad_batches=1)
