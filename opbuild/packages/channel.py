"""Connects `opbuild pip` and `opbuild uv` with the builds, whose output the installer hides, through a shared folder.

Any other build has a private channel, and prints its messages itself. The two ends may run different Pythons.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import os
import pickle
import shutil
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from opbuild.base import settings
from opbuild.base.system import digest, scratch
from opbuild.base.targets.gpu import CudaArch
from opbuild.errors import OpBuildError, announce
from opbuild.packages import hooking
from opbuild.packages.integrations.site.sitecustomize import CHANNEL

_POLL_INTERVAL = 0.05  # seconds between polls for messages from the builds

_Value = TypeVar("_Value")


class Destination(NamedTuple):
    """Describes where the wheels will be installed, and how the user's Python starts."""

    prefix: Path
    packages: Path  # the folder of modules, which lies in `prefix`
    search_path: Sequence[str]
    variables: Mapping[str, str]
    keeps_old_folders: bool  # as --target does without --upgrade

    @classmethod
    def of_this_python(cls) -> Destination:
        variables = hooking.without_run(settings.environment())
        return cls(Path(sys.prefix), Path(sysconfig.get_path("platlib")), sys.path, variables, keeps_old_folders=False)


class InstallRequest(NamedTuple):
    """Holds the options of the command that each build needs."""

    cwd: str = "."
    cuda_archs: tuple[CudaArch, ...] = ()  # from --cuda-arch
    fetches_requirements: bool = True  # False under --no-build-isolation
    has_constraints: bool = False  # pip has constraint files, which may apply to build requirements
    destination: Destination | None = None  # None if wheels are not to be checked
    is_only_package: bool = False  # pip installs nothing else, so no other wheel can change the verdict
    index_options: bytes = b""  # pip's options that say where packages come from, pickled, as they hold pip's classes
    typed_archs: Sequence[str] = ()  # --cuda-arch, while torch is not known. The build then sets `cuda_archs`.
    no_check: bool = False
    source_urls: Mapping[str, str] = {}  # where pip has fetched each source, by the folder that holds it


class Built(NamedTuple):
    """Summarises the work of one BuildExtension."""

    package: str
    compiled: int
    reused: int


class Report:
    """Collects what the builds have sent. Each note is printed once, as it arrives."""

    def __init__(self, *, prints_notes: bool = True) -> None:
        self._prints_notes = prints_notes
        self.built: dict[str, Built] = {}
        self.verdicts: dict[str, Any] = {}  # by the packages' names
        self.wheels: dict[str, bool] = {}  # whether each new wheel is provisional, by the package's name
        self.replaced: dict[str, str] = {}  # each checkout library that a build overwrote, and its backup
        self.warnings: dict[str, None] = {}  # printed when the command ends
        self.failures: dict[str, OpBuildError] = {}  # by their summaries
        self.suspicions: dict[str, OpBuildError] = {}  # shown only if a build fails and names no cause
        self._said: set[str] = set()

    def take(self, kind: str, key: str, value: Any) -> None:
        if kind != "note":
            getattr(self, kind).setdefault(key, value)
        elif self._prints_notes and key not in self._said:
            self._said.add(key)
            if sys.stderr.isatty():
                sys.stderr.write("\r\x1b[K")  # pip's spinner may be on this line
            announce(key)

    def restore_checkouts(self) -> None:
        """Put back the libraries that editable builds have overwritten."""
        while self.replaced:
            library, backup = self.replaced.popitem()
            shutil.move(backup, library)

    def errors(self, *, has_failed: bool) -> list[OpBuildError]:
        return list((self.failures or (self.suspicions if has_failed else {})).values())


