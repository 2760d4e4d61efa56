"""Reads from a built library what a load must know before it opens it. The manifest keeps the answers."""

from __future__ import annotations

import contextlib
import errno
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

# What a library imports from torch in order to register anything, through any of torch's interfaces.
_REGISTERS = r"_ZN5torch7LibraryC|aoti_torch_library_init|_ZN3c1017RegisterOperators|_ZN5torch6detail10class_base"
# The function behind each block: the macro and the namespace. IMPL adds its dispatch key, and two a number.
_BLOCKS = (
    r"(TORCH_LIBRARY)_init_(\w+?)(?:RN5torch|\0)",
    r"(TORCH_LIBRARY_(?:FRAGMENT|IMPL))_init_(\w+?)(?:_[0-9]+)?(?:RN5torch|\0)",
)
_LANGUAGE_RUNTIME = r"(?:lib(?:c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so\.[0-9]+"


class LibraryFacts(NamedTuple):
    """What one library defines and needs."""

    modules: tuple[str, ...] = ()  # the Python modules that it defines
    stands_alone: bool = False  # it needs nothing but Python and the runtimes of C and C++
    registers: bool = False  # opening it registers operators or classes with torch
    blocks: tuple[str, ...] = ()  # such as "TORCH_LIBRARY my_ops"; a stripped library names none


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from elftools.common.exceptions import ELFError  # these are slow to import, and a warm load has the manifest
    from elftools.elf.elffile import ELFFile

    with path.open("rb") as file:
        try:
            library = ELFFile(file)
            if not library.get_section_by_name(".dynamic"):
                raise ELFError("it has no dynamic section")
            yield library
        except ELFError as error:
            raise OSError(errno.ENOEXEC, f"not a shared library: {error}", path.name) from None


def _names_in(library: Any, table: str) -> str:
    """A whole table of symbol names, which is far quicker to search than the symbols are to go through."""
    section = library.get_section_by_name(table)
    return str(section.data().decode(errors="replace")) if section else ""


def _stands_alone(library: Any) -> bool:
    needed = [tag.needed for tag in library.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")]
    if not all(re.fullmatch(_LANGUAGE_RUNTIME, name) for name in needed):
        return False
    versions = library.get_section_by_name(".gnu.version")
    for number, symbol in enumerate(library.get_section_by_name(".dynsym").iter_symbols()):
        is_required = symbol["st_shndx"] == "SHN_UNDEF" and symbol["st_info"]["bind"] == "STB_GLOBAL"
        if is_required and not symbol.name.startswith(("Py", "_Py")):
            # The linker gives a symbol a version if it found it in one of those runtimes.
            version = versions.get_symbol(number)["ndx"] if versions else None
            if not isinstance(version, int):
                return False
    return True


def facts_of(path: Path) -> LibraryFacts:
    with _opened(path) as library:
        dynamic_names, all_names = _names_in(library, ".dynstr"), _names_in(library, ".strtab")
        blocks = {" ".join(found) for pattern in _BLOCKS for found in re.findall(pattern, all_names)}
        return LibraryFacts(
            modules=tuple(sorted(re.findall(r"PyInit_(\w+)\0", dynamic_names))),
            stands_alone=_stands_alone(library),
            registers=bool(re.search(_REGISTERS, dynamic_names)),
            blocks=tuple(sorted(blocks)),
        )


def glibc_needed(path: Path) -> tuple[int, ...]:
    """The newest version of glibc that the library takes a symbol from. Empty if it takes none."""
    versions = []
    with _opened(path) as library:
        section = library.get_section_by_name(".gnu.version_r")
        for _, wanted in section.iter_versions() if section else ():
            for version in wanted:
                if match := re.match(r"GLIBC_([0-9]+)\.([0-9]+)", version.name):
                    versions.append((int(match[1]), int(match[2])))
    return max(versions, default=())
