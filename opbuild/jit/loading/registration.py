"""Refuses to open a library that would repeat a registration with torch, because torch would abort the process.

A library's registrations are found once, by opening the library in a fresh process, and are kept in its manifest. Each
registration is a text such as "operator my_ops::add.out", "namespace my_ops", "class my_ops.Queue" or "fallback Lazy".
A kernel for an operator that is defined elsewhere is "kernel my_ops::add(Tensor _0) -> Tensor _0".
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.system.elf import LibraryFacts
from opbuild.cache.store.layout import Entry
from opbuild.errors import OpBuildError, shorten
from opbuild.toolchain.cuda.libraries import open_library

if TYPE_CHECKING:
    from opbuild.base.system import children

# Matches torch's abort messages that prove the library itself is at fault. Any other abort may only mean that the fresh
# process lacks something, such as another library's classes.
_OWN_FAULT = r"what\(\): +(.*(?:multiple times|Only a single|already registered|doesn't match|Mismatch in kernel).*)"

_blocks_by_op: dict[str, set[str]] = {}  # the TORCH_LIBRARY blocks of the libraries that this process has opened


def _is_claimed(namespace: str) -> bool:
    """Return whether a TORCH_LIBRARY block has already defined this namespace."""
    import torch

    try:
        torch._C._dispatch_library("DEF", namespace, "").reset()
    except RuntimeError:
        return True
    return False


def _schema_of(operator: str) -> Any:
    """Return the operator's schema, or None if the operator has kernels but has not been defined yet."""
    import torch

    name, _, overload = operator.partition(".")
    with contextlib.suppress(RuntimeError):
        return torch._C._dispatch_find_schema_or_throw(name, overload).schema()
    return None


def kernels_of(operator: str) -> set[str]:
    """Return the schemas that torch has inferred from the C++ signatures of the operator's kernels."""
    import torch

    return {operator + found for found in re.findall(r" :: (\(.*\) -> .*) \[ ", torch._C._dispatch_dump(operator))}


def contradicts_its_schema(kernel: str) -> bool:
    """Return whether this process defines the operator with other types than the kernel has."""
    import torch

    def types_in(schema: Any) -> list[list[Any]]:
        return [[each.type for each in part] for part in (schema.arguments, schema.returns)]

    defined = _schema_of(kernel.partition("(")[0])
    with contextlib.suppress(RuntimeError):  # the kernel uses a type that the unopened library defines
        return defined is not None and types_in(defined) != types_in(torch._C.parse_schema(kernel))
    return False


def _listed_by_torch() -> set[str]:
    import torch

    listed = {f"operator {name}" for name in torch._C._dispatch_get_all_op_names()}
    for method in torch._C._jit_get_custom_class_schemas():  # type: ignore[attr-defined]
        listed.update(f"class {name}" for name in re.findall(r"torch\.classes\.(\w+\.\w+)", str(method)))
    for name, key in torch._C.DispatchKey.__members__.items():
        with contextlib.suppress(RuntimeError):  # torch raises for an alias key, which stands for several dispatch keys
            if torch._C._dispatch_has_backend_fallback(key):
                listed.add(f"fallback {name}")
    return listed


def _already_registered(registrations: Iterable[str]) -> list[str]:
    """Return the registrations, among the given ones, that already exist in this process."""
    listed, existing = _listed_by_torch(), []
    for item in registrations:
        kind, _, name = item.partition(" ")
        if kind == "namespace":
            exists = _is_claimed(name)
        else:
            exists = item in listed and (kind != "operator" or _schema_of(name) is not None)
        if exists:
            existing.append(item)
    return existing


def _of_kind(kind: str, registrations: Iterable[str]) -> list[str]:
    return [item.removeprefix(f"{kind} ") for item in registrations if item.startswith(f"{kind} ")]


def _namespaces_of(registrations: Iterable[str]) -> set[str]:
    return {operator.partition("::")[0] for operator in _of_kind("operator", registrations)}


def _namespaces_claimed_by(facts: LibraryFacts) -> list[str]:
    blocks = (block.split() for block in facts.blocks)
    return [f"namespace {name}" for macro, name in blocks if macro == "TORCH_LIBRARY"]


