"""A copy of one step's state in host memory, as the very bytes of its files.

Writing it out is then hashing and `pwrite` on large blocks, none of which holds the GIL.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash

from slurmkit.core.checkpoints import BLOCK_BYTES, describe, io_threads
from slurmkit.train.host_memory import Block, BlockPool
from slurmkit.train.image import lay_out
from slurmkit.train.overlap import Overlap

being_taken: ContextVar["Snapshot | None"] = ContextVar("snapshot", default=None)


@dataclass(frozen=True)
class _File:
    path: Path
    size: int
    blocks: list[Block]

    def spans(self, offset: int, size: int) -> Iterator[tuple[Block, int, int, int]]:
        """Each block that the range touches, the start in it, the start in the range, and the length."""
        done = 0
        while done < size:
            index, start = divmod(offset + done, BLOCK_BYTES)
            length = min(size - done, BLOCK_BYTES - start)
            yield self.blocks[index], start, done, length
            done += length


class Snapshot:
    def __init__(self, pool: BlockPool, overlap: Overlap) -> None:
        self.short_of_memory = False
        self._pool, self._overlap = pool, overlap
        self._files: list[_File] = []
        self._later: list[Callable[[Any], None]] = []
        self._on_gpu: list[tuple[_File, int, torch.UntypedStorage]] = []
        self._copied: list[Any] = []  # CUDA events.

    @contextlib.contextmanager
    def taking(self) -> Iterator[None]:
        """In this block, `weights.write` hands its state here."""
        self._pool.recycle()
        token = being_taken.set(self)
        try:
            yield
        finally:
            being_taken.reset(token)
        self._copy_from_gpus()

    def add(self, state: Any, path: Path) -> bool:
        """False if the caller has to write this file itself."""
        if (layout := lay_out(state)) is None:
            return False
        if any(storage.device.type not in ("cpu", "cuda") for _, storage in layout.storages):
            return False
        if (blocks := self._pool.take(layout.size)) is None:
            self.short_of_memory = True
            return False
        file, moves = _File(path, layout.size, blocks), []
        for offset, frame in layout.frames:
            for block, start, done, length in file.spans(offset, len(frame)):
                block.view[start : start + length] = memoryview(frame)[done : done + length]
        for offset, storage in layout.storages:
            if storage.device.type == "cuda":
                self._on_gpu.append((file, offset, storage))
            else:
                spans = file.spans(offset, storage.nbytes())
                moves += [
                    (block.address + at, storage.data_ptr() + done, size) for block, at, done, size in spans
                ]
        _move_in_parallel(moves)
        self._files.append(file)
        return True

    def add_writer(self, write: Callable[[Any], None]) -> None:
        """For state that is already copied, and that the ranks write together over the group that it gets."""
        self._later.append(write)

    def _copy_from_gpus(self) -> None:
        """What the next forward pass may change is copied ahead of it. The rest is copied beside it."""
        resting = self._overlap.resting() if self._on_gpu else {}
        for device in {storage.device for *_, storage in self._on_gpu}:
            here = [item for item in self._on_gpu if item[2].device == device]
            now = [item for item in here if item[2].data_ptr() not in resting]
            self._copied.append(_copy_on(torch.cuda.current_stream(device), now))
            if beside := [item for item in here if item[2].data_ptr() in resting]:
                stream = torch.cuda.Stream(device)
                stream.wait_event(self._copied[-1])
                self._copied.append(_copy_on(stream, beside))
                tensors = [resting[storage.data_ptr()] for *_, storage in beside]
                self._overlap.hold_next_step(device, self._copied[-1], tensors)

    def write(self, folder: Path, group: Any) -> dict[str, Any]:
        """Put the files on disk, durably. Returns their entries for the manifest."""
        for event in self._copied:
            event.synchronize()
        self._on_gpu.clear()
        try:
            self._overlap.check_undisturbed()
        finally:  # The other ranks expect this one in the collective.
            for write in self._later:
                write(group)
        with ThreadPoolExecutor(io_threads()) as pool:
            return {str(file.path.relative_to(folder)): _write_file(file, pool) for file in self._files}


def _copy_on(stream: Any, items: list[tuple[_File, int, torch.UntypedStorage]]) -> Any:
    with torch.cuda.stream(stream):
        for file, offset, storage in items:
            source = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for block, start, done, length in file.spans(offset, len(source)):
                block.tensor[start : start + length].copy_(source[done : done + length], non_blocking=True)
    return stream.record_event(torch.cuda.Event(blocking=True))


def _move_in_parallel(moves: list[tuple[int, int, int]]) -> None:
    threads = io_threads() if sum(size for *_, size in moves) > BLOCK_BYTES else 1

    def move_share(index: int) -> None:
        for move in moves[index::threads]:
            ctypes.memmove(*move)

    with ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(move_share, range(threads)))


def _write_file(file: _File, pool: ThreadPoolExecutor) -> dict[str, Any]:
    with file.path.open("wb", buffering=0) as target:

        def write_block(span: tuple[Block, int, int, int]) -> bytes:
            block, _, offset, length = span
            done = 0
            while done < length:
                done += os.pwrite(target.fileno(), block.view[done:length], offset + done)
            # Linux starts writing these pages out at once, so the disk works while later blocks are copied.
            os.posix_fadvise(target.fileno(), offset, length, os.POSIX_FADV_DONTNEED)
            state = xxhash.xxh3_64()
            state.update(block.view[:length])
            return state.digest()

        writes = [pool.submit(write_block, span) for span in file.spans(0, file.size)]
        wait(writes)  # Even after an error: the descriptor must outlive every write.
        entry = describe(file.size, (write.result() for write in writes))
        os.fsync(target.fileno())
    return entry
