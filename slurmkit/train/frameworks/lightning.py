"""Makes a Lightning Trainer resumable.

The checkpoint is Lightning's own, with each rank's state beside it. It is taken just before a batch is
fetched, where Lightning has no hook: at every hook a validation or a counter's update is still to come.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from slurmkit.core.errors import CheckpointError, UsageError
from slurmkit.core.patches.patching import require, wrapping
from slurmkit.core.patches.table import LIGHTNING, LIGHTNING_FETCHER
from slurmkit.core.versions import accepted, begins_a_resumed_epoch_again, end_restart
from slurmkit.train.checkpoint.rank_state import RankState
from slurmkit.train.checkpoint.training_state import TrainingState
from slurmkit.train.checkpoint.weights.ddp import BucketOrder
from slurmkit.train.checkpoint.weights.replicas import Replicas
from slurmkit.train.class_names import is_a
from slurmkit.train.data.loader_position import LoaderPosition, has_live_workers, is_stateful, warn_inexact
from slurmkit.train.frameworks.base import CallbackOptions, FrameworkSession
from slurmkit.train.frameworks.lightning_state import (
    LoggedValues,
    mending_callbacks,
    parts_of,
    reopen_epoch,
    scores_of,
)
from slurmkit.train.frameworks.lightning_weights import FILE, LightningWeights, uses
from slurmkit.train.frameworks.older_lightning import beginning_epochs_once
from slurmkit.train.rng import restore_generators
from slurmkit.train.session.node_range import require_resizable, require_resizable_loader
from slurmkit.train.state.script_state import ScriptState

# Lightning comes under two names, whose classes do not mix.
_old_name = "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules
pl: Any = import_module("pytorch_lightning" if _old_name else "lightning.pytorch")
Original = Callable[..., Any]


class LightningCallback(CallbackOptions, pl.Callback):  # type: ignore[misc]
    """Makes a Lightning Trainer resumable, bit for bit. The arguments are those of a Loop.

        trainer = lightning.Trainer(..., callbacks=[slurmkit.LightningCallback()])
        trainer.fit(model, loader)

    `fit()` restores the newest whole checkpoint by itself. When the job is warned, it saves after the
    current step and raises `SystemExit`, so code after it runs only once training has finished.
    """

    _fit: "_Fit | None" = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
        if stage == "fit" and not tuning:
            require(
                LIGHTNING, trainer=trainer, fit_loop=trainer.fit_loop, epoch_loop=trainer.fit_loop.epoch_loop
            )
            self._fit = _Fit(self, trainer)
            self._fit.prepare()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        if self._fit:
            self._fit.after_batch(outputs)

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._fit:
            self._fit.session.heartbeat.beat()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self.on_exception(trainer, pl_module, None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.close(exception)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None}


class _Progress:
    """What Lightning's own checkpoint leaves out."""

    framework = "Lightning"

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.fit_loop, self.position = trainer, trainer.fit_loop, LoaderPosition()
        self.buckets: BucketOrder | None = None
        self.replicas: Replicas | None = None
        self.logged = LoggedValues(trainer)
        self.in_epoch = False

    def loader(self) -> Any:
        combined = self.fit_loop._combined_loader
        return combined.flattened[0] if len(combined.flattened) == 1 else combined

    def validation_loaders(self) -> list[Any]:
        return getattr(self.fit_loop.epoch_loop.val_loop._combined_loader, "flattened", [])

    def accumulation(self) -> int:
        return int(self.trainer.accumulate_grad_batches)

    def global_batch_size(self) -> int | None:
        size = getattr(self.loader(), "batch_size", None)
        return size and size * self.trainer.world_size * self.trainer.accumulate_grad_batches

    def state_dict(self) -> dict[str, Any]:
        return {
            "place": self.position.state_dict() if self.in_epoch else None,
            "fetched_ahead": self.fit_loop._data_fetcher.batches if is_stateful(self.loader()) else [],
            "validation_workers": [has_live_workers(loader) for loader in self.validation_loaders()],
            "buckets": self.buckets.state_dict() if self.buckets else None,
            "ranks_apart": self.replicas is not None and self.replicas.have_parted(),
            "global_batch_size": self.global_batch_size(),
            "logged": self.logged.state_dict(),
            "scores": scores_of(self.trainer),
        }


