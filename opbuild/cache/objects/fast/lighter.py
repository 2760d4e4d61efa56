"""Chooses a lighter set of torch's headers for a source, if the source can mean nothing else with that.

The sets are fixed and whole. "The rest" is what the full headers have and a set lacks. test_the_rest.py
has clang list all that the rest could change without being named.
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
# What each set has in the place of the two headers that the umbrellas consist of. The smaller set comes first.
SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "tensors": {"torch/all.h": _TENSORS, "torch/python.h": _TENSORS},
    "casters": {"torch/all.h": _TENSORS, "torch/python.h": (*_TENSORS, *_CASTERS)},
}
# The sets have these names, which lead to a class that they only announce and the rest defines.
GUARDED_NAMES = frozenset(
    {
        *("grad_fn", "grad_fn_unsafe", "grad_accumulator", "set_grad_accumulator", "try_get_grad_accumulator"),
        *("AutogradMeta", "get_autograd_meta", "materialize_autograd_meta", "Edge", "gradient_edge"),
        *("saved_variable_list", "compiled_args", "apply_with_saved"),
        *("EnumHolder", "toEnumHolder", "toModule", "Function", "BuiltinOpFunction", "getMethod", "findMethod"),
        *("preoptimizeGraph", "compilation_unit", "StrongTypePtr", "WeakTypePtr", "WeakOrStrongCompilationUnit"),
    }
)
# The rest has these names too, each in its namespaces. Nearly every source has one of them.
HARMLESS_NAMES = (
    *(("Tensor", ("torch",)), ("py", ()), ("PyObject", ())),  # declared again, as what they already are
    ("toString", ("torch", "jit")),  # takes only the rest's own types
    ("synchronize", ("c10", "cuda")),  # a Symbol, which cannot be called
)
_ALWAYS_OPEN = ("at", "c10")  # torch:: leads to both
_OPENS_A_NAMESPACE = re.compile(r"namespace\s+(?:(\w+)\s*=\s*)?([\w:]+)\s*;")
_OF_A_CLASS_OR_STD = re.compile(r"(?:\.|->|\bstd\s*::)\s*\w+")


def is_found_by_argument(namespaces: Sequence[str]) -> bool:
    """Return whether a set can give code a type from this namespace, and with that its functions, unasked."""
    return bool(re.fullmatch(r"(at|c10)(::.*)?|torch(::jit|::detail)?", "::".join(namespaces)))


def _namespaces_in(code: str) -> set[str]:
    """Return the words that the code may use as namespaces."""
    words = {*re.findall(r"\b(\w+)\s*::", code), *WORD.findall(" ".join(re.findall(r"\bnamespace\b[^;{]*", code)))}
    return words | {"pybind11"} if "py" in words else words


class NeedsTheRest(Exception):
    """The source may mean something else with this set. The text says why, and is for the user."""


class Rest(NamedTuple):
    """What one pass of the preprocessor loses with one set."""

    opening_digest: str  # of the opening without it
    declared: Sequence[Declaration]
    open_namespaces: Sequence[str]  # whose names the set's using-directives and aliases make visible

    def first_reached_by(self, code: str) -> str:
        """Return a name by which this code can reach the rest, or nothing."""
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
    """One of the sets, for one source whose opening ends with an umbrella header."""

    def __init__(self, job: HeaderJob, name: str) -> None:
        self._job, self.name = job, name
        assert job.workspace.lighter_headers
        self._torchs_name = functools.cache(HeaderNames(job.workspace.lighter_headers).torchs)
        self._folder = f"{job.command.name}-{name}"
        self.flags = (f"-I{job.workspace.folder / self._folder if job.workspace.runs_in else self._folder}",)

    @functools.cached_property
    def headers(self) -> dict[str, str]:
        """Return the text of each header that hides one of torch's. It keeps all that comes from outside torch."""
        unit = self._job.ordinary[-1]
        assert unit.opening
        pieces = unit.pieces[unit.opening.last_start : unit.opening.end]
        if self._torchs_name(pieces[0].files[-1]) not in UMBRELLAS:
            raise NeedsTheRest(f"{unit.opening.last_name} is not torch's own")
        replaced = SETS[self.name]
        includes: dict[str, list[str]] = {}
        for piece in (piece for piece in pieces if piece.included_as):
            if self._job.files.is_own(piece.files[-1]):
                raise NeedsTheRest(f"torch's headers include {piece.files[-1]}")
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
        """Return the unit as each pass of the preprocessor reads it with this set."""
        write_files(self._job.workspace.folder, self.files)
        units = [unit for unit in map(self._job.preprocess, self._job.passes_with(self.flags)) if unit and unit.opening]
        if len(units) < len(self._job.ordinary):
            raise NeedsTheRest("it does not preprocess with fewer")
        return units

    def _rest(self, full: Preprocessed, light: Preprocessed) -> Rest:
        """Compare the openings. A system header need only be in both, as the order of includes changes its text."""
        in_full, in_light = _by_file(full.in_opening), _by_file(light.in_opening)
        for path in in_full.keys() | in_light.keys():
            before, after = in_full.get(path, []), in_light.get(path, [])
            if not self._torchs_name(path):
                if not (before and after) and code_in(before or after):
                    raise NeedsTheRest(f"it would {'lose' if before else 'gain'} {path}")
            elif before and after and _texts(before) != _texts(after) and code_in(before) != code_in(after):
                raise NeedsTheRest(f"{self._torchs_name(path)} expands differently with fewer")
        lost = [piece for piece in full.in_opening if os.path.normpath(piece.files[-1]) not in in_light]
        declared = dict.fromkeys(declarations.declared_in("\n".join(code_in(lost))))
        directives = _OPENS_A_NAMESPACE.findall("".join(_texts(light.in_opening)))
        opened = {word for alias, names in directives if alias != "py" for word in WORD.findall(names)}
        return Rest(
            light.opening_digest,
            [each for each in declared if each.name and each[:2] not in HARMLESS_NAMES],
            sorted(opened),
        )

    @functools.cached_property
    def rests(self) -> list[Rest]:
        """Return the rest for each pass. It depends on the opening alone, so an edit can use an earlier finding."""
        about = ["the rest", self.headers, [unit.opening_digest for unit in self._job.ordinary]]
        if not (rests := self._job.recall(about)):
            rests = list(map(self._rest, self._job.ordinary, self.units))
            self._job.remember(about, rests)
        return [Rest(*rest) for rest in rests]

    def _read_earlier(self, unit: Preprocessed) -> Iterator[Piece]:
        """Yield what other libraries' headers have before the umbrella. Their templates can see what comes later."""
        assert unit.opening
        for piece in unit.pieces[unit.start : unit.opening.last_start]:
            included = next((path for path in piece.files if not self._job.files.is_own(path)), "")
            name = included and self._torchs_name(included)
            if name.startswith("torch/") and name not in (*_TENSORS, *_CASTERS, "torch/library.h"):
                raise NeedsTheRest(f"it includes {name} first")
            if included and self.name == "tensors" and self._torchs_name(piece.files[-1]).startswith("pybind11/"):
                raise NeedsTheRest("pybind11 needs torch's casters")
            if included and not name and "/c++/" not in piece.files[-1]:
                yield piece

    def check_names(self) -> None:
        """Raise NeedsTheRest if the source, or a header that the set does not have, names anything of the rest."""
        earlier = [list(self._read_earlier(unit)) for unit in self._job.ordinary]
        for unit, rest, before in zip(self._job.ordinary, self.rests, earlier, strict=True):
            own = [piece for piece in unit.after_opening if unit.is_own(piece)]
            others = [*before, *(piece for piece in unit.after_opening if not unit.is_own(piece))]
            for who, pieces in (("it", own), ("a header that it includes", others)):
                if name := rest.first_reached_by("\n".join(code_in(pieces))):
                    raise NeedsTheRest(f"{who} may use {name}")

    def check_tokens(self) -> None:
        """Raise NeedsTheRest unless all that follows the opening has the same tokens with this set."""
        for full, light in zip(self._job.ordinary, self.units, strict=True):
            if code_in(full.after_opening) != code_in(light.after_opening):
                raise NeedsTheRest("it has other tokens with fewer")


def sets_for(job: HeaderJob) -> Iterator[LighterSet]:
    """Yield the sets that are worth a check, the smallest first. There are none unless the source opens with torch."""
    if all(unit.opening and unit.opening.last_name in UMBRELLAS for unit in job.ordinary):
        uses_pybind11 = "pybind11" in _namespaces_in("\n".join(code_in(job.ordinary[-1].after_opening)))
        yield from (LighterSet(job, name) for name in list(SETS)[uses_pybind11:])
