"""Reads from a built library what a load must know before it opens it. The manifest keeps the answers."""

from __future__ import annotations

import contextlib
import errno
import hashlib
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
_CODE_AND_DATA = ("SHT_PROGBITS", "SHT_RELA", "SHT_INIT_ARRAY", "SHT_FINI_ARRAY")
_LANGUAGE_RUNTIME = r"(?:lib(?:c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so\.[0-9]+"


class LibraryFacts(NamedTuple):
    """What one library defines and needs."""

    modules: tuple[str, ...] = ()  # the Python modules that it defines
    stands_alone: bool = False  # it needs nothing but Python and the runtimes of C and C++
    registers: bool = False  # opening it registers operators or classes with torch
    blocks: tuple[str, ...] = ()  # such as "TORCH_LIBRARY my_ops"; a stripped library names none
    has_c_functions: bool = False  # for ctypes

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> LibraryFacts:
        facts = cls(**{name: fields[name] for name in cls._fields if name in fields})  # a later release may add some
        return facts._replace(modules=tuple(facts.modules), blocks=tuple(facts.blocks))


class Imports(NamedTuple):
    """What one library takes from others."""

    libraries: tuple[str, ...]
    versions: dict[str, list[str]]  # of the symbols, such as GLIBC_2.17, by library
    unversioned: frozenset[str]  # the other symbols; the linker gives a version to each of the system's libraries
    weak: frozenset[str]  # those that may be missing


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
    """Return a whole table of symbol names, which is far quicker to search than the symbols are to go through."""
    section = library.get_section_by_name(table)
    return str(section.data().decode(errors="replace")) if section else ""


def _versions(library: Any) -> dict[str, list[str]]:
    wanted = library.get_section_by_name(".gnu.version_r")
    return {file.name: [each.name for each in names] for file, names in (wanted.iter_versions() if wanted else ())}


def _needed(library: Any) -> tuple[str, ...]:
    return tuple(tag.needed for tag in library.get_section_by_name(".dynamic").iter_tags("DT_NEEDED"))


def libraries_needed_by(path: Path) -> tuple[str, ...]:
    with _opened(path) as library:
        return _needed(library)


def imports_of(path: Path) -> Imports:
    with _opened(path) as library:
        of_symbols = library.get_section_by_name(".gnu.version")
        unversioned, weak = set(), set()
        for number, symbol in enumerate(library.get_section_by_name(".dynsym").iter_symbols()):
            if symbol.name and symbol["st_shndx"] == "SHN_UNDEF":
                if not (of_symbols and isinstance(of_symbols.get_symbol(number)["ndx"], int)):
                    unversioned.add(symbol.name)
                if symbol["st_info"]["bind"] == "STB_WEAK":
                    weak.add(symbol.name)
        return Imports(_needed(library), _versions(library), frozenset(unversioned), frozenset(weak))


def dynamic_names(path: Path) -> str:
    """Return the names of all that it defines or needs, each ended by a zero. Empty for a linker script."""
    with contextlib.suppress(OSError), _opened(path) as library:
        return _names_in(library, ".dynstr")
    return ""


def section_of(path: Path, name: str) -> slice:
    """Return where in the file a section lies. The slice is empty if there is no such section."""
    with _opened(path) as library:
        section = library.get_section_by_name(name)
        return slice(section["sh_offset"], section["sh_offset"] + section["sh_size"]) if section else slice(0, 0)


def _stands_alone(imports: Imports) -> bool:
    is_only_runtime = all(re.fullmatch(_LANGUAGE_RUNTIME, name) for name in imports.libraries)
    return is_only_runtime and all(name.startswith(("Py", "_Py")) for name in imports.unversioned - imports.weak)


def _is_c_function(symbol: Any) -> bool:
    is_defined_function = symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["type"] in ("STT_FUNC", "STT_LOOS")
    return is_defined_function and not symbol.name.startswith("_")


def facts_of(path: Path) -> LibraryFacts:
    with _opened(path) as library:
        exported_names, all_names = _names_in(library, ".dynstr"), _names_in(library, ".strtab")
        blocks = {" ".join(found) for pattern in _BLOCKS for found in re.findall(pattern, all_names)}
        return LibraryFacts(
            modules=tuple(sorted(re.findall(r"PyInit_(\w+)\0", exported_names))),
            stands_alone=_stands_alone(imports_of(path)),
            registers=bool(re.search(_REGISTERS, exported_names)),
            blocks=tuple(sorted(blocks)),
            has_c_functions=any(map(_is_c_function, library.get_section_by_name(".dynsym").iter_symbols())),
        )


def glibc_needed(path: Path) -> tuple[int, ...]:
    """Return the newest version of glibc that the library takes a symbol from. Empty if it takes none."""
    with _opened(path) as library:
        names = " ".join(name for names in _versions(library).values() for name in names)
    return max(((int(a), int(b)) for a, b in re.findall(r"GLIBC_([0-9]+)\.([0-9]+)", names)), default=())


def code_digest(path: Path) -> str:
    """Return a digest of its code and data, which stays the same when it is stripped or its needed libraries are
    renamed.
    """
    digest, is_loaded = hashlib.sha256(), 2  # SHF_ALLOC
    with _opened(path) as library:
        for section in sorted(library.iter_sections(), key=lambda section: str(section.name)):
            if section["sh_flags"] & is_loaded and section["sh_type"] in _CODE_AND_DATA:
                digest.update(section.data())
    return digest.hexdigest()
