"""Downloads that continue where they stopped, and enter the cache only with the right checksum.

huggingface_hub starts an interrupted file again from nothing and checks only its length, hence this module.
"""

import contextlib
import fcntl
import functools
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from slurmkit.core.errors import SlurmkitError, say
from slurmkit.login.prefetch.libraries import NO_LOCKS
from slurmkit.login.prefetch.remote import Hub
from slurmkit.login.prefetch.store import CHUNK_BYTES, Checksum, HubFile, Store, stamp

LARGEST_OVER_HTTP_BYTES = 50e9  # The hub serves larger files through Xet only.


class _Stopped(Exception):
    """Another download failed, or the user pressed Ctrl-C."""


@functools.cache
def _say_once(message: str) -> None:
    say(message)


def partial_bytes(store: Store, file: HubFile) -> int:
    return (stamp(store.partial(file)) or [0])[0]


class Downloader:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.stop = threading.Event()
        self.advance: Callable[[int], None] = lambda _: None

    def fetch(self, store: Store, file: HubFile) -> int:
        """Put a sound copy of the file in the snapshot. Returns the bytes that this took."""
        received = 0

        def count(size_bytes: int) -> None:
            nonlocal received
            received += size_bytes
            self.advance(size_bytes)

        if self.stop.is_set():
            raise _Stopped
        with self._turn(store, file):
            # Another revision may share the blob, or the process that we waited for has fetched it.
            digest = store.digest_if_sound(file, store.blob(file))
            store.link(file, digest or self._download(store, file, count))
        return received

    @contextlib.contextmanager
    def _turn(self, store: Store, file: HubFile) -> Iterator[None]:
        """The lock saves a second transfer. Safety does not rest on it: see `_receive`."""
        path = store.cache.hub / ".locks" / store.repo.folder_name / f"{file.etag}.slurmkit"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as lock:
            waits = 0
            while not self._try_lock(lock.fileno(), store.cache.hub):
                if (waits := waits + 1) == 20:
                    say(f"waiting for another prefetch that is downloading {file.name}")
                if self.stop.wait(0.05):
                    raise _Stopped
            yield

    @staticmethod
    def _try_lock(descriptor: int, cache: Path) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in NO_LOCKS:
                raise
            _say_once(
                f"warning: {cache} has no file locks ({error.strerror}). Models do without them, but the "
                "datasets library may not: ask your site about the `flock` mount option."
            )
        return True

    def _download(self, store: Store, file: HubFile, count: Callable[[int], None]) -> str:
        store.blob(file).parent.mkdir(parents=True, exist_ok=True)
        for _ in range(2):  # The first try may have continued from bytes that were already wrong.
            if (file.size_bytes or 0) > LARGEST_OVER_HTTP_BYTES:
                digest = self._through_xet(store, file)
            else:
                digest = self.hub.ask(
                    store.repo, lambda: self._receive(store, file, count), lambda: partial_bytes(store, file)
                )
            if digest:
                return digest
            store.partial(file).unlink(missing_ok=True)
        raise SlurmkitError(
            f"{file.name} of {store.repo} arrived damaged twice: its size or checksum is not the hub's",
            f"Try again later. If {self.hub.address} is a mirror, tell those who run it.",
        )

    def _through_xet(self, store: Store, file: HubFile) -> str | None:
        from huggingface_hub import hf_hub_download

        repo, hub = store.repo, self.hub
        download = functools.partial(
            hf_hub_download, repo_type=repo.kind, revision=store.commit, cache_dir=store.cache.hub
        )
        hub.ask(repo, lambda: download(repo.name, file.name, endpoint=hub.endpoint, force_download=True))
        return store.digest_if_sound(file, store.blob(file))

    def _receive(self, store: Store, file: HubFile, count: Callable[[int], None]) -> str | None:
        """Each byte goes to its own offset and nothing is cut, so two writers with no lock do no harm."""
        partial = store.partial(file)
        with os.fdopen(
            os.open(partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=CHUNK_BYTES
        ) as output:
            checksum = Checksum(file.etag, file.size_bytes or 0)
            with self.hub.open(store.repo, store.commit, file.name, output.seek(0, 2)) as (offset, chunks):
                checksum.read(output, offset)
                for chunk in chunks:
                    if self.stop.is_set():
                        raise _Stopped
                    output.write(chunk)
                    checksum.hash.update(chunk)
                    count(len(chunk))
            size_bytes = output.tell()
            if file.size_bytes is None:  # A git object id begins with the size.
                checksum = Checksum(file.etag, size_bytes).read(output, size_bytes)
            if not checksum.sound or {file.size_bytes or size_bytes, output.seek(0, 2)} != {size_bytes}:
                return None
            inode = os.fstat(output.fileno()).st_ino
        with contextlib.suppress(FileNotFoundError):  # The other writer has moved it into place.
            if partial.stat().st_ino == inode:
                partial.replace(store.blob(file))
        return checksum.hash.hexdigest()
