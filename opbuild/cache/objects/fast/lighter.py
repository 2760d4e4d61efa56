"""Chooses a lighter set of torch's headers for a source, if the set cannot change the source's meaning.

Each set is a fixed list of whole headers. The "remaining headers" are those that torch's full headers include and the
set does not. test_remaining_headers.py uses clang to find how they could affect a source that uses none of their names.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opbuild.cache.deps.header_names import HeaderNames
from opbuild.cache.objects.fast import declarations
from opbuild.cache.objects.fast.declarations import WORD, Declaration
from opbuild.cache.objects.fast.job import HeaderJob, write_files
from opbuild.cache.objects.fast.preprocessed import UMBRELLAS, Piece, Preprocessed, code_in

_TENSORS, _CASTERS = ("torch/types.h",), ("torch/csrc/utils/pybind.h", "torch/csrc/Exceptions.h")
# For each set, the headers that replace torch/all.h and torch/python.h. The smaller set comes first.
SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "tensors": {"torch/all.h": _TENSORS, "torch/python.h": _TENSORS},
    "casters": {"torch/all.h": _TENSORS, "torch/python.h": (*_TENSORS, *_CASTERS)},
}
# The sets declare these names, but each leads to a class that only the remaining headers define.
GUARDED_NAMES = frozenset(
    {
        *("grad_fn", "grad_fn_unsafe", "grad_accumulator", "set_grad_accumulator", "try_get_grad_accumulator"),
        *("AutogradMeta", "get_autograd_meta", "materialize_autograd_meta", "Edge", "gradient_edge"),
        *("saved_variable_list", "compiled_args", "apply_with_saved"),
        *("EnumHolder", "toEnumHolder", "toModule", "Function", "BuiltinOpFunction", "getMethod", "findMethod"),
        *("preoptimizeGraph", "compilation_unit", "StrongTypePtr", "WeakTypePtr", "WeakOrStrongCompilationUnit"),
    }
)
# The remaining headers declare these names too, in the given namespaces. Nearly every source uses such a name.
HARMLESS_NAMES = (
    *(("Tensor", ("torch",)), ("py", ()), ("PyObject", ())),  # redeclared with the same meaning
    ("toString", ("torch", "jit")),  # accepts only types from the remaining headers
    ("synchronize", ("c10", "cuda")),  # a Symbol, which cannot be called
)
_ALWAYS_OPEN = ("at", "c10")  # namespace torch has using-directives for both
_OPENS_A_NAMESPACE = re.compile(r"namespace\s+(?:(\w+)\s*=\s*)?([\w:]+)\s*;")
_OF_A_CLASS_OR_STD = re.compile(r"(?:\.|->|\bstd\s*::)\s*\w+")


def is_found_by_argument(namespaces: Sequence[str]) -> bool:
    """Return whether argument-dependent lookup can reach this namespace through a type that a set supplies."""
    return bool(re.fullmatch(r"(at|c10)(::.*)?|torch(::jit|::detail)?", "::".join(namespaces)))


def _namespaces_in(code: str) -> set[str]:
    """Return the words that the code may use as namespaces."""
    words = {*re.findall(r"\b(\w+)\s*::", code), *WORD.findall(" ".join(re.findall(r"\bnamespace\b[^;{]*", code)))}
    return words | {"pybind11"} if "py" in words else words


class NeedsAllHeaders(Exception):
    """A refusal of a set that might change the source's meaning. The text gives the reason, for the user."""


class RemainingHeaders(NamedTuple):
    """The declarations that one preprocessor pass loses when a set replaces the full headers."""

    preamble_digest: str  # of the preamble, preprocessed with the lighter headers
    declared: Sequence[Declaration]
    open_namespaces: Sequence[str]  # the namespaces that the set's using-directives and aliases make visible

    def first_reached_by(self, code: str) -> str:
        """Return a name in this code that may refer to the remaining headers, or ""."""
        code = declarations.without_literals(code)
        names = set(WORD.findall(_OF_A_CLASS_OR_STD.sub(" ", code)))
        visible = {*_namespaces_in(code), *_ALWAYS_OPEN, *self.open_namespaces}
        for name, namespaces, is_function in self.declared:
            if name in names and (visible.issuperset(namespaces) or (is_function and is_found_by_argument(namespaces))):
                return "::".join((*namespaces, name))
        return min(GUARDED_NAMES.intersection(WORD.findall(code)), default="")


def _by_file(pieces: Sequence[Piece]) -> dict[str, list[Piece]]:
    files: dict[str, list[Piece]] = {}
    for piece in pieces:
        files.setdefault(os.path.normpath(piece.files[-1]), []).append(piece)
    return files


def _texts(pieces: Sequence[Piece]) -> list[str]:
    return [piece.text for piece in pieces]


