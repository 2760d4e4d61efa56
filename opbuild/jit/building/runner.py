"""Starts the worker process for cpp_extension, asks it for torch's flags, and runs a build's commands there."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Problem
from opbuild.base.system import children, scratch, tools
from opbuild.cache.deps.recorder import Dependencies
from opbuild.cache.objects import server, service
from opbuild.cache.objects.command import Command, CommandResult
from opbuild.cache.objects.progress import Activity, Progress
from opbuild.cache.objects.scheduler import job_count
from opbuild.cache.objects.workspace import Workspace
from opbuild.errors import Unsupported, logger
from opbuild.jit.building import images, worker
from opbuild.jit.building.commands import BaseFlags, Commands
from opbuild.jit.building.plan import Plan

_CXX, _NVCC = "bin/launch-c++", "bin/launch-nvcc"
_SAFE_FOR_NINJA = r"[\w./+@%, =-]+"  # cpp_extension pastes a source's path into ninja's file, and escapes only spaces
_AHEAD = 16  # commands that ninja starts beyond those that can run. The scheduler chooses the longest among them.
_MADE_BY_ANY_BUILD = {"build.ninja", ".ninja_log", ".ninja_deps", images.SOURCE}

_Result = TypeVar("_Result")


class Outcome(NamedTuple):
    """The result of running all of a build's commands."""

    problem: Problem | None  # why there is no library
    dependencies: dict[str, Dependencies]  # each compile's dependencies, by its output
    transcript: str  # each command, followed by its output
    linker_output: str
    new_files: set[str]  # the extra files that the tools wrote into the build folder


def _environment(folder: Path) -> dict[str, str]:
    inherited = tools.environment()
    inherited.pop("CUDA_INC_PATH", None)  # the plan's include folders already have this path
    return inherited | {
        "PATH": os.pathsep.join([f"{folder}/bin", *os.get_exec_path()]),
        "CXX": _CXX,
        "PYTORCH_NVCC": _NVCC,
        "CUDA_HOME": "cuda",  # a dummy value, which stops cpp_extension from searching for a toolkit
        "CUDA_VISIBLE_DEVICES": "",
        "CUDA_CACHE_DISABLE": "1",  # stops NVRTC from writing a cache into the home folder
        "OPENBLAS_NUM_THREADS": "1",  # numpy's threads would count against the limit on processes
        "TORCH_DONT_CHECK_COMPILER_ABI": "1",
        "TORCH_NO_COMPILER_WRAPPER": "1",  # torch must not add ccache; users can set CXX="ccache g++"
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    }


def _transcript(commands: Commands, results: Mapping[str, CommandResult]) -> str:
    lines = commands.shell_lines({name: text for result in results.values() for name, text in result.files.items()})
    for result in results.values():
        lines.append(result.line)
        lines += filter(str.strip, result.printed.splitlines())
    return "".join(f"{line}\n" for line in lines)


