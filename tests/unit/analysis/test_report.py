"""Reports on runs and logs that are built here, so that their true budget is known."""

# ruff: noqa: E501  Log lines are kept whole.

import json
import re
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from support.failures import LOGS

from slurmkit.analysis.report.from_run import read_run
from slurmkit.analysis.report.summary import peak_tflops, summarise
from slurmkit.analysis.resource_usage import Usage, stragglers
from slurmkit.cli import main
from slurmkit.core.memory import requested_bytes
from slurmkit.core.runs.directory import AttemptDir
from slurmkit.core.runs.owners import Owner
from slurmkit.login.runs import explain

STEP_S = 2.0


class Acted:
    """Writes the events of a run as its parts would, and books each second as it passes."""

    def __init__(self, save_every=10, stall_s=1.0):
        self.save_every, self.stall_s = save_every, stall_s
        self.now, self.saved, self.truth, self.folders, self.owners = 1e9, 0, Counter(), [], []

    def spend(self, kind, seconds):
        self.now += seconds
        self.truth[kind] += seconds

    def write(self, path, event, late_s=0, **fields):
        with path.open("a") as file:
            print(json.dumps({"t": self.now + late_s, "event": event, **fields}), file=file)

    def attempt(self, steps, end, queued_s=0):
        folder = AttemptDir(Path(f"{len(self.folders) + 1:03}"))
        folder.path.mkdir(exist_ok=True)
        folder.events.write_text("")
        folder.training_events.write_text("")
        if queued_s or not self.folders:
            self.spend("queued", queued_s * bool(self.folders))
            self.owners.append(Owner("7", len(self.owners), "n1", 1, self.now))
        self.folders.append(folder)
        began = self.now
        self.write(folder.events, "start", job_id="7", nodes=["n1", "n2"])
        node = {"ranks": 4, "gpus": 4, "gpu_name": "NVIDIA H100 80GB HBM3"}
        self.write(folder.events, "launch", nodes={"n1": node, "n2": node})
        self.spend("startup", 30)
        self.spend("restore", 5)
        self.write(folder.training_events, "restore", step=self.saved, seconds=5)
        last = self.train(folder.training_events, steps, saves_last=end in ("paused", "finished"))
        if end == "hung":
            self.spend("hung", 600)
            self.write(folder.events, "stall", quiet_s=600, fatal=True)
        else:
            self.spend("other", 3)
        progress = {"used_loop": True, "step": last, "runtime_s": self.now - began}
        blamed = ["n2"] if end == "node-lost" else []
        self.write(
            folder.events,
            "end",
            99 * (end == "vanished"),
            end=end,
            detail=end,
            nodes=blamed,
            progress=progress,
        )
        return self

    def train(self, events, steps, saves_last):
        last = self.saved + steps
        kept = last if saves_last else max(self.saved, last - last % self.save_every)
        for step in range(self.saved + 1, last + 1):
            self.spend("productive" if step <= kept else "redone", STEP_S)
            if step <= kept or step < last or steps == 1:  # A kill loses the record of the last one.
                metrics = {
                    "loss": {step: 1 / step},
                    "flops": {step: 8 * STEP_S * 400e12},
                    "tokens": {step: 4096},
                }
                self.write(
                    events,
                    "steps",
                    last=step,
                    ended_at=self.now,
                    seconds=[STEP_S],
                    samples=8,
                    metrics=metrics,
                )
            if step % 7 == 0 and step <= kept:
                self.spend("phases", 4)
                self.write(events, "phase", name="<eval>", seconds=4)
            if step <= kept and (step % self.save_every == 0 or step == kept):
                self.spend("checkpoint", self.stall_s)  # And the commit comes a second later.
                self.write(events, "save", 1, step=step, seconds=self.stall_s + 1, stall_s=self.stall_s)
        self.saved = kept
        return last

    def report(self):
        return summarise(read_run("run", self.folders, self.owners, None))


ENDS = st.sampled_from(["crashed", "hung", "paused", "vanished", "node-lost", "finished"])