def _open_dependencies(library: Path) -> None:
    """Open the library's dependencies first, so that their registrations are not counted as the library's own."""
    from opbuild.base.system import tools

    listing = tools.ask(["ldd", str(library)]).output
    for name, path in re.findall(r"(?m)^\s+(?:(\S+) => )?(/.*) \(0x[0-9a-f]+\)$", listing):
        try:
            ctypes.CDLL(name or path, os.RTLD_NOLOAD)  # torch may have loaded its own copy already
        except OSError:
            with contextlib.suppress(OSError):
                ctypes.CDLL(path)


def _import_the_dispatcher() -> None:
    """Import only torch._C, which takes a fifth of the time of `import torch`."""
    from opbuild.toolchain import torch_build, torch_stub

    with contextlib.suppress(OSError):  # on failure, the import below falls back to importing all of torch
        ctypes.CDLL(str(torch_build.probe().folder / "lib/libtorch_global_deps.so"), os.RTLD_GLOBAL)
        torch_stub.install()
    importlib.import_module("torch._C")


def _open_and_list(library: Path, *, all_of_torch: bool) -> tuple[str, ...] | None:
    """Open the library and return its registrations, or None if it does not open. Call this in a fresh process."""
    if all_of_torch:
        importlib.import_module("torch")
    _import_the_dispatcher()
    _open_dependencies(library)
    before = _listed_by_torch()
    try:
        open_library(library)
    except OSError:
        return None
    new = _listed_by_torch() - before
    new_namespaces = _namespaces_of(new) - _namespaces_of(before)
    found = _already_registered([*new, *(f"namespace {name}" for name in new_namespaces)])
    for operator in _of_kind("operator", new):
        if _schema_of(operator) is None:
            found += [f"kernel {kernel}" for kernel in kernels_of(operator)]
    return tuple(sorted(found))


def found_in(child: children.Python, op: str, library: Path, *, all_of_torch: bool) -> tuple[str, ...] | None:
    """Open the library in the fresh process `child`, and return its registrations, or None if that fails.

    Without `all_of_torch`, the child imports a stub in place of torch, and cannot be used for anything else afterwards.
    """
    from opbuild.base.system import children

    try:
        return child.call(_open_and_list, library, all_of_torch=all_of_torch)
    except children.ChildFailed as failure:
        if fault := re.search(_OWN_FAULT, failure.output):
            raise _refusal(op, shorten(fault[1])) from None
        return None


def _refusal(op: str, found: str) -> OpBuildError:
    return Problem(Kind.REGISTERED, found, op).error(f"this version of {op} cannot be loaded into this process")


def _may_clash(facts: LibraryFacts) -> bool:
    """Return whether a block adds to a namespace that already has operators, or to every namespace ("_").

    The name of a TORCH_LIBRARY_IMPL block is its namespace followed by its dispatch key. A stripped library shows no
    blocks, so it may always clash.
    """
    in_use = _namespaces_of(_listed_by_torch())
    starts = tuple(f"{namespace}_" for namespace in ("_", *in_use))
    for macro, name in (block.split() for block in facts.blocks):
        if name in in_use or (macro == "TORCH_LIBRARY_IMPL" and name.startswith(starts)):
            return True
    return not facts.blocks


def _registrations(entry: Entry, facts: LibraryFacts) -> tuple[str, ...]:
    if entry.manifest.registrations is not None:
        return entry.manifest.registrations
    if not _may_clash(facts):
        return ()
    from opbuild.base.system import tools

    with tools.python_for_a_trial() as child:
        return found_in(child, entry.manifest.op, entry.library, all_of_torch=False) or ()


def open_unless_it_clashes(entry: Entry, facts: LibraryFacts) -> ctypes.CDLL:
    """Open a library that registers with torch. Raise instead if that would clash with an earlier registration."""
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(entry.library), os.RTLD_NOLOAD)  # succeeds only if the library is already open
    op = entry.manifest.op
    if repeated := _blocks_by_op.get(op, set()).intersection(facts.blocks):
        raise _refusal(op, f"an earlier version has run {min(repeated)}, and torch cannot undo that")
    registrations = _registrations(entry, facts)
    if existing := _already_registered([*_namespaces_claimed_by(facts), *registrations]):
        raise _refusal(op, f"the {existing[0]} is registered already")
    for kernel in filter(contradicts_its_schema, _of_kind("kernel", registrations)):
        needed = f"a kernel for {_schema_of(kernel.partition('(')[0])}"
        fix = "make the C++ function and the schema agree"
        raise OpBuildError(f"{op} cannot be loaded into this process", needed, f"one for {kernel}", fix)
    library = open_library(entry.library)
    _blocks_by_op.setdefault(op, set()).update(facts.blocks)
    return library
