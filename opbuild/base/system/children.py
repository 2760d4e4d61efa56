"""Starts every child process and reads its answer: `run` runs a tool, and `Python` calls a function of opbuild's.

`run` and `Python` must work in any program that loads an op, so they cannot use `subprocess`:

- If another thread forks, the new process may hold our pipes open for hours. So they never rely on EOF.
- eventlet and gevent replace parts of `os` and `select`. So they call `posix` directly, and poll.
- A program may ignore SIGCHLD or reap all children. So a child reports its own result, on a dedicated pipe.
- In an embedded Python, `sys.executable` is the embedding program or nothing. So the Python of `sys.prefix` is used.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import math
import os
import pickle
import posix
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system import child_main, host
from opbuild.base.system.child_main import ANSWERS, LENGTH_BYTES
from opbuild.errors import OpBuildError

TIMEOUT = 120  # seconds; a tool's first start from a network file system is slow

_LATE_OUTPUT = 1  # seconds that a wrapper's background job, such as tee, has to print after the wrapper has ended
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.01
# Signals that a child gets back at their defaults. Python ignores SIGPIPE and SIGXFSZ. If ninja inherited an ignored
# SIGCHLD, it would see every compiler succeed.
_USUAL_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD, signal.SIGTERM)
_TERMINAL_SIGNALS = (signal.SIGTTIN, signal.SIGTTOU)  # blocked, or a tool that prompts would be suspended forever
# This script's arguments are the working directory, the text for the tool's stdin, and the tool's command.
_TOOL_SHELL = f"""
[ -z "$1" ] || cd "$1" || exit
input=$2
shift 2
if [ -n "$input" ]; then printf %s "$input" | "$@" {ANSWERS}>&-; else "$@" </dev/null {ANSWERS}>&-; fi
echo $? >&{ANSWERS}
"""

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
Watcher = Callable[[bytes], None]  # called many times a second with a child's new output, which may be empty


class Answer(NamedTuple):
    """The output of a tool, and the problem if the tool failed."""

    output: str
    problem: Problem | None = None


class ChildFailed(Exception):
    """A child process that could not be started, crashed, or gave no answer in time."""

    def __init__(self, problem: Problem, output: str = "") -> None:
        super().__init__(problem.text)
        self.problem, self.output = problem, output


def _pipe(ours: contextlib.ExitStack, theirs: contextlib.ExitStack, our_mode: str) -> tuple[io.FileIO, int]:
    """Make a pipe, and return our non-blocking end and the child's end. `ours` and `theirs` close those two ends."""
    reader, writer = posix.pipe()
    our_end, their_end = (reader, writer) if our_mode == "r" else (writer, reader)
    file = ours.enter_context(io.FileIO(our_end, our_mode))
    posix.set_blocking(our_end, False)
    try:
        # In a daemon without standard streams, this end may be numbered 0 to 3, which the child's dup2 calls overwrite.
        moved = fcntl.fcntl(their_end, fcntl.F_DUPFD_CLOEXEC, ANSWERS + 1)
    finally:
        posix.close(their_end)
    theirs.callback(posix.close, moved)
    return file, moved


def _inheritable_descriptors() -> Iterator[int]:
    """Yield the descriptors that native code left inheritable. A compiler cache's server would hold them forever."""
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if descriptor > ANSWERS and os.get_inheritable(descriptor):
                    yield descriptor