@given(st.lists(st.tuples(st.integers(0, 25), ENDS, st.sampled_from([0, 500])), min_size=1, max_size=5))
def test_every_second_is_booked_to_its_true_kind(attempts):
    run = Acted()
    for attempt in attempts:
        run.attempt(*attempt)
    found, wall_s = run.report(), sum(run.truth.values())
    assert found.seconds == pytest.approx({kind: run.truth[kind] for kind in found.seconds}, abs=1e-3)
    assert found.runtime_s == pytest.approx(wall_s)
    assert found.goodput == pytest.approx(run.truth["productive"] / wall_s)
    assert found.runtime_goodput == pytest.approx(run.truth["productive"] / (wall_s - run.truth["queued"]))


def test_steps_are_redone_when_a_damaged_checkpoint_is_passed_over():
    run = Acted().attempt(25, "paused")
    run.saved = 10
    assert run.attempt(20, "finished").report().redone_steps == 15


@pytest.mark.parametrize(("end", "startup_s"), [("not-launched", 5), ("finished", 4)])
def test_the_node_check_is_start_up_even_where_no_step_is_seen(end, startup_s):
    run, folder = Acted(), AttemptDir(Path())
    run.write(folder.events, "start", job_id="7", nodes=["n1"])
    run.write(folder.events, "check", 4, seconds=4, failed=[])
    run.write(folder.events, "end", 5, end=end, progress={})
    assert summarise(read_run("run", [folder], [], None)).seconds["startup"] == startup_s


def test_figures():
    found = Acted().attempt(15, "node-lost").attempt(20, "finished", queued_s=500).report()
    assert (found.nodes, found.gpus, found.step, found.step_time_s) == (2, 8, 30, STEP_S)
    assert (found.tokens_per_s, found.samples_per_s) == (2048, 4)
    assert (found.tflops_per_gpu, found.mfu) == pytest.approx((400, 400 / 989))
    assert found.gpu_hours == pytest.approx(8 * (found.runtime_s - 500) / 3600)
    assert found.failed_nodes == [{"node": "n2", "reason": "node-lost", "attempt": 1}]
    assert found.phases == {"<eval>": 16}
    assert json.loads(json.dumps(found.as_json(), allow_nan=False))["advice"]["kind"] == "queued"


@pytest.mark.parametrize(
    ("build", "kind", "words"),
    [
        (lambda: Acted(500).attempt(990, "crashed").attempt(100, "finished"), "redone", "Save more often"),
        (lambda: Acted(1, stall_s=3).attempt(300, "finished"), "checkpoint", "Save less often"),
        (lambda: Acted().attempt(20, "hung").attempt(20, "finished"), "hung", "--hang-timeout"),
        (lambda: Acted(100).attempt(300, "finished"), "phases", "'<eval>'"),
        (lambda: Acted().attempt(3, "finished"), "startup", "30 s"),
    ],
)
def test_the_best_change(build, kind, words):
    advice = build().report().advice
    assert advice.kind == kind and words in advice.text


@pytest.mark.parametrize(
    ("steps", "queued_s", "asked", "is_advised"),
    [
        (900, 7200, {}, True),
        (900, 7200, {"time_min": "10m"}, False),
        (900, 130, {}, False),
        (9, 7200, {}, False),
    ],
)
def test_gaps_are_advised_after_long_waits_for_long_allocations(steps, queued_s, asked, is_advised):
    acted = Acted(100).attempt(steps, "paused").attempt(steps, "finished", queued_s)
    Path("attempts").mkdir()
    acted.folders = [AttemptDir(one.path.rename("attempts" / one.path)) for one in acted.folders]
    Path("job.json").write_text(json.dumps({"job": asked}))
    assert ("--time-min 10m" in acted.report().advice.text) == is_advised


def test_the_page_is_self_contained_small_and_keeps_text_as_text():
    page = Acted(3).attempt(3000, "crashed").attempt(3000, "finished", 500).report().as_html()
    assert page.count("<svg") == 3
    assert len(page) < 400_000
    assert "<eval>" not in page and "&lt;eval&gt;" in page
    assert not re.search(r"<script|src=|href=|url\(", page)


