"""Random projects whose headers and libraries hide each other, with random changes and a fresh compile to check by.

Every file that is read adds to the op's number, so the number tells which files a build has used, and in which order.
"""

import collections
import contextlib
import ctypes
import logging
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import opbuild
from opbuild import cpp_extension
from opbuild.jit.loading import loader
from tests import surroundings

SOURCE_FOLDERS = ("s0", "s1", "s0/sub")
FOLDERS = (*SOURCE_FOLDERS, "a", "b", "c", "a/sub", "b/sub")
LINKS = ("l0", "a/l")  # to folders
# A header includes only those after it, or the next one of its own name.
HEADERS = ("top.h", "w.h", "v.h", "x.inc")
LAST = "last"  # a folder that has every file, so that most builds succeed
VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
SEARCH_FLAGS = ("-I{}", "-I {}", "-iquote {}", "-isystem {}", "-idirafter {}")
RARE_SEARCH_FLAGS = ("-Wp,-I{}", "--include-directory={}", "-iquote{}", "-Xpreprocessor -I{}")
NVCC_SEARCH_FLAGS = ("-I{}", "-I {}", "-isystem {}", "--include-path={}", "-Xcompiler=-iquote{}")
PRELUDE = """
#include <stddef.h>
#define TEXT_OF(x) #x
#define TEXT(x) TEXT_OF(x)
#define HAS(x) __has_include(x)
#ifndef FORCED
#define FORCED 0
#endif
#ifndef HIDER
#define HIDER 0
#endif
"""
MAIN = (
    surroundings.SOURCE
    + """
extern "C" long part1(), from_library();
extern "C" __attribute__((visibility("hidden"))) const unsigned char data[];
extern "C" long number() {
  return ((((part0() * 1009 + part1()) * 101 + from_library()) * 11 + DATA) * 10007 + surroundings()) * 101 + PLACE;
}
"""
)


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


