"""Shares the claims of the builds on one machine, through one file in the cache. If locks fail, each build is alone.

The file's first byte is locked while a build reads and rewrites the file. Each build also keeps one other byte locked,
whose position is the build's number. The kernel drops that lock when the process dies, which voids the claim.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import socket
import struct
import time
from collections.abc import Iterator

from opbuild.base.system import digest, kernel_files, records
from opbuild.cache.objects.budget import Claim
from opbuild.cache.store.layout import SHORT, Store
from opbuild.errors import logger

_FLOCK = struct.Struct("hhqqi4x")  # C's `struct flock`: the type, whence, the start, the length and the pid
_LONGEST_WAIT = 2  # seconds to wait for the file. A process may have been suspended while it held the lock.
_LONGEST_SILENCE = 10  # seconds after which a claim counts as that of a suspended process


def _on_byte(file: int, command: int, kind: int, byte: int) -> int:
    """Set or test a lock, and return the type in the kernel's answer. Such a lock belongs to the open file."""
    answer = fcntl.fcntl(file, command, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    return int(_FLOCK.unpack(answer)[0])


class Ledger:
    """One build's access to the claims. The file is open only while the build has a claim."""

    def __init__(self, cache: Store) -> None:
        # The boot id is the same in all containers of one machine, and differs between the nodes that share a cache.
        machine = kernel_files.read("/proc/sys/kernel/random/boot_id") or socket.gethostname()
        self._path = cache.home / "locks" / f"machine-{digest.for_value(machine)[:SHORT]}.claims"
        self.number = 1 + int.from_bytes(os.urandom(4), "big") // 4
        self._file: int | None = None
        self._retry_at = 0.0

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                os.close(file)

    def _lock(self) -> int:
        deadline = time.monotonic() + _LONGEST_WAIT
        while time.monotonic() < deadline:
            if self._file is None:
                self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
                _on_byte(self._file, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, self.number)
            try:
                _on_byte(self._file, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, 0)
            except (BlockingIOError, PermissionError):
                time.sleep(0.001)
                continue
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._file), os.stat(self._path)):
                    return self._file
            self._close()  # the last build to leave has removed this file
        raise TimeoutError("it stays locked")

    def _read(self, file: int) -> dict[int, tuple[float, Claim]]:
        """Return the time and the claim of each living build. After damage, each build enters its claim again."""
        found = {}
        with contextlib.suppress(ValueError, TypeError, RecursionError, struct.error):
            for number, written, claim in json.loads(os.pread(file, min(os.fstat(file).st_size, records.LARGEST), 0)):
                is_alive = _on_byte(file, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, number) != fcntl.F_UNLCK
                if is_alive and abs(time.time() - written) < _LONGEST_SILENCE:
                    found[number] = written, Claim.from_json(claim)
        return found

    def _write(self, file: int, entries: dict[int, tuple[float, Claim]]) -> None:
        rows = [[number, written, claim.to_json()] for number, (written, claim) in entries.items()]
        os.ftruncate(file, os.pwrite(file, json.dumps(rows).encode(), 0))
        if not entries:
            self._path.unlink()
        _on_byte(file, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0)

    def _give_up(self, error: OSError) -> None:
        if not self._retry_at:
            logger.warning("opbuild: cannot use %s (%s); other builds may take the same cores", self._path, error)
        self._retry_at = time.monotonic() + _LONGEST_SILENCE
        self._close()

    @contextlib.contextmanager
    def claims(self) -> Iterator[dict[int, Claim]]:
        """Yield the other builds' claims by number. The block adds this build's claim, or else this build leaves."""
        file, entries = None, {}
        try:
            if time.monotonic() >= self._retry_at:
                entries = self._read(file := self._lock())
        except OSError as error:
            file = None
            self._give_up(error)
        claims = {number: claim for number, (_, claim) in entries.items()}
        try:
            yield claims
        finally:
            entries |= {self.number: (time.time(), claims[self.number])} if self.number in claims else {}
            try:
                if file is not None:
                    self._write(file, entries)
            except OSError as error:
                self._give_up(error)
            if self.number not in claims:
                self._close()
