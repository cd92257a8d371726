"""Accelerate's prepared models, optimizers, schedulers and loaders in a Loop."""

import contextlib
import io
import os
from pathlib import Path

import pytest
import torch
from support import REPO, tiny
from support import slurmkit as command
from support.ranks import on_ranks
from support.runs import saved_steps
from torch.utils.data import DataLoader

import slurmkit
from slurmkit.core.errors import CheckpointError, UsageError

full = pytest.mark.full
EPOCHS, ACCUMULATION = 2, 2


def shuffled(**options):
    return DataLoader(tiny.Tokens(), 5, shuffle=True, **options)


# The loader, and Accelerate's options for it. On two ranks an epoch has 5 batches, so its last step is short.
CASES = {
    "shuffled": (shuffled, {}),
    "seedable": (shuffled, {"use_seedable_sampler": True}),
    "dispatched": (shuffled, {"dispatch_batches": True}),
    "workers": (lambda: shuffled(num_workers=1, drop_last=True), {}),
    "noisy": (lambda: DataLoader(tiny.Tokens(noisy=True), 5), {}),
    "split": (lambda: DataLoader(tiny.Tokens(), 10, shuffle=True), {"split_batches": True}),
    "stream": (lambda: DataLoader(tiny.TokenStream(), 5), {}),
    "sharded stream": (lambda: DataLoader(tiny.TokenStream(), 5), {"dispatch_batches": False}),
}


class Script:
    """What a script has once it has called `prepare`, in a process that has just started."""

    def __init__(self, case, zero=None, fsdp=False, scaled=False, seed=0):
        import accelerate

        os.environ["LOCAL_WORLD_SIZE"] = os.environ["WORLD_SIZE"]
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()
        state = accelerate.PartialState(cpu=True)  # By itself, a plugin finds no other ranks on CPUs.
        if fsdp:  # Accelerate shards only on GPUs, though torch can on CPUs too.
            state.distributed_type = accelerate.DistributedType.MULTI_GPU
        make_loader, options = CASES[case]
        config = zero and tiny.deepspeed_config(zero) | {"gradient_accumulation_steps": ACCUMULATION}
        self.accelerator = accelerator = accelerate.Accelerator(
            cpu=not (zero or fsdp),
            gradient_accumulation_steps=ACCUMULATION,
            dataloader_config=accelerate.DataLoaderConfiguration(**options),
            deepspeed_plugin=zero and accelerate.DeepSpeedPlugin(hf_ds_config=config),
            fsdp_plugin=accelerate.FullyShardedDataParallelPlugin(fsdp_version=2) if fsdp else None,
        )
        if scaled:  # As under fp16, for which Accelerate wants a GPU.
            accelerator.scaler = torch.amp.GradScaler("cpu", 3, growth_factor=1.7, growth_interval=2)
        tiny.seed(seed)
        self.net = tiny.note_samples(tiny.Net())
        optimizer = torch.optim.AdamW(self.net.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        parts = accelerator.prepare(self.net, optimizer, scheduler, make_loader())
        self.model, self.optimizer, self.scheduler, self.loader = parts

    def loop(self, directory):
        self.batches = slurmkit.Batches(self.loader)
        saving = {"extra": {"scheduler": self.scheduler}, "save_every": 1, "directory": directory}
        return slurmkit.Loop(model=self.model, optimizer=self.optimizer, data=self.batches, **saving)

    def take(self, batch):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(**batch)["loss"])
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()

    def by_epochs(self, epochs, on_batch):
        for epoch, batches in epochs:
            for index, batch in batches:
                on_batch((epoch, index))
                self.take(batch)
            gathered = self.accelerator.gather_for_metrics(torch.zeros(20))
            assert len(gathered) == 20 * self.accelerator.num_processes
        return tiny.weights_of(self.net)


def by_epochs(directory, on_batch, *arguments, **options):
    script = Script(*arguments, **options)
    with script.loop(directory) as loop:
        return script.by_epochs(loop.epochs(EPOCHS), on_batch)


def by_steps(directory, on_step, steps, *arguments, **options):
    script = Script(*arguments, **options)
    with script.loop(directory) as loop:
        for step in loop.steps(steps):
            on_step(step)
            script.take(next(script.batches))
    return tiny.weights_of(script.net)


def compare_with_the_plain_script(_, case, options):
    plain, places = Script(case, **options), []
    expected = plain.by_epochs(((epoch, enumerate(plain.loader)) for epoch in range(EPOCHS)), places.append)
    crashes = tiny.crash_at(*places)
    assert tiny.same_bits(tiny.until_done(by_epochs, "run", crashes, case, **options), expected)
    steps = sum(index % ACCUMULATION == 0 for _, index in places)
    assert saved_steps()[-1] == steps
    crashes = tiny.crash_at(*range(steps + 1))
    assert tiny.same_bits(tiny.until_done(by_steps, "steps", crashes, steps, case, **options), expected)


