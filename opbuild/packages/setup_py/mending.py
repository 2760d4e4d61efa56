"""Mends a package's commands: the C++ standard, headers, libraries, the host compiler and GPU architectures."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics import submodules
from opbuild.base.diagnostics.problems import Problem
from opbuild.base.system import programs
from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch
from opbuild.cache.deps.inputs import Words
from opbuild.cache.objects.command import take_apart
from opbuild.packages.build import PackageBuild
from opbuild.packages.setup_py import cuda
from opbuild.packages.setup_py.old_sources import OldSources, uses_torch
from opbuild.toolchain import mends, torch_build
from opbuild.toolchain.chosen import Toolchain
from opbuild.toolchain.cuda import arch_mends, cuda_choice, toolkit
from opbuild.toolchain.flags import flag_paths, flag_words, options
from opbuild.toolchain.flags.options import Trait

_MANY = 3  # a build for this many GPU architectures or more gets a hint about --cuda-arch


def _is_same_compiler(first: str, second: str) -> bool:
    """Return whether both are drivers of one compiler, as gcc and g++ are."""
    paths = [programs.locate(name) or name for name in (first, second)]
    spellings = (paths, map(os.path.realpath, paths))
    return any(len({re.sub(r"(?:[gc]\+\+|g?cc|\+\+)(?=[^/]*$)", "", path) for path in each}) == 1 for each in spellings)


def _is_special(words: Words) -> bool:
    """Return whether the command names only suffixed architectures, like sm_90a. Others may then fail to compile."""
    archs = gpu.named_in(word for option in options.for_architectures(words) for word in option)
    return bool(archs) and all(arch.suffix for arch in archs)


def for_only(archs: Sequence[CudaArch], words: Words) -> Words:
    """Return the nvcc command with these architectures in the place of its own."""
    return (*options.without(Trait.ARCH, words), *gpu.gencode(archs))


def explained(problem: Problem, words: Words, cwd: Path) -> Problem:
    """Return the problem of a failed command, with better advice if its header lies in an empty git submodule."""
    folders = [(cwd / written.input).parent] if (written := take_apart(words, cwd)) else []

    def note(path: flag_paths.NamedPath) -> str:
        folders.extend([cwd / path] if path.is_folder else [])
        return path

    flag_paths.rewritten(words, note)
    return submodules.blamed_for(problem, folders)


class Mender:
    """Mends the commands of one package. `toolchain` has no CUDA toolkit until a command needs a toolkit."""

    def __init__(self, build: PackageBuild, label: str) -> None:
        self._build, self._label = build, label
        self.toolchain = Toolchain(programs.cxx() or (), torch_build.probe())
        self._standard = torch_build.probe().oldest_accepted_standard
        self._images_of = functools.cache(self._ask_for_images)
        self._old_sources = OldSources(build.root, self._say)
        self._too_old: set[CudaArch] = set()  # the entries of the default list that some source cannot be built for

    def _say(self, text: str) -> None:
        self._build.channel.say(f"{self._label}: {text}")

    def mended(self, commands: Sequence[tuple[Words, Path]]) -> list[Words]:
        """Return the mended form of each command. `commands` pairs each command with its working directory."""
        complete = [self._with_standard(self._with_all_flags(words, cwd)) for words, cwd in commands]
        are_all_special = all(map(_is_special, filter(self.toolchain.is_nvcc, complete)))
        with_cuda = [self._with_cuda(words, are_all_special=are_all_special) for words in complete]
        folders, old_sources = [cwd for _, cwd in commands], self._old_sources
        with_overload = [old_sources.with_overload(words, self.toolchain) for words in with_cuda]
        with_nvtx = old_sources.with_nvtx_headers(with_overload, folders, self.toolchain)
        return list(map(self._without_too_old, map(self.mended_link, with_nvtx, folders)))

    def mended_link(self, words: Words, cwd: Path) -> Words:
        """Return a link with only the mends for libraries. `mended` makes these too."""
        return self._old_sources.with_libraries(words, cwd, self.toolchain)

    def archs_of(self, words: Words) -> tuple[CudaArch, ...]:
        """Return the GPU architectures that a mended command builds."""
        given = options.for_architectures(words) if self.toolchain.is_nvcc(words) else []
        return gpu.merged(arch for option in given for arch in self._images_of(option))

    def has_default_list(self, words: Words) -> bool:
        """Return whether a mended command builds the default list, or what `leave_out` has left of that list."""
        choice = self.toolchain.cuda
        return bool(choice and choice.is_default and {*self.archs_of(words), *self._too_old} == {*choice.archs})

    def leave_out(self, archs: Sequence[CudaArch], source: str) -> None:
        """Take these entries out of the default list, for all commands that are mended from now on."""
        self._too_old.update(archs)
        self._say(f"{gpu.label(archs)} is left out of the default list, as {source} compiles only for newer GPUs")

    def _without_too_old(self, words: Words) -> Words:
        if not (self._too_old and self.has_default_list(words)):
            return words
        return for_only([arch for arch in self.archs_of(words) if arch not in self._too_old], words)

    def _with_all_flags(self, words: Words, cwd: Path) -> Words:
        """Add the flags that nvcc takes from variables, and that any tool takes from response files."""
        if self.toolchain.is_nvcc(words):
            place = toolkit.place_of_nvcc(words) + 1
            first, last = settings.words("NVCC_PREPEND_FLAGS"), settings.words("NVCC_APPEND_FLAGS")
            words = (*words[:place], *first, *words[place:], *last)
        return tuple(map(str, flag_words.with_response_files(self._label, words, cwd)))

    def _with_standard(self, words: Words) -> Words:
        if uses_torch(words):
            words, raised = mends.with_standard(words, self._standard)
            for old, new in raised.items():
                self._say(f"-std={old} is raised to {new}, as this torch's headers refuse it")
        return words

    def _with_cuda(self, words: Words, *, are_all_special: bool) -> Words:
        is_nvcc, home = self.toolchain.is_nvcc(words), settings.text("CUDA_HOME")
        if not (is_nvcc or (home and f"-I{home.rstrip('/')}/include" in words)):
            return words
        self.toolchain = self.toolchain if self.toolchain.cuda else cuda.require(self._build)
        words += mends.as_system_folders(self.toolchain.cuda_header_folders())
        if is_nvcc:
            words = self._with_architectures(self._with_accepted_host(words), are_all_special=are_all_special)
        return (cuda.nvcc_for_device_link(words[0]), *words[1:]) if {"-dlink", "-dlto"} <= {*words} else words

    def _with_accepted_host(self, words: Words) -> Words:
        named = options.values_of(Trait.HOST, words)[-1:]
        accepted = [word for word in self.toolchain.nvcc_host if not word.startswith("-")][-1]  # skips any ccache
        is_packages_own = named and named[0] != settings.environment().get("CC")
        if is_packages_own or _is_same_compiler(host := named[0] if named else "gcc", accepted):
            return words
        self._say(f"nvcc calls {accepted} in the place of {host}")
        return (*options.without(Trait.HOST, words), "-ccbin", accepted)

    def _ask_for_images(self, option: Words) -> tuple[CudaArch, ...]:
        """Return the GPU architectures that an option such as -gencode builds code for."""
        assert self.toolchain.toolkit
        if re.search(r"\blto_", option[-1]):  # with LTO, the GPU code is only generated by the device link
            return gpu.named_in(option)
        return toolkit.images_of(self._label, self.toolchain.nvcc_host, self.toolchain.toolkit, option)

    def _with_architectures(self, words: Words, *, are_all_special: bool) -> Words:
        """Return an nvcc command that builds for the named or the visible GPUs, and only what this nvcc can build."""
        choice, named, given = self.toolchain.cuda, self._build.request.cuda_archs, options.for_architectures(words)
        assert choice
        kit = choice.compiler
        # -arch=native means the visible GPUs, which are added below.
        own = [option for option in arch_mends.buildable(kit, given) if not option[-1].endswith("native")]
        gone = [option for option in given if option not in own]
        if dropped := gpu.named_in(word for option in gone for word in option):
            self._say(f"{gpu.label(dropped)} is left out, as nvcc {gpu.dotted(kit.version)} {cuda_choice.span(kit)}")
        images = {option: self._images_of(option) for option in own}
        if named:
            kept, added = arch_mends.for_named_gpus(kit, images, named)
        else:
            uncovered = arch_mends.for_uncovered(kit, [arch for each in images.values() for arch in each], choice.gpus)
            kept, added = own, list(filter(None, uncovered.values()))
        if own and _is_special(words) and not are_all_special:  # the package's other sources serve the other GPUs
            kept, added = kept or own[:1], []
        if not (kept or added):
            added = list(choice.archs)
        built = gpu.merged((*(arch for option in kept for arch in images[option]), *added))
        if len({*kept}) < len(images):
            self._say(f"of its own architectures, only what serves --cuda-arch is built: {gpu.label(built)}")
        elif added and own:
            self._say(f"{gpu.label(gpu.merged(added))} is added, as its own architectures do not serve that GPU")
        if choice.is_default and built == choice.archs:
            self._say(f"there is no GPU and no list, so the default is built: {gpu.label(built)}")
        if not named and (count := len({arch.capability for arch in built})) >= _MANY:
            self._say(
                f"it builds {count} architectures; `opbuild pip install --cuda-arch LIST` builds only yours, sooner"
            )
        if heirs := () if named else arch_mends.heirs_of_ptx(gone, built):
            self._say(f"the PTX of what is left out moves to {gpu.label(heirs)}, so that newer GPUs are still served")
            kept = [*kept, *((f"-gencode=arch=compute_{arch.number},code=compute_{arch.number}",) for arch in heirs)]
        if kept == given and not added:
            return words
        return (*options.without(Trait.ARCH, words), *(word for option in kept for word in option), *gpu.gencode(added))