def _obstacle_to_resizing(trainer: Any) -> str | None:
    if uses(trainer, "DeepSpeedStrategy"):
        return "slurmkit cannot reshard Lightning's DeepSpeed checkpoints"
    scheduled = any(is_a(one, "GradientAccumulationScheduler") for one in trainer.callbacks)
    if scheduled or not trainer.lightning_module.automatic_optimization:
        return "the script controls its own gradient accumulation"
    return None


class _Fit(FrameworkSession):
    def __init__(self, callback: LightningCallback, trainer: Any) -> None:
        super().__init__(callback, _Progress.framework)
        self.trainer, self.progress = trainer, _Progress(trainer)
        self.position = self.progress.position
        self.fit_loop, self.epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def prepare(self) -> None:
        trainer, enter = self.trainer, self.patches.enter_context
        require_resizable(_obstacle_to_resizing(trainer))
        # Lightning's TERM handler starts a broadcast of its own, and its USR1 handler requeues the job.
        enter(wrapping(trainer._signal_connector, register_signal_handlers=lambda _: None))
        enter(wrapping(trainer._checkpoint_connector, _restore_modules_and_callbacks=self._choose_checkpoint))
        enter(wrapping(trainer.strategy, setup=self._build))
        self._loading = enter(ExitStack())
        enter(wrapping(self.fit_loop, run=self._run, _load_combined_loader_states=self._before_new_loader))
        enter(
            wrapping(
                self.epoch_loop, run=self._run_epoch, on_run_start=self._open_epoch, advance=self._advance
            )
        )
        enter(wrapping(self.epoch_loop.val_loop, run=self.as_phase("validation")))
        enter(wrapping(trainer, save_checkpoint=self.as_phase("Lightning's own checkpoint")))
        if begins_a_resumed_epoch_again(self.fit_loop):
            enter(beginning_epochs_once(pl, trainer, lambda: self.saved.get("place") is not None))
        environment = trainer._accelerator_connector.cluster_environment
        if getattr(environment, "auto_requeue", False) and not self.session.link:
            self.session.tell(
                "warning: Lightning's auto-requeue is off, so a warned job saves and ends. "
                "Start it with `slurmkit run` to have it requeued"
            )

    def _choose_checkpoint(self, original: Original, *arguments: Any, **options: Any) -> None:
        """The script's own ckpt_path= is where a new run starts."""
        if self.found is None:
            original(*arguments, **options)
            return
        before = self.found.world_size
        if before != self.session.peers.world_size and uses(self.trainer, "DeepSpeedStrategy"):
            raise CheckpointError(
                f"the run had {before} ranks, and slurmkit cannot reshard Lightning's DeepSpeed checkpoints",
                f"Resume with {before} ranks.",
            )
        with mending_callbacks(self.trainer, self.saved.get("scores")):
            original(self.found.checkpoint.path / FILE, **accepted(original, weights_only=False))

    def _build(self, original: Original, *arguments: Any, **options: Any) -> None:
        """After this the optimizers exist, and Lightning has yet to load their state."""
        original(*arguments, **options)
        self.script = ScriptState(parts_of(self.trainer, self.extra), self.patches)
        self._loading.enter_context(self.script.ready_for(self.saved.get("script", {})))

    def _run(self, original: Original) -> None:
        trainer, session = self.trainer, self.session
        self._loading.close()
        if isinstance(model := trainer.strategy.model, DistributedDataParallel):
            self.progress.buckets = BucketOrder(model)
            self.progress.replicas = Replicas(model, trainer.optimizers, session.peers)
            if self.saved.get("buckets"):
                self.progress.buckets.load_state_dict(self.saved["buckets"])
        rank_state = RankState(session.peers.rank, None, self.extra, trainer.lightning_module, self.script)
        session.resume(
            TrainingState(LightningWeights(trainer, session.peers), rank_state, self.progress),
            trainer.global_step,
        )
        session.limit = trainer.max_steps, trainer.max_epochs
        if session.sentinel.may_skip:  # A step is undone before another callback, such as an EMA, sees it.
            trainer.callbacks = sorted(
                trainer.callbacks, key=lambda one: not isinstance(one, CallbackOptions)
            )
        session.set_max_steps(trainer.max_steps if trainer.max_steps > 0 else None)
        if self.saved:
            trainer.should_stop = session.stopped_early(session.step, self.saved)
            self.batch_progress = self.epoch_loop.batch_progress.state_dict()
            self.progress.logged.restore(self.saved.get("logged"))
        with wrapping(self.fit_loop, on_run_start=self._on_train_start):
            original()
        self.script.begin()  # If no step was left, Lightning has not come to on_train_start.
        self._finish()

    def _note_scores(self) -> None:
        self.session.best.see(self.trainer.global_step, self.progress.logged.fresh())

    def _finish(self) -> None:
        self._note_scores()
        self.session.finish(early=self.trainer.should_stop)

    def _before_new_loader(self, original: Original) -> None:
        if self.found is None:  # Otherwise every rank would get rank 0's position.
            original()
        self.position.begin(self.progress.loader())

    def _on_train_start(self, original: Original) -> None:
        if "DataLoaderIter" in type(self.fit_loop._data_fetcher).__name__:
            raise UsageError(
                "training_step takes dataloader_iter, so slurmkit cannot follow its place in the data",
                "Have it take batch.",
            )
        if (fetcher := self.fit_loop._data_fetcher) is not None:  # None if there is nothing to train on.
            require(LIGHTNING_FETCHER, fetcher=fetcher)
            require_resizable_loader(self.progress.loader())
        original()
        self.script.begin()
        if (
            self.trainer.max_steps <= 0
            and self.trainer.max_epochs > 0
            and self.fit_loop.max_batches < float("inf")
        ):
            self.session.set_max_steps(self.trainer.estimated_stepping_batches)
        if not self.saved:
            return
        if self.saved["place"] is not None:
            reopen_epoch(self.trainer)
        accumulation = "accumulate_grad_batches", self.trainer.accumulate_grad_batches
        sizes = self.saved["global_batch_size"], self.progress.global_batch_size()
        self.tell_global_batch_size(*sizes, *accumulation)
        if self.saved.get("ranks_apart"):
            warn_inexact("each rank trained its own copy of a layer, and all now have rank 0's")
        loaders = self.progress.validation_loaders()
        for loader, live in zip(loaders, self.saved["validation_workers"], strict=False):
            if live and not has_live_workers(loader):
                iter(loader)
        if self.saved["place"] is None:  # A finished run that is being extended.
            self._go_on()

    def _go_on(self) -> None:
        """From here the loops run as if they had never stopped."""
        for loop in (self.fit_loop, self.epoch_loop, self.epoch_loop.val_loop):
            end_restart(loop)
        self.saved = {}
        restore_generators(self.session.state.rank_state.generators or {})

    def _run_epoch(self, original: Original, fetcher: Any) -> None:
        self.progress.in_epoch = True
        original(fetcher)
        if self.epoch_loop._is_training_done and not self.epoch_loop._num_ready_batches_reached():
            # At max_steps. Lightning is about to count the epoch as whole.
            self._finish()
        self.progress.in_epoch = False

    def _open_epoch(self, original: Original, fetcher: Any) -> None:
        if not self.saved:
            if self.trainer.current_epoch > 0:  # The first was opened with its loader.
                self.position.begin(self.progress.loader())
            original(fetcher)
            return
        original(fetcher)
        with self.session.phase("finding the place in the data"):
            self._reopen(fetcher, self.saved["place"])
        self._go_on()

    def _reopen(self, fetcher: Any, position: dict[str, Any]) -> None:
        loader, progress = self.progress.loader(), self.epoch_loop.batch_progress
        if loader is self.fit_loop._combined_loader:
            warn_inexact("several training loaders draw their orders from one random generator")
        progress.load_state_dict(self.batch_progress)
        if position["length"] is not None:
            done = len(loader) - self.position.batches_left(loader, position)
            more, counts = done - progress.current.ready, vars(progress.current)
            counts.update({stage: count + more for stage, count in counts.items()})
        if is_stateful(loader):  # Its state is past the batch that Lightning had fetched ahead.
            self.position.reopen(loader, position, lambda: iter(fetcher.combined_loader))
            fetcher.iterator, fetcher.batches = fetcher.combined_loader, self.saved["fetched_ahead"]
            fetcher.done = False
        else:
            self.position.reopen(loader, position, fetcher.__iter__)
        fetcher.fetched = progress.current.ready + len(fetcher.batches)

    def _advance(self, original: Original, fetcher: Any) -> None:
        self._note_scores()
        self.session.boundary(stopping=self.trainer.should_stop)
        self.position.note_fetch()
        original(fetcher)

    def after_batch(self, outputs: Any) -> None:
        step = self.trainer.global_step
        if step <= self.session.step:  # Gradients are still adding up.
            return
        if (loss := (outputs or {}).get("loss")) is not None:
            # Lightning has divided it for the backward pass.
            self.session.log(step, {"loss": loss.mean() * self.trainer.accumulate_grad_batches})
        self.session.end_step(step)
