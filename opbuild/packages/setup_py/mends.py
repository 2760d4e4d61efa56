"""Changes a package's command where torch's own would fail. Every other word stays as torch wrote it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from opbuild.base import settings
from opbuild.base.system import programs
from opbuild.cache.deps.inputs import Words
from opbuild.packages import channel
from opbuild.packages.setup_py import cuda
from opbuild.packages.setup_py.architectures import Architectures
from opbuild.packages.setup_py.capture import Step
from opbuild.toolchain import torch_build
from opbuild.toolchain.cuda.toolkit import place_of_nvcc
from opbuild.toolchain.flags import flag_words, options
from opbuild.toolchain.flags.options import Trait

_STANDARD = re.compile(r"(?:^|(?<=std=))(c|gnu)\+\+([0-9][0-9a-z])\b")
_YEARS = {"98": 0, "0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "2c": 26}


def is_for_nvcc(words: Words) -> bool:
    return "nvcc" in os.path.basename(words[place_of_nvcc(words)]) and place_of_nvcc(words) < len(programs_in(words))


def programs_in(words: Words) -> Words:
    """Return the compiler, after any launcher."""
    count = next((place for place, word in enumerate(words) if word.startswith(("-", "@")) or word.endswith(".o")), 1)
    return words[:count]


def _is_same_compiler(first: str, second: str) -> bool:
    """Return whether both are drivers of one compiler, as gcc and g++ are."""
    paths = [programs.locate(name) or name for name in (first, second)]
    spellings = (paths, map(os.path.realpath, paths))
    return any(len({re.sub(r"(?:[gc]\+\+|g?cc|\+\+)(?=[^/]*$)", "", path) for path in each}) == 1 for each in spellings)


class Mender:
    """Serves one package, and says each kind of change once."""

    def __init__(self, label: str) -> None:
        self._label, self._standard = label, torch_build.probe().oldest_accepted_standard
        self.cuda: cuda.CudaSetup | None = None  # once a command has needed it
        self._architectures: Architectures | None = None

    def _say(self, text: str) -> None:
        channel.current().say(f"{self._label}: {text}")

    def _with_new_enough_standard(self, words: Words) -> Words:
        if not any(word.rstrip("/").endswith("/torch/include") for word in words):
            return words

        def raised(old: re.Match[str]) -> str:
            if (int(old[2]) if old[2] not in _YEARS and old[2].isdigit() else _YEARS.get(old[2], 99)) >= self._standard:
                return old[0]
            self._say(f"-std={old[0]} is raised to {old[1]}++{self._standard}, as this torch's headers refuse it")
            return f"{old[1]}++{self._standard}"

        def names_it(before: str, word: str) -> bool:
            return before in ("-std", "--std") or bool(re.match(r"(?!-D).*-std=", word))

        pairs = zip(("", *words), words, strict=False)
        return tuple(_STANDARD.sub(raised, word) if names_it(before, word) else word for before, word in pairs)

    def _with_accepted_host(self, words: Words, setup: cuda.CudaSetup) -> Words:
        named = flag_words.values_of("nvcc", words, options.having(Trait.HOST))
        is_packages_own = bool(named) and named[-1] != settings.environment().get("CC")
        if is_packages_own or _is_same_compiler(named[-1] if named else "gcc", setup.host):
            return words
        self._say(f"nvcc calls {setup.host} in the place of {named[-1] if named else 'gcc'}")
        return (*options.without(Trait.HOST, words), "-ccbin", setup.host)

    def _as_it_would_run(self, step: Step) -> Words:
        """Return the words, with those that nvcc takes from variables and that any tool takes from files."""
        words = step.words
        if is_for_nvcc(words):
            place = place_of_nvcc(words) + 1
            first, last = settings.words("NVCC_PREPEND_FLAGS"), settings.words("NVCC_APPEND_FLAGS")
            words = (*words[:place], *first, *words[place:], *last)
        return tuple(map(str, flag_words.with_response_files(self._label, words, step.cwd)))

    def mended(self, steps: Sequence[Step]) -> list[Words]:
        commands = [self._with_new_enough_standard(self._as_it_would_run(step)) for step in steps]
        for_nvcc, mended = list(filter(is_for_nvcc, commands)), []
        for words in commands:
            if is_for_nvcc(words) or (
                (home := settings.text("CUDA_HOME")) and f"-I{home.rstrip('/')}/include" in words
            ):
                setup = self.cuda = self.cuda or cuda.require()
                words += tuple(word for folder in setup.header_folders for word in ("-isystem", folder))
                if is_for_nvcc(words):
                    self._architectures = self._architectures or Architectures(setup, self._label, self._say)
                    words = self._architectures.mended(self._with_accepted_host(words, setup), for_nvcc)
                if {"-dlink", "-dlto"} <= {*words}:
                    words = (cuda.nvcc_for_device_link(words[0]), *words[1:])
            mended.append(words)
        return mended
