"""Grids, and runs side by side. No job starts."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from slurmkit import Job, SlurmkitError, submit, sweep
from slurmkit.cli import main
from slurmkit.core.config.goals import parse_goal, usual_goal
from slurmkit.core.runs.directory import RunDir
from slurmkit.core.runs.events import EventLog
from slurmkit.login.runs import waiting
from slurmkit.login.submit import local


@pytest.fixture(autouse=True)
def no_job_starts(own_folder, monkeypatch):
    monkeypatch.setattr(local, "start", lambda *_: None)
    monkeypatch.setattr(waiting, "wait", lambda *_, **__: [])
    Path("train.py").touch()


def call(*words):
    return CliRunner().invoke(main, list(map(str, words)))


def commands(runs):
    return [" ".join(RunDir(run.directory).job()["command"][1:]) for run in runs]


def test_a_grid_fills_its_own_names_and_nothing_else(capsys):
    command = ["train.py", "--lr={lr}", "{other}", "${lr}", "--out", "o"]
    runs = sweep(Job(local=True, command=command, grid=['lr=1e-4, "a,b"', "n=1,2"], env={"N": "{n}"}))
    assert commands(runs) == [f"--lr={lr} {{other}} ${{lr}} --out o" for lr in ("1e-4", "1e-4", "a,b", "a,b")]
    assert [RunDir(run.directory).job()["job"]["env"]["N"] for run in runs] == ["1", "2", "1", "2"]
    assert "grid" not in RunDir(runs[0].directory).job()["job"]
    assert "--out is o in several runs" in capsys.readouterr().err


def test_each_run_resumes_from_its_own_folder():
    job = Job(
        local=True, command="train.py {a.b}", grid={"a": {"b": ["x y", 2]}}, resume_args="--from o-{a.b}"
    )
    resuming = [RunDir(run.directory).job()["resume_args"] for run in sweep(job)]
    assert resuming == ["--from 'o-x y'", "--from o-2"]


def test_a_grid_from_a_job_file_or_from_flags():
    text = '\ufeffcommand = "train.py {lr} {fast}"\r\n[grid]\r\nlr = [1e-4, 3]\r\nfast = true\r\n'
    Path("job.toml").write_text(text)
    assert "train.py 0.0001 true" in call("submit", "--local", "--dry-run", "-f", "job.toml").stdout
    changed = call("submit", "--local", "--dry-run", "-f", "job.toml", "--grid", "fast=no")
    assert "train.py 0.0001 no" in changed.stdout
    flags = ["--grid", "a=1,2", "--grid", "b=3,4,5", "--parallel=2", "train.py", "{a}", "{b}"]
    assert len(json.loads(call("submit", "--local", "--dry-run", "--json", *flags).stdout)["runs"]) == 6


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--grid lr=1,2 train.py --lr {lrr}", "Did you mean 'lrr'?"),
        ("--grid lr train.py {lr}", "lacks a name or a value"),
        ("--grid lr=1,,2 train.py {lr}", "lacks a name or a value"),
        ("--grid lr=1,1 train.py {lr}", "repeats lr"),
        ("--grid lr=1 --grid lr=2 train.py {lr}", "repeats lr"),
        ("--grid lr=1 --array 0-3 train.py {lr}", "do not go together"),
        ("--grid s=train,absent {s}.py", "'absent.py' does not exist"),
        ("--grid lr=1,2 --run-dir runs/{lr} train.py {lr}", "run_dir has {lr}"),
        ("--parallel 2 train.py", "is for several runs"),
    ],
)
def test_a_bad_grid_is_refused(words, said):
    done = call("submit", "--local", *words.split())
    assert done.exit_code == 2 and said in done.output and not Path("runs").exists()


def test_submit_takes_no_grid_and_a_grid_has_a_limit():
    with pytest.raises(SlurmkitError, match="sweep"):
        submit(Job(command="train.py {a}", grid={"a": [1, 2]}))
    with pytest.raises(SlurmkitError, match="1,000,000 combinations"):
        Job(grid={"a": range(1000), "b": range(1000)})


@pytest.fixture
def runs():
    made = sweep(
        Job(local=True, name="<b>", command="train.py --seed 1 --lr {lr}", grid={"lr": [1, 2, "<i>"]})
    )
    logged = [
        {"loss": {1: 3, 2: 1, 3: 2}, "val/acc": {2: 0.5}, "<lr>": {1: 1}},
        {"loss": {1: 3, 2: 0.5, 3: None}, "val/acc": {2: 0.75}},
    ]
    for run, metrics in zip(made, logged, strict=False):
        log = EventLog(RunDir(run.directory).new_attempt().training_events)
        log.write("steps", last=3, ended_at=3, seconds=[1, 1, 1], metrics=metrics)
    return made


def test_the_table_has_what_differs_and_the_last_and_best_values(runs):
    heading, *rows = (line.split("  ") for line in call("compare", "<b>").stdout.splitlines())
    cells = [[cell.strip() for cell in row if cell][3:] for row in (heading, *rows)]
    assert cells == [
        ["--lr", "loss", "min loss", "val/acc", "max val/acc"],
        ["1", "2", "1 at 2", "0.5", "0.5 at 2"],
        ["2", "NaN", "0.5 at 2", "0.75", "0.75 at 2"],
        ["<i>", "-", "-", "-", "-"],
    ]


@pytest.mark.parametrize(("metric", "order"), [("val/acc", "2 1 <i>"), ("min:val/acc", "1 2 <i>")])
def test_runs_are_ranked_by_a_metric(runs, metric, order):
    found = runs[2].compare(*runs, metrics=[metric]).as_json()
    assert [run["arguments"]["--lr"] for run in found["runs"]] == order.split()


def test_the_json_is_strict_and_the_page_keeps_text_as_text(runs):
    done = call("compare", *(run.directory for run in runs), "--json", "--html", "page.html")
    assert json.loads(done.stdout, parse_constant=pytest.fail)["runs"][1]["metrics"]["loss"] == {
        "last": "NaN",
        "last_step": 3,
        "best": 0.5,
        "best_step": 2,
    }
    page = Path("page.html").read_text()
    assert page.count("<polyline") == 5 and "&lt;i&gt;" in page and "<lr>" not in page and "<i><" not in page


def test_an_argument_with_the_name_of_a_resource_is_compared():
    first, second = sweep(Job(local=True, nodes=1, command="train.py nodes={n}", grid="n=10,20"))
    found = first.compare(second).as_json()["runs"]
    assert [run["arguments"] for run in found] == [{"nodes=": "10"}, {"nodes=": "20"}]


@pytest.mark.parametrize("name", ["+token", "model.token", "wandb.key", "hydra.job.env_set.COMET_KEY"])
def test_a_secret_in_an_override_is_in_no_record(name):
    (run,) = sweep(
        Job(local=True, command=f"train.py {name}={{s}} data.key=text a.eos_token=x", grid="s=hush")
    )
    assert commands([run]) == [f"{name}=<hidden> data.key=text a.eos_token=x"]
    assert not any("hush" in file.read_text() for file in run.directory.glob("job.*"))


def test_mistakes_in_a_comparison(runs):
    assert "Did you mean 'loss'?" in call("compare", "<b>", "--metric=los").output
    assert "slurmkit compare" in call("report", *(run.directory.name for run in runs)).output


def test_a_functions_plain_arguments_are_compared_but_no_secret_is_kept(capsys):
    class Task:
        def __call__(self, rate, options):
            return rate

        def checkpoint(self):
            return self

    options = [{"width": width, "hf_token": f"private-{width}", "data": [width]} for width in (8, 16)]
    first, second = sweep(Job(local=True), Task(), [0.1, 0.1], options)
    assert [run["arguments"] for run in first.compare(second).as_json()["runs"]] == [
        {"options.width": "8"},
        {"options.width": "16"},
    ]
    assert "never calls the function's checkpoint()" in capsys.readouterr().err


def test_which_way_is_better():
    names = [
        "eval_loss",
        "val/acc_best",
        "loss_acc",
        "rewards/mean",
        "lr",
        "accumulated",
        "mean_token_accuracy",
    ]
    assert list(map(usual_goal, names)) == ["min", "max", "max", "max", None, None, "max"]


@pytest.mark.parametrize(
    ("written", "kept", "compared", "said"),
    [
        ("val_loss", "min:val_loss", "min", ""),
        ("test_accuracy", "max:test_accuracy", "max", "keeps the highest test_accuracy"),
        ("min:accuracy", "min:accuracy", "min", ""),
        ("Max : elo", "max:elo", "max", ""),
        ("elo", "min:elo", None, "warning: keep_best keeps the lowest elo"),
        ("neg_loss", "min:neg_loss", None, "warning: keep_best keeps the lowest neg_loss"),
    ],
)
def test_keep_best_and_compare_agree_and_a_guess_is_said(written, kept, compared, said, capsys):
    assert (Job(keep_best=written).keep_best, parse_goal(written)[1]) == (kept, compared)
    printed = capsys.readouterr().err
    assert said in printed and bool(printed) == bool(said)