def test_peaks():
    names = [
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA RTX A1000",
        "NVIDIA H100 PCIe",
        "h200",
        "NVIDIA GB200",
        "A100, H100",
    ]
    assert list(map(peak_tflops, names)) == [312, None, 756, 989, 2500, None]


def test_stragglers():
    def among(*paces):
        found = stragglers(
            {rank: {"node": "n", "forward_s": a, "step_s": b} for rank, (a, b) in enumerate(paces)}
        )
        return found and [(one["rank"], one["late_s"]) for one in found]

    assert among((0.3, 1), (0.31, 1), (0.32, 1)) == []
    assert among((0.3, 1), (0.6, 1), (0.3, 1.2), (0.3, 1)) == [(1, 0.3), (2, 0.2)]
    assert among((None, 1), (None, 1)) is None
    assert among((0.3, 1)) is None


def test_a_rank_that_outlives_another_is_not_compared_with_its_older_pace():
    usage = Usage()
    for rank, steps, step_s in [(0, 128, 1), (1, 128, 1), (0, 300, 2)]:
        usage.add(
            {
                "kind": "pace",
                "node": "n",
                "rank": rank,
                "steps": steps,
                "forward_s": step_s / 3,
                "step_s": step_s,
            }
        )
    assert usage.news(0) == {"stragglers": []}


def test_the_memory_request_in_each_of_slurms_forms():
    assert requested_bytes({"SLURM_MEM_PER_NODE": "2048"}) == 2 * 2**30
    assert requested_bytes({"SLURM_MEM_PER_CPU": "512", "SLURM_CPUS_ON_NODE": "4"}) == 2 * 2**30
    assert requested_bytes({"SLURM_MEM_PER_GPU": "1024", "SLURM_GPUS_ON_NODE": "2"}) == 2 * 2**30
    assert requested_bytes({"SLURM_MEM_PER_NODE": "0"}) is None


def stamp(seconds):
    return datetime.fromtimestamp(1_770_000_000 + seconds).isoformat(" ", "microseconds")


def megatron(first, last, start):
    """20 s of start-up, 2 s a step, a line every 10 steps, and 6 s for a save every 20."""
    lines, now = (
        [f"[{stamp(start)}] using world size: 16, data-parallel size: 16", "  seq_length ...... 4096"],
        start + 20,
    )
    if first:
        lines.append(f"  successfully loaded checkpoint from /c [ t 1/1, p 1/1 ] at iteration {first}")
    for step in range(first + 10, last + 1, 10):
        lines.append(
            f" [{stamp(now := now + 20)}] iteration {step:8}/{60:8} | consumed samples: {step * 64} | elapsed time per "
            "iteration (ms): 2000.0 | throughput per GPU (TFLOP/s/GPU): 412.5 | global batch size:    64 | "
            f"lm loss: {100 / step:.6E} |"
        )
        if step % 20 == 0:
            lines.append(
                f"  [{stamp(now)}] saving checkpoint at iteration {step:7} to /c in torch_dist format"
            )
            lines.append(
                f"  [{stamp(now := now + 6)}] successfully saved checkpoint from iteration {step:7} to /c"
            )
    return [line + "\n" for line in lines]


def reported(*logs):
    for number, lines in enumerate(logs):
        Path(f"{number}.log").write_text("".join(lines))
    return explain.report(explain.find([f"{number}.log" for number in range(len(logs))]), ())


BEFORE, AFTER = megatron(0, 30, 0), megatron(20, 60, 86 + 1000)
LAYOUTS = {
    "a file each": [BEFORE, AFTER],
    "in the wrong order": [AFTER, BEFORE],
    "appended": [BEFORE + AFTER],
    "labelled": [[f"15: {line}" for line in BEFORE + AFTER]],
    "a file for each node": [
        [line for line in BEFORE + AFTER if ("lm loss" in line) == last] for last in (False, True)
    ],
}


