"""Runs each hook of a build backend for an installer: provides torch, and stamps and checks the wheel."""

from __future__ import annotations

import ast
import contextlib
import filecmp
import importlib.util
import json
import os
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opbuild.base.diagnostics import diagnose
from opbuild.base.system import garbage
from opbuild.errors import OpBuildError, shorten
from opbuild.packages import requirements
from opbuild.packages.build import PackageBuild, of_this_process
from opbuild.packages.build_systems import takeover
from opbuild.packages.channel import OwnChannel
from opbuild.packages.check import scanning
from opbuild.packages.integrations.site.sitecustomize import CHANNEL

_MAKE_A_WHEEL = ("build_wheel", "build_editable")


def _stamp_and_check(build: PackageBuild, wheel: Path, *, is_editable: bool) -> None:
    has_ops_in_place = is_editable and bool(build.libraries_in_place or scanning.checkout_has_ops(build.root))
    if not (has_ops_in_place or "torch" in sys.modules or scanning.may_have_ops(wheel)):
        return
    sys.path += [entry for entry in build.attached if entry not in sys.path]  # setuptools resets it after a setup.py
    if not importlib.util.find_spec("torch"):  # it has ops, but for a torch that the user has yet to install
        return
    sys.path[:] = [entry for entry in sys.path if not build.root.is_relative_to(os.path.abspath(entry))]
    from opbuild.packages.check import additions, checker, stamp

    if not any(filecmp.cmp(wheel, each, shallow=False) for each in build.downloaded_wheels):
        stamp.add_to(wheel, build, is_editable=has_ops_in_place)
    if build.wants_a_guard and not is_editable:  # a checkout's libraries may be built again without a new wheel
        additions.add_guard(wheel)
    for verdict in checker.of_wheels([wheel], [wheel], build.request) if build.request.destination else ():
        if build.request.index_options:  # pip's gate takes the verdict over
            build.channel.checked(verdict.package.name, verdict)
        # Other wheels of the command may supply what this wheel lacks, so all are checked together later.
        if any(build.request.is_only_package or fault.is_beyond_other_packages for fault in verdict.faults):
            raise verdict.refusal(was_built=True)
        if isinstance(build.channel, OwnChannel):
            said = f"{verdict.package} was built for {verdict.package.stamp or 'its torch'}"
            build.channel.say(
                f"{said}; opbuild does not see this installer finish, so run `opbuild doctor --installed`"
            )


def _finish(build: PackageBuild, hook: str, folder: str, name: str) -> None:
    try:
        _stamp_and_check(build, Path(folder, name), is_editable=hook == "build_editable")
    except OSError as error:
        raise diagnose.from_os_error(error, build.channel.folder).error("cannot check the new wheel") from None
    build.channel.made_wheel(scanning.name_in(name), is_provisional=build.is_provisional)


def _explain(build: PackageBuild, failure: BaseException) -> OpBuildError:
    """Describe a failure of the script or of its backend, in which no compiler had a part."""
    text = failure.code if isinstance(failure, SystemExit) else f"{type(failure).__name__}: {failure}"
    lines = [line.strip() for line in str(text).splitlines() if line.strip()] if not isinstance(text, int) else []
    suspicion = build.channel.last_suspicion  # there is no toolkit, or a module could not be fetched
    if suspicion and re.search(r"(?i)cuda_home|nvcc|toolkit|NoneType|ModuleNotFound", str(text)):
        return suspicion
    frames = traceback.extract_tb(failure.__traceback__)
    own = [each for each in frames if each.filename in ("<string>", "setup.py", str(build.root / "setup.py"))]
    found = [*map(shorten, lines[:6])] or [f"its build exits with status {text}"]
    is_raised_by_script = bool(own) and own[-1] is frames[-1]
    found += [f"at line {own[-1].lineno} of its setup.py"] if is_raised_by_script else []
    fix = "correct that in the package, or use another release; the installer's output above has the rest"
    if isinstance(failure, ModuleNotFoundError) and failure.name == "torch":
        fix = "name torch among your own requirements, or install it first"
    elif guarded := re.search(r"opbuild: (\S+) was built for another torch", str(text)):  # see guard.py
        found = found[:3]
        fix = f"run `uv cache clean {guarded[1]}` and `opbuild doctor --installed --fix`, and then this command again"
    elif build.gpu_answers == {False} and (is_raised_by_script or re.search(r"CUDA|NVIDIA|GPU", str(text))):
        fix = "its setup.py has looked for a GPU and seen none; name yours, as in `--cuda-arch 9.0`, and it sees one"
    return OpBuildError(f"cannot build {build.label}", found=found, fix=fix)


