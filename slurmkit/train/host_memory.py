"""Host memory for snapshots: set aside once, ahead of the first save, and pinned where there is a GPU."""

import contextlib
import ctypes
import math
import mmap
import os
import threading
import weakref
from pathlib import Path

import psutil
import torch

from slurmkit.core.checkpoints import BLOCK_BYTES

_SPARE = 0.1  # The share of the job's memory that a snapshot leaves alone.


def room_bytes() -> float:
    """What this rank may still take, if each of the node's ranks takes as much."""
    machine = psutil.virtual_memory()
    rooms = [machine.available - _SPARE * machine.total / 2]
    if limit_and_use := _cgroup_memory() or _slurm_memory():
        rooms.append((1 - _SPARE) * limit_and_use[0] - limit_and_use[1])
    return min(rooms) / int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def _cgroup_memory() -> tuple[int, int] | None:
    """The tightest limit above this process in cgroup v2, and its use apart from file caches."""
    found = []
    with contextlib.suppress(OSError, ValueError, KeyError):
        own = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())
        for folder in (own, *own.parents):
            if (folder / "memory.max").exists() and (limit := (folder / "memory.max").read_text()) != "max\n":
                use = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                found.append((int(limit), int(use["anon"]) + int(use["shmem"])))
    return min(found, key=lambda pair: pair[0] - pair[1], default=None)


def _slurm_memory() -> tuple[int, int] | None:
    per_cpu_mb = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    if not (limit_mb := int(os.environ.get("SLURM_MEM_PER_NODE", per_cpu_mb))):
        return None
    return limit_mb << 20, psutil.Process().memory_info().rss * int(os.environ.get("LOCAL_WORLD_SIZE", 1))


class Block:
    def __init__(self, size: int, pin_for: int | None = None) -> None:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):  # A forked worker would copy pinned pages.
            with contextlib.suppress(OSError):
                memory.madvise(advice)
        self.view = memoryview(memory)
        self.tensor = torch.frombuffer(memory, dtype=torch.uint8)
        self.address = self.tensor.data_ptr()
        ctypes.memset(self.address, 0, size)  # Takes the page faults now, and not during a save.
        if pin_for is not None:
            # Not torch's own allocator, which rounds up to a power of two and never gives memory back.
            with torch.cuda.device(pin_for):
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self.address, size, 0))
            weakref.finalize(self, _unpin, self.address, self.view, os.getpid()).atexit = False


def _unpin(address: int, _still_mapped: memoryview, pid: int) -> None:
    if os.getpid() == pid:
        torch.cuda.cudart().cudaHostUnregister(address)


class BlockPool:
    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._used = 0
        self._growing = threading.Lock()
        self._closed = False

    def reserve_soon(self, size_bytes: int) -> None:
        count = math.ceil(size_bytes / BLOCK_BYTES)
        if count > 1 and size_bytes <= room_bytes():
            threading.Thread(target=self._grow, args=(count, current_gpu()), daemon=True).start()

    def _grow(self, count: int, gpu: int | None) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # `take` sees the shortfall.
            while True:
                with self._growing:
                    if self._closed or len(self._blocks) >= count:
                        return
                    self._blocks.append(Block(BLOCK_BYTES, gpu))

    def take(self, size_bytes: int) -> list[Block] | None:
        """Blocks that hold a file of this size until `recycle`, or None if memory is too short."""
        if size_bytes < BLOCK_BYTES // 16:
            return [Block(size_bytes)]
        wanted = self._used + math.ceil(size_bytes / BLOCK_BYTES)
        if wanted > len(self._blocks) and (wanted - len(self._blocks)) * BLOCK_BYTES <= room_bytes():
            self._grow(wanted, current_gpu())
        if wanted > len(self._blocks):
            return None
        taken, self._used = self._blocks[self._used : wanted], wanted
        return taken

    def recycle(self) -> None:
        self._used = 0

    def close(self) -> None:
        with self._growing:
            self._closed, self._blocks = True, []


def current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None