class Channel:
    """Lets a build send events, and lets the command read them."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._events, self._read = folder, folder / "events", 0
        self.has_sent_a_failure = False
        self.last_suspicion: OpBuildError | None = None

    @property
    def request(self) -> InstallRequest:
        request: InstallRequest = pickle.loads((self.folder / "request").read_bytes())
        return request

    @request.setter
    def request(self, request: InstallRequest) -> None:
        (self.folder / "request").write_bytes(pickle.dumps(request))

    def _send(self, kind: str, key: str, value: object = None) -> None:
        with open(self._events, "ab", buffering=0) as events:
            events.write(pickle.dumps((kind, key, value)))

    def relay_to(self, report: Report) -> None:
        """Pass to the report each complete event that was written since the last call."""
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), open(self._events, "rb") as events:
            events.seek(self._read)
            while True:
                report.take(*pickle.load(events))
                self._read = events.tell()

    def keep_relaying(self, stack: contextlib.ExitStack) -> Callable[[], Report]:
        """Print the builds' notes until `stack` closes. Return a function that gives the report, up to date."""
        report, relaying, is_over = Report(), threading.Lock(), threading.Event()

        def up_to_date() -> Report:
            with relaying:
                self.relay_to(report)
            return report

        def poll() -> None:
            while not is_over.wait(_POLL_INTERVAL):
                up_to_date()

        stack.callback(is_over.set)
        threading.Thread(target=poll, daemon=True).start()
        return up_to_date

    def say(self, text: str) -> None:
        self._send("note", text)

    def warn_at_the_end(self, text: str) -> None:
        self._send("warnings", text)

    def built(self, what: Built) -> None:
        self._send("built", what.package, what)

    def made_wheel(self, name: str, *, is_provisional: bool) -> None:
        self._send("wheels", name, is_provisional)

    def checked(self, name: str, verdict: object) -> None:
        self._send("verdicts", name, verdict)

    def keep_until_installed(self, library: str) -> None:
        """Keep a copy of a library that an editable build is about to overwrite. The checkout may be in use."""
        self._send("replaced", library, shutil.copy2(library, f"{self.folder}/{os.urandom(8).hex()}"))

    def fail(self, error: OpBuildError) -> None:
        """Have the error shown when the command ends, even if the setup script catches the exception."""
        self.has_sent_a_failure = True
        self._send("failures", error.summary, OpBuildError(*error.args))

    def suspect(self, error: OpBuildError) -> None:
        """Have the error shown if the command fails, and no build names a cause."""
        self.last_suspicion = error
        self._send("suspicions", error.summary, OpBuildError(*error.args))

    def remembered(self, key: object, find: Callable[[], _Value]) -> _Value:
        """Return the result of `find`, which runs only once per command. pip runs each setup.py several times."""
        path = self.folder / f"known-{digest.for_value(key)[:16]}"
        with open(path.with_suffix(".lock"), "w") as lock:  # several packages build at once
            with contextlib.suppress(OSError):  # without locks, the work is only repeated
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                (new := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(find()))
                new.rename(path)
        value: _Value = pickle.loads(path.read_bytes())
        return value


class OwnChannel(Channel):
    """The channel of a build that no command of opbuild's listens to."""

    def __init__(self) -> None:
        super().__init__(scratch.lasting_name())
        self.folder.mkdir()
        options = hooking.Options().within_run()
        self.request = InstallRequest(typed_archs=options.cuda_arch, no_check=options.no_check)
        self.shown_in = ""  # the file that gets the messages, if this process's standard error is hidden
        self._report = Report()
        atexit.register(self._finish)

    @contextlib.contextmanager
    def _shown(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(contextlib.redirect_stderr(stack.enter_context(open(self.shown_in, "a"))))
            yield

    def _send(self, kind: str, key: str, value: object = None) -> None:
        with self._shown():
            self._report.take(kind, key, value)

    def _finish(self) -> None:
        with self._shown():
            for text in self._report.warnings:
                announce(text)
            for name, compiled, reused in self._report.built.values():
                announce(f"{name}: {reused} of {compiled + reused} objects came from the cache")
        # An installer shows the output of a failed build, so the errors go there.
        for error in self._report.errors(has_failed=hasattr(sys, "last_value") or self.has_sent_a_failure):
            announce(str(error).removeprefix("opbuild: "))
        if not self._report.wheels:
            self._report.restore_checkouts()


def of_this_process() -> Channel:
    """Return the channel to the command that has started this process, or else a channel to standard error."""
    folder = settings.path(CHANNEL)
    return Channel(folder) if folder and folder.is_dir() else OwnChannel()
