"""Decides which of the headers that torch's umbrella headers bring a unit can do without, and leaves those out.

An umbrella header only gathers others. Its trimmed copy is made from the installed one, and includes those that stay
and every header of the system's that the others would have brought.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from opbuild.deps.header_names import FRONTEND
from opbuild.objects.fast import declarations
from opbuild.objects.fast.declarations import WORD, Declaration, Kind
from opbuild.objects.fast.expansion import DEFINITION, Include, PreprocessedFile

_OPERATORS = "ATen/ops/"
_GATHERING = ("torch/extension.h", "torch/torch.h", "torch/all.h", "torch/types.h", "ATen/ATen.h")
_OF_OPERATORS = ("ATen/Functions.h", "ATen/NativeFunctions.h", "ATen/NativeMetaFunctions.h", "ATen/Operators.h")
UMBRELLAS = (*_GATHERING, *_OF_OPERATORS)
_ALWAYS = (*UMBRELLAS, "ATen/Tensor.h")
# How one of torch's headers calls an operator whose own header it does not include.
_USE = re.compile(r"(?:\b(?:at|native|torch|symint|meta)::|(?:[(,=?{;]|return|[^:]:)\s*)(?=(\w+)(?:[(<]|::))")
_USE_OF_A_SCHEMA = re.compile(r"\b_ops::(\w+)")  # as Tensor's methods do, which need none of the functions


def _is_left_out_of(umbrella: str, header: str) -> bool:
    if umbrella in _GATHERING:
        return bool(header) and header not in _ALWAYS
    return umbrella in _OF_OPERATORS and header.startswith(_OPERATORS)


class _Reach:
    """Tells whether code with the words `named` can meet a declaration that is to be left out."""

    def __init__(self, named: set[str], staying: list[Declaration], leaving: list[Declaration]) -> None:
        def names_in(declared: list[Declaration], *kinds: Kind) -> set[str]:
            return {each.name for each in declared if each.kind in kinds}

        def full_names_in(declared: list[Declaration]) -> set[tuple[str, ...]]:
            return {(*each.namespaces, each.name) for each in declared if each.kind is not Kind.ADDITION}

        self._named = named
        self._namespaces = {"at", "c10", "std", *named}  # torch's own has all that is in the first two
        for alias in (each for each in staying if each.kind is Kind.ALIAS and each.name in named):
            if alias.heading.split()[0] == "namespace":  # such as py
                self._namespaces.update(WORD.findall(alias.heading))
        self._of_arguments = {each.namespaces for each in staying if each.kind is Kind.CLASS}
        self._types = names_in(staying, Kind.CLASS, Kind.ALIAS)
        self._absent = full_names_in(leaving) - full_names_in(staying)
        self._staying_classes, self._leaving_classes = names_in(staying, Kind.CLASS), names_in(leaving, Kind.CLASS)

    def meets(self, declared: Declaration) -> bool:
        kind, namespaces, name, heading = declared
        is_in_reach = self._namespaces.issuperset(namespaces)
        if kind is Kind.ADDITION:
            can_apply = (*namespaces, name) not in self._absent and name != "hash"  # no code compiles without its hash
        elif kind is Kind.OPERATOR:
            can_apply = is_in_reach or namespaces in self._of_arguments
        elif name not in self._named:
            return False
        elif is_in_reach:
            only_repeats_a_type = name in self._types and heading.split()[0] in ("using", "typedef")
            return not only_repeats_a_type
        else:
            can_apply = kind is Kind.FUNCTION and namespaces in self._of_arguments
        return can_apply and not any(self._is_an_absent_type(word, namespaces) for word in WORD.findall(heading))

    def _is_an_absent_type(self, word: str, namespaces: tuple[str, ...]) -> bool:
        is_class = word in self._leaving_classes
        return is_class and (word not in self._staying_classes or (*namespaces, word) in self._absent)


class Headers:
    """torch's headers, as one unit reads them when nothing is left out."""

    def __init__(self, unit: PreprocessedFile) -> None:
        everything = list(unit.walk())
        self._readings: dict[str, list[PreprocessedFile]] = {}
        for reading in everything:
            if reading.owner.torchs_name:
                self._readings.setdefault(reading.owner.torchs_name, []).append(reading)
        others = (reading for reading in everything if not reading.owner.torchs_name)
        self._asked_for = {name for reading in others for name, _ in self._targets(reading) if name}
        self.umbrellas = [name for name in self._readings if name in UMBRELLAS]
        self._declared_in = functools.cache(self._declarations)

    def _target(self, includer: str, include: Include) -> str:
        """Return the name of the header that is included, or nothing if it is not one of torch's."""
        if include.opened:
            return include.opened.owner.torchs_name
        name = include.spelling[1:-1].removeprefix(FRONTEND)
        if name not in self._readings and include.spelling.startswith('"'):
            name = os.path.normpath(os.path.join(os.path.dirname(includer), name))
        return name if name in self._readings else ""

    def _targets(self, reading: PreprocessedFile) -> Iterator[tuple[str, Include]]:
        return ((self._target(reading.owner.torchs_name, include), include) for include in reading.includes)

    def _declarations(self, header: str) -> list[Declaration]:
        return [each for reading in self._readings[header] for each in declarations.declared_in(reading.code)]

    def _brought_by(self, headers: Iterable[str], kept: set[str]) -> set[str]:
        """Return these headers and all that they include, less what is kept already."""
        new = set(headers) - kept
        waiting = list(new)
        for header in waiting:  # it grows on the way
            for reading in self._readings[header]:
                for name, _ in self._targets(reading):
                    if name and name not in kept and name not in new and not _is_left_out_of(header, name):
                        new.add(name)
                        waiting.append(name)
        return new

    def _that_matter(self, kept: set[str], named: set[str]) -> set[str]:
        """Return the other headers that declare something which code with these words can meet."""
        staying, leaving = list[Declaration](), dict[str, list[Declaration]]()
        for header in self._readings:
            if header.startswith(_OPERATORS):
                continue
            if header in kept:
                staying += self._declared_in(header)
            else:
                leaving[header] = self._declared_in(header)
        reach = _Reach(named, staying, [each for declared in leaving.values() for each in declared])
        return {header for header, declared in leaving.items() if any(map(reach.meets, declared))}

    @functools.cached_property
    def _operators(self) -> dict[str, list[tuple[str, set[str]]]]:
        """Return, by each operator's name, each header that declares it, with the namespaces that must be named besides
        at.
        """
        index: dict[str, list[tuple[str, set[str]]]] = {}
        for header in self._readings:
            for declared in self._declared_in(header) if header.startswith(_OPERATORS) else ():
                index.setdefault(declared.name, []).append((header, set(declared.namespaces) - {"at"}))
        return index

    def _operators_named(self, names: set[str], words: set[str]) -> set[str]:
        candidates = (each for name in names for each in self._operators.get(name, ()))
        return {header for header, namespaces in candidates if namespaces <= words}

    def _operators_used_by(self, header: str) -> set[str]:
        code = "" if header.startswith(_OPERATORS) else "".join(reading.code for reading in self._readings[header])
        scopes = {
            scope for scope in ("native", "_ops", "symint", "meta") if f"{scope}::" in code or f" {scope} " in code
        }
        schemas = (each for name in _USE_OF_A_SCHEMA.findall(code) for each in self._operators.get(name, ()))
        of_schemas = {declaring for declaring, namespaces in schemas if "_ops" in namespaces}
        return of_schemas | self._operators_named(set(_USE.findall(code)), scopes)

    def _with_macros(self, written: set[str]) -> set[str]:
        """Return the headers that define a macro which text with these words uses or tests, directly or through
        another.
        """
        definitions: dict[str, list[tuple[str, str]]] = {}
        for header, readings in self._readings.items():
            for name, body in DEFINITION.findall("".join(reading.text for reading in readings)):
                definitions.setdefault(name, []).append((header, body))
        headers, waiting = set(), list(written)
        for word in waiting:  # it grows on the way
            for header, body in definitions.pop(word, ()):
                headers.add(header)
                waiting += WORD.findall(body)
        return headers

    def needed_for(self, *, written: set[str], named: set[str], kept_anyway: Iterable[str] = ()) -> set[str]:
        """Return the headers that stay, for code that has the words `written`, and `named` once its macros are
        expanded.
        """
        kept: set[str] = set()
        wanted = self._asked_for | self._with_macros(written) | self._operators_named(named, named)
        wanted.update(self._readings.keys() & kept_anyway)
        while new := self._brought_by(wanted, kept):
            kept |= new
            wanted = self._that_matter(kept, named).union(*map(self._operators_used_by, new))
        return kept

    def words_left_out(self, kept: set[str]) -> set[str]:
        """Return all that the other headers declare, with the namespaces."""
        words = set[str]()
        for header in self._readings.keys() - kept:
            for declared in self._declared_in(header):
                words.update((declared.name, *declared.namespaces))
        return words

    def _in_place_of(self, header: str, include: Include, kept: set[str]) -> Iterator[str]:
        if not header or header in kept:
            yield f"<{header}>" if header else include.spelling
        elif include.opened:
            for name, inner in self._targets(include.opened):
                yield from self._in_place_of(name, inner, kept)

    def trimmed(self, kept: set[str]) -> dict[str, str]:
        """Return the text of each umbrella, by its name."""
        texts = {name: self._trimmed(self._readings[name][0], kept) for name in self.umbrellas}
        by_full_path = {FRONTEND + name: f"#include <{name}>\n" for name in texts if name.startswith("torch/")}
        return texts | by_full_path

    def _trimmed(self, umbrella: PreprocessedFile, kept: set[str]) -> str:
        replacements, included = {}, set[str]()
        for name, include in self._targets(umbrella):
            if _is_left_out_of(umbrella.owner.torchs_name, name):
                new = [each for each in dict.fromkeys(self._in_place_of(name, include, kept)) if each not in included]
                included.update(new)
                replacements[f"#include {include.spelling}\n"] = "".join(f"#include {each}\n" for each in new)
        with Path(umbrella.path).open(errors="surrogateescape") as lines:
            return "".join(replacements.get(line, line) for line in lines)
