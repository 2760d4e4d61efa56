"""Runs each hook of a build backend under `opbuild pip`: provides its requirements, and stamps and checks its wheel."""

from __future__ import annotations

import filecmp
import json
import os
import runpy
import sys
from pathlib import Path

from opbuild.base.diagnostics import diagnose
from opbuild.errors import OpBuildError
from opbuild.packages import requirements
from opbuild.packages.build import PackageBuild, of_this_process
from opbuild.packages.build_systems import takeover
from opbuild.packages.check import scanning


def _stamp_and_check(build: PackageBuild, wheel: Path, *, is_editable: bool) -> None:
    has_ops_in_place = is_editable and bool(build.libraries_in_place or scanning.checkout_has_ops(build.root))
    if not (has_ops_in_place or "torch" in sys.modules or scanning.may_have_ops(wheel)):
        return
    sys.path[:] = [entry for entry in sys.path if not build.root.is_relative_to(os.path.abspath(entry))]
    from opbuild.packages.check import checker, stamp

    if not any(filecmp.cmp(wheel, each, shallow=False) for each in build.downloaded_wheels):
        stamp.add_to(wheel, build, is_editable=has_ops_in_place)
    for verdict in checker.of_wheels([wheel], [wheel], build.request) if build.request.destination else ():
        build.channel.checked(verdict.package.name, verdict)
        # Other wheels of the command may supply what this wheel lacks, so the gate checks all wheels together.
        if any(build.request.is_only_package or fault.is_beyond_other_packages for fault in verdict.faults):
            raise verdict.refusal(was_built=True)


def _run_pips_script(build: PackageBuild, script: str, hook: str, control_folder: str) -> None:
    """Run pip's script for one hook. It reads its arguments from `control_folder`, and writes its result there."""
    arguments = json.loads(Path(control_folder, "input.json").read_bytes())["kwargs"]
    if build.request.fetches_requirements:
        requirements.provide_all(build, hook, arguments.get("config_settings"))
    with takeover.around(build, hook):
        runpy.run_path(script, run_name="__main__")
    name = json.loads(Path(control_folder, "output.json").read_bytes())["return_val"]
    if name and hook in ("build_wheel", "build_editable"):
        try:
            _stamp_and_check(build, Path(arguments["wheel_directory"], name), is_editable=hook == "build_editable")
        except OSError as error:
            raise diagnose.from_os_error(error, build.channel.folder).error("cannot check the new wheel") from None


def main() -> None:
    """Run a backend's hook in place of pip's script. sitecustomize calls this, with that script's command line."""
    del sys.argv[0]
    build = of_this_process()
    try:
        with build.stack:
            _run_pips_script(build, *sys.argv)
    except OpBuildError as error:
        build.channel.fail(error)
        sys.exit(f"opbuild: {error.summary}")
