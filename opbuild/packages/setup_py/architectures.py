"""Decides which GPU architectures one nvcc command of a package builds."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch, Fit, Version
from opbuild.cache.deps.inputs import Words
from opbuild.packages.setup_py.cuda import CudaSetup
from opbuild.toolchain.cuda import cuda_choice, toolkit
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait

_MANY = 3  # architectures


def _options_in(words: Words) -> list[Words]:
    """Return each -gencode, and then -arch with any -code, which make sense only together."""
    found, remaining = [], iter(words)
    for word in remaining:
        if word in options.having(Trait.FORWARDS):
            next(remaining, "")
        elif word.partition("=")[0] in options.having(Trait.ARCH):
            found.append((word,) if "=" in word else (word, next(remaining, "")))
    each_gencode = [option for option in found if option[0].startswith(("-gencode", "--generate-code"))]
    rest = tuple(word for option in found if option not in each_gencode for word in option)
    return [*each_gencode, *([rest] if rest else [])]


def _is_special(words: Words) -> bool:
    """Return whether the source is built only for such as sm_90a, and so may not compile for any other GPU."""
    archs = gpu.named_in(word for option in _options_in(words) for word in option)
    return bool(archs) and all(arch.suffix for arch in archs)


class Architectures:
    """Serves the nvcc commands of one package. `say` is told of each change."""

    def __init__(self, setup: CudaSetup, label: str, say: Callable[[str], None]) -> None:
        self._setup, self._kit, self._label, self._say = setup, setup.toolkit, label, say
        self._images_of = functools.cache(self._ask_for_images)

    def _ask_for_images(self, option: Words) -> tuple[CudaArch, ...]:
        """Return the code that the option builds: none if nvcc has dropped it, or if it stands for the visible GPUs."""
        named = gpu.named_in(option)
        if option[-1].endswith("native") or not all(cuda_choice.builds(self._kit, arch) for arch in named):
            return ()
        if re.search(r"\blto_", option[-1]):  # the device link makes the code
            return named
        return toolkit.images_of(self._label, (self._setup.host,), self._kit, option)

    def _fit(self, own: Sequence[Words], device: Version) -> Fit:
        images = [image for option in own for image in self._images_of(option)]
        return gpu.fit(images, self._kit.version, device, self._setup.gpus.driver)

    def _serving_the_named(self, own: Sequence[Words]) -> list[Words]:
        """Return the options that are the closest for some named GPU. One such as -arch=all serves none."""
        narrow = [option for option in own if len({image.capability for image in self._images_of(option)}) == 1]
        kept = []
        for arch in self._setup.named:
            runs = [option for option in narrow if self._fit([option], arch.capability) < Fit.PTX]
            closest = max((self._images_of(option)[0].capability for option in runs), default=None)
            kept += [option for option in runs if self._images_of(option)[0].capability == closest]
        with_ptx = {arch.number for arch in self._setup.named if arch.ptx}
        return [option for option in narrow if option in kept or self._images_of(option)[0].number in with_ptx]

    def _lacking(self, own: Sequence[Words]) -> list[CudaArch]:
        """Return what must be added to these options for the named or the visible GPUs."""
        images, lacking = gpu.merged(image for option in own for image in self._images_of(option)), []
        for arch in self._setup.named:
            is_exact = gpu.merged((*images, arch)) == images
            if not (is_exact if arch.suffix or arch.ptx else self._fit(own, arch.capability) < Fit.PTX):
                lacking.append(arch)
        for device in gpu.within_reach(self._setup.gpus, self._kit.version).capabilities:
            if self._fit(own, device) is Fit.NONE and (for_device := cuda_choice.arch_for(self._kit, device)):
                lacking.append(for_device)
        return lacking

    def mended(self, words: Words, all_commands: Sequence[Words]) -> Words:
        """Return the command with the right architectures. It stays as it is if it has them."""
        given, setup = _options_in(words), self._setup
        own = list(filter(self._images_of, given))
        if dropped := gpu.named_in(word for option in given if option not in own for word in option):
            nvcc = f"nvcc {gpu.dotted(self._kit.version)} {cuda_choice.span(self._kit)}"
            self._say(f"{gpu.label(dropped)} is left out, as {nvcc}")

        kept = self._serving_the_named(own) if setup.named else own
        added = self._lacking(kept)
        if own and _is_special(words) and not all(map(_is_special, all_commands)):  # the others serve the other GPUs
            kept, added = kept or own[:1], []
        if not (kept or added):
            added = list(setup.archs)
        self._say_what_is_built(own, kept, added)
        if kept == given and not added:
            return words
        return (*options.without(Trait.ARCH, words), *(word for option in kept for word in option), *gpu.gencode(added))

    def _say_what_is_built(self, own: Sequence[Words], kept: Sequence[Words], added: Sequence[CudaArch]) -> None:
        built = gpu.merged((*(image for option in kept for image in self._images_of(option)), *added))
        if len(kept) < len(own):
            self._say(f"of its own architectures, only what serves --cuda-arch is built: {gpu.label(built)}")
        elif added and own:
            self._say(f"{gpu.label(gpu.merged(added))} is added, as its own architectures do not serve that GPU")
        if self._setup.is_default and built == self._setup.archs:
            self._say(f"there is no GPU and no list, so the default is built: {gpu.label(built)}")
        if not self._setup.named and (count := len({arch.capability for arch in built})) >= _MANY:
            self._say(
                f"it builds {count} architectures; `opbuild pip install --cuda-arch LIST` builds only yours, sooner"
            )