class _Process:
    """A child in a process group of its own, with pipes for its input, its output and its answers."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], place: object) -> None:
        """Start the command. `place` is the child's working folder, and is used only in messages."""
        self.place = place
        self.unsent, self.output, self.answers = bytearray(), bytearray(), bytearray()
        self.watcher: Watcher = lambda _: None
        self._ending = ""  # describes how the child ended; empty while the child runs
        self._is_output_closed = False
        try:
            self._spawn(command, variables)
        except OSError as error:
            raise ChildFailed(diagnose.from_os_error(error, place).about("cannot be run")) from None

    @host.forks_postponed()
    def _spawn(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            # Keep the child's end of its stdin open here too, so that a write to a dead child cannot raise SIGPIPE.
            self._input_pipe, their_input = _pipe(ours, ours, "w")
            self._output_pipe, their_output = _pipe(ours, theirs, "r")
            self._answer_pipe, their_answers = _pipe(ours, theirs, "r")
            numbers = {0: their_input, 1: their_output, 2: their_output, ANSWERS: their_answers}
            actions: list[Any] = [(os.POSIX_SPAWN_DUP2, end, number) for number, end in numbers.items()]
            actions += [(os.POSIX_SPAWN_CLOSE, descriptor) for descriptor in _inheritable_descriptors()]
            options: dict[str, Any] = {"setpgroup": 0, "setsigdef": _USUAL_SIGNALS, "setsigmask": _TERMINAL_SIGNALS}
            named = {name: value for name, value in variables.items() if name}  # posix_spawn refuses an empty name
            self.pid = posix.posix_spawn(command[0], list(command), named, file_actions=actions, **options)
            self._pipes = ours.pop_all()

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")

    def has_ended(self) -> bool:
        if not self._ending:
            try:
                pid, status = posix.waitpid(self.pid, os.WNOHANG)
                self._ending = diagnose.ending(os.waitstatus_to_exitcode(status)) if pid else ""
            except ChildProcessError:  # the program that loads the op has already reaped the child
                self._ending = "ended"
        return bool(self._ending)

    def _exchange(self) -> bool:
        """Send pending input and read new output without blocking. Return whether the child sent anything."""
        if self.unsent:
            del self.unsent[: self._input_pipe.write(self.unsent) or 0]
        answered = self._answer_pipe.read() or b""
        printed = self._output_pipe.read()
        self._is_output_closed = printed == b""  # None means that there is nothing yet
        self.answers += answered
        self.output += printed or b""
        self.watcher(printed or b"")
        return bool(answered or printed)

    def wait_until(self, condition: Callable[[], bool], timeout: float) -> bool:
        """Wait for the condition, and return False if `timeout` seconds pass first."""
        started = time.monotonic()
        while True:
            is_talking = self._exchange()
            if condition():
                return True
            waited = time.monotonic() - started
            if waited > timeout:
                return False
            if not is_talking:
                host.sleep(min(_SHORTEST_PAUSE + waited / 100, _LONGEST_PAUSE))

    def read_the_rest(self) -> None:
        self.unsent.clear()
        self.wait_until(lambda: self._is_output_closed, _LATE_OUTPUT)

    def no_answer(self, timeout: float) -> ChildFailed:
        if not self._ending:
            return ChildFailed(Problem(Kind.NO_ANSWER, f"gave no answer in {timeout:g} s"), self.text)
        return ChildFailed(diagnose.from_output(self.text, self.place, otherwise=self._ending), self.text)

    def close(self) -> None:
        self._pipes.close()

    def stop(self) -> None:
        """End the child and its descendants. Give ninja time to end its launchers, which have their own groups."""
        self.watcher = lambda _: None
        with self._pipes:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGTERM)
                if not self.has_ended():
                    os.kill(self.pid, signal.SIGKILL)
            self.read_the_rest()
            if not self._is_output_closed:
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
            self.wait_until(self.has_ended, _LATE_OUTPUT)


def run(
    command: Sequence[str],
    variables: Mapping[str, str],
    *,
    stdin: str = "",
    cwd: Path | None = None,
    timeout: float = TIMEOUT,
) -> Answer:
    """Run a tool to its end."""
    shell_command = ["/bin/sh", "-c", _TOOL_SHELL, "sh", str(cwd or ""), stdin, *command]
    try:
        shell = _Process(shell_command, variables, place=cwd or variables.get("TMPDIR", "/tmp"))
    except ChildFailed as failure:
        return Answer("", failure.problem)
    try:
        if shell.wait_until(shell.has_ended, timeout):
            shell.read_the_rest()
        if not shell.answers:
            return Answer(shell.text, shell.no_answer(timeout).problem)
    finally:
        if shell.answers:
            shell.close()  # leave running any server that the tool started, such as sccache's
        else:
            shell.stop()
    status = int(shell.answers)
    problem = diagnose.from_output(shell.text, shell.place, otherwise=diagnose.ending(status)) if status else None
    return Answer(shell.text, problem)


class Measured(NamedTuple):
    """The output, the exit status and the peak memory of a tool."""

    output: str
    status: int
    peak: int  # bytes of memory that the tool's largest process used


def run_measured(command: Sequence[str], cwd: Path, stdout_to: str = "") -> Measured:
    """Run a tool in this process's group, so that killing the group ends the tool. Only for opbuild's processes."""
    import subprocess

    shell = ["/bin/sh", "-c", '[ -z "$1" ] || exec >"$1"; shift; exec "$@"', "sh", stdout_to, *command]
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(shell, cwd=cwd, **pipes) as process:
        output = b"".join(process.stdout or ())  # type: ignore[arg-type]
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    return Measured(os.fsdecode(output), process.returncode, usage.ru_maxrss << 10)


def run_in_foreground(command: Sequence[str], variables: Mapping[str, str], cwd: str | None = None) -> int:
    """Run a user's command with this process's streams, and return its status as a shell would. Only for the CLI."""
    import subprocess
    import threading

    with subprocess.Popen(command, env=variables, cwd=cwd, close_fds=False) as process:
        # The command decides what a signal means, and this process reports afterwards.
        handlers = {
            number: signal.signal(number, lambda number, _: process.send_signal(number))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if signal.getsignal(number) is not signal.SIG_IGN and threading.current_thread() is threading.main_thread()
        }
        try:
            status = process.wait()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return status if status >= 0 else 128 - status


