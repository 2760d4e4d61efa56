"""Sets the variables that CMake and Meson read, serves their compiles, and reports the outcome."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Terms
from opbuild.base.system.tools import ask
from opbuild.cache.objects.scheduler import job_count
from opbuild.cache.objects.workspace import CheckoutUse
from opbuild.cache.store import header_room, logs, places, size_limit
from opbuild.errors import OpBuildError
from opbuild.packages import project, requirements
from opbuild.packages.build import PackageBuild
from opbuild.packages.build_systems import output, tool_folder
from opbuild.packages.build_systems.build_folders import BuildFolders
from opbuild.packages.build_systems.detection import Project
from opbuild.packages.build_systems.dispatcher import Dispatcher
from opbuild.packages.channel import Built
from opbuild.packages.check import editables
from opbuild.packages.setup_py import cuda, mending
from opbuild.toolchain import torch_build
from opbuild.toolchain.chosen import Toolchain

_TERMS = Terms(
    enable_intrinsics="set `CXXFLAGS=-march=native` on a CPU that has them",
    flags="the package's flags",
    force_header="set `CXXFLAGS='-include {}' NVCC_APPEND_FLAGS='-include {}'`",
)
_FIRST_CMAKE_FOR_CUDA_20 = (3, 25, 2)  # torch's CMake files ask for C++20 in CUDA sources too


def _name_of(build: PackageBuild) -> str:
    """Return the package's name if pyproject.toml or setup.py spells it out, or else the build's label."""
    declared, script = project.declared_in(build.root).get("project", {}).get("name"), build.root / "setup.py"
    text = script.read_text(errors="replace") if script.exists() else ""
    in_script = re.search(r"\bsetup\(\s*name\s*=\s*['\"]([\w.-]+)['\"]\s*,", text)
    return project.canonical_name(declared or (in_script[1] if in_script else build.label))


def _fetch_cmake_if_too_old(build: PackageBuild, label: str, *, is_editable: bool) -> None:
    """Replace a CMake that cannot build CUDA sources for this torch. CMake 4 is avoided: it refuses old projects."""
    found = re.search(r"version ([0-9]+)\.([0-9]+)\.([0-9]+)", ask(["cmake", "--version"]).output)
    if found and tuple(map(int, found.groups())) < _FIRST_CMAKE_FOR_CUDA_20 and build.request.fetches_requirements:
        build.channel.say(f"{label}: CMake's {found[0]} does not know C++20 for CUDA, which this torch needs")
        requirement = f"cmake>={'.'.join(map(str, _FIRST_CMAKE_FOR_CUDA_20))},<4"
        try:
            requirements.provide_tool(build, requirement, must_last=is_editable)
        except OpBuildError as error:  # the project may not need that standard
            build.channel.say(f"{label}: {error.summary}, so `pip install '{requirement}'` if it fails to configure")


def _checkout_use(build: PackageBuild, *, is_editable: bool) -> CheckoutUse:
    is_a_script_in_place = sys.argv[0].endswith("setup.py") and {"bdist_wheel", "install"}.isdisjoint(sys.argv)
    if is_editable or is_a_script_in_place:
        return CheckoutUse.IN_USE
    return CheckoutUse.TEMPORARY if project.is_temporary(build.root) else CheckoutUse.KEPT


def _export_toolkit(build: PackageBuild, toolchain: Toolchain, tools: Path, *, is_editable: bool) -> None:
    homes = dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), str(tools))
    host = [word for word in toolchain.nvcc_host if not word.startswith("-")][-1]  # skips any ccache
    settings.export(**homes, CUDACXX=str(tools / "bin/nvcc"), CUDAHOSTCXX=host, NVCC_CCBIN=host)
    settings.extend("PATH", [tools / "bin"], first=True)
    settings.extend("CMAKE_PREFIX_PATH", [tools], first=True)
    settings.extend("CMAKE_LIBRARY_PATH", [tools / "lib64/stubs"])
    # CMake writes no -L for a folder in LIBRARY_PATH, so a later rebuild would miss the toolkit's own folders.
    own = toolchain.toolkit.library_dirs if toolchain.toolkit else ()
    others = (folder for folder in settings.search_folders("LIBRARY_PATH") if folder not in own)
    settings.export(LIBRARY_PATH=os.pathsep.join([*others, str(tools / "lib64"), str(tools / "lib64/stubs")]))
    if named := build.request.cuda_archs:
        kinds = (f"{arch.number}{'' if arch.ptx else '-real'}" for arch in named)
        settings.export(CUDAARCHS=";".join(kinds), FORCE_CUDA=settings.text("FORCE_CUDA") or "1")
    if named or not settings.wants_every_cuda_arch():
        settings.export(TORCH_CUDA_ARCH_LIST=(listed := ";".join(map(str, toolchain.archs))))
        if is_editable:  # scikit-build-core puts this into CMake's cache, for when CMake runs again without us
            settings.export(CMAKE_ARGS=f"-DTORCH_CUDA_ARCH_LIST={listed} {settings.text('CMAKE_ARGS')}".strip())


def _export_launcher(tools: Path) -> None:
    settings.extend("CMAKE_PREFIX_PATH", [torch_build.probe().folder / "share/cmake"], first=True)
    settings.export(CMAKE_BUILD_PARALLEL_LEVEL=settings.text("CMAKE_BUILD_PARALLEL_LEVEL") or str(job_count()))
    for name in (f"CMAKE_{language}_COMPILER_LAUNCHER" for language in ("C", "CXX", "CUDA")):
        settings.export(**{name: ";".join(filter(None, (str(tools / "launch"), settings.text(name))))})


def _failure(build: PackageBuild, label: str, dispatcher: Dispatcher, printed: str) -> OpBuildError | None:
    """Return why CMake, Meson or a command of theirs has failed, or None if the failure is not theirs."""
    if build.channel.has_sent_a_failure:
        return None
    if dispatcher.errors:
        return dispatcher.errors[0]
    failures = [each for work in dispatcher.work for each in work.failures]
    of_compilers = [output.without_colour(each.printed) for each in failures]
    of_tool = output.configure_errors(printed)
    if output.has_stopped_building(printed) or (of_compilers and not of_tool):
        text = of_compilers[0] if of_compilers else output.since_the_last_command(printed)
        problem = diagnose.from_output(
            text, build.root, otherwise=diagnose.ending(failures[0].status) if failures else ""
        )
        problem = mending.explained(problem, failures[0].words, build.root) if failures else problem
        found, action = diagnose.findings(text, problem, lambda path: path.startswith(f"{build.root}/")), "build"
    elif not of_tool:
        return None
    elif isinstance(build.cuda, OpBuildError) and re.search("(?i)cuda|nvcc", " ".join(map(str, of_tool))):
        return build.cuda
    else:
        problem, found, action = of_tool[0], of_tool, "configure"
    log = logs.keep(places.writable(), label, printed + "".join(text for text in of_compilers if text not in printed))
    return problem.error(f"cannot {action} {label}", found=found, log=log, terms=_TERMS)


def _report_work(build: PackageBuild, hook: str, dispatcher: Dispatcher, folders: BuildFolders) -> None:
    """Tell the build what was done. That may have been in the metadata hook, which is another process."""
    if were_reused := [each for work in dispatcher.work for each in work.were_reused]:
        build.channel.built(Built(_name_of(build), were_reused.count(False), were_reused.count(True)))
    features = set[str]().union(*(work.cpu_features for work in dispatcher.work))
    libraries = editables.libraries_in(folders.used) if hook.endswith("editable") else {}
    if hook.startswith("build_") != bool(dispatcher.work or folders.used):
        key = ["built with the metadata", str(build.root), hook.rpartition("_")[2]]
        features, libraries = build.channel.remembered(key, lambda: (features, libraries))
    build.cpu_features |= features
    build.libraries_in_place |= libraries


@contextlib.contextmanager
def around(build: PackageBuild, hook: str, found: Project) -> Iterator[None]:
    """Serve the builds of this project within the block."""
    settings.refuse_misspelt_names()
    is_editable = hook.endswith("editable")
    label, cache, limit, toolchain = _name_of(build), places.writable(), settings.cache_max_size(), None
    if torch_build.probe().cuda and (found.finds_torch_by_cmake or found.mentions_cuda or build.has_cuda_sources):
        toolchain = cuda.choose(build, must_last=is_editable)
        if not toolchain and build.request.cuda_archs and build.has_cuda_sources:
            cuda.require(build)  # raises, as the project might otherwise leave out its CUDA ops
    if toolchain and build.has_cuda_sources and found.finds_torch_by_cmake and torch_build.probe().cxx_standard >= 20:
        _fetch_cmake_if_too_old(build, label, is_editable=is_editable)
    try:
        tools = tool_folder.provide(cache, toolchain)
    except OSError as error:
        raise diagnose.from_os_error(error, cache.root).error(f"cannot build {label}") from None
    dispatcher = Dispatcher(build, label, tools, toolchain, _checkout_use(build, is_editable=is_editable))
    folders, printed, has_failed = BuildFolders(build, label, tools), output.Output(), False
    if toolchain:
        _export_toolkit(build, toolchain, tools, is_editable=is_editable)
    _export_launcher(tools)
    header_room.free_space(cache, limit)
    try:
        with printed.copying(), dispatcher.serving(), folders.watching():
            yield
    except (Exception, SystemExit) as error:
        has_failed = not isinstance(error, SystemExit) or bool(error.code)
        raise
    finally:
        size_limit.enforce(cache, limit)
        _report_work(build, hook, dispatcher, folders)
        folders.finish(printed.text)
        has_stopped = output.has_stopped_building(printed.text) or output.has_stopped_configuring(printed.text)
        if (has_failed or has_stopped) and (failure := _failure(build, label, dispatcher, printed.text)):
            build.channel.fail(failure)
        if not dispatcher.work and not dispatcher.errors and folders.has_new_objects():
            build.channel.say(f"{label} sets a compiler launcher of its own, so its compiles get no mends and no cache")
