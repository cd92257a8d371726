"""Compile caches: used from the node's own disk, and carried between jobs as one archive.

Used in place on shared storage, they fail when nodes write at once, and a job killed while compiling leaves
a lock on which all later jobs wait.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import platform
import shutil
import sys
import tarfile
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path

from slurmkit.core.errors import say
from slurmkit.core.files import typed_path

FOLDER_BY_VARIABLE = {
    "TORCH_EXTENSIONS_DIR": "extensions",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
}
LARGEST_ARCHIVE_BYTES = 2_000_000_000


def archive_folder() -> Path:
    if chosen := os.environ.get("SLURMKIT_COMPILE_CACHE"):
        return typed_path(chosen)
    root = os.environ.get("SCRATCH") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "slurmkit", "compiled")


def cache_key(versions: Mapping[str, str], gpu: str, image: str | None = None) -> str:
    """CPU ops are built with -march=native, so the processor's features are part of the key."""
    with Path("/proc/cpuinfo").open() as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    builders = [versions.get(name) for name in ("python", "torch", "deepspeed", "triton")]
    parts = [str(archive_folder()), image or sys.prefix, platform.machine(), features, gpu, builders]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class CompileCache:
    def __init__(self, key: str) -> None:
        self.archive = archive_folder() / f"{key}.tar"
        self.folder = self._lease(key)
        self._publishing = threading.Lock()
        self._unpack()
        for stale in self.folder.glob("extensions/**/lock"):
            stale.unlink()
        self._published = self._contents()

    def variables(self) -> dict[str, str]:
        return {name: str(self.folder / folder) for name, folder in FOLDER_BY_VARIABLE.items()}

    def _lease(self, key: str) -> Path:
        """A folder that no other job on this node is using. Build files name it, so it is mostly the same."""
        user = os.getuid() or os.environ.get("SLURM_JOB_UID", 0)  # Under Pyxis everyone may seem to be root.
        root = Path("/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir(), f"slurmkit-{user}")
        root.mkdir(mode=0o700, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise PermissionError(f"{root} belongs to another user")
        for slot in itertools.count():
            folder = root / f"{key}-{slot}"
            folder.mkdir(exist_ok=True)
            lease = os.open(folder, os.O_RDONLY)  # Held until this process ends.
            try:
                fcntl.flock(lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                os.close(lease)
        return folder

    def _unpack(self) -> None:
        stamp = self.folder / "unpacked"
        try:
            version = str(self.archive.stat().st_mtime_ns)
            if not stamp.exists() or stamp.read_text() != version:
                with tarfile.open(self.archive) as archive:
                    archive.extractall(self.folder, filter="data")
                stamp.write_text(version)
        except FileNotFoundError:
            pass
        except (OSError, tarfile.TarError) as error:
            say(f"warning: ignoring the compile cache {self.archive}: {error}")
            for name in FOLDER_BY_VARIABLE.values():
                shutil.rmtree(self.folder / name, ignore_errors=True)

    def _contents(self) -> dict[Path, tuple[int, int]]:
        files = (path for path in self.folder.glob("*/**/*") if path.is_file() and not path.is_symlink())
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in files}

    def publish(self) -> None:
        """Share what was compiled here. If that fails, a later job only compiles again."""
        draft = self.archive.with_suffix(f".{os.urandom(4).hex()}")
        with self._publishing, contextlib.suppress(OSError):
            contents = self._contents()
            if contents.keys() <= self._published.keys() or any(self.folder.glob("extensions/**/lock")):
                return
            self._published = contents
            if sum(size for size, _ in contents.values()) > LARGEST_ARCHIVE_BYTES:
                say(f"warning: the compile cache is over 2 GB and is not updated; delete {self.archive}")
                return
            self.archive.parent.mkdir(parents=True, exist_ok=True)
            try:
                with tarfile.open(draft, "w") as archive:
                    for path in contents:
                        archive.add(path, str(path.relative_to(self.folder)), filter=_whole_seconds)
                if self._contents() == contents:  # Nothing was in the middle of being written.
                    draft.replace(self.archive)
                else:
                    self._published = {}
            finally:
                draft.unlink(missing_ok=True)


def _whole_seconds(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """ninja rebuilds a file that seems newer than it recorded, as one can after rounding."""
    entry.mtime = int(entry.mtime)
    return entry