class Layout:
    """One project in `root`. `compiler` is g++ or clang++, or nvcc for one whose second source is CUDA."""

    def __init__(self, root, seed, compiler, linker):
        self.root, self.chance, self.linker, self.is_cuda = root, random.Random(seed), linker, compiler == "nvcc"
        chance, of_surroundings, cxx = self.chance, random.Random(f"around {seed}"), "g++" if self.is_cuda else compiler
        self.around = surroundings.Surroundings(root.parent / "around", of_surroundings, cxx, not self.is_cuda)
        self.names_its_path = of_surroundings.random() < 0.25
        self.serial, self.sources = 0, [None, None]
        self.include_paths = [self.folder() for _ in range(chance.randint(0, 2))]
        self.flags = [self.search_flag() for _ in range(chance.randint(1, 4))]
        self.library_folders = [self.folder() for _ in range(chance.randint(0, 2))]
        self.variables, self.forced, self.in_response_file = {}, "", False
        for folder in (*FOLDERS, LAST):
            (root / folder).mkdir(parents=True, exist_ok=True)
        for link in LINKS:
            self.point_link(link)
        for name in HEADERS:
            self.write_header(LAST, name, plain=True)
        for write in (self.write_forced, self.write_data, self.write_archive):
            write(LAST)
        self.write_source(0)
        self.write_source(1)
        for _ in range(6):
            self.write_header()

    # Parts of a project.

    def folder(self):
        return self.chance.choice((*FOLDERS, *FOLDERS, *LINKS, "l0/..", "missing"))

    def likely_folder(self):
        """Mostly one that a build looks in."""
        named = [*map(os.path.dirname, filter(None, self.sources)), *self.include_paths, *self.library_folders]
        named += [*(flag[-1] for flag in self.flags), *(each for paths in self.variables.values() for each in paths)]
        real = (os.path.relpath((self.root / folder).resolve(), self.root.resolve()) for folder in named)
        return self.chance.choice([*(4 * [folder for folder in real if folder in FOLDERS]), *FOLDERS])

    def search_flag(self):
        usual = SEARCH_FLAGS if self.chance.random() < 0.85 else RARE_SEARCH_FLAGS
        return self.chance.choice(usual), self.chance.choice(NVCC_SEARCH_FLAGS), self.folder()

    def mention(self, names):
        name = self.chance.choice(("", "", "", "", "sub/", "../", "l/")) + self.chance.choice(names)
        spelt = self.chance.choice((f'"{name}"', f"<{name}>"))
        stem, ending = name.rsplit(".", 1)
        as_macro = self.chance.choice(
            (f"#define H {spelt}", f"#undef STEM\n#define STEM {stem}\n#define H TEXT(STEM.{ending})")
        )
        forms = [
            f"#if __has_include({spelt})\n#include {spelt}\n#endif",
            f"#if __has_include({spelt})\n7,\n#endif",
            f"#undef H\n{as_macro}\n#if __has_include(H)\n#include H\n#endif",
            f"#undef H\n{as_macro}\n#if {self.chance.choice(('__has_include', 'HAS'))}(H)\n8,\n#endif",
        ]
        if "/" not in name:
            plain = f"#include {spelt}"
            forms += [
                plain,
                plain,
                plain,
                f"# /* a */ inc\\\nlude /* b */ {spelt}",
                f"#undef H\n{as_macro}\n#include H",
            ]
        return self.chance.choice(forms)

    def write(self, folder, name, text):
        path = self.root / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(f"{text}\n")

    def write_header(self, folder=None, name=None, plain=False):
        name = name or self.chance.choice(HEADERS)
        later = HEADERS[HEADERS.index(name) + 1 :]
        # Few values, so that files often have equal contents and an edit often goes back to an earlier state.
        lines = [f"{self.chance.randint(1, 4)},"]
        if not plain:
            lines += [self.mention(later) for _ in range(self.chance.choice((0, 0, 1, 2)) if later else 0)]
            if self.chance.random() < 0.15:
                lines.append(f"#if __has_include_next(<{name}>)\n#include_next <{name}>\n#endif")
            guard, self.serial = self.chance.random(), self.serial + 1
            if guard < 0.15:
                lines = [f"#ifndef {name[0]}_GUARD\n#define {name[0]}_GUARD", *lines, "#endif"]
            elif guard < 0.3:  # gcc tells such files apart by their times, if their contents are the same
                lines.insert(0, f"#pragma once // {self.serial}")
        self.write(folder or self.likely_folder(), name, "\n".join(lines))

    def write_source(self, number=None):
        number = self.chance.randrange(2) if number is None else number
        mentions = "\n".join(self.mention(HEADERS) for _ in range(self.chance.randint(3, 7)))
        text = f"""{PRELUDE}
static const long values[] = {{FORCED, HIDER,
{mentions}
}};
extern "C" long part{number}() {{
  long sum = 0;
  for (long value : values) sum = (sum * 31 + value + 1) % 100003;
  return sum;
}}"""
        text += f"\n#define PLACE {'sizeof(__FILE__)' if self.names_its_path else 0}"
        if number == 0 and self.chance.random() < 0.3:
            embedding = 'asm(".section .rodata\\ndata: .incbin \\"" TEXT(d.bin) "\\"\\n.previous");'
            text += f"\n{embedding}\n#define DATA data[0]{MAIN}"
        elif number == 0:
            text += f"\n#define DATA 0{MAIN}"
        folder, name = self.chance.choice(SOURCE_FOLDERS), f"k{number}.{'cu' if self.is_cuda and number else 'cpp'}"
        self.write(folder, name, text)
        self.sources[number] = f"{folder}/{name}"

    def write_forced(self, folder=None):
        folder = folder or self.likely_folder()
        self.write(folder, "f.h", f"#undef FORCED\n#define FORCED {self.chance.randint(1, 4)}")

    def write_data(self, folder=None):
        self.write(folder or self.likely_folder(), "d.bin", self.chance.randint(1, 4))

    def write_hider(self):
        """A header with the name of one of the system's."""
        text = f"#include_next <stddef.h>\n#ifndef HIDER\n#define HIDER {self.chance.randint(1, 4)}\n#endif"
        self.write(self.likely_folder(), "stddef.h", text)

    def write_member(self, folder=None):
        """The object that a thin archive in this folder names."""
        folder = self.root / (folder or self.chance.choice((self.likely_folder(), LAST)))
        folder.mkdir(parents=True, exist_ok=True)
        code = f"long from_library() {{ return {self.chance.randint(1, 4)}; }}"
        run("gcc", "-fPIC", "-c", "-xc", "-", "-o", folder / "member.o", input=code, check=True)

    def write_archive(self, folder=None):
        folder = folder or self.likely_folder()
        self.write_member(folder)
        (self.root / folder / "libf.a").unlink(missing_ok=True)
        run("ar", self.chance.choice(("rc", "rcT")), "libf.a", "member.o", cwd=self.root / folder, check=True)

    def point_link(self, link=None):
        path = self.root / (link or self.chance.choice(LINKS))
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        path.symlink_to(os.path.relpath(self.root / self.chance.choice(FOLDERS), path.parent))

    # Changes, besides those above.

    def some_file(self):
        names = (*HEADERS, "f.h", "d.bin", "libf.a", "stddef.h")
        paths = [self.root / self.likely_folder() / name for _ in range(3) for name in names]
        return self.chance.choice([path for path in paths if os.path.lexists(path)] or paths)

    @staticmethod
    def can_go(path, folder):
        is_plain = path.exists() and not path.is_symlink() and path.suffix != ".a"
        return is_plain and folder.is_dir() and folder != path.parent

    def delete_file(self):
        self.some_file().unlink(missing_ok=True)

    def move_file(self):
        path, folder = self.some_file(), self.root / self.likely_folder()
        if self.can_go(path, folder):
            path.replace(folder / path.name)

    def link_file(self):
        path, folder = self.some_file(), self.root / self.likely_folder()
        if self.can_go(path, folder):
            (folder / path.name).unlink(missing_ok=True)
            (folder / path.name).symlink_to(os.path.relpath(path, folder))

    def delete_folder(self):
        shutil.rmtree(self.root / self.chance.choice(("c", "a/sub", "b/sub")), ignore_errors=True)

    def edit_list(self, items, new):
        action = self.chance.randrange(4)
        if action == 0:
            self.chance.shuffle(items)
        if action in (1, 2) and items:
            items.pop(self.chance.randrange(len(items)))
        if action in (2, 3):
            items.insert(self.chance.randint(0, len(items)), new)

    def edit_flags(self):
        self.edit_list(self.flags, self.search_flag())

    def edit_include_paths(self):
        self.edit_list(self.include_paths, self.folder())

    def edit_library_folders(self):
        self.edit_list(self.library_folders, self.folder())

    def edit_variable(self):
        self.edit_list(self.variables.setdefault(self.chance.choice(VARIABLES), []), self.folder())

    def force_header(self):
        folder = self.chance.choice(
            [f"{{}}/{each}/" for each in (*FOLDERS, LAST) if (self.root / each / "f.h").exists()]
        )
        self.forced = self.chance.choice(("", f"-include {folder}f.h", f"-imacros {folder}f.h", "-include f.h"))

    def toggle_response_file(self):
        self.in_response_file = not self.in_response_file

    def change(self):
        """Make a random change, and return its name."""
        weights = {
            **{self.write_header: 12, self.delete_file: 4, self.move_file: 3, self.link_file: 2, self.point_link: 2},
            **{self.edit_flags: 5, self.edit_include_paths: 3, self.edit_variable: 3, self.edit_library_folders: 1},
            **{self.write_source: 2, self.write_forced: 1, self.force_header: 1, self.write_hider: 1},
            **{self.write_data: 1, self.write_archive: 1, self.write_member: 1, self.delete_folder: 0.5},
            self.toggle_response_file: 0.5,
        }
        [action] = self.chance.choices(list(weights), list(weights.values()))
        action()
        return action.__name__ + (f" and {self.around.change()}" if self.around.chance.random() < 0.4 else "")

    def copy_and_add_a_checkpoint(self):
        """Neither may cause a build, unless the op names its path or cannot be tracked."""
        old, self.root = self.root, self.root.with_name(f"{self.root.name}x")
        shutil.copytree(old, self.root, symlinks=True)
        if self.chance.random() < 0.5:
            shutil.rmtree(old)
        self.write(self.chance.choice(SOURCE_FOLDERS), f"step{self.chance.randrange(999)}.pt", "weights")

    # The two ways to get its number.

    def arguments(self):
        """Those of torch's `load`."""
        root = self.root
        cxx = " ".join(flag.format(root / folder) for flag, _, folder in self.flags)
        cxx = f"{cxx} {self.forced.format(root)} -I{root / LAST}"
        if self.in_response_file:
            self.write("", "flags.rsp", cxx)
            cxx = f"@{root}/flags.rsp"
        nvcc = [*(flag.format(root / folder) for _, flag, folder in self.flags), f"-I{root / LAST}", "-arch=sm_80"]
        linker = [f"-fuse-ld={self.linker}"] if self.linker else []
        linker.append(str(self.around.folder / self.around.link_input))
        return {
            "sources": [str(root / source) for source in self.sources],
            "extra_include_paths": [os.path.abspath(root / folder) for folder in self.include_paths],
            "extra_cflags": cxx.split(),
            "extra_cuda_cflags": " ".join(nvcc).split() if self.is_cuda else [],
            "extra_ldflags": [*linker, *(f"-L{root / each}" for each in (*self.library_folders, LAST)), "-lf"],
        }

    def environment(self):
        lists = {name: [str(self.root / folder) for folder in self.variables.get(name, ())] for name in VARIABLES}
        kept = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        return kept | {name: ":".join(paths) for name, paths in lists.items() if paths} | self.around.variables

    def freshly_compiled(self):
        """By the commands that torch would run, less torch's own flags. None if they fail."""
        given = self.arguments()
        folders = [f"-I{path}" for path in given["extra_include_paths"]]
        with tempfile.TemporaryDirectory() as folder:
            options = {"cwd": folder, "env": self.environment()}
            for number, source in enumerate(given["sources"]):
                if source.endswith(".cu"):
                    compiler = ["nvcc", *folders, *given["extra_cuda_cflags"], "-Xcompiler=-fPIC"]
                else:
                    compiler = [*self.around.compiler, *folders, *given["extra_cflags"], "-fPIC"]
                if run(*compiler, "-c", source, "-o", f"{number}.o", **options).returncode:
                    return None
            link = [*self.around.compiler, "0.o", "1.o", "-shared", *given["extra_ldflags"], "-o", "fresh.so"]
            if run(*link, *(cuda_runtime() if self.is_cuda else ()), **options).returncode:
                return None
            return number_in(f"{folder}/fresh.so")

    def loaded(self):
        """The library's path, or None if the load fails."""
        if self.chance.random() < 0.7:
            loader._versions.clear()  # as in a new process
        with mock.patch.dict(os.environ, self.environment(), clear=True), contextlib.suppress(opbuild.OpBuildError):
            return cpp_extension.load("layout", **self.arguments(), is_python_module=False)


