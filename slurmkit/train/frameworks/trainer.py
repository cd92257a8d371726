"""Makes a Hugging Face Trainer resumable.

A callback's events can neither choose a checkpoint nor move the data, so `Trainer.train` is wrapped too.
The checkpoints are a Loop's: Trainer's own are pruned before they are whole, and fit one number of ranks.
"""

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.data_loader import DataLoaderDispatcher
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from slurmkit.core.errors import CheckpointError, UsageError
from slurmkit.core.patches.patching import require, wrapping
from slurmkit.core.patches.table import OLDER_TRAINER, TRAINER
from slurmkit.core.versions import trains_in_one_method
from slurmkit.train.checkpoint.hf_files import is_peft
from slurmkit.train.checkpoint.rank_state import RankState
from slurmkit.train.checkpoint.training_state import TrainingState
from slurmkit.train.checkpoint.weights.adapter import Adapter
from slurmkit.train.checkpoint.weights.select import weights_of
from slurmkit.train.class_names import is_a
from slurmkit.train.data.loader_position import LoaderPosition, warn_inexact
from slurmkit.train.data.prepared_loaders import base_of
from slurmkit.train.frameworks.base import CallbackOptions, FrameworkSession
from slurmkit.train.frameworks.older_trainer import wrapping_as_newer
from slurmkit.train.frameworks.trainer_sums import RunningSums
from slurmkit.train.rng import restore_generators
from slurmkit.train.session.node_range import require_resizable_loader
from slurmkit.train.state.parts import Parts
from slurmkit.train.state.script_state import ScriptState

Original = Callable[..., Any]
# The rest of a TrainerState follows from this job's arguments.
_PROGRESS = "epoch global_step total_flos num_input_tokens_seen log_history best_metric best_global_step"


