"""Answers the launchers of one run of ninja, and gathers what came of their commands as data."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import socket
import threading
import traceback
from collections.abc import Iterator, Sequence

from opbuild.base.diagnostics import diagnose
from opbuild.base.system import children
from opbuild.cache.objects import launcher, progress
from opbuild.cache.objects.command import Result, Workspace
from opbuild.cache.objects.core import Core
from opbuild.cache.objects.scheduler import Cancelled
from opbuild.errors import OpBuildError

LINKERS_LIST = "scratch/linked.txt"  # gets the standard output of a command that is no compile
_LONGEST_FLAGS = 32 << 10  # bytes; ninja gives its shell the whole line as one argument, and Linux allows 128 KiB


def launcher_command() -> list[str]:
    return [children.python_program(), "-S", launcher.__file__]


class Server:
    """Its process, and ninja, must have the workspace's folder as their working directory."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._core = workspace, Core(workspace)
        self.results: dict[str, Result] = {}  # by output, in the order in which they ended
        self.errors: list[OpBuildError] = []
        self._abbreviations: dict[str, Sequence[str]] = {}

    def for_ninja(self, flags: Sequence[str]) -> list[str]:
        """Return the flags as text for ninja's file. One word stands for any that its shell line could not hold."""
        text = shlex.join(flags)
        if len(os.fsencode(text)) > _LONGEST_FLAGS or re.search(r"[\n\r]", text):
            self._abbreviations[text := f"--opbuild-flags-{len(self._abbreviations)}"] = flags
        return [text.replace("$", "$$")] if flags else []

    def _has_made(self, words: list[str]) -> bool:
        try:
            if command := self._workspace.parse(words):
                result = self.results[command.output] = self._core.make(command)
                progress.note_one_done(was_reused=result.was_reused)
            else:
                result = self.results[words[words.index("-o") + 1]] = self._core.run(words, LINKERS_LIST)
            return not result.problem
        except OpBuildError as error:
            self.errors.append(error)
        except OSError as error:
            problem = diagnose.from_os_error(error, self._workspace.folder.parent)
            self.errors.append(problem.error(f"cannot build {self._workspace.label}"))
        except Cancelled:
            pass
        except Exception:
            traceback.print_exc()  # the build's log then has it, and its failure names it
        return False

    def _answer_launchers(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the listener has been shut
            while True:
                with listener.accept()[0] as connection, connection.makefile("rb") as request:
                    sent = os.fsdecode(request.read()).split("\0")
                    if self._has_made([word for each in sent for word in self._abbreviations.get(each, [each])]):
                        connection.sendall(launcher.SUCCESS)
                    else:
                        self._core.scheduler.cancel()

    @contextlib.contextmanager
    def serving(self, jobs: int) -> Iterator[None]:
        """Answer this many launchers at once."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(launcher.SOCKET)
            listener.listen(jobs)
            try:
                for _ in range(jobs):
                    threading.Thread(target=self._answer_launchers, args=(listener,), daemon=True).start()
                yield
            finally:
                listener.shutdown(socket.SHUT_RDWR)
                os.unlink(launcher.SOCKET)
