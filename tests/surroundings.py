"""Random changes around a project of layouts.py: compilers, variables, system headers and link inputs."""

import os
import shutil
import subprocess

# Each of them adds to the op's number.
SOURCE = """
#include <of_the_system.h>
#ifndef WRAPPED
#define WRAPPED 0
#endif
extern "C" long linked();
static long surroundings() {
  return (((WRAPPED * 5 + OF_THE_SYSTEM) * 2 + (__GNUC__ == 4)) * 11 + __DATE__[10]) * 5 + linked();
}
"""


class Surroundings:
    """They lie in `folder`, outside the project. With `may_switch`, g++ and clang++ take turns."""

    def __init__(self, folder, chance, compiler, may_switch):
        self.folder, self.chance = folder, chance
        self.compilers = ("g++", "clang++") if may_switch and shutil.which("clang++") else (compiler,)
        self.cxx, self.module, self.date, self.link_input = compiler, None, 0, "linked.o"
        for name in ("sysroot/include", "module0", "module1"):
            (folder / name).mkdir(parents=True)
        for module in ("module0", "module1"):
            self.write_wrappers(module)
        self.upgrade_system_header()
        self.write_link_inputs()

    def write_wrappers(self, module=None):
        module, number = module or self.chance.choice(("module0", "module1")), self.chance.randint(1, 3)
        for name in self.compilers:
            (path := self.folder / module / name).write_text(
                f'#!/bin/sh\nexec {shutil.which(name)} -DWRAPPED={number} "$@"'
            )
            path.chmod(0o755)

    def upgrade_system_header(self):
        (self.folder / "sysroot/include/of_the_system.h").write_text(
            f"#define OF_THE_SYSTEM {self.chance.randint(1, 3)}"
        )

    def write_link_inputs(self):
        (self.folder / "linked.h").write_text(f"#define LINKED {self.chance.randint(1, 3)}")
        (self.folder / "linked.cpp").write_text('#include "linked.h"\nextern "C" long linked() { return LINKED; }')
        subprocess.run(["g++", "-fPIC", "-c", "linked.cpp"], cwd=self.folder, check=True)

    def switch_link_input(self):
        self.link_input = self.chance.choice(("linked.o", "linked.o", "linked.cpp"))

    def switch_compiler(self):
        self.cxx = self.chance.choice(self.compilers)

    def load_module(self):
        self.module = self.chance.choice((None, "module0", "module1"))

    def set_date(self):
        self.date = self.chance.randrange(3) * 400 * 86400

    def change(self):
        """Make a random change, and return its name."""
        of_files = (self.write_wrappers, self.upgrade_system_header, self.write_link_inputs)
        action = self.chance.choice(
            (*of_files, self.switch_link_input, self.switch_compiler, self.load_module, self.set_date)
        )
        action()
        return action.__name__

    @property
    def compiler(self):
        return [self.cxx, f"-isystem{self.folder}/sysroot/include"]

    @property
    def variables(self):
        path = [*([str(self.folder / self.module)] if self.module else []), os.environ["PATH"]]
        return {"CXX": " ".join(self.compiler), "PATH": ":".join(path), "SOURCE_DATE_EPOCH": str(self.date)}
