"""Precompiles the preamble of a C++ source, keeps the result in the cache, and checks the result before each use.

The cache key is a digest of the preprocessed preamble, so a changed header can never give a stale result.
"""

from __future__ import annotations

import collections
import contextlib
import os
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from opbuild.base import settings
from opbuild.base.system import digest, records
from opbuild.cache.deps.inputs import Words
from opbuild.cache.objects.command import CommandResult
from opbuild.cache.objects.fast import declarations
from opbuild.cache.objects.fast.job import NAME_FLAG, HeaderJob, write_files
from opbuild.cache.objects.fast.preprocessed import code_in, digest_of
from opbuild.cache.store import header_room, lock, publish, size_limit
from opbuild.cache.store.layout import SHORT
from opbuild.errors import logger
from opbuild.toolchain.flags import flag_paths
from opbuild.toolchain.flags.options import Trait, having

_HEADER, _LIGHTER, _SEAL = "opening.h", "lighter", "seal.json"  # `prune` recognises a folder by opening.h
# gcc picks up HEADER.gch by itself. clang's file has another name, or clang would use it even when preprocessing.
_IMAGE_OF_GCC, _IMAGE_OF_CLANG = f"{_HEADER}.gch", "opening.pch"
_SHORTEST_PREAMBLE = 2 << 20  # characters. For a shorter preamble, the checks cost what precompiling saves.
_BYTES_PER_CHARACTER = {_IMAGE_OF_GCC: 48, _IMAGE_OF_CLANG: 11}
# These wrappers cannot cache or distribute a compile that uses a precompiled header.
_WRAPPERS = ("ccache", "distcc", "icecc")
_PRAGMA = re.compile(r"\n *#pragma +(?:GCC +|clang +)?(\w+)(.*)")
# These pragmas are safe: they apply only to the next statement, or only affect warnings.
_WITHOUT_STATE = re.compile(
    r"(?:unroll|nounroll|loop|ivdep|novector|message|warning|region|endregion|mark|nv_\w+|diag_\w+)\b"
    r"|diagnostic +(?:ignored|warning|push|pop)|omp +(?!declare|begin|requires)"
)
_OF_OPTIONS = ("push_options", "pop_options", "target", "optimize")
_MOST_NAMES = 100  # the limit on names to check, as each name costs a search of the preamble


Run = Callable[[Words], CommandResult]


def is_possible(job: HeaderJob) -> bool:
    """Return whether the compiler and its flags allow a precompiled header."""
    programs = " ".join(os.path.basename(os.path.realpath(word)) for word in job.host)
    forces_a_header = any(path.option in having(Trait.HEADER) for path in flag_paths.paths_in(job.command.compiler))
    return not (job.command.is_cuda or forces_a_header or any(name in programs for name in _WRAPPERS))


def _leaves_a_pragma_in_force(preamble: str) -> bool:
    """Return whether a pragma such as `pack` still applies after the preamble. Precompiling may lose the pragma."""
    depths = collections.Counter[str]()
    for name, arguments in _PRAGMA.findall(preamble):
        kind, words = "options" if name in _OF_OPTIONS else name, re.findall("[a-z]+", name + arguments)
        if _WITHOUT_STATE.match(name + arguments):
            continue
        if "push" in words or "pop" in words:
            depths[kind] += 1 if "push" in words else -1
        elif not depths[kind]:
            return True
    return any(depths.values())


def _may_change_its_templates(preamble: str, later_code: str) -> bool:
    """Return whether the later code declares anything that could change how the preamble's templates instantiate.

    That means any declaration in a namespace of the preamble. In the global namespace, it means an operator, a
    specialisation, or a name that the preamble calls or forward-declares.
    """
    patterns = set()
    for name, namespaces, _ in declarations.declared_in(later_code):
        if not (namespaces or name):
            return True
        # Each pattern starts with the literal word and then looks behind, which makes the search quick.
        word = namespaces[0] if namespaces else name
        patterns.add(rf"{word}(?<=namespace {word})\b" if namespaces else rf"{word}(?<![\w:.>]{word})\s*[(<;]")
    return len(patterns) > _MOST_NAMES or any(re.search(pattern, preamble) for pattern in patterns)


def _checksum(folder: Path) -> int:
    """Return the CRC of the folder's files, except the seal. SHA-256 would take seconds without CPU support."""
    checksum = 0
    for path in sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _SEAL):
        with open(path, "rb", buffering=0) as file:
            while block := file.read(1 << 18):
                checksum = zlib.crc32(block, checksum)
    return checksum


