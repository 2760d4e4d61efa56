"""Gathers evidence on packages: whether they import, and whether the dynamic loader can open each library."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from opbuild.base import settings
from opbuild.base.system import children, scratch, tools
from opbuild.base.targets.gpu import CudaArch
from opbuild.errors import OpBuildError
from opbuild.packages.channel import InstallRequest
from opbuild.packages.check import loader_trial, stamp
from opbuild.packages.check.package import Package, first_of_each_name, with_requirements
from opbuild.packages.check.preview import Import, Preview
from opbuild.packages.check.scanning import name_in
from opbuild.packages.check.verdict import Evidence, Judge, Verdict


class _Loader:
    """A child process that imports torch and then tries to open libraries. It is started on first use."""

    def __init__(self, variables: Mapping[str, str], stack: contextlib.ExitStack) -> None:
        self._variables, self._stack = {**variables, "PYTHONDONTWRITEBYTECODE": "1"}, stack
        self._child: children.Python | None = None

    def complaints(self, libraries: Sequence[Path], neighbours: Sequence[Path]) -> dict[Path, str]:
        if not libraries:
            return {}
        try:
            self._child = self._child or self._stack.enter_context(tools.python_for_a_trial(self._variables))
            return self._child.call(loader_trial.complaints, libraries, neighbours)
        except children.ChildFailed as failure:
            raise OpBuildError("torch cannot be imported", found=str(failure), fix="reinstall torch") from None


def _import_all(package: Package, preview: Preview) -> tuple[dict[str, Import], list[str]]:
    """Import each of the package's top-level names. Return the outcomes, and the names that need torch first."""
    imports, after_torch = {name: preview.try_import(name) for name in package.python_names}, []
    for name, library in package.native_modules.items():
        path = os.path.realpath(library)
        if not any(path in each.opened or path in each.complaints for each in imports.values()):
            imports[name] = preview.try_import(*(["torch"] if package.python_names else []), name)
    for name, alone in imports.items():
        if alone.failed_before_torch:
            imports[name] = preview.try_import("torch", name)
            after_torch += [name] if alone.complaints.keys() - imports[name].complaints.keys() else []
    return imports, after_torch


def _evidence(package: Package, installed: Mapping[str, Package], loader: _Loader, preview: Preview | None) -> Evidence:
    imports, after_torch = _import_all(package, preview) if preview else ({}, [])
    seen = {
        path: each.complaints.get(path, "") for each in imports.values() for path in (*each.opened, *each.complaints)
    }
    complaints = {path: seen[real] for path in package.op_libraries if (real := os.path.realpath(path)) in seen}
    around, absent = with_requirements(package, installed)
    # A package may preload libraries for its ops. Allow those that a trial import opened, or all if none was tried.
    neighbours = [path for each in around for path in each.libraries if not preview or os.path.realpath(path) in seen]
    complaints |= loader.complaints([path for path in package.op_libraries if path not in complaints], neighbours)
    kept = preview.kept_in_place_of(package) if preview else []
    return Evidence(complaints, absent, imports if preview else None, after_torch, kept)


def of_installed(named_gpus: Sequence[CudaArch] = (), only: Collection[str] | None = None) -> list[Verdict]:
    """Check the installed packages that have ops, without importing them. `only` limits the check to these names.

    A package that has no code for the `named_gpus` is broken, even if it is a published wheel.
    """
    installed, gpus = first_of_each_name(sys.path), stamp.gpus_for(named_gpus)
    wanted = [installed[name] for name in sorted(installed) if only is None or name in only]
    with contextlib.ExitStack() as stack:
        loader = _Loader(settings.environment(), stack)
        suspects = (each for each in wanted if each.op_libraries or each.unreadable)
        judge = functools.partial(Judge, gpus=gpus, must_serve_gpus=bool(named_gpus))
        return [judge(each, _evidence(each, installed, loader, None)).verdict() for each in suspects]


def of_wheels(suspects: Sequence[Path], wheels: Sequence[Path], request: InstallRequest) -> list[Verdict]:
    """Check the `suspects`, which are wheels that may hold ops, in a preview with all the `wheels` installed."""
    assert request.destination
    present = first_of_each_name(request.destination.search_path)
    # With --target, pip also copies torch and its dependencies. They fill gigabytes, so use the installed copies.
    of_torch = with_requirements(present["torch"], present)[0] if "torch" in present else []
    skipped = {(each.name, each.release) for each in of_torch}
    new = [each for each in wheels if (name_in(each.name), re.split("[-+]", each.name)[1]) not in skipped]
    return _in_a_preview([name_in(wheel.name) for wheel in suspects], new, request)


def of_new(names: Collection[str], request: InstallRequest) -> list[Verdict]:
    """Check packages that are installed already as `of_wheels` would, by importing them."""
    return _in_a_preview(sorted(names), [], request)


def _in_a_preview(names: Sequence[str], wheels: Sequence[Path], request: InstallRequest) -> list[Verdict]:
    assert request.destination
    with scratch.private_folder() as folder, contextlib.ExitStack() as stack:
        preview, loader = Preview(wheels, request.destination, folder), _Loader(request.destination.variables, stack)
        installed, gpus = first_of_each_name(preview.search_path), stamp.gpus_for(request.cuda_archs)
        packages = [installed[name] for name in names if installed[name].op_libraries]
        return [Judge(each, _evidence(each, installed, loader, preview), gpus).verdict() for each in packages]
