"""What Lightning keeps during `fit` and leaves out of its checkpoint, or drops when it loads one."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from slurmkit.core.patches.patching import require, wrapping
from slurmkit.core.patches.table import LIGHTNING_SUMS
from slurmkit.train.class_names import class_names, is_a
from slurmkit.train.data.loader_position import tell, warn_inexact
from slurmkit.train.state.parts import Parts
from slurmkit.train.state.variables import pack, unpack


def parts_of(trainer: Any, extra: Mapping[str, Any]) -> Parts:
    engine = getattr(trainer.strategy, "deepspeed_engine", None)
    optimizers = [getattr(one, "optimizer", one) if engine else one for one in trainer.optimizers]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    named = {
        f"{kind} {index}" if index else f"the {kind}": part
        for kind, parts in (("optimizer", optimizers), ("scheduler", schedulers))
        for index, part in enumerate(parts)
    }
    return Parts(trainer.lightning_module, named, extra, engine)


def reopen_epoch(trainer: Any) -> None:
    """In mid-epoch Lightning skips `on_train_epoch_start`, where two of its callbacks set things up."""
    for callback in trainer.callbacks:
        if is_a(callback, "GradientAccumulationScheduler"):
            callback.on_train_epoch_start(trainer)
        if is_a(callback, "StochasticWeightAveraging") and trainer.current_epoch >= callback.swa_start:
            warn_inexact("StochasticWeightAveraging gets its scheduler back only at the next epoch")


def scores_of(trainer: Any) -> torch.Tensor:
    """Lightning saves rank 0's, but each rank votes by its own if a metric is logged without `sync_dist`."""
    scoring = (one for one in trainer.callbacks if class_names(one) & _MENDS.keys())
    states = {one.state_key: one.state_dict() for one in scoring}
    return pack(tree_map_only(torch.Tensor, torch.Tensor.cpu, states))


@contextlib.contextmanager
def mending_callbacks(trainer: Any, scores: torch.Tensor | None) -> Iterator[None]:
    """Let Lightning load its callbacks' state in this block. Older checkpoints have no `scores`."""
    own = {} if scores is None else unpack(scores, gpu=None)

    def load(name: str, callback: Any, original: Callable[..., None], state: dict[str, Any]) -> None:
        _MENDS[name](callback, original, own.get(callback.state_key, state))

    with contextlib.ExitStack() as stack:
        for callback in trainer.callbacks:
            for name in class_names(callback) & _MENDS.keys():
                stack.enter_context(
                    wrapping(callback, load_state_dict=functools.partial(load, name, callback))
                )
        yield


def _keep_scores(callback: Any, original: Callable[..., None], state: dict[str, Any]) -> None:
    """It drops its scores if its folder has changed, and the logger's folder is a new one in each attempt."""
    original({**state, "dirpath": callback.dirpath})


def _keep_patience(callback: Any, original: Callable[..., None], state: dict[str, Any]) -> None:
    if (old := state.get("patience", callback.patience)) != callback.patience:
        tell(f"EarlyStopping's patience was {old} and is now {callback.patience}. The new value applies")
    original({**state, "patience": callback.patience})


_MENDS = {"ModelCheckpoint": _keep_scores, "EarlyStopping": _keep_patience}


class LoggedValues:
    """The running sums of `self.log(on_epoch=True)`, and the last values, which callbacks read."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._classes: Any = sys.modules[type(self._results).__module__]
        require(LIGHTNING_SUMS, trainer=trainer, result=self._classes)
        self._seen: dict[str, Any] = {}

    @property
    def _latest(self) -> dict[str, Any]:
        """Not `trainer.callback_metrics`, which may start a collective."""
        latest: dict[str, Any] = self._trainer._logger_connector._callback_metrics
        return latest

    def fresh(self) -> dict[str, Any]:
        """What was logged since the last call."""
        seen, self._seen = self._seen, dict(self._latest)
        return {name: value for name, value in self._seen.items() if value is not seen.get(name)}

    def state_dict(self) -> Any:
        running = {key: one for key, one in self._results.items() if one.meta.on_epoch and not one.has_reset}
        sums = {key: _described(one) for key, one in running.items()}
        is_first = self._trainer._logger_connector._first_loop_iter  # Sums start over in the first batch.
        return pack({"latest": self._latest, "sums": sums, "is_first": is_first})

    def restore(self, packed: Any) -> None:
        if packed is None:  # The checkpoint is too old to have them.
            return
        saved = unpack(packed, self._trainer.strategy.root_device.index)
        self._latest.update(saved["latest"])
        self._seen = dict(self._latest)
        self._trainer._logger_connector._first_loop_iter = saved["is_first"]
        for key, described in saved["sums"].items():
            if described is None:
                warn_inexact(f"the epoch's sum of {key} was not saved")
            else:
                self._results[key] = self._rebuilt(described)

    def _rebuilt(self, described: dict[str, Any]) -> Any:
        meta = self._classes._Metadata(**described["meta"])
        meta.sync = self._classes._Sync(fn=self._trainer.strategy.reduce, **described["sync"])
        result = self._classes._ResultMetric(meta, is_tensor=bool(described["sums"]))
        result.to(self._trainer.strategy.root_device)
        vars(result).update(described["sums"], _update_count=1)
        if not described["sums"]:  # A torchmetrics object, which is restored with the module.
            result.value = self._trainer.lightning_module.get_submodule(meta.metric_attribute)
        return result


def _described(result: Any) -> dict[str, Any] | None:
    meta, sync = result.meta, result.meta.sync
    if sync.group is not None:
        return None
    fields = (field.name for field in dataclasses.fields(meta) if field.name != "_sync")
    return {
        "meta": {name: getattr(meta, name) for name in fields},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "sums": result.metric_state if result.is_tensor else {},
    }