def cuda_runtime():
    [found] = {line for line in run("nvcc", "--dryrun", "x.o").stderr.splitlines() if "LIBRARIES=" in line}
    return [*(word.strip('"') for word in found.split() if word.startswith('"-L')), "-lcudart_static"]


def number_in(library):
    function = ctypes.CDLL(library).number
    function.restype = ctypes.c_long
    return function()


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.texts = []

    def emit(self, record):
        self.texts.append(record.getMessage())


def compare(folder, seed, changes, compiler, linker=""):
    """Change one layout so many times. Returns a count of each outcome, and a line for each wrong one."""
    layout = Layout(Path(folder, "project"), seed, compiler, linker)
    counts, wrong, cache = collections.Counter(), [], Path(folder, "cache")
    logging.getLogger("opbuild").addHandler(warnings := Warnings())
    previous = None
    with mock.patch.dict(os.environ, OPBUILD_CACHE_DIR=str(cache)):
        for step in range(changes + 1):
            change = layout.change() if step else "start"
            warnings.texts.clear()
            expected, library = layout.freshly_compiled(), layout.loaded()
            found = library and number_in(library)
            if found == expected:
                outcome = "both fail" if found is None else "same number" if found == previous else "another number"
            elif expected is None and any("using the stored" in text for text in warnings.texts):
                outcome = "served with a warning"  # a folder is absent, and the build has failed without it
            else:
                outcome = "wrong"
                wrong.append(f"seed {seed}, step {step}, {change}: {found} for {expected}")
            counts[outcome] += bool(step)
            previous = expected
            if expected is not None and layout.chance.random() < 0.15:
                before = sorted(cache.glob("*/logs/*"))
                layout.copy_and_add_a_checkpoint()
                counts["copies"] += 1
                may_build = layout.names_its_path or layout.around.link_input.endswith(".cpp")
                previous = layout.freshly_compiled() if may_build else expected
                if number_in(layout.loaded()) != previous:
                    wrong.append(f"seed {seed}, step {step}: a copy has another number")
                if not may_build and sorted(cache.glob("*/logs/*")) != before:
                    wrong.append(f"seed {seed}, step {step}: a copy was built again")
    logging.getLogger("opbuild").removeHandler(warnings)
    return counts, wrong
