"""Lets one nvcc command use several cores: across its architectures, and within ptxas, whose code stays the same.

A long source starts while all cores are busy, and reaches ptxas minutes later, when they may be idle. So ptxas gets an
options file that is a named pipe. When a ptxas opens the pipe, we borrow the idle cores and answer with their number.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from opbuild.base import settings
from opbuild.base.system import programs, tools
from opbuild.cache.deps.inputs import Words
from opbuild.cache.objects.budget import Job
from opbuild.cache.objects.command import Command, CommandResult
from opbuild.cache.objects.scheduler import Scheduler, job_count
from opbuild.cache.objects.workspace import Workspace
from opbuild.errors import logger
from opbuild.toolchain.cuda.toolkit import place_of_nvcc
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait

SPLIT = "--split-compile"
_MOST_SPLIT = 8  # threads for one architecture. A third of ptxas's work is serial, so more would gain little.
_MEMORY_FOR_A_THREAD = 256 << 20  # bytes
_POLL = 0.02  # seconds
_PATH_LENGTH = 200  # the pipe's path is padded, so that an object's size does not depend on the build folder
_LINK_TIME_CODE = re.compile(r"-[df]lto|\blto_|--dlink-time-opt")


@functools.cache
def _has_option(program: str, option: str) -> bool:
    return f"\n{option} " in tools.ask([program, "--help"]).output


def _users_threads(command: Command) -> int | None:
    """Return the threads that the command's own flags ask for, or None. --threads=0 means one for each core."""
    counts = re.findall(r"\0(?:-t|--threads)[\0=]?([0-9]+)(?=\0)", "\0".join((*command.compiler, "")))
    return (int(counts[-1]) or job_count()) if counts else None


def _is_plain_nvcc(command: Command) -> bool:
    """Return whether this is nvcc with no compiler cache in front. Such a cache would miss on flags that vary."""
    program = os.path.realpath(programs.locate(command.compiler[0]) or "")
    return command.is_cuda and not place_of_nvcc(command.compiler) and "ccache" not in os.path.basename(program)


def _may_split(command: Command) -> bool:
    """Return whether opbuild may split a compile. An object notes the threads, so a reproducible build gets none."""
    words = " ".join([*command.compiler, settings.text("PTXAS_FLAGS")])
    is_users_choice = "-split-compile" in words or "-optf" in words or "--options-file" in words
    return _is_plain_nvcc(command) and not (is_users_choice or settings.text("SOURCE_DATE_EPOCH"))


def _may_split_nvcc(workspace: Workspace, command: Command) -> bool:
    is_allowed = workspace.lighter_headers and _may_split(command) and not _users_threads(command)
    return bool(is_allowed) and _has_option(command.compiler[0], SPLIT)


def job_for(workspace: Workspace, command: Command, seconds: float, peak: float) -> Job:
    """Return the job of any compile, with the number of cores that the compile could use from its start."""
    if command.is_cuda and (threads := _users_threads(command)):
        return Job(seconds, peak, min(threads, command.architectures), is_fixed=True)
    most = command.architectures if _is_plain_nvcc(command) else 1
    return Job(seconds, peak, most * (_MOST_SPLIT if _may_split_nvcc(workspace, command) else 1))


def on_cores(command: Command, cores: int) -> Command:
    """Return the command with the flags for this many cores. The cores beyond the architectures split nvcc's work."""
    threads = min(cores, command.architectures)
    if not command.is_cuda or min(_users_threads(command) or 1, command.architectures) == threads == cores:
        return command
    flags = [f"--threads={threads}"] if threads > 1 else []
    flags += [f"{SPLIT}={cores // threads}"] if cores // threads > 1 else []
    return command._replace(compiler=(*options.without(Trait.THREADS, command.compiler), *flags))


def _readers_of(pipe: Path) -> list[Any]:
    """Return each ptxas that was given this pipe, as a process of psutil's."""
    import psutil

    found = []
    with contextlib.suppress(psutil.Error, OSError):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if process.name().startswith("ptxas") and str(pipe) in " ".join(process.cmdline()):
                    found.append(process)
    return found