class Worker:
    """A worker process and its private folder, for one plan."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self.folder, self._stack = folder, stack
        (folder / "bin").mkdir()
        (folder / "scratch").mkdir()
        tools.write_program(folder / "bin" / "ninja", tools.script_for([tools.ninja()]))
        self._start(all_of_torch=False)

    def _start(self, *, all_of_torch: bool) -> None:
        self._child = self._stack.enter_context(children.Python(_environment(self.folder), own_folder=self.folder))
        self._preparation: Callable[[], None] | None = self._child.begin(worker.prepare, all_of_torch=all_of_torch)

    def _call(self, call: Callable[[children.Python], _Result]) -> _Result:
        """Make a call in the worker. If the stub of torch is not enough, retry in a new worker with all of torch."""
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
        if not plan.spec.uses_torch:
            return Commands(plan, BaseFlags())
        with_cuda = bool(plan.toolchain.toolkit)
        flags = self._call(lambda child: child.call(worker.torchs_flags, plan.op, with_cuda=with_cuda))
        return Commands(plan, BaseFlags(*flags))

    def _name_for_ninja(self, unit: Command) -> str:
        if re.fullmatch(_SAFE_FOR_NINJA, unit.input):
            return unit.input
        (self.folder / (name := f"{unit.name}.cpp")).symlink_to(unit.input)
        return name

    def _lay_out(self, plan: Plan, commands: Commands) -> worker.NinjaJob:
        """Write the launcher scripts, the symlinks and the generated files. Return the job for ninja."""
        for name, target in commands.links.items():
            (self.folder / name).symlink_to(target)
        launcher, compilers = server.launcher_command(self.folder), {_CXX: plan.toolchain.cxx, _NVCC: commands.nvcc}
        scripts = {name: tools.script_for([*launcher, *compiler]) for name, compiler in compilers.items()}
        for name, text in (commands.files | scripts).items():
            tools.write_program(self.folder / name, text)
        flags = {
            "cflags": commands.cxx_flags,
            "cuda_cflags": commands.nvcc_flags,
            "cuda_dlink_post_cflags": commands.device_link_flags,
            "ldflags": commands.link_flags,
        }
        sources = list(map(self._name_for_ninja, commands.units))
        jobs = min(job_count(plan.toolchain.cxx) + _AHEAD, len(sources))
        return worker.NinjaJob(sources, commands.library, flags, jobs, plan.nvrtc_inputs)

    def run(
        self, plan: Plan, commands: Commands, workspace: Workspace, activity: Activity, meanwhile: Callable[[], object]
    ) -> Outcome:
        job, crash = self._lay_out(plan, commands), ""
        ours = {*os.listdir(self.folder), *_MADE_BY_ANY_BUILD, *(unit.depfile for unit in commands.units)}
        shown = Progress(plan.op, len(job.sources) + len(plan.toolchain.archs if job.nvrtc else ()))
        ninja = functools.partial(worker.run_ninja, job)
        try:
            results = self._call(
                lambda child: service.run(child, workspace, ninja, shown, activity, meanwhile=meanwhile)
            )
        except children.ChildFailed as failure:
            results, crash = {}, f"the build process: {failure.problem}"
        transcript = _transcript(commands, results) + self._child.output + crash
        problem = next((result.problem for result in results.values() if result.problem), None)
        if problem or commands.library not in results or not (self.folder / commands.library).is_file():
            otherwise = crash or "the link made no library"
            problem = problem or diagnose.from_output(self._child.output, self.folder.parent, otherwise=otherwise)
            return Outcome(problem, {}, transcript, "", set())
        listed = os.fsdecode((self.folder / server.LINKERS_LIST).read_bytes())
        linker_output = listed + results[commands.library].printed  # old versions of gold print the list on stderr
        dependencies = {output: result.dependencies for output, result in results.items() if result.dependencies}
        of_sources = commands.units[: len(plan.sources)]  # the source that holds NVRTC's images reads no file
        if any(unit.output not in dependencies for unit in of_sources):
            needed = "flags with which a compiler lists what it reads"
            fix = "take out those that start with -M or -Wp,-M"
            raise Unsupported(f"cannot tell what {plan.op} was built from", needed, fix=fix)
        ours.update(results, *(result.files for result in results.values()))
        new_files = {path.name for path in self.folder.iterdir() if path.name not in ours and path.is_file()}
        return Outcome(None, dependencies, transcript, linker_output, new_files)


@contextlib.contextmanager
def started(op: str, *last_resorts: Path) -> Iterator[Worker]:
    """Start a worker. No plan is needed yet, so the worker can import while the probes run."""
    try:
        with scratch.private_folder(*last_resorts) as folder, contextlib.ExitStack() as stack:
            yield Worker(folder, stack)
    except children.ChildFailed as failure:
        raise failure.problem.about("the build process").error(f"cannot build {op}") from None


def commands_for(plan: Plan) -> Commands:
    """Return the commands that a build of this plan would run."""
    if not plan.spec.uses_torch:
        return Commands(plan, BaseFlags())
    with started(plan.op) as asked:
        return asked.commands_for(plan)