class TrainerCallback(CallbackOptions, transformers.TrainerCallback):  # type: ignore[misc]
    """Makes a Trainer, or one of TRL's, resumable bit for bit. The arguments are those of a Loop.

        trainer = Trainer(..., callbacks=[slurmkit.TrainerCallback()])
        trainer.train()

    `train()` restores the newest whole checkpoint by itself. When the job is warned, it saves after the
    current step and raises `SystemExit`, so code after it runs only once training has finished.
    """

    _training: "_Training | None" = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._training is None:
            raise UsageError(
                "this trainer does not go through transformers.Trainer.train, so it could never resume",
                "Have its train() call super().train(), or use a slurmkit.Loop.",
            )
        self._training.begin()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._training and state.global_step > self._training.session.step:
            self._training.end_step(state.global_step)

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._training:
            self._training.session.heartbeat.beat()

    def on_log(self, args: Any, state: Any, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if self._training:
            numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
            if "loss" in numbers and not math.isfinite(self._training.last_loss):  # Trainer hides that.
                numbers["loss"] = math.nan
            self._training.session.recorder.log(state.global_step, numbers)
            self._training.session.best.see(state.global_step, numbers)


def _wrap_train(original: Original) -> Original:
    @functools.wraps(original)
    def train(trainer: Any, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        callback = next(
            (one for one in trainer.callback_handler.callbacks if isinstance(one, TrainerCallback)), None
        )
        if callback is None:
            return original(trainer, resume_from_checkpoint, *arguments, **options)
        require(OLDER_TRAINER if trains_in_one_method(trainer) else TRAINER)
        _check_arguments(trainer.args)
        callback._training = training = _Training(callback, trainer)
        try:
            result = original(trainer, training.prepare(resume_from_checkpoint), *arguments, **options)
        except BaseException as error:
            training.close(error)
            raise
        finally:
            callback._training = None
        training.close(None)
        return result

    return train


transformers.Trainer.train = _wrap_train(transformers.Trainer.train)


def _check_arguments(args: Any) -> None:
    conflicts = {
        "auto_find_batch_size": "starts training over after running out of memory",
        "enable_jit_checkpoint": "takes Slurm's warning for itself",
        "ignore_data_skip": "repeats samples after a resume",
    }
    for name, reason in conflicts.items():
        if getattr(args, name, False):
            raise UsageError(f"TrainingArguments has {name}=True, which {reason}", "Turn it off.")


class _Progress:
    framework = "Trainer"

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.position, self.sums = trainer, LoaderPosition(), RunningSums(trainer)
        self.epoch = self.global_batch_size = 0

    def accumulation(self) -> int:
        return int(self.trainer.args.gradient_accumulation_steps)

    def stateful_callbacks(self) -> list[Any]:
        return [one for one in self.trainer.callback_handler.callbacks if isinstance(one, ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        self.trainer.store_flos()
        state = self.trainer.state
        return {
            "epoch": self.epoch,
            "place": self.position.state_dict(),
            "state": {name: copy.copy(getattr(state, name)) for name in _PROGRESS.split()},
            "best_model_checkpoint": state.best_model_checkpoint,
            "callbacks": [one.state().get("attributes", {}) for one in self.stateful_callbacks()],
            "global_batch_size": self.global_batch_size,
            "sums": self.sums.state_dict(),
        }


class _Training(FrameworkSession):
    def __init__(self, callback: TrainerCallback, trainer: Any) -> None:
        super().__init__(callback, _Progress.framework)
        self.trainer, self.progress = trainer, _Progress(trainer)
        self.position = self.progress.position
        self.first_update = 0  # Where Trainer's count of the epoch's steps starts.
        self.batches: Iterator[Any] | None = None
        self.last_loss: Any = 0.0  # This rank's own. Trainer logs only a mean over many steps.
        self._losses: list[torch.Tensor] = []  # Of the step under way.

    def prepare(self, own_checkpoint: Any) -> Any:
        """Step in. Returns what Trainer itself should resume from: the script's choice, for a new run."""
        wrap: Callable[..., Any] = wrapping
        if trains_in_one_method(self.trainer):
            wrap = functools.partial(wrapping_as_newer, first_length=lambda: self.batches_in_epoch)
        self.patches.enter_context(
            wrap(
                self.trainer,
                set_initial_training_values=self._plan,
                _init_training_state=self._init_state,
                _run_epoch=self._run_epoch,
                get_batch_samples=self._fetch,
                training_step=self._train_on,
                _finalize_training=self._finalize,
                _evaluate=self._evaluate,
                _save_checkpoint=self.as_phase("Trainer's own checkpoint"),
            )
        )
        self.patches.enter_context(wrapping(self.trainer.callback_handler, on_train_begin=self._set_up))
        if self.found:
            return None
        if own_checkpoint is True:  # Trainer would raise if there is none.
            folder = self.trainer.args.output_dir
            return get_last_checkpoint(folder) if Path(folder).is_dir() else None
        return own_checkpoint

    def _plan(self, original: Original, args: Any, loader: Any) -> tuple[Any, ...]:
        """With another global batch size, the epochs that are left take another number of steps."""
        *values, max_steps = original(args, loader)
        self.epochs, updates_in_epoch, _, _, self.progress.global_batch_size, batches_in_epoch = values
        self.batches_in_epoch = batches_in_epoch
        if not _deals_a_stream(loader):
            require_resizable_loader(loader)
        if not self.saved:
            return (*values, max_steps)
        epoch, step = self.saved["epoch"], self.saved["state"]["global_step"]
        accumulation, position = args.gradient_accumulation_steps, self.saved["place"]
        if position["length"] is None:
            if _deals_a_stream(loader):
                position.update(
                    _dealt_again(position, self.session.peers.world_size, base_of(loader).batch_size)
                )
            # Trainer ends a stream's epoch when this count reaches max_steps.
            self.first_update = min(step, position["taken"] // accumulation)
            return (*values, max_steps)
        left = self.position.batches_left(base_of(loader), position)
        self.first_update = updates_in_epoch - math.ceil(left / accumulation)
        self.batches_in_epoch = self.first_update * accumulation + left
        ahead = step - (epoch * updates_in_epoch + self.first_update)
        if args.max_steps > 0:
            values[0] = self.epochs = math.ceil((max_steps - ahead) / updates_in_epoch)
        else:
            max_steps += ahead
        return (*values, max_steps)

    def _init_state(self, original: Original, *arguments: Any, **options: Any) -> Any:
        start, state = original(*arguments, **options), self.trainer.state
        self.session.limit = state.max_steps
        if not self.saved:
            return start
        vars(state).update(self.saved["state"])
        if (best := self.saved["best_model_checkpoint"]) and Path(best).is_dir():
            state.best_model_checkpoint = best
        callbacks = self.progress.stateful_callbacks()
        for callback, attributes in zip(callbacks, self.saved["callbacks"], strict=False):
            vars(callback).update(attributes)
        self.progress.epoch = self.saved["epoch"]
        if state.global_step >= state.max_steps or self.session.stopped_early(state.global_step, self.saved):
            return self.epochs, 0
        return self.progress.epoch, self.first_update * self.trainer.args.gradient_accumulation_steps

    def begin(self) -> None:
        trainer, session = self.trainer, self.session
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # Inside Accelerate's.
        weights = weights_of(trainer.model_wrapped, optimizer, session.peers)
        module = weights.module
        if weights.kind == "torch" and is_peft(module):
            weights.module = Adapter(module, optimizer)
        parts = {"scheduler": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        if is_a(trainer.lr_scheduler, "DeepSpeedSchedulerWrapper"):  # The engine saves it.
            del parts["scheduler"]
        extra = {f"Trainer's {name}": part for name, part in parts.items() if part is not None}
        named = {"the optimizer": optimizer, "the scheduler": parts.get("scheduler")}
        self.script = ScriptState(Parts(module, named, self.extra, trainer.model_wrapped), self.patches)
        rank_state = RankState(
            session.peers.rank, None, {**self.extra, **extra}, module, self.script, trainer.processing_class
        )
        self.progress.sums.begin(self.saved.get("sums"))
        session.resume(TrainingState(weights, rank_state, self.progress), trainer.state.global_step)
        session.set_max_steps(trainer.state.max_steps)
        if session.sentinel.may_skip:
            self.patches.enter_context(wrapping(trainer.callback_handler, on_step_end=self._end_step_first))
        if self.saved:
            self._warn_of_differences(trainer.args)

    def _set_up(self, original: Original, *arguments: Any, **options: Any) -> Any:
        """What any callback does at the start of training belongs to the script's setup."""
        control = original(*arguments, **options)
        self.script.begin()
        self._undo_opening = self.script.mark() if self.saved else lambda: None
        return control

    def _evaluate(self, original: Original, *arguments: Any, **options: Any) -> Any:
        if self.saved:  # This is eval_on_start, and the run has started before.
            return None
        return self.as_phase("eval")(original, *arguments, **options)

    def _warn_of_differences(self, args: Any) -> None:
        self.tell_global_batch_size(
            self.saved["global_batch_size"],
            self.progress.global_batch_size,
            "gradient_accumulation_steps",
            args.gradient_accumulation_steps,
        )
        if args.dataloader_persistent_workers and args.eval_strategy != "no":
            warn_inexact("restarting the evaluation's persistent workers draws a random number")
        if getattr(self.trainer, "num_iterations", 1) > 1 or getattr(args, "steps_per_generation", 0):
            warn_inexact("this trainer keeps generations between steps, and they are not saved")

    def _run_epoch(self, original: Original, **options: Any) -> None:
        epoch, loader = options["epoch"], options["train_dataloader"]
        self.progress.epoch, self.batches = epoch, None
        options["start_time"] -= self.progress.sums.earlier_s
        if self.saved:
            self._undo_opening()  # The callbacks have now opened this epoch twice.
            if hasattr(loader, "set_epoch"):
                loader.set_epoch(epoch)
            position, self.saved = self.saved["place"], {}
            with self.session.phase("finding the place in the data"):
                self.batches = self.position.resume(base_of(loader), position, loader.__iter__)
            # With any path Trainer starts its counters mid-epoch. It finds no random state there to load.
            options.update(resume_from_checkpoint=str(self.session.saver.store.path))
            options.update(steps_in_epoch=self.batches_in_epoch, train_dataloader=())
            owner, skipper = self.trainer, "get_resumed_dataloader"
            if not hasattr(owner, skipper):  # Older releases call Accelerate's function directly.
                owner, skipper = sys.modules["transformers.trainer"], "skip_first_batches"
            with wrapping(owner, **{skipper: lambda _, unread, *__: unread}):
                restore_generators(self.session.state.rank_state.generators or {})
                original(**options)
        else:
            self.position.begin(base_of(loader))
            if options["resume_from_checkpoint"] and epoch == options["epochs_trained"]:
                self.position.taken = options["steps_trained_in_current_epoch"]
            original(**options)

    def _fetch(self, original: Original, batches: Iterator[Any], *arguments: Any, **options: Any) -> Any:
        self.session.boundary()
        self.batches = self.batches or self.position.follow(batches)
        return original(self.batches, *arguments, **options)

    def _train_on(self, original: Original, *arguments: Any, **options: Any) -> Any:
        loss = original(*arguments, **options)
        self._losses.append(loss.detach())
        return loss

    def _end_step_first(self, original: Original, *arguments: Any, **options: Any) -> Any:
        """A skipped step is undone before another callback, such as an EMA, takes in its weights."""
        if (step := self.trainer.state.global_step) > self.session.step:
            self.end_step(step)
        return original(*arguments, **options)

    def end_step(self, step: int) -> None:
        if self._losses:  # Trainer has divided each by their number.
            self.last_loss, self._losses = torch.stack(self._losses).sum(), []
            self.session.sentinel.watch.note_loss(step, self.last_loss)
        self.session.end_step(step)

    def _finalize(self, original: Original, trial: Any, samples: Any, start_time: float) -> Any:
        # Before load_best_model_at_end swaps the weights.
        self.session.finish(early=self.session.step < self.trainer.state.max_steps)
        with self.session.phase("end of training"):
            return original(trial, samples, start_time - self.progress.sums.earlier_s)


def _deals_a_stream(loader: Any) -> bool:
    return isinstance(loader, DataLoaderDispatcher) and not loader.split_batches


def _dealt_again(position: dict[str, Any], world_size: int, batch_size: int) -> dict[str, int]:
    """The position in a stream that rank 0 reads for all, if whole batches of the new size lead there."""
    samples = position["taken"] * position["batch_size"] * position["world_size"]
    taken, rest = divmod(samples, batch_size * world_size)
    if rest:
        raise CheckpointError(
            f"the run has read {samples} samples of its stream, which is not a whole number of batches "
            f"of {batch_size} on {world_size} ranks",
            "Keep the global batch size, by per_device_train_batch_size and gradient_accumulation_steps.",
        )
    return {"taken": taken, "world_size": world_size, "batch_size": batch_size}
