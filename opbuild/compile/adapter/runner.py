"""The parent's side of cpp_extension: starts the worker, asks it for torch's flags, and has it run a build's commands.

cpp_extension gives every source the same flags, and pastes paths into ninja's file and a shell line. So it never sees
the op's own. It gets an empty file for each unit, and as its compiler a script that runs that unit's command.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from opbuild import children
from opbuild.compile import images
from opbuild.compile.adapter import worker
from opbuild.compile.commands import IMAGES_SOURCE, BaseFlags, Commands, Unit, job_count
from opbuild.compile.plan import Plan
from opbuild.compile.progress import Activity, Progress
from opbuild.errors import OpBuildError, logger
from opbuild.probe import scratch, tools
from opbuild.problems import Problem

# These get the linker's two outputs. It lists the files that it read on the first, and an old gold on the second.
_LINKED, _LINKER_ERRORS = "linked.txt", "linker-errors.txt"

_FELL_BACK = ".fell-back"  # the ending of a file that says that a quicker command has failed
_STEP = "bin/opbuild-step"
_LINK_NAME = "opbuild-link"  # no op can have this name, so cpp_extension never takes it for a later version of one
_STEP_LINE = re.compile(rf"(?P<count>\[[0-9]+/[0-9]+\] )?{_STEP} .* -o (?P<output>\S+) *")
_FILE_DONE = re.compile(rf"^(?:\[[0-9]+/[0-9]+\] |{re.escape(images.DONE)})".encode(), re.MULTILINE)
_NOISE = re.compile(r"FAILED: |ninja: |Using envvar MAX_JOBS|Emitting ninja|Building extension|Loading extension")

_Result = TypeVar("_Result")


class Outcome(NamedTuple):
    """What came of running a build's commands."""

    has_succeeded: bool
    finished: frozenset[str]  # the outputs of the commands that succeeded
    printed: str  # by the tools and by ninja
    transcript: str  # each command as it ran, and what it printed
    linker_output: str
    fell_back: frozenset[str]  # the outputs whose quicker command failed
    crash: Problem | None  # why the worker ended, if it did


def _find_ninja() -> str:
    """The package's own program first: it is not on PATH when a venv has not been activated."""
    with contextlib.suppress(ImportError):
        import ninja

        if program := tools.locate(os.path.join(ninja.BIN_DIR, "ninja")):
            return program
    if program := tools.locate("ninja"):
        return program
    raise OpBuildError("cannot build", "ninja", "none in this Python or on PATH", "pip install --force-reinstall ninja")


def _environment(folder: Path) -> dict[str, str]:
    inherited = tools.environment()
    inherited.pop("CUDA_INC_PATH", None)  # cpp_extension would add it to the plan's toolkit
    return inherited | {
        "PATH": os.pathsep.join([f"{folder}/bin", *os.get_exec_path()]),
        "CXX": _STEP,
        "CUDA_HOME": "cuda",  # or it searches for one
        "MAX_JOBS": str(job_count()),
        "NINJA_STATUS": "[%f/%t] ",
        # A compiler cache that skips the preprocessor misses a header that has come to hide another.
        "CCACHE_NODIRECT": "1",
        "CCACHE_NODEPEND": "1",
        "SCCACHE_DIRECT": "false",
        "CCACHE_BASEDIR": "",  # or it rewrites the paths in the compiler's list
        "CUDA_VISIBLE_DEVICES": "",
        "CUDA_CACHE_DISABLE": "1",  # NVRTC's own, in the home folder
        "OPENBLAS_NUM_THREADS": "1",  # numpy's pool would count against the limit on processes
        "TORCH_DONT_CHECK_COMPILER_ABI": "1",
        "TORCH_NO_COMPILER_WRAPPER": "1",  # CXX="ccache g++" asks for one
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }


def _step_for(unit: Unit, quicker: Unit | None) -> str:
    """What a quicker command prints is shown only if it succeeds. A user's mistake gets the ordinary error."""
    ordinary = f"exec {shlex.join(unit.command)}"
    if not quicker:
        return ordinary
    attempt = f"printed=$({shlex.join(quicker.command)} 2>&1) && {{ printf '%s\\n' \"$printed\"; exit 0; }}"
    return f"{attempt}\n  : >{unit.output}{_FELL_BACK}; {ordinary}"


def _step_script(commands: Commands, reused: Collection[str]) -> str:
    """The compiler that cpp_extension calls. It tells from the name after -o which command is meant."""
    steps = {unit.output: _step_for(unit, commands.quicker.get(unit.output)) for unit in commands.units}
    cases = [f"{output}) {'exit 0' if output in reused else step};;" for output, step in steps.items()]
    lines = [
        "#!/bin/sh",
        'while [ $# -gt 1 ] && [ "$1" != -o ]; do shift; done',
        "case $2 in",
        *cases,
        f"{_LINK_NAME}*.so) {shlex.join(commands.link)} >{_LINKED} 2>{_LINKER_ERRORS}",
        "  status=$?",
        f"""  while IFS= read -r line || [ -n "$line" ]; do printf '%s\\n' "$line"; done <{_LINKER_ERRORS}""",
        "  exit $status;;",
        "esac",
        "exit 1",
    ]
    return "".join(f"{line}\n" for line in lines)


