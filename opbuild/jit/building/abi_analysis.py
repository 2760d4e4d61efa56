"""Decides from a build's headers and its library's imports which torch and Python versions the entry can serve.

Both kinds of evidence are needed. Inline code from a header can depend on a type's layout without importing a symbol. A
static archive can import a symbol that no header of this build declared.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from opbuild.base.diagnostics import diagnose
from opbuild.base.system import elf
from opbuild.cache.deps.header_names import HeaderNames
from opbuild.cache.deps.include_names import IncludeNames
from opbuild.cache.deps.preprocessor import Preprocessor
from opbuild.cache.deps.scanner import is_shared_library
from opbuild.cache.store.abi import AbiRequirements, VersionConstraint, limited_api_version
from opbuild.errors import shorten
from opbuild.toolchain import torch_build
from opbuild.toolchain.torch_libraries import SYMBOL, is_torchs, is_torchs_cuda

_SHIM = "torch/csrc/inductor/aoti_torch"
_STABLE_HEADERS = ("torch/csrc/stable/", "torch/headeronly/", f"{_SHIM}/c/", f"{_SHIM}/generated/")
_FIRST_STABLE_TORCH = (2, 9, 0)
_TORCH_TARGET, _PYTHON_TARGET = "TORCH_FEATURE_VERSION", "Py_LIMITED_API"
_OF_PYTHON = re.compile(r"_?Py[A-Z_]")


class CompiledUnit(NamedTuple):
    """One compiled source, with its preprocessor and the files that it read."""

    preprocessor: Preprocessor
    listed: set[str]  # every file that the compiler read
    own_mentions: IncludeNames  # the header names that the op's own files include or test for


def _names(units: Iterable[CompiledUnit], name_of: Callable[[str], str]) -> set[str]:
    return {name for unit in units for name in map(name_of, unit.listed) if name}


def _most_telling(names: set[str], units: Iterable[CompiledUnit]) -> str:
    """Return the header to name as the reason, preferring a header that the op includes directly."""
    included = names & set[str]().union(*(unit.own_mentions.searched for unit in units))
    return min(included or names, key=lambda name: (len(name), name))


def _symbol(name: str) -> str:
    return f"the symbol {shorten(diagnose.demangled(name), 80)}"


def _targets(
    units: Iterable[CompiledUnit], macro: str, name_of: Callable[[str], str]
) -> tuple[list[int | None], set[str]]:
    """Return the macro's value in each unit that reads a header that `name_of` accepts, and those headers' words."""
    values, declared = [], set[str]()
    for unit in units:
        if _names([unit], name_of):
            value, words = unit.preprocessor.value_and_words(macro, name_of)
            values.append(value)
            declared |= words
    return values, declared


def _torch_constraint(
    units: list[CompiledUnit], headers: HeaderNames, symbols: set[str], through: str
) -> VersionConstraint:
    torch, names = torch_build.probe(), _names(units, headers.torchs)
    tested = {name for unit in units for name in unit.own_mentions.tested} - names
    unstable = {name for name in names if not name.startswith(_STABLE_HEADERS) or torch.numbers < _FIRST_STABLE_TORCH}
    unstable |= {name for name in tested if name.partition("/")[0] in headers.torchs_first_parts}
    if unstable or through:
        return VersionConstraint(torch.identity, because=_most_telling(unstable, units) if unstable else through)
    values, declared = _targets(units, _TORCH_TARGET, headers.torchs)
    if undeclared := symbols - declared:
        return VersionConstraint(torch.identity, because=_symbol(min(undeclared)))
    if not names:
        return VersionConstraint()
    targets = [tuple(value.to_bytes(8, "big")[:3]) if value else torch.numbers for value in values]
    return VersionConstraint(
        oldest=min(max(_FIRST_STABLE_TORCH, *targets), torch.numbers), because=_most_telling(names, units)
    )


def _python_constraint(
    units: list[CompiledUnit], headers: HeaderNames, symbols: set[str], through: str
) -> VersionConstraint:
    this_python, names = torch_build.probe().python, _names(units, headers.pythons)
    is_whole_api = any(name.startswith(("cpython/object.h", "internal/")) for name in names)
    if through or is_whole_api or (names and not limited_api_version()):
        return VersionConstraint(this_python, because=through or _most_telling(names, units))
    values, declared = _targets(units, _PYTHON_TARGET, headers.pythons)
    if undeclared := symbols - declared:
        return VersionConstraint(this_python, because=_symbol(min(undeclared)))
    if None in values:
        return VersionConstraint(this_python, because=_most_telling(names, units))
    if not names:
        return VersionConstraint()
    # Use this Python's version, not the macro's value: newer headers can hold code that an older Python cannot run,
    # such as Py_RETURN_NONE in 3.12.
    oldest = limited_api_version()
    return VersionConstraint(oldest=oldest, because=f"{_most_telling(names, units)} with {_PYTHON_TARGET}")


def requirements_of(library: Path, units: list[CompiledUnit], linked: Iterable[str]) -> AbiRequirements:
    """Return which torch and Python versions the library serves. `linked` are the files that the linker read."""
    headers = HeaderNames(torch_build.probe().folder, (path for unit in units for path in unit.listed))
    imports = elf.imports_of(library)
    shared = {os.path.basename(path): path for path in linked if is_shared_library(path)}
    others = {name: elf.dynamic_names(Path(path)) for name, path in shared.items() if not is_torchs(name)}

    def through_another(interface: str) -> str:
        users = (name for name, names in others.items() if re.search(f"\0(?:{interface})", names))
        return min(users, default="")

    def may_be_torchs(symbol: str) -> bool:
        """Count a symbol as torch's if no other linked library has it: torch also exports symbols such as MKL's."""
        is_elsewhere = symbol in imports.weak or any(f"{symbol}\0" in names for names in others.values())
        return is_torchs(symbol) or not is_elsewhere

    of_python = set(filter(_OF_PYTHON.match, imports.unversioned))
    of_torch = set(filter(may_be_torchs, imports.unversioned - of_python))
    torch = _torch_constraint(units, headers, of_torch, through_another(SYMBOL))
    if torch.exactly:
        python = VersionConstraint(torch_build.probe().python, because=torch.because)
    else:
        python = _python_constraint(units, headers, of_python, through_another(_OF_PYTHON.pattern))
    of_cuda, cuda = list(filter(is_torchs_cuda, imports.libraries)), torch_build.probe().cuda
    return AbiRequirements(
        torch, python, VersionConstraint(str(cuda[0]), because=of_cuda[0]) if of_cuda and cuda else VersionConstraint()
    )
