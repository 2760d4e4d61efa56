"""The parent's side of a build: starts the worker, hands it the job, follows its output and explains a failure."""

from __future__ import annotations

import contextlib
import json
import os
import re
import selectors
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opbuild.compile import commands, images, worker, workspace
from opbuild.compile.objects import Objects
from opbuild.compile.plan import Plan
from opbuild.compile.progress import Activity, Progress
from opbuild.ops.dependencies import Dependency
from opbuild.probe import diagnose, scratch, tools
from opbuild.problems import Kind, Problem
from opbuild.store import notes
from opbuild.store.layout import Store

_FILE_DONE = re.compile(rf"\[[0-9]+/[0-9]+\] |{re.escape(images.DONE)}")


class Compiled(NamedTuple):
    """What a build left. The library lasts as long as the worker."""

    library: Path
    files_read: tuple[Dependency, ...] | None  # for a user's op
    log: str  # the commands, as they could be pasted, and all that the compilers printed


class Worker:
    """A started worker process with its private folder. It builds one plan."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path, store: Store, activity: Activity) -> None:
        self._process, self._folder, self._store, self._activity = process, folder, store, activity

    def compile(self, plan: Plan) -> Compiled:
        layout = workspace.Workspace(self._folder, plan)
        objects = Objects(layout, self._store) if plan.definition.links_torch else None
        files = len(layout.job["arguments"]["sources"]) + (len(plan.archs) if plan.nvrtc else 0)
        _send(self._process, json.dumps(layout.job))
        printed, result = self._follow(Progress(plan.op, files))
        built, known = json.loads(result) if result else (False, None)
        library = self._folder / f"{plan.op}.so"
        if objects:
            objects.keep_new()  # after a failure too, so that mending one file recompiles no other
        ending = "" if result else f"the build process {diagnose.ending(self._process.wait())}"
        transcript = commands.transcript(layout, printed, objects.reused if objects else ())
        log = f"# {plan.op} for {plan.label} with {plan.tools}\n{transcript}{ending}"
        if built and library.is_file():
            return Compiled(library, objects.files_read() if objects else None, log)
        problem = diagnose.of_output(layout.real_paths(printed), self._folder.parent, otherwise=ending)
        if known and problem.kind in (Kind.UNEXPLAINED, Kind.SHARED_LIBRARY, Kind.SYMBOL):
            problem = Problem(Kind[known[0]], *known[1:])
        kept = notes.keep_log(log, plan.op, self._store.home / "logs")
        raise plan.true_cause(problem).error(f"cannot build {plan.op} for {plan.label}", log=kept)

    def _follow(self, progress: Progress) -> tuple[str, str]:
        """What the build printed, and its result. That is empty if the worker died."""
        lines, done = list[str](), 0
        self._activity.watch(self._process.pid)
        try:
            for line in _lines_or_ticks(self._process):
                if line is not None:
                    if line.startswith(worker.RESULT):
                        return "\n".join(lines), line.removeprefix(worker.RESULT)
                    lines.append(line)
                    if _FILE_DONE.match(line):
                        done += 1
                        self._activity.note_a_sign()
                progress.update(done)
            return "\n".join(lines), ""
        finally:
            self._activity.watch(None)
            progress.clear()


def _send(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # it has died, and its output will say why
        data = f"{line}\n".encode()
        while data:
            data = data[process.stdin.write(data) :]


def _lines_or_ticks(process: subprocess.Popen[bytes]) -> Iterator[str | None]:
    """Each line of output, and None for each second without one."""
    assert process.stdout
    unfinished = bytearray()
    with selectors.PollSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while True:
            if not selector.select(timeout=1):
                if process.poll() is not None:
                    break  # it was killed, and its compilers hold the pipe open
                yield None
            elif block := process.stdout.read(1 << 16):
                unfinished += block
                if b"\n" in block:
                    *lines, unfinished = unfinished.split(b"\n")
                    yield from (line.decode(errors="replace") for line in lines)
            else:
                break
    yield unfinished.decode(errors="replace")


@contextlib.contextmanager
def started(store: Store, activity: Activity) -> Iterator[Worker]:
    """Start a worker before there is a plan, so that its imports overlap with the probes."""
    with (
        scratch.private_folder(store.home / "staging") as folder,
        # The output goes to a pipe, which a full disk cannot cut short. In a session of its own, the worker can
        # stop its compilers however this process ends.
        subprocess.Popen(
            tools.python_command(worker.__name__),
            bufsize=0,
            cwd=folder,
            env=workspace.environment(folder),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process,
    ):
        try:
            yield Worker(process, folder, store, activity)
        finally:
            # Closing the pipe would not do: a child that this process forked meanwhile holds it open too.
            _send(process, "")
            if process.poll() not in (None, 0):
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGTERM)  # it was killed, and cannot stop its compilers