class _Lender:
    """Answers each ptxas of one compile, and returns the borrowed cores when that ptxas has ended."""

    def __init__(self, pipe: Path, scheduler: Scheduler) -> None:
        self._pipe, self._scheduler, self._has_ended = pipe, scheduler, threading.Event()
        self._loans: list[tuple[list[Any], contextlib.ExitStack]] = []
        self._pipes: list[Path] = []

    def _renew(self) -> None:
        """Put a new pipe at the path, so that no reader gets two answers. A late reader of an old pipe gets none."""
        os.mkfifo(pipe := self._pipe.with_name(os.urandom(8).hex()))
        os.link(pipe, fresh := pipe.with_suffix(".new"))
        fresh.replace(self._pipe)
        self._pipes = [*self._pipes[-1:], pipe]

    def _answer(self, writer: int) -> None:
        import psutil

        self._renew()
        readers, loan = _readers_of(self._pipe), contextlib.ExitStack()
        newest = [reader for reader in readers if not any(reader in known for known, _ in self._loans)]
        self._loans.append((newest, loan))
        with contextlib.suppress(psutil.Error):
            if newest and _has_option(newest[-1].exe(), SPLIT):
                cores = loan.enter_context(self._scheduler.idle_cores(_MOST_SPLIT - 1, _MEMORY_FOR_A_THREAD))
                os.write(writer, f"{SPLIT}={1 + cores}\n".encode() if cores else b"")

    def _serve(self) -> None:
        while not self._has_ended.wait(_POLL):
            for pipe in self._pipes:
                with contextlib.suppress(OSError):  # opening fails unless a reader is waiting
                    writer = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
                    try:
                        if pipe == self._pipes[-1]:
                            self._answer(writer)
                    finally:
                        os.close(writer)
            for readers, loan in self._loans:
                if not any(reader.is_running() for reader in readers):
                    loan.close()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        import psutil  # noqa: F401  # fail here and not in the thread, or ptxas would wait forever

        self._renew()
        (thread := threading.Thread(target=self._serve, name="opbuild-ptxas", daemon=True)).start()
        try:
            yield
        finally:
            self._has_ended.set()
            thread.join()
            for _, loan in self._loans:
                loan.close()


def _erase(option: str, output: Path) -> bool:
    """Blank the option in the object, and return whether the object is of a kind in which the option can be found.

    nvcc stores ptxas's options beside the PTX, and the driver would use them when it compiles that PTX for a new GPU.
    """
    data = output.read_bytes()
    if (text := os.fsencode(option)) in data:
        output.write_bytes(data.replace(text, b" " * len(text)))
    return data.startswith(b"\x7fELF") and b".gnu.lto_" not in data


def run(
    workspace: Workspace, scheduler: Scheduler, command: Command, run_words: Callable[[Words], CommandResult]
) -> CommandResult:
    """Run any compile. If it is nvcc's, lend each ptxas the cores that are idle when that ptxas starts."""
    flags = command.compiler
    cannot_be_erased = options.any_has(Trait.LEAVES_FILES, flags) or _LINK_TIME_CODE.search(" ".join(flags))
    if not _may_split(command) or cannot_be_erased or job_count() == 1:
        return run_words(command.words)
    name = f"ptxas-{os.urandom(8).hex()}"
    pipe = Path(f"{workspace.folder}/scratch/{name}".ljust(_PATH_LENGTH, "-"))
    option = f"--options-file={pipe}"
    try:
        with _Lender(pipe, scheduler).serving():
            result = run_words(command._replace(compiler=(*flags, f"-Xptxas={option}")).words)
        if name not in result.printed and (result.problem or _erase(option, workspace.cwd / command.output)):
            return result._replace(words=command.words)
        reason = result.printed or "the object holds code for the linker to compile"
    except (OSError, RuntimeError, ImportError) as error:  # the folder allows no pipe, or the process limit was hit
        reason = str(error)
    logger.info("ptxas gets no threads for %s: %s", command.source, reason)
    return run_words(command.words)