class LighterSet:
    """One of the sets, for one source whose preamble ends with an umbrella header."""

    def __init__(self, job: HeaderJob, name: str) -> None:
        self._job, self.name = job, name
        assert job.workspace.lighter_headers
        self._torchs_name = functools.cache(HeaderNames(job.workspace.lighter_headers).torchs)
        self._folder = f"{job.command.name}-{name}"
        self.flags = (f"-I{job.workspace.folder / self._folder if job.workspace.runs_in else self._folder}",)

    @functools.cached_property
    def headers(self) -> dict[str, str]:
        """Return the headers that shadow torch's, by name. Each still includes the original's non-torch headers."""
        unit = self._job.ordinary[-1]
        assert unit.preamble
        pieces = unit.pieces[unit.preamble.last_start : unit.preamble.end]
        if self._torchs_name(pieces[0].files[-1]) not in UMBRELLAS:
            raise NeedsAllHeaders(f"{unit.preamble.last_name} is not torch's own")
        replaced = SETS[self.name]
        includes: dict[str, list[str]] = {}
        for piece in (piece for piece in pieces if piece.included_as):
            if self._job.files.is_own(piece.files[-1]):
                raise NeedsAllHeaders(f"torch's headers include {piece.files[-1]}")
            names = list(map(self._torchs_name, piece.files))
            if header := next(filter(replaced.__contains__, names), None):
                lines = includes.setdefault(header, [f"<{name}>" for name in replaced[header]])
                lines += [piece.included_as] if not names[-1] and names[-2] else []
        return {
            name: "".join(f"#include {each}\n" for each in dict.fromkeys(lines)) for name, lines in includes.items()
        }

    @property
    def files(self) -> dict[str, str]:
        """Return the files that `flags` need in the build folder."""
        return {f"{self._folder}/{name}": text for name, text in self.headers.items()}

    @functools.cached_property
    def units(self) -> list[Preprocessed]:
        """Return the output of each preprocessor pass with this set."""
        write_files(self._job.workspace.folder, self.files)
        units = [
            unit for unit in map(self._job.preprocess, self._job.passes_with(self.flags)) if unit and unit.preamble
        ]
        if len(units) < len(self._job.ordinary):
            raise NeedsAllHeaders("it does not preprocess with fewer")
        return units

    def _compare(self, full: Preprocessed, light: Preprocessed) -> RemainingHeaders:
        """Return what `light` lacks. Only torch's headers are compared by text: include order changes the others'."""
        in_full, in_light = _by_file(full.in_preamble), _by_file(light.in_preamble)
        for path in in_full.keys() | in_light.keys():
            before, after = in_full.get(path, []), in_light.get(path, [])
            if not self._torchs_name(path):
                if not (before and after) and code_in(before or after):
                    raise NeedsAllHeaders(f"it would {'lose' if before else 'gain'} {path}")
            elif before and after and _texts(before) != _texts(after) and code_in(before) != code_in(after):
                raise NeedsAllHeaders(f"{self._torchs_name(path)} expands differently with fewer")
        lost = [piece for piece in full.in_preamble if os.path.normpath(piece.files[-1]) not in in_light]
        declared = dict.fromkeys(declarations.declared_in("\n".join(code_in(lost))))
        directives = _OPENS_A_NAMESPACE.findall("".join(_texts(light.in_preamble)))
        opened = {word for alias, names in directives if alias != "py" for word in WORD.findall(names)}
        return RemainingHeaders(
            light.preamble_digest,
            [each for each in declared if each.name and each[:2] not in HARMLESS_NAMES],
            sorted(opened),
        )

    @functools.cached_property
    def remaining(self) -> list[RemainingHeaders]:
        """Return the remaining headers of each pass. The result is cached for these flags and this preamble."""
        about = ["the rest", self.headers, [unit.preamble_digest for unit in self._job.ordinary]]
        if not (remaining := self._job.recall(about)):
            remaining = list(map(self._compare, self._job.ordinary, self.units))
            self._job.remember(about, remaining)
        return [RemainingHeaders(*fields) for fields in remaining]

    def _read_earlier(self, unit: Preprocessed) -> Iterator[Piece]:
        """Yield other libraries' code that precedes the umbrella header. Its templates can see later declarations."""
        assert unit.preamble
        for piece in unit.pieces[unit.start : unit.preamble.last_start]:
            included = next((path for path in piece.files if not self._job.files.is_own(path)), "")
            name = included and self._torchs_name(included)
            if name.startswith("torch/") and name not in (*_TENSORS, *_CASTERS, "torch/library.h"):
                raise NeedsAllHeaders(f"it includes {name} first")
            if included and self.name == "tensors" and self._torchs_name(piece.files[-1]).startswith("pybind11/"):
                raise NeedsAllHeaders("pybind11 needs torch's casters")
            if included and not name and "/c++/" not in piece.files[-1]:
                yield piece

    def check_names(self) -> None:
        """Raise NeedsAllHeaders if the source, or a header outside the set, may name anything that the set lacks."""
        earlier = [list(self._read_earlier(unit)) for unit in self._job.ordinary]
        for unit, remaining, before in zip(self._job.ordinary, self.remaining, earlier, strict=True):
            own = [piece for piece in unit.after_preamble if unit.is_own(piece)]
            others = [*before, *(piece for piece in unit.after_preamble if not unit.is_own(piece))]
            for who, pieces in (("it", own), ("a header that it includes", others)):
                if name := remaining.first_reached_by("\n".join(code_in(pieces))):
                    raise NeedsAllHeaders(f"{who} may use {name}")

    def check_tokens(self) -> None:
        """Raise NeedsAllHeaders unless all that follows the preamble has the same tokens with this set."""
        for full, light in zip(self._job.ordinary, self.units, strict=True):
            if code_in(full.after_preamble) != code_in(light.after_preamble):
                raise NeedsAllHeaders("it has other tokens with fewer")


def sets_for(job: HeaderJob) -> Iterator[LighterSet]:
    """Yield the sets that are worth checking, smallest first. Yield none unless the preamble ends with an umbrella."""
    if all(unit.preamble and unit.preamble.last_name in UMBRELLAS for unit in job.ordinary):
        uses_pybind11 = "pybind11" in _namespaces_in("\n".join(code_in(job.ordinary[-1].after_preamble)))
        yield from (LighterSet(job, name) for name in list(SETS)[uses_pybind11:])