@contextlib.contextmanager
def _reported(build: PackageBuild) -> Iterator[None]:
    """End the build with the block, and have its failure shown when the command ends."""
    try:
        with build.stack:
            yield
    except OpBuildError as error:
        build.channel.fail(error)
        sys.exit(f"opbuild: {error.summary}")
    except (Exception, SystemExit) as failure:
        if not build.channel.has_sent_a_failure and getattr(failure, "code", 1) not in (0, None):
            build.channel.fail(_explain(build, failure))
        raise


def for_pip(script: str, hook: str, control_folder: str) -> None:
    """Run the script by which pip or poetry calls one hook. Its arguments and its result lie in `control_folder`."""
    from opbuild.packages.integrations import installers

    sys.argv, parent = [script, hook, control_folder], None if os.environ.get(CHANNEL) else installers.parent()
    if parent and not parent.poetry:  # another installer's build is only hooked when it imports torch
        runpy.run_path(script, run_name="__main__")
        return
    garbage.collect_rarely()
    arguments = json.loads(Path(control_folder, "input.json").read_bytes())["kwargs"]
    with _reported(build := of_this_process()):
        if parent:
            from opbuild.packages import isolated

            isolated.prepare_for_poetry(build, parent)
        elif build.request.fetches_requirements:
            requirements.provide_all(build, hook, arguments.get("config_settings"))
        with takeover.around(build, hook):
            runpy.run_path(script, run_name="__main__")
        name = json.loads(Path(control_folder, "output.json").read_bytes())["return_val"]
        if name and hook in _MAKE_A_WHEEL:
            _finish(build, hook, arguments["wheel_directory"], name)


def _first_path_in(code: ast.AST) -> str:
    """Return the first literal within this code, which uv writes as a string or as bytes."""
    literals: list[Any] = [node.value for node in ast.walk(code) if isinstance(node, ast.Constant)]
    return os.fsdecode(next(each for each in literals if each != "os"))


def for_uv(script: str) -> None:
    """Run the code by which uv calls one hook. That code ends by writing the result to a file named after the hook."""
    from opbuild.packages import isolated
    from opbuild.packages.integrations import installers

    garbage.collect_rarely()
    calls = {ast.unparse(node.func): node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Call)}
    result = Path(_first_path_in(calls["open"].args[0]))
    hook, names = result.stem, dict[str, Any](__name__="__main__")
    sys.argv = ["-c"]
    with _reported(build := of_this_process()):
        is_isolated = result.parent == Path(sys.prefix)  # uv keeps its files in a venv only if it has made that venv
        venv = result.parent if is_isolated else None
        isolated.prepare_for_uv(build, installers.parent(), venv, makes_a_wheel=hook in _MAKE_A_WHEEL)
        if venv and hook == "build_editable" and any(name in script for name in requirements.MAY_REBUILD_ON_IMPORT):
            isolated.run_in_a_lasting_venv(build, script)
        with takeover.around(build, hook):
            sys.path.insert(0, "")  # as `python -c` would
            exec(compile(script, "<uv>", "exec"), names)
        if hook in _MAKE_A_WHEEL:
            _finish(build, hook, _first_path_in(calls[f"backend.{hook}"].args[0]), os.fsdecode(result.read_bytes()))


def for_a_script(*words: str) -> None:
    """Run `python setup.py WORDS` for `opbuild run`, so that a CMake which the script starts is served."""
    sys.argv = list(words)
    with _reported(build := of_this_process()):
        if importlib.util.find_spec("torch"):
            build.settle_gpus()
        with takeover.around(build, "build_wheel"):
            sys.path.insert(0, os.getcwd())
            runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
