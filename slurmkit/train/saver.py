"""Writes, commits and restores checkpoints. All ranks call each method together."""

import contextlib
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from slurmkit.core.checkpoints import Checkpoint, Manifest, Store, fingerprint, share_of
from slurmkit.core.errors import CheckpointError, SaveError, say
from slurmkit.core.units import format_size
from slurmkit.train.host_memory import BlockPool, current_gpu
from slurmkit.train.overlap import Overlap
from slurmkit.train.peers import PeerFailed, Peers
from slurmkit.train.snapshot import Snapshot


@dataclass(frozen=True)
class Found:
    checkpoint: Checkpoint
    manifest: Manifest
    damaged: dict[int, str]  # Newer checkpoints that were passed over, with the reasons.


class Saver:
    def __init__(self, store: Store, peers: Peers, keep: int | None, keep_every: int | None) -> None:
        self.store, self.peers = store, peers
        self.keep, self.keep_every = keep, keep_every
        self.pool = BlockPool()
        self.overlap = Overlap()
        self._writers = Peers()  # A group of their own, as they talk while the training threads do.
        self._checked_room = self._told_of_memory = False

    def start(
        self, step: int, write: Callable[[Path], None], on_commit: Callable[[int], None], **facts: Any
    ) -> Future[None]:
        """Take a snapshot of what `write` saves. A thread writes it, commits, and only then prunes."""
        snapshot = Snapshot(self.pool, self.overlap)

        def take() -> None:
            with snapshot.taking():
                write(checkpoint.path)

        with self._cleared_up_on_error(step, self.peers):
            checkpoint = self.peers.from_first(lambda: self.store.begin(step))
            self.peers.together(take)
        if snapshot.short_of_memory and not self._told_of_memory:
            self._told_of_memory = True
            say(
                f"warning: rank {self.peers.rank} has no room in host memory for a copy of its state, so "
                "training waits while it saves. Raise --mem to save in the background"
            )
        snapshot.start_copying()
        gpu = current_gpu()
        future: Future[None] = Future()

        def finish() -> None:
            try:
                if gpu is not None:
                    torch.cuda.set_device(gpu)
                with self._cleared_up_on_error(step, self._writers):
                    size_bytes = self._commit(checkpoint, snapshot, facts)
                on_commit(size_bytes)
                if self.peers.rank == 0:
                    self._prune(size_bytes)
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        # A daemon, so that a rank which fails need not wait for peers that are gone.
        threading.Thread(target=finish, name="slurmkit-save", daemon=True).start()
        return future

    @contextlib.contextmanager
    def _cleared_up_on_error(self, step: int, peers: Peers) -> Iterator[None]:
        try:
            yield
        except (OSError, PeerFailed) as error:
            peers.from_first(self._clear_up)
            raise SaveError(
                f"step {step} was not saved in {self.store.path}: {error}. Earlier checkpoints are intact",
                "If the disk or quota is full, free some space or lower keep=, then resume the run.",
            ) from error

    def _commit(self, checkpoint: Checkpoint, snapshot: Snapshot, facts: dict[str, Any]) -> int:
        peers = self._writers
        files = _merged(peers.together(lambda: snapshot.write(checkpoint.path, peers.group)))
        # What a framework wrote by itself still has to be synced and hashed.
        sizes = peers.from_first(checkpoint.sizes_on_disk)
        mine = share_of({name: sizes[name] for name in sizes.keys() - files}, peers.rank, peers.world_size)
        files |= _merged(
            peers.together(lambda: {name: fingerprint(checkpoint.path / name, sync=True) for name in mine})
        )
        facts = {**facts, "keep": self.keep, "keep_every": self.keep_every}  # A mirror prunes by these.
        peers.from_first(lambda: self.store.commit(checkpoint, files, world_size=peers.world_size, **facts))
        return sum(file["size"] for file in files.values())

    def _prune(self, size_bytes: int) -> None:
        try:
            self.store.prune(self.keep, self.keep_every)
            self._warn_if_cramped(size_bytes)
        except OSError as error:
            say(f"warning: could not remove an old checkpoint: {error}")

    def close(self) -> None:
        self.overlap.close()
        self.pool.close()
        self._writers.close()

    def _clear_up(self) -> None:
        with contextlib.suppress(OSError):
            self.store.discard_unfinished()

    def _warn_if_cramped(self, size_bytes: int) -> None:
        if self._checked_room or self.keep is None:
            return
        self._checked_room = True
        to_come = max(1, self.keep + 1 - len(self.store.committed()))
        if (free := shutil.disk_usage(self.store.path).free) < to_come * size_bytes:
            say(
                f"warning: keep={self.keep} needs room for {to_come} more checkpoints of "
                f"{format_size(size_bytes)}, and {self.store.path} has {format_size(free)} free"
            )

    def find(self) -> Found | None:
        """The newest checkpoint that is whole, or None for a run that has never committed one."""
        self.peers.from_first(self._clear_up)
        candidates, last_step = self.peers.from_first(
            lambda: (self.store.committed(), self.store.last_committed_step())
        )
        damaged: dict[int, str] = {}
        if last_step is not None and all(checkpoint.step < last_step for checkpoint in candidates):
            damaged[last_step] = "its folder is gone"
        for checkpoint in reversed(candidates):
            manifest = self.peers.from_first(checkpoint.manifest)
            problems = self._damage(checkpoint, manifest)
            if manifest and not problems:
                self.peers.from_first(lambda: self._set_aside(damaged))
                return Found(checkpoint, manifest, damaged)
            damaged[checkpoint.step] = problems[0]
        if damaged:
            reasons = "; ".join(f"step {step}: {reason}" for step, reason in damaged.items())
            raise CheckpointError(
                f"no checkpoint in {self.store.path} can be restored ({reasons})",
                "Put a good copy back, as `slurmkit checkpoints --pull` does from a mirror. "
                "To start from step 0, use a new run directory.",
            )
        return None

    def _damage(self, checkpoint: Checkpoint, manifest: Manifest | None) -> list[str]:
        shares = self.peers.together(
            lambda: checkpoint.damage(manifest, self.peers.rank, self.peers.world_size)
        )
        return [problem for share in shares for problem in share]

    def _set_aside(self, damaged: dict[int, str]) -> None:
        for step, reason in damaged.items():
            checkpoint = self.store.at(step)
            kept = (
                f" It is kept as {self.store.set_aside(checkpoint).name}." if checkpoint.path.exists() else ""
            )
            say(f"warning: checkpoint step-{step} is damaged ({reason}); falling back to an older one.{kept}")


def _merged(shares: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: entry for share in shares for name, entry in share.items()}