@pytest.mark.parametrize("logs", LAYOUTS.values(), ids=LAYOUTS)
def test_megatron(logs):
    found = reported(*logs)
    known = {kind: seconds for kind, seconds in found.seconds.items() if seconds is not None}
    truth = {"productive": 120, "queued": 1000, "startup": 40, "checkpoint": 18, "redone": 20, "other": 0}
    assert known == pytest.approx(truth)
    assert (found.goodput, found.runtime_goodput) == pytest.approx((120 / 1198, 120 / 198))
    assert (found.source, found.result, found.gpus, found.tflops_per_gpu) == (
        "megatron",
        "finished",
        16,
        412.5,
    )
    assert (found.step_time_s, found.tokens_per_s) == (2, 64 * 4096 / 2)
    assert found.mfu is found.nodes is found.stragglers is None


def test_older_megatron_has_no_times_for_saves():
    lines = [
        re.sub(r"^  \[.*?\]|\.\d{6}(?=\])", "", line) for line in BEFORE if "TFLOP" in line or "sav" in line
    ]
    found = reported([re.sub(r"throughput[^|]*\|", "", line) for line in lines])
    assert (found.runtime_s, found.seconds["productive"], found.seconds["other"]) == (66, 60, 6)
    assert (
        found.seconds["checkpoint"]
        is found.seconds["startup"]
        is found.tflops_per_gpu
        is found.result
        is None
    )


def test_an_earlier_logs_failure_is_not_the_result():
    found = reported([*BEFORE, "RuntimeError: CUDA out of memory\n"], AFTER)
    assert found.result == "finished"
    assert found.attempts[0]["reason"].startswith("gpu-oom")


@pytest.mark.parametrize("after", [[], AFTER], ids=["the end", "came back"])
def test_a_lost_node_is_listed_once(after):
    found = reported([*BEFORE, "srun: error: Node failure on GPU7\n", *after])
    assert [(one["node"], one["attempt"]) for one in found.failed_nodes] == [("GPU7", 1)]


def test_one_line_does_not_tell_where_training_began():
    assert reported(BEFORE[2:3]).attempts[0]["from_step"] is None


def test_a_trainer_without_its_bar_still_gives_its_loss():
    assert reported(["{'loss': 2.1, 'epoch': 0.1}\n", "{'loss': 1.9, 'epoch': 0.2}\n"]).loss == 1.9


def test_a_log_that_failed_says_why():
    found = reported([*BEFORE, "n7: RuntimeError: CUDA error: uncorrectable ECC error encountered\n"])
    assert (found.result, found.failed_nodes[0]["node"]) == ("failed", "n7")


@pytest.mark.parametrize("label", ["[rank{}]:", ""])
def test_torchtitan_from_every_rank(label):
    def step(number):
        return (
            f"\x1b[31mstep: {number:2}  \x1b[32mloss:  {9 - number / 10:.5f}  grad_norm:  1.2  memory: 40.00GiB(50.51%)  "
            "\x1b[34mtps: 8,192  tflops: 1,010.50  mfu: 44.90%\x1b[39m"
        )

    said = [
        (0, "Building device mesh with parallelism: pp=1, dp_replicate=2, dp_shard=4, cp=1, tp=2, ep=2"),
        (1, "CUDA capacity: NVIDIA B200 with 178.35GiB memory"),
        (10, "Training starts at step 1"),
        (15, step(1)),
        (24, step(10)),
        (28, "Finished saving the checkpoint in 4.00 seconds."),
        (28, "validate step: 10  loss:  1.0000  memory: 40.00GiB(50.51%)  tps: 99"),
        (38, step(20)),
        (39, "Training completed"),
    ]
    found = reported(
        f"{label.format(rank)}[titan] {stamp(at + rank / 1000)[:-3].replace('.', ',')} - root - INFO - {text}\n"
        for at, text in said
        for rank in (0, 1)
    )
    assert (found.source, found.result, found.gpus, found.gpu_type) == (
        "torchtitan",
        "finished",
        16,
        "NVIDIA B200",
    )
    spent = [found.seconds[kind] for kind in ("startup", "productive", "checkpoint")]
    assert spent == pytest.approx([10, 24, 4], abs=0.01)
    assert (found.step_time_s, found.tflops_per_gpu, found.mfu) == pytest.approx(
        (1, 1010.5, 0.449), abs=0.001
    )
    assert (found.tokens_per_s, found.loss, found.memory["gpu_bytes"]) == (16 * 8192, 7, 40 * 2**30)