def fork_and_wait() -> int | None:
    """Return None in a new fork of this process. In this process, wait for the fork and return its exit status."""
    sys.stdout.flush()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if (pid := os.fork()) else None


def in_a_fork(function: Callable[[], str]) -> tuple[str, int]:
    """Call `function` in a fork, and return its text and the exit status. Use this only in opbuild's own processes."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, os.fsencode(function()))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as answer:
        return os.fsdecode(answer.read()), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def python_program() -> str:
    """Return a program that runs the same Python as this process does."""
    name = f"python{sys.version_info.major}.{sys.version_info.minor}{sys.abiflags}"
    candidates = [os.path.join(prefix, "bin", name) for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    if re.fullmatch(r"python[0-9.]*[a-z]{0,2}", os.path.basename(sys.executable or "")):
        candidates.insert(1, sys.executable)
    for candidate in candidates:
        if os.access(candidate, os.X_OK):
            return candidate
    found = f"sys.executable is {sys.executable!r}, and there is no {candidates[0]}"
    raise ChildFailed(Problem(Kind.NO_PYTHON, found, name))


def _python_command(*, with_site: bool, own_folder: Path | None) -> list[str]:
    """Return the command for a child Python with this process's options and `sys.path`."""
    options = {
        "-I": sys.flags.isolated,
        "-E": sys.flags.ignore_environment,
        "-s": sys.flags.no_user_site,
        "-S": sys.flags.no_site or not with_site,
        "-B": sys.dont_write_bytecode,
    }
    folders = []
    # Add opbuild's parent folder: an editable install is not on sys.path, and without `site` its finder is missing.
    for entry in [*sys.path, str(Path(__file__).parents[3])]:
        with contextlib.suppress(FileNotFoundError):  # raised for a relative entry if the working directory is gone
            folders.append(os.path.abspath(entry))
    main = child_main.__name__
    serve = f"{main}.serve({os.getpid()}, {str(own_folder or '')!a})"
    code = f"import sys; sys.path[:] = {folders!a}; import {main}; {serve}"
    return [python_program(), *(option for option, is_set in options.items() if is_set), "-c", code]


class Python:
    """A child Python that calls functions for this process. It ends with the `with` block, or with this process.

    Functions, arguments and results travel as pickles. An OpBuildError in the child is raised here. Any other
    failure, and a failure to start, raises ChildFailed.
    """

    def __init__(
        self,
        variables: Mapping[str, str],
        *,
        timeout: float = math.inf,
        with_site: bool = True,
        own_folder: Path | None = None,
    ) -> None:
        """Start the child.

        Without `site` the child starts sooner. The child works in `own_folder`, and removes that folder if this process
        is killed.
        """
        command = _python_command(with_site=with_site, own_folder=own_folder)
        self._process = _Process(command, variables, place=own_folder or variables.get("TMPDIR", "/tmp"))
        self._timeout, self.pid = timeout, self._process.pid

    def __enter__(self) -> Python:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.stop()

    @property
    def output(self) -> str:
        """Return all that the child has printed so far."""
        return self._process.text

    def watch(self, watcher: Watcher) -> None:
        self._process.watcher = watcher

    def begin(
        self, function: Callable[_Arguments, _Result], *arguments: _Arguments.args, **named: _Arguments.kwargs
    ) -> Callable[[], _Result]:
        """Start a call, and return a function that waits for its result. Results must be taken in order."""
        self._process.unsent += pickle.dumps((function, arguments, named))
        self._process.wait_until(lambda: True, 0)
        return self._next_result

    def call(
        self, function: Callable[_Arguments, _Result], *arguments: _Arguments.args, **named: _Arguments.kwargs
    ) -> _Result:
        return self.begin(function, *arguments, **named)()

    def _next_result(self) -> Any:
        process = self._process

        def end_of_answer() -> int:
            return LENGTH_BYTES + int.from_bytes(process.answers[:LENGTH_BYTES], "little")

        def has_answered() -> bool:
            return len(process.answers) >= end_of_answer()

        process.wait_until(lambda: has_answered() or process.has_ended(), self._timeout)
        if process.has_ended():
            process.read_the_rest()
        if not has_answered():
            raise process.no_answer(self._timeout)
        result = pickle.loads(process.answers[LENGTH_BYTES : end_of_answer()])
        del process.answers[: end_of_answer()]
        if isinstance(result, OpBuildError):
            raise result
        return result