class PrecompiledHeader:
    """The precompiled header for one source's preamble, which may not have been made yet.

    `preamble_digest` is the digest of the preamble, preprocessed with the `lighter` headers if there are any.
    """

    def __init__(self, job: HeaderJob, preamble_digest: str, lighter: Mapping[str, str]) -> None:
        self._job, self._cache, self._preamble_digest, self._lighter = (
            job,
            job.workspace.cache,
            preamble_digest,
            lighter,
        )
        [self._unit] = job.ordinary
        self._later_code = code_in(self._unit.after_preamble)
        self._image = _IMAGE_OF_CLANG if job.is_clang else _IMAGE_OF_GCC
        self._preamble = "".join(piece.text for piece in self._unit.in_preamble)
        # clang can instantiate templates while precompiling, but the templates then miss the source's declarations.
        later = "\n".join(self._later_code)
        self._instantiates = job.is_clang and not _may_change_its_templates(self._preamble, later)
        self._key = digest.for_value([job.flags_key, job.real_flags, preamble_digest, lighter, self._instantiates])
        self.folder = self._cache.headers / self._key[:SHORT]
        self._search = (f"-I{self.folder / _LIGHTER}",) if lighter else ()
        self._by_name = (*self._search, "-include", str(self.folder / _HEADER))

    @property
    def flags(self) -> Words:
        return (*self._search, "-include-pch", str(self.folder / self._image)) if self._job.is_clang else self._by_name

    def is_whole(self) -> bool:
        """Return whether the precompiled header exists and still matches its checksum."""
        seal = records.read(self.folder / _SEAL)
        with contextlib.suppress(OSError):
            return seal.get("key") == self._key and seal.get("checksum") == _checksum(self.folder)
        return False

    def gives_the_same_tokens(self, *, as_text: bool = False) -> bool:
        """Return whether using this header gives the expected preamble, and leaves the later tokens unchanged."""
        [command] = self._job.passes_with(self._by_name)
        if not (unit := self._job.preprocess(command)):
            return False
        before = [piece for piece in unit.pieces[: unit.start] if piece.files[-1] != str(self.folder / _HEADER)]
        if as_text or self._job.is_clang:
            has_the_preamble = digest_of(before) == self._preamble_digest
        else:
            has_the_preamble = unit.precompiled_header == str(self.folder / self._image)
        with contextlib.suppress(OSError):
            os.utime(self.folder)  # pruning goes by this time of last use
        return has_the_preamble and code_in(unit.pieces[unit.start :]) == self._later_code

    def discard(self) -> None:
        """Remove the precompiled header, and prevent builds from making it again for a day."""
        self._job.remember(["cannot be precompiled", self._key], True)
        self._withdraw()

    def _withdraw(self) -> None:
        with contextlib.suppress(OSError):
            publish.withdraw(self._cache, self.folder)

    def make(self, run: Run) -> bool:
        """Precompile the preamble if it is long, safe to precompile and fits the cache. Return whether that worked."""
        if (length := len(self._preamble)) < _SHORTEST_PREAMBLE or _leaves_a_pragma_in_force(self._preamble):
            return False
        with lock.hold(self._cache, "a precompiled header", f"header-{self.folder.name}", lambda: True):
            if self.is_whole():
                return True
            if self._job.recall(["cannot be precompiled", self._key]):
                return False
            self._withdraw()
            limit = settings.cache_max_size()
            try:
                if header_room.make_room(self._cache, limit, length * _BYTES_PER_CHARACTER[self._image]):
                    self._precompile(run, limit)
                    return True
            except OSError as error:
                logger.info("the preamble of %s is not precompiled: %s", self._job.command.source, error)
                self.discard()
        return False

    def _precompile(self, run: Run, limit: int) -> None:
        """Precompile, or raise OSError. The header's text goes to its final path first, as compilers record paths."""
        job, header = self._job, str(self.folder / _HEADER)
        assert self._unit.preamble
        with publish.staging(self._cache) as staging:
            texts = {f"{_LIGHTER}/{name}": text for name, text in self._lighter.items()}
            write_files(staging / "text", {_HEADER: self._unit.preamble.text, **texts})
            self._cache.headers.mkdir(exist_ok=True)
            (staging / "text").rename(self.folder)
            if not self.gives_the_same_tokens(as_text=True):
                raise OSError("the source would have other tokens")

            compiler = [word for word in job.compiler_with(self._search) if not word.startswith(NAME_FLAG)]
            manner = ["-Xclang", "-fno-pch-timestamp"] if job.is_clang else []
            manner += ["-fpch-instantiate-templates"] if self._instantiates else []
            image = staging / "image"
            result = run((*compiler, *manner, "-x", "c++-header", header, "-o", str(image)))
            if result.problem:
                raise OSError(str(result.problem))
            # Check the tokens again: the preamble may use the op's name, or a header may have changed meanwhile.
            as_compiled = job.preprocess([*compiler, "-E", "-x", "c++"], header)
            if not as_compiled or digest_of(each for each in as_compiled.pieces if each.files) != self._preamble_digest:
                raise OSError("the precompiled header has other tokens")

            size = image.stat().st_size
            if not header_room.make_room(self._cache, limit, size, is_written=True):
                raise OSError("there is no room for it")
            image.rename(self.folder / self._image)
        records.write(self.folder / _SEAL, {"key": self._key, "checksum": _checksum(self.folder)})
        size_limit.note_growth(self._cache, self.folder)
        said = "opbuild: %s: the headers with which %s opens were precompiled for later builds, into %d MB of the cache"
        logger.warning(said, job.workspace.label, job.command.source.name, size // 10**6)