def test_a_real_trainer_log_has_no_clock_so_no_goodput():
    found = explain.report(explain.find([str(LOGS / "trainer.log")]))
    assert (found.source, found.result, found.step, len(found.attempts)) == ("trainer", "finished", 30, 1)
    assert found.step_time_s == pytest.approx(0.2, rel=0.15)
    assert found.samples_per_s == pytest.approx(4 / 0.2, rel=0.15)
    assert found.goodput is found.gpu_hours is found.tflops_per_gpu is None
    assert found.as_html().count("<svg") == 2


def test_a_real_deepspeed_log():
    found = explain.report(explain.find([str(LOGS / "deepspeed.log")]))
    assert (found.source, found.step, found.loss) == ("deepspeed", 20, None)
    assert found.step_time_s == pytest.approx(0.11, rel=0.15)
    assert found.samples_per_s == pytest.approx(8 / 0.11, rel=0.15)


PROFILE = (
    "[mine]\nstep = 'it (?P<step>\\d+) (?P<step_ms>\\d+)ms'\nfigures = ['tok=(?P<tokens_per_step>\\S+)']\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_users_own_profile_is_found_in_their_settings(encoding, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", ".")
    Path("slurmkit/profiles").mkdir(parents=True)
    Path("slurmkit/profiles/mine.toml").write_text(PROFILE, encoding=encoding, newline="\r\n")
    found = reported(["it 1 500ms tok=1,000\n", "it 2 500ms tok=1,000\n"])
    assert (found.source, found.step_time_s, found.tokens_per_s, found.goodput) == ("mine", 0.5, 2000, None)


@given(
    st.lists(
        st.sampled_from(
            [*BEFORE, *AFTER, "iteration 0/ 0 | elapsed time per iteration (ms): 1.2.3 | lm loss: nan |\n"]
        )
    )
)
def test_lines_in_any_order_give_a_budget_that_adds_up(lines):
    found = reported([*lines, AFTER[3]])
    assert sum(filter(None, found.seconds.values())) == pytest.approx(found.runtime_s or 0)
    assert min(filter(None, found.seconds.values()), default=0) >= 0
    assert json.dumps(found.as_json(), allow_nan=False) and found.as_html() and str(found)


@pytest.mark.parametrize(
    ("profile", "said"),
    [
        ("step = 'x'", "each under a [name]"),
        ('[a]\nstep = "\\d"', "'single quotes'"),
        ("[a]\nstep = '(?P<step>'", "not a valid pattern"),
        ("[a]\nstep = 'it \\d+'", "(?P<step>"),
        ("[a]\nstep = 7", "is 7"),
        (PROFILE.replace("figures", "figure"), "Did you mean 'figures'?"),
        (PROFILE.replace("step_ms", "steps_ms"), "Did you mean 'step_ms'?"),
        ("#" * 200_000, "over 100 kB"),
    ],
    ids=range(8),
)
def test_a_bad_profile_is_explained(profile, said):
    Path("p.toml").write_text(profile)
    result = CliRunner().invoke(main, ["report", str(LOGS / "trainer.log"), "--profile", "p.toml"])
    assert result.exit_code == 2 and said in result.output and "p.toml" in result.output


def test_an_unknown_format_and_a_slip_with_html():
    Path("a.log").write_text("hello\n")
    result = CliRunner().invoke(main, ["report", "a.log"])
    assert result.exit_code == 1 and "--profile" in result.output
    assert CliRunner().invoke(main, ["report", "--html", "a.log", str(LOGS / "trainer.log")]).exit_code == 2
    assert Path("a.log").read_text() == "hello\n"