def _transcript(commands: Commands, printed: str, reused: Collection[str], fell_back: Collection[str]) -> str:
    """What ninja printed, with each call of the script replaced by the command that it ran."""
    command_for = {unit.output: unit.command for unit in commands.units}
    command_for |= {output: unit.command for output, unit in commands.quicker.items() if output not in fell_back}
    lines = commands.shell_lines()
    for line in printed.splitlines():
        step = _STEP_LINE.fullmatch(line)
        if not step:
            if line.strip() and not _NOISE.match(line):
                lines.append(commands.real_paths(line))
        elif step["count"]:  # ninja repeats one that fails, without the count
            remark = "  # reused from an earlier build" if step["output"] in reused else ""
            lines.append(shlex.join(command_for.get(step["output"], commands.link)) + remark)
    return "".join(f"{line}\n" for line in lines)


class Worker:
    """A worker process and its private folder. It serves one plan."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self._watcher: children.Watcher = lambda _: None
        (folder / "bin").mkdir()
        tools.write_program(folder / "bin" / "ninja", tools.script_for([_find_ninja()]))
        self._start(all_of_torch=False)

    def _start(self, *, all_of_torch: bool) -> None:
        self._child = self._stack.enter_context(children.Python(_environment(self.folder), own_folder=self.folder))
        self._child.watch(lambda output: self._watcher(output))
        self._preparation: Callable[[], None] | None = self._child.begin(worker.prepare, all_of_torch=all_of_torch)

    def _call(self, call: Callable[[children.Python], _Result]) -> _Result:
        """Make a call in the worker. If the outline does not suffice, a fresh one with all of torch takes over."""
        try:
            preparation, self._preparation = self._preparation, None
            if preparation:
                preparation()
            return call(self._child)
        except worker.NeedsAllOfTorch as reason:
            logger.info("this cpp_extension needs all of torch: %s", reason.summary)
        self._stack.close()
        self._start(all_of_torch=True)
        return self._call(call)

    def commands_for(self, plan: Plan) -> Commands:
        definition, base = plan.definition, BaseFlags()
        if definition.is_built_with_torch:
            with_cuda = bool(plan.toolkit)
            cxx, nvcc, link = self._call(lambda child: child.call(worker.torchs_flags, plan.op, with_cuda=with_cuda))
            if definition.torch_headers:
                base = base._replace(cxx=cxx, nvcc=nvcc)
            if definition.torch_libraries:
                base = base._replace(link=link)
        return Commands(plan, base)

    def lay_out(self, commands: Commands) -> None:
        """Make the links and the files that the commands need, as far as they are not there yet."""
        for name, target in commands.links.items():
            if not (self.folder / name).is_symlink():
                (self.folder / name).symlink_to(target)
        for name, text in commands.files.items():
            if not (self.folder / name).exists():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                tools.write_program(self.folder / name, text)

    def _fill_folder(self, commands: Commands, reused: Collection[str]) -> list[str]:
        """Returns the names of the empty files that stand for the units."""
        self.lay_out(commands)
        tools.write_program(self.folder / _STEP, _step_script(commands, reused))
        stand_ins = [f"{unit.name}.cpp" for unit in commands.units]
        for name in stand_ins:
            (self.folder / name).touch()
        return stand_ins

    @contextlib.contextmanager
    def _showing_progress(self, progress: Progress, activity: Activity) -> Iterator[None]:
        done = 0

        def watcher(output: bytes) -> None:
            nonlocal done
            activity.watch(self._child.pid)
            if files := len(_FILE_DONE.findall(output)):
                done += files
                activity.note_a_sign()
            progress.update(done)

        self._watcher = watcher
        try:
            yield
        finally:
            self._watcher = lambda _: None
            activity.watch(None)
            progress.clear()

    def run(self, plan: Plan, commands: Commands, reused: Collection[str], activity: Activity) -> Outcome:
        """Run all the commands but those whose outputs are `reused`, which must be in the folder already."""
        stand_ins = self._fill_folder(commands, reused)
        nvrtc_job = images.job_for(plan, IMAGES_SOURCE, workers=job_count())
        progress = Progress(plan.op, len(commands.units) + (len(plan.archs) if nvrtc_job else 0))

        def build(child: children.Python) -> bool:
            if nvrtc_job and not child.call(images.build, nvrtc_job):
                return False
            return child.call(worker.run_compilers, _LINK_NAME, stand_ins)

        crash = None
        try:
            with self._showing_progress(progress, activity):
                has_succeeded = self._call(build)
        except children.ChildFailed as failure:
            has_succeeded, crash = False, failure.problem
        ninja_log = self.folder / ".ninja_log"
        finished = frozenset(ninja_log.read_text().split() if ninja_log.exists() else ())
        printed = self._child.output
        linked = [self.folder / name for name in (_LINKED, _LINKER_ERRORS)] if has_succeeded else []
        linker_output = "\n".join(os.fsdecode(path.read_bytes()) for path in linked)
        fell_back = frozenset(output for output in commands.quicker if (self.folder / f"{output}{_FELL_BACK}").exists())
        transcript = _transcript(commands, printed, reused, fell_back)
        return Outcome(has_succeeded, finished, printed, transcript, linker_output, fell_back, crash)


@contextlib.contextmanager
def started(op: str, *last_resorts: Path) -> Iterator[Worker]:
    """Start a worker. That needs no plan, so its imports can overlap with the probes."""
    try:
        with scratch.private_folder(*last_resorts) as folder, contextlib.ExitStack() as stack:
            yield Worker(folder, stack)
    except children.ChildFailed as failure:
        raise failure.problem.about("the build process").error(f"cannot build {op}") from None


def commands_for(plan: Plan) -> Commands:
    """The commands that a build of this plan would run."""
    if not plan.definition.is_built_with_torch:
        return Commands(plan, BaseFlags())
    with started(plan.op) as asked:
        return asked.commands_for(plan)