@pytest.mark.parametrize(
    ("ranks", "case", "options"),
    [
        (2, "shuffled", {"scaled": True}),
        *(pytest.param(2, case, {}, marks=full) for case in list(CASES)[1:]),
        *(pytest.param(ranks, "shuffled", {}, marks=full) for ranks in (1, 3)),
        pytest.param(2, "shuffled", {"fsdp": True}, marks=full),
        *(pytest.param(2, "shuffled", {"zero": stage}, marks=full) for stage in (2, 3)),
    ],
    ids=str,
)
def test_with_a_crash_at_every_batch_it_ends_as_the_script_does_without_slurmkit(ranks, case, options):
    on_ranks(ranks, compare_with_the_plain_script, case, options)


def step_a_plain_engine(passes):
    import deepspeed

    net, sizes = tiny.Net(), {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2}
    optimizer = torch.optim.AdamW(net.parameters())
    engine, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=tiny.deepspeed_config(2) | sizes)
    batch = next(iter(shuffled()))
    with slurmkit.Loop(model=engine, directory=f"run-{passes}") as loop:
        for _ in loop.steps(1):
            for _ in range(passes):
                engine.backward(engine(**batch)["loss"])
                engine.step()


def warns_of_gradients(train, *arguments, **options):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        train(*arguments, **options)
    return "has left gradients" in said.getvalue()


def warnings_under_zero(_):
    prepared = warns_of_gradients(by_steps, "run", lambda _: None, 2, "shuffled", zero=2)
    return prepared, [passes for passes in (1, 2, 3, 4) if warns_of_gradients(step_a_plain_engine, passes)]


def test_an_engine_is_said_to_leave_gradients_only_if_it_does():
    """Accelerate calls step() once for an update, and a plain script calls it after each pass."""
    assert on_ranks(1, warnings_under_zero) == [(False, [1, 3])]


def until(_, place, case, seed=0):
    with contextlib.suppress(tiny.Crash), tiny.patient_crashes():
        try:
            by_epochs("run", tiny.crash_at(place), case, seed=seed)
        except CheckpointError as error:
            return str(error)
    return ""


@full
def test_a_seedable_loader_goes_on_with_other_ranks_and_another_seed():
    on_ranks(2, until, (0, 2), "seedable")
    on_ranks(1, until, (1, 0), "seedable", 5)
    samples = [int(word) for file in Path().glob("samples-*") for word in file.read_text().split()]
    assert sorted(samples) == list(range(tiny.SAMPLES))


@full
@pytest.mark.parametrize("case", ["shuffled", "dispatched", "split", "stream"])
def test_another_loader_refuses_other_ranks(case):
    on_ranks(2, until, (0, 2), case)
    assert "use_seedable_sampler=True" in on_ranks(1, until, None, case)[0]


def make_mistakes(_):
    script = Script("shuffled")
    with pytest.raises(UsageError, match=r"Pass data=slurmkit\.Batches\(loader\)"):
        slurmkit.Loop(data=script.loader, directory="bare")
    with pytest.raises(UsageError, match="sync_gradients"), script.loop("early") as loop:
        for _ in loop.steps(1):
            script.take(next(script.batches))
            loop.save()
    with pytest.raises(UsageError, match="no moment at which to save"), script.loop("shifted") as loop:
        for _ in loop.steps(1):
            for _ in range(ACCUMULATION):
                script.take(next(script.batches))
    script.accelerator.dataloader_config.use_stateful_dataloader = True
    with pytest.raises(UsageError, match="use_stateful_dataloader"):
        slurmkit.Batches(script.accelerator.prepare(shuffled()))


def test_mistakes_are_named():
    on_ranks(1, make_mistakes)


@full
def test_the_example_trains_under_a_config_file():
    Path("cpus.yaml").write_text("distributed_type: MULTI_CPU\nuse_cpu: true\n")
    launch = ["--launcher=accelerate", "--accelerate-config=cpus.yaml", "--procs-per-node=2"]
    Path("words.txt").write_text("a few words " * 300)
    done = command("run", "--run-dir=run", *launch, REPO / "examples/train_accelerate.py", "--data=words.txt")
    assert "slurmkit: warning" not in done.stderr
    assert saved_steps() == [4]
    assert Path("run/model/model.safetensors").exists()
