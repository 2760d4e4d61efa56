"""Compares the objects of two builds, function by function and kernel by kernel."""

import json
import re
from pathlib import Path

from elftools.elf.elffile import ELFFile

from tests import cuda, support

# With these, each function and each constant stands alone, and whatever it refers to is named in a relocation.
_APART = "-g0 -ffunction-sections -fdata-sections -fmerge-constants"
# Or gcc drops a cleanup if it happens to know by then that a callee cannot throw, which depends on what it read before.
_KEEP_CLEANUPS = "-fnon-call-exceptions"
_QUICKLY = "--param=ggc-min-heapsize=1500000"  # gcc collects no garbage
# The compilers count what has no name, and nvcc puts the name of a temporary file into some symbols.
_NUMBERED = re.compile(r"\d+\._anon_\d+|\d+\$_\d+|\d+_(?:GLOBAL__N_|INTERNAL)_\w+?_cu_[0-9a-f]{8}(?:_\d+)?|\.\d+\b")
# These set up the variables of every header that was read.
_OF_HEADERS = re.compile(r"_GLOBAL__sub_I|__static_initialization|__cxx_global|__sti__|__nv_cudaEntityRegisterCall")
# gcc's code for a few of these depends on the order in which it has met them.
_OF_THE_STANDARD_LIBRARY = re.compile(r"\.text\.(?:unlikely\.)?_ZN?K?(?:S[tasiod]|9__gnu_cxx)")
# gcc names a constructor or a destructor by whichever of its two equal forms it has met first.
_SECOND_FORM = re.compile(r"([CD])2(?=[EI])")
_MERGEABLE, _STRINGS, _CODE = 0x10, 0x20, 0x4


def compiler_in(folder, compiler="g++", optimisation="-O0"):
    """gcc chooses what to inline by all that a unit holds, so only unoptimised host code is comparable."""
    return support.wrapper(folder, after=f"{_APART} {_KEEP_CLEANUPS} {_QUICKLY} {optimisation}", compiler=compiler)


def _target(elf, symbol, addend):
    """A name, or for a constant that has none its bytes."""
    index = symbol["st_shndx"]
    if not isinstance(index, int) or symbol["st_info"]["bind"] != "STB_LOCAL":
        return _NUMBERED.sub("", symbol.name), addend
    section = elf.get_section(index)
    if not section["sh_flags"] & _MERGEABLE:
        is_shared = section.name in (".bss", ".data", ".rodata", ".data.rel.ro.local", ".data.rel.local")
        return _NUMBERED.sub("", section.name), None if is_shared else symbol["st_value"] + addend
    data = section.data()[symbol["st_value"] :]
    return (data.partition(b"\0")[0] if section["sh_flags"] & _STRINGS else data[: section["sh_entsize"]]), addend


def _functions(path):
    """The bytes and the references of each, and the names of those that only this source can define."""
    found = {}
    with open(path, "rb") as file:
        elf = ELFFile(file)
        sections, symbols = list(elf.iter_sections()), list(elf.get_section_by_name(".symtab").iter_symbols())
        references = {section["sh_info"]: section for section in sections if section["sh_type"] == "SHT_RELA"}
        for index, section in enumerate(sections):
            if section["sh_flags"] & _CODE and section["sh_size"] and not _OF_HEADERS.search(section.name):
                listed = references[index].iter_relocations() if index in references else ()
                targets = [_target(elf, symbols[each["r_info_sym"]], each["r_addend"]) for each in listed]
                found.setdefault(_NUMBERED.sub("", section.name), set()).add(repr((section.data(), targets)))
    is_strong = lambda symbol: symbol["st_info"]["bind"] == "STB_GLOBAL" and symbol["st_shndx"] != "SHN_UNDEF"  # noqa: E731
    return found, {_NUMBERED.sub("", symbol.name) for symbol in symbols if is_strong(symbol)}


def references_in(path):
    """The symbols that each function refers to, in order. The object must have a section for each function."""
    found = {}
    listing = support.run(support.need("readelf"), "-rW", path).stdout
    for section in _SECOND_FORM.sub(r"\g<1>1", _NUMBERED.sub("", listing)).split("\n\n"):
        if (name := re.match(r"\s*Relocation section '\.rela(\.text\.[^']*)'", section)) and not _OF_HEADERS.search(
            name[1]
        ):
            symbols = re.findall(r"(?m)^\w+ +\w+ R_\w+ +\w+ (\S+)", section)
            found.setdefault(name[1], set()).add(tuple(each for each in symbols if not each.startswith(".L")))
    return found


def _kernels(path):
    listing = _NUMBERED.sub("", cuda.dump("-sass", path)) if b".nv_fatbin" in path.read_bytes() else ""
    return dict(re.findall(r"(?s)Function : (\S+)(.*?)\.\.\.\.\.\.", listing))


def objects_in(cache):
    """By the op and the path of the source, in a cache that has one version of each."""
    found = {}
    for note in Path(cache).glob("opbuild-v1/objects/*/*/*/read.json"):
        listed = json.loads(note.read_text())["dependencies"][0]
        sources = [path.rpartition("/inline/")[2] for path in listed if path.endswith((".cpp", ".cc", ".cu"))]
        found[(note.parts[-4], *sources)] = note.with_name("unit.o")
    return found


def compare(ordinary, quick):
    """How many functions and kernels the quick object has, and the names of those that are not the ordinary ones.

    Those of the standard library do not count, though every call of one does.
    """
    (expected, expected_names), (found, names) = _functions(ordinary), _functions(quick)
    found = {name: versions for name, versions in found.items() if not _OF_THE_STANDARD_LIBRARY.match(name)}
    expected_kernels, kernels = _kernels(ordinary), _kernels(quick)
    different = [name for name, versions in found.items() if not versions <= expected.get(name, set())]
    different += [name for name in {*kernels, *expected_kernels} if kernels.get(name) != expected_kernels.get(name)]
    return len(found), len(kernels), [*different, *(expected_names ^ names)]
