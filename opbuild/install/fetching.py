"""Installs what a build needs into a private folder, which lasts as long as the command."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from opbuild import settings
from opbuild.errors import OpBuildError
from opbuild.install import channel, installer
from opbuild.system import children

_SAYS_WHERE_PACKAGES_GO = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "PIP_REQUIRE_HASHES", "PIP_NO_DEPS")


def _install(words: Sequence[str], wanted: Sequence[str]) -> None:
    order = channel.current().order
    left_out = (channel.VARIABLE, *_SAYS_WHERE_PACKAGES_GO)
    variables = {name: value for name, value in settings.environment().items() if name not in left_out}
    command = installer.find().command(["install", "--quiet", *order.index_options, *words])
    answer = children.run(command, variables, cwd=Path(order.cwd), timeout=math.inf)
    if answer.problem:
        found = [line.strip() for line in answer.output.splitlines() if line.strip()][-4:]
        fix = "check that the index has it, or install it yourself"
        raise OpBuildError("cannot fetch what the build requires", ", ".join(wanted), found, fix)


def _missing_for_pip(requirements: Sequence[str], folder: Path) -> list[str]:
    """Ask pip what it would add to this environment. With --target it would take everything again, torch too."""
    report, constraint = folder / "report.json", installer.torch_constraint(folder, any_variant=False)
    _install(["--dry-run", "--report", str(report), *constraint, *requirements], requirements)
    missing = []
    for item in json.loads(report.read_bytes())["install"]:
        name, origin = item["metadata"]["name"], item["download_info"]
        start = f"{origin['vcs_info']['vcs']}+" if "vcs_info" in origin else ""
        end = f"@{origin['vcs_info']['commit_id']}" if start else ""
        url = f"{name} @ {start}{origin['url']}{end}"
        missing.append(url if item["is_direct"] else f"{name}=={item['metadata']['version']}")
    return missing


def _fetch(requirements: Sequence[str], *, may_need_torch: bool) -> str:
    folder = Path(tempfile.mkdtemp(dir=channel.current().folder))
    words = list(requirements)
    if installer.find().uv:
        (folder / "no-torch.txt").write_text('torch; sys_platform == "nowhere"\n')
        words += ["--override", str(folder / "no-torch.txt")]
    else:
        words = ["--no-deps", *_missing_for_pip(requirements, folder)] if may_need_torch else words
        words += ["--no-user", "--no-compile"]
    _install(["--target", str(folder / "packages"), *words], requirements)
    return os.fspath(folder / "packages")


def folder_with(requirements: Sequence[str], *, may_need_torch: bool = False) -> str:
    """Return a folder for sys.path that has these packages, and never a torch."""

    def fetch() -> str | OpBuildError:
        try:
            return _fetch(requirements, may_need_torch=may_need_torch)
        except OpBuildError as error:
            return error

    if isinstance(folder := channel.current().remembered(sorted(requirements), fetch), OpBuildError):
        raise folder
    return folder
