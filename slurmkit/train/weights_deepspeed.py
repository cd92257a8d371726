"""DeepSpeed engines, ZeRO 0 to 3: the folder is one that `load_checkpoint` and `zero_to_fp32.py` read."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

from slurmkit.core.errors import CheckpointError
from slurmkit.train.peers import Peers
from slurmkit.train.reshard import resharding
from slurmkit.train.weights import write

TAG = "deepspeed"


class _Writer(TorchCheckpointEngine):  # type: ignore[misc]
    """Keeps errors for later: a rank that raised in `save_checkpoint` would strand the rest at a barrier."""

    def __init__(self) -> None:
        self.errors: list[Exception] = []

    def attempt(self, work: Callable[..., Any], *arguments: Any) -> None:
        try:
            work(*arguments)
        except Exception as error:
            self.errors.append(error)

    def create(self, info: Any) -> None:
        pass

    def save(self, state_dict: Any, path: str) -> None:
        self.attempt(write, state_dict, Path(path))


class DeepSpeedWeights:
    kind = "deepspeed"

    def __init__(self, engine: Any, peers: Peers) -> None:
        self.engine, self.module, self.peers = engine, engine.module, peers

    def save(self, folder: Path) -> None:
        engine, writer = self.engine, _Writer()
        self.peers.from_first(lambda: (folder / TAG).mkdir())
        original, copy_scripts = engine.checkpoint_engine, engine._copy_recovery_script
        engine.checkpoint_engine = writer
        engine._copy_recovery_script = lambda path: writer.attempt(copy_scripts, path)
        try:
            engine.save_checkpoint(str(folder), tag=TAG, save_latest=False)
        finally:
            engine.checkpoint_engine = original
            del engine._copy_recovery_script
        if writer.errors:
            raise writer.errors[0]
        if self.peers.rank == 0:
            (folder / "latest").write_text(TAG)

    def load(self, folder: Path, saved_world_size: int) -> None:
        resized = saved_world_size != self.peers.world_size
        with resharding(self.engine, folder / TAG, saved_world_size) if resized else nullcontext():
            loaded, _ = self.engine.load_checkpoint(str(folder), tag=TAG)
        if loaded is None:  # DeepSpeed only warns, and would train on from step 0.
            raise CheckpointError(
                f"DeepSpeed found nothing in {folder} that fits this engine",
                "Resume with the ZeRO stage and precision that the run began with.",
            )
