"""Answers the launchers of one build. The server runs in a child process, in the workspace's private folder."""

from __future__ import annotations

import contextlib
import marshal
import os
import re
import shlex
import socket
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.system import children
from opbuild.cache.deps.inputs import Words
from opbuild.cache.objects import launcher, progress
from opbuild.cache.objects.command import Command, CommandResult, take_apart
from opbuild.cache.objects.core import Core
from opbuild.cache.objects.scheduler import Cancelled, Scheduler, job_count
from opbuild.cache.objects.workspace import Workspace
from opbuild.errors import OpBuildError, SourcesChanged, Unsupported, logger
from opbuild.toolchain import identity
from opbuild.toolchain.flags import flag_words

LINKERS_LIST = "scratch/linked.txt"  # the linker's list of its input files, when an op is built for a load
_LONGEST_FLAGS = 32 << 10  # bytes; ninja gives its shell the whole line as one argument, and Linux allows 128 KiB

# A launcher gets a status with the output, or a `referral`, or None to make it run the command itself.
Answer = tuple[int, bytes] | list[object] | None


def launcher_command(folder: Path) -> list[str]:
    """Return the words to put before a command, to send the command to the server of this private folder."""
    return [children.python_program(), "-S", launcher.__file__, str(folder)]


def referral(folder: Path, words: Words, variables: Mapping[str, str]) -> Answer:
    """Return the answer that sends a launcher on to the server of this folder, with other words and variables."""
    encoded = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
    return [os.fsencode(folder), list(map(os.fsencode, words)), encoded]


def answer_launchers(listener: socket.socket, answer: Callable[[str, Words, Mapping[str, str]], Answer]) -> None:
    """Call `answer` with each launcher's working directory, words and variables, until the listener is shut."""
    with contextlib.suppress(OSError):
        while True:
            connection, _ = listener.accept()
            # This thread must survive a launcher that is killed in the middle of a request.
            with contextlib.suppress(OSError, EOFError), connection, connection.makefile("rb") as request:
                cwd, words, variables = marshal.loads(request.read())
                decoded = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
                try:
                    reply = answer(os.fsdecode(cwd), tuple(map(os.fsdecode, words)), decoded)
                except Exception:
                    traceback.print_exc()  # this puts the traceback into the build's log
                    reply = 1, os.fsencode(traceback.format_exc())
                connection.sendall(marshal.dumps(reply))


class Server:
    """The server of one build. It has a Core for each working directory, and all Cores share one scheduler."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.scheduler = Scheduler(job_count(workspace.toolchain.cxx), keeps_going=workspace.keeps_going)
        self.results: dict[str, CommandResult] = {}  # by output, in the order in which the commands ended
        self.made: list[tuple[Command, bool]] = []  # each command that gave an object, and whether that was reused
        self.cancelled: set[str] = set()  # the outputs of the commands that were skipped after a failure
        self.errors: list[OpBuildError] = []
        self._cores = {os.path.realpath(workspace.cwd): Core(workspace, self.scheduler)}
        self._abbreviations: dict[str, Sequence[str]] = {}
        self._expected = {command.output for command in workspace.commands}

    def for_ninja(self, flags: Sequence[str]) -> list[str]:
        """Return the flags as text for build.ninja, or a placeholder word if they would not fit on one shell line."""
        text = shlex.join(flags)
        if len(os.fsencode(text)) > _LONGEST_FLAGS or re.search(r"[\n\r]", text):
            self._abbreviations[text := f"--opbuild-flags-{len(self._abbreviations)}"] = flags
        return [text.replace("$", "$$")] if flags else []

    def _can_stand_in(self, command: Command, variables: Mapping[str, str]) -> bool:
        """Return whether the command is one of the workspace's, or its launcher has the server's compiler variables."""
        theirs = identity.read_by_compilers(variables, search_paths=True)
        ours = identity.read_by_compilers(settings.environment(), search_paths=True)
        return command.output in self._expected or theirs == ours

    def _run(self, cwd: str, words: Words, variables: Mapping[str, str]) -> CommandResult | None:
        """Run a command, or return None to make the launcher run the command itself."""
        if cwd not in self._cores:
            self._cores.setdefault(cwd, Core(replace(self.workspace, runs_in=Path(cwd), commands=()), self.scheduler))
        core = self._cores[cwd]
        workspace, is_private = core.workspace, not core.workspace.runs_in
        written = take_apart(words if is_private else _with_response_files(words, workspace), workspace.cwd)
        if not (written and (command := workspace.command_for(written)) and self._can_stand_in(command, variables)):
            if is_private:  # this is an op's link; run it here, to capture the list of files that it reads
                return self.results.setdefault(words[words.index("-o") + 1], core.run(words, LINKERS_LIST))
            return None
        try:
            result = self.results[command.output] = core.make(command)
        except Cancelled:
            self.cancelled.add(command.output)
            raise
        except SourcesChanged:
            if is_private or command.output in self._expected:
                raise
            return None  # another step of the build system may write where this compile looks, so nothing is stored
        except Unsupported as refusal:
            if is_private:
                raise
            message = "opbuild: %s: %s is not cached, which needs %s"
            logger.warning(message, workspace.label, written.input, refusal.needed)
            return None
        self.made += [] if result.problem else [(command, result.was_reused)]
        progress.note_one_done(was_reused=result.was_reused)
        if written.depfile and result.dependencies and not is_private:  # nobody reads a private folder's depfiles
            written.depfile.write(workspace.cwd, command, result.dependencies.listed)
        return result

    def _answer(self, cwd: str, words: Words, variables: Mapping[str, str]) -> Answer:
        """Return the status and the output for a launcher. An error in opbuild is reported as a failed command."""
        words = tuple(word for each in words for word in self._abbreviations.get(each, [each]))
        try:
            with self.scheduler.request():
                if not (result := self._run(cwd, words, variables)):
                    return None
                if result.problem:
                    self.scheduler.cancel_requests()
                return result.status if result.status >= 0 else 128 - result.status, os.fsencode(result.printed)
        except Cancelled:
            return 1, b"opbuild: not compiled, as another command has failed\n"
        except OpBuildError as error:
            self.errors.append(error)
        except OSError as error:
            problem = diagnose.from_os_error(error, self.workspace.folder.parent)
            self.errors.append(problem.error(f"cannot build {self.workspace.label}"))
        return 1, os.fsencode(f"{self.errors[-1]}\n")

    @contextlib.contextmanager
    def serving(self, launchers: int) -> Iterator[None]:
        """Answer up to `launchers` launchers at once during the block. Afterwards, raise opbuild's first error."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(launcher.SOCKET)
            listener.listen(socket.SOMAXCONN)
            try:
                for _ in range(launchers):
                    threading.Thread(target=answer_launchers, args=(listener, self._answer), daemon=True).start()
                yield
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                os.unlink(launcher.SOCKET)
        if self.errors:
            raise self.errors[0]


def _with_response_files(words: Words, workspace: Workspace) -> Words:
    """Expand the response files. If that fails, return only the program, so the launcher runs the command itself."""
    with contextlib.suppress(OpBuildError):
        return tuple(map(str, flag_words.with_response_files(workspace.label, words, workspace.cwd)))
    return words[:1]
