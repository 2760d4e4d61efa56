"""Reads facts from an ELF library without loading it: its modules, dependencies, symbols and sections."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

# A library that registers operators or classes with torch imports at least one of these symbols.
_REGISTERS = r"_ZN5torch7LibraryC|aoti_torch_library_init|_ZN3c1017RegisterOperators|_ZN5torch6detail10class_base"
# Each TORCH_LIBRARY block defines a function whose name holds the macro and the namespace. TORCH_LIBRARY_IMPL appends
# its dispatch key. TORCH_LIBRARY_IMPL and TORCH_LIBRARY_FRAGMENT also append a number.
_BLOCKS = (
    r"(TORCH_LIBRARY)_init_(\w+?)(?:RN5torch|\0)",
    r"(TORCH_LIBRARY_(?:FRAGMENT|IMPL))_init_(\w+?)(?:_[0-9]+)?(?:RN5torch|\0)",
)
_CODE_AND_DATA = ("SHT_PROGBITS", "SHT_RELA", "SHT_INIT_ARRAY", "SHT_FINI_ARRAY")
_LANGUAGE_RUNTIME = r"(?:lib(?:c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so\.[0-9]+"

_UNDEFINED, _WEAK, _FIRST_VERSION = 0, 2, 2  # SHN_UNDEF, STB_WEAK, and the index after VER_NDX_GLOBAL
_FUNCTIONS = (2, 10)  # the types STT_FUNC and STT_GNU_IFUNC


class LibraryFacts(NamedTuple):
    """The facts that a load must know before it opens a library. The manifest stores them."""

    modules: tuple[str, ...] = ()  # the Python modules that the library defines
    stands_alone: bool = False  # the library needs only Python and the C and C++ runtimes
    registers: bool = False  # opening the library registers operators or classes with torch
    blocks: tuple[str, ...] = ()  # such as "TORCH_LIBRARY my_ops"; empty for a stripped library
    has_c_functions: bool = False  # the library exports functions that ctypes can call

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> LibraryFacts:
        facts = cls(**{name: fields[name] for name in cls._fields if name in fields})  # skip a later release's fields
        return facts._replace(modules=tuple(facts.modules), blocks=tuple(facts.blocks))


class Imports(NamedTuple):
    """The libraries and the symbols that one library depends on."""

    libraries: tuple[str, ...]
    versions: dict[str, list[str]]  # the symbol versions needed from each library, such as GLIBC_2.17
    unversioned: frozenset[str]  # imported symbols without a version, which rules out glibc's and libstdc++'s
    weak: frozenset[str]  # imported symbols that are allowed to be missing


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from elftools.common.exceptions import ELFError  # imported late: elftools is slow, and a warm load skips it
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
    """Return a string table as one text. Searching that text is far quicker than iterating over the symbols."""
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


def _symbols(library: Any) -> Iterator[tuple[str, int, int]]:
    """Yield each dynamic symbol's name, info and section. elftools takes a tenth of a second for a small op's."""
    order, names = "<" if library.little_endian else ">", library.get_section_by_name(".dynstr").data()
    row = f"{order}IBxH16x" if library.elfclass == 64 else f"{order}I8xBxH"
    for start, info, section in struct.iter_unpack(row, library.get_section_by_name(".dynsym").data()):
        yield names[start : names.index(0, start)].decode(errors="replace"), info, section


def imports_of(path: Path) -> Imports:
    with _opened(path) as library:
        of_symbols, row = library.get_section_by_name(".gnu.version"), "<H" if library.little_endian else ">H"
        versions = [version for (version,) in struct.iter_unpack(row, of_symbols.data() if of_symbols else b"")]
        unversioned, weak = set(), set()
        for number, (name, info, section) in enumerate(_symbols(library)):
            if section == _UNDEFINED and name:
                if not versions or versions[number] < _FIRST_VERSION:
                    unversioned.add(name)
                if info >> 4 == _WEAK:
                    weak.add(name)
        return Imports(_needed(library), _versions(library), frozenset(unversioned), frozenset(weak))


def dynamic_names(path: Path) -> str:
    """Return the names that a library exports or imports, each ended by a NUL. Return "" if the file is not ELF."""
    with contextlib.suppress(OSError), _opened(path) as library:
        return _names_in(library, ".dynstr")
    return ""


def section_of(path: Path, name: str) -> slice:
    """Return the range of bytes that a section takes in the file, or an empty slice if there is no such section."""
    with _opened(path) as library:
        section = library.get_section_by_name(name)
        return slice(section["sh_offset"], section["sh_offset"] + section["sh_size"]) if section else slice(0, 0)


def _stands_alone(imports: Imports) -> bool:
    is_only_runtime = all(re.fullmatch(_LANGUAGE_RUNTIME, name) for name in imports.libraries)
    return is_only_runtime and all(name.startswith(("Py", "_Py")) for name in imports.unversioned - imports.weak)


def _is_c_function(name: str, info: int, section: int) -> bool:
    return section != _UNDEFINED and info & 0xF in _FUNCTIONS and not name.startswith("_")


def facts_of(path: Path) -> LibraryFacts:
    with _opened(path) as library:
        exported_names, all_names = _names_in(library, ".dynstr"), _names_in(library, ".strtab")
        blocks = {" ".join(found) for pattern in _BLOCKS for found in re.findall(pattern, all_names)}
        return LibraryFacts(
            modules=tuple(sorted(re.findall(r"PyInit_(\w+)\0", exported_names))),
            stands_alone=_stands_alone(imports_of(path)),
            registers=bool(re.search(_REGISTERS, exported_names)),
            blocks=tuple(sorted(blocks)),
            has_c_functions=any(_is_c_function(*symbol) for symbol in _symbols(library)),
        )


def glibc_needed(path: Path) -> tuple[int, ...]:
    """Return the newest glibc version that the library takes a symbol from, or () if it takes no glibc symbol."""
    with _opened(path) as library:
        names = " ".join(name for names in _versions(library).values() for name in names)
    return max(((int(a), int(b)) for a, b in re.findall(r"GLIBC_([0-9]+)\.([0-9]+)", names)), default=())


def code_digest(path: Path) -> str:
    """Return a digest of a library's code and data. Stripping the file or renaming a dependency leaves it the same."""
    digest, is_loaded = hashlib.sha256(), 2  # SHF_ALLOC
    with _opened(path) as library:
        for section in sorted(library.iter_sections(), key=lambda section: str(section.name)):
            if section["sh_flags"] & is_loaded and section["sh_type"] in _CODE_AND_DATA:
                digest.update(section.data())
    return digest.hexdigest()
