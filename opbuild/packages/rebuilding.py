"""Builds an installed package again, from where it came and for the GPUs that it had.

An installer does not record which index a package came from, and another index may have a stranger's package of the
same name. So a package is fetched only from a place that its own metadata, its stamp or pip's cache names.
"""

from __future__ import annotations

import functools
import json
import os
import shlex
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opbuild.base import settings
from opbuild.base.system import children, scratch
from opbuild.base.targets.gpu import CudaArch
from opbuild.packages import hooking
from opbuild.packages.check import machine_code, stamp
from opbuild.packages.check.package import Package
from opbuild.packages.check.scanning import name_in
from opbuild.packages.check.verdict import Verdict
from opbuild.toolchain import torch_build

_AGAIN = ("pip", "install", "--force-reinstall", "--no-deps")


@functools.cache
def _wheels_in_pips_cache() -> list[Path]:
    answer = children.run([sys.executable, "-m", "pip", "cache", "dir"], settings.environment())
    return [] if answer.problem else list(Path(answer.output.splitlines()[-1]).glob("wheels/**/*.whl"))


def _url_in_pips_cache(package: Package) -> str:
    """Return the source of the wheel in pip's cache that holds exactly this package's libraries, or ""."""
    libraries = [path for path in package.op_libraries if path.is_relative_to(package.folder.parent)]
    for wheel in (each for each in _wheels_in_pips_cache() if libraries and name_in(each.name) == package.name):
        try:
            with zipfile.ZipFile(wheel) as archive:
                if all(
                    archive.read(str(each.relative_to(package.folder.parent))) == each.read_bytes()
                    for each in libraries
                ):
                    origin = json.loads(wheel.with_name("origin.json").read_bytes())
                    return str(origin["url"]) if "archive_info" in origin else ""
        except (OSError, KeyError, ValueError, zipfile.BadZipFile):
            continue
    return ""


def _opbuild(*words: str, variables: Mapping[str, str] = {}, cwd: str | None = None) -> int:
    """Run a command of opbuild's, with all its output on standard error."""
    command = ["/bin/sh", "-c", 'exec "$@" >&2', "sh", *hooking.call_in(sys.executable, "cli.main", "run", *words)]
    merged = hooking.environment() | dict(variables)
    return children.run_in_foreground(
        command, {name: value for name, value in merged.items() if value or name not in variables}, cwd
    )


class Rebuild:
    """The way to mend one package. `named` are GPUs that it must serve, besides the visible ones and those it had."""

    def __init__(self, verdict: Verdict, named: Sequence[CudaArch] = ()) -> None:
        self._package = package = verdict.package
        self._origin: Mapping[str, Any] = package.stamp.origin if package.stamp else {}
        had = [arch for path in package.op_libraries if path.is_file() for arch in machine_code.gpu_code_in(path)]
        wanted = [*had, *named, *map(CudaArch, () if named or not had else stamp.gpus_for(()).capabilities)]
        self._for_gpus = ["--cuda-arch", stamp.as_option(wanted)] if wanted and torch_build.probe().cuda else []

    @property
    def _own_source(self) -> list[str]:
        """Return pip's words for the folder, repository or archive that the user has installed by its path or URL."""
        package, direct = self._package, self._package.direct_url
        if package.checkout:
            return ["-e", package.checkout]
        inner = f"#subdirectory={direct['subdirectory']}" if "subdirectory" in direct else ""
        if vcs := direct.get("vcs_info"):
            return [f"{vcs['vcs']}+{direct['url']}@{vcs['commit_id']}{inner}"]
        if direct.get("url", ".whl").endswith(".whl"):
            return []
        return [direct["url"] + inner if inner else package.local_origin or direct["url"]]

    @property
    def _uv_project(self) -> str:
        """Return the folder of the uv project whose lock has put the package here, or ""."""
        if not self._package.is_built_by_uv:
            return ""
        lock = Path(self._origin.get("project") or Path(sys.prefix).parent, "uv.lock")
        is_locked = (
            "cwd" not in self._origin and lock.exists() and f'name = "{self._package.name}"' in lock.read_text("utf-8")
        )
        return str(lock.parent) if is_locked else ""

    @property
    def _uv_pip_folder(self) -> str:
        """Return the folder in which `uv pip install` has built the package, whose settings named the index; or ""."""
        return folder if self._package.is_built_by_uv and os.path.isdir(folder := self._origin.get("cwd", "")) else ""

    @functools.cached_property
    def _source_url(self) -> str:
        return str(self._origin.get("url") or _url_in_pips_cache(self._package))

    @property
    def is_possible(self) -> bool:
        """Return whether it is known where the package's source lies."""
        return bool(self._uv_project or self._own_source or self._uv_pip_folder or self._source_url)

    @property
    def advice(self) -> str:
        """Return the command that should mend the package."""
        package, torch = self._package, self._package.requirements.get("torch")
        if self._own_source and not self._package.is_built_by_uv:
            return shlex.join(["opbuild", *_AGAIN, *self._for_gpus, *self._own_source])
        if self.is_possible:
            return "opbuild doctor --installed --fix"
        if package.direct_url or package.is_from_setup_py_install:  # an index may have another project of this name
            return shlex.join(["opbuild", *_AGAIN, *self._for_gpus, "ITS_SOURCE"])
        if package.is_published and torch and not torch.specifier.contains(torch_build.probe().version, True):
            return f"opbuild pip install {package.name}"  # pip will pick the release made for this torch
        return shlex.join(["opbuild", *_AGAIN, *self._for_gpus, f"{package.name}=={package.release}"])

    def run(self) -> int:
        """Build and install the package, and return the exit status. A build that is refused changes nothing."""
        name, options = self._package.name, self._origin.get("options", ())
        again = (*self._for_gpus, f"--reinstall-package={name}")
        if project := self._uv_project:
            only_this = ("--frozen", "--inexact", f"--only-install-package={name}", f"--project={project}")
            others = (word for word in options if not word.startswith("--no-install-package"))
            return _opbuild("uv", "sync", *only_this, *again, *others, variables={"UV_PROJECT_ENVIRONMENT": sys.prefix})
        uv_pip = ("uv", "pip", "install", f"--python={sys.executable}", "--no-deps", *again)
        if folder := self._uv_pip_folder:
            source = self._own_source or [f"--no-binary={name}", f"{name}=={self._package.release}"]
            return _opbuild(*uv_pip, *options, *source, variables=self._origin["variables"], cwd=folder)
        if self._own_source and self._package.is_built_by_uv:  # uv's environments have no pip
            return _opbuild(*uv_pip, *self._own_source)
        if self._own_source:
            return _opbuild(*_AGAIN, *self._for_gpus, *self._own_source)
        # pip would record a URL that it installs as the user's own choice, so the wheel takes the way through a folder.
        with scratch.private_folder() as wheels:
            status = _opbuild(
                "pip", "wheel", "--no-deps", f"--wheel-dir={wheels}", *self._for_gpus, f"{name} @ {self._source_url}"
            )
            only_there = ("--no-index", f"--find-links={wheels}", f"--only-binary={name}")
            versions = (wheel.name.split("-")[1] for wheel in wheels.glob("*.whl"))
            return status or _opbuild(
                *_AGAIN, *self._for_gpus, *only_there, f"{name}==={next(versions)}", variables={"PIP_FIND_LINKS": ""}
            )
