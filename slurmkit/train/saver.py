"""Writes, commits and restores checkpoints. All ranks call each method together."""

import contextlib
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slurmkit.core.checkpoints import Checkpoint, Manifest, Store, fingerprint, share_of
from slurmkit.core.errors import CheckpointError, SaveError, say
from slurmkit.core.units import format_size
from slurmkit.train.peers import PeerFailed, Peers


@dataclass(frozen=True)
class Found:
    checkpoint: Checkpoint
    manifest: Manifest
    damaged: dict[int, str]  # Newer checkpoints that were passed over, with the reasons.


class Saver:
    def __init__(self, store: Store, peers: Peers, keep: int | None, keep_every: int | None) -> None:
        self.store, self.peers = store, peers
        self.keep, self.keep_every = keep, keep_every
        self._checked_room = False

    def save(self, step: int, write: Callable[[Path], None], **facts: Any) -> int:
        """Have `write` fill a new folder, sync it, commit it, and only then prune. Returns bytes."""
        try:
            checkpoint = self.peers.from_first(lambda: self.store.begin(step))
            self.peers.together(lambda: write(checkpoint.path))
            return self.commit(checkpoint, **facts)
        except (OSError, PeerFailed) as error:
            self.peers.from_first(self._clear_up)
            raise SaveError(
                f"step {step} was not saved in {self.store.path}: {error}. Earlier checkpoints are intact",
                "If the disk or quota is full, free some space or lower keep=, then resume the run.",
            ) from error

    def commit(self, checkpoint: Checkpoint, **facts: Any) -> int:
        """Commit a folder into which every rank has finished writing."""
        sizes = self.peers.from_first(checkpoint.sizes_on_disk)
        mine = share_of(sizes, self.peers.rank, self.peers.world_size)
        shares = self.peers.together(
            lambda: {name: fingerprint(checkpoint.path / name, sync=True) for name in mine}
        )
        files = dict(sorted(file for share in shares for file in share.items()))

        def finish() -> None:
            self.store.commit(checkpoint, files, world_size=self.peers.world_size, **facts)
            try:
                self.store.prune(self.keep, self.keep_every)
                self._warn_if_cramped(sum(sizes.values()))
            except OSError as error:
                say(f"warning: could not remove an old checkpoint: {error}")

        self.peers.from_first(finish)
        return sum(sizes.values())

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
                "Put a good copy back. To start from step 0, use a new run directory.",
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
