"""Tells when a precompiled header could change a program although the tokens are the same."""

from __future__ import annotations

import collections
import re

from opbuild.cache.objects.fast import declarations

_PRAGMA = re.compile(r"\n *#pragma +(?:GCC +|clang +)?(\w+)(.*)")
# These apply to the next statement, or only silence a warning.
_WITHOUT_STATE = re.compile(
    r"(?:unroll|nounroll|loop|ivdep|novector|message|warning|region|endregion|mark|nv_\w+|diag_\w+)\b"
    r"|diagnostic +(?:ignored|warning|push|pop)|omp +(?!declare|begin|requires)"
)
_OF_OPTIONS = ("push_options", "pop_options", "target", "optimize")
_MOST_NAMES = 100  # each costs a search through the opening


def leaves_a_pragma_in_force(opening: str) -> bool:
    """Return whether one such as `pack` would still apply after the opening. A precompiled header may lose that."""
    depths = collections.Counter[str]()
    for name, rest in _PRAGMA.findall(opening):
        kind, words = "options" if name in _OF_OPTIONS else name, re.findall("[a-z]+", name + rest)
        if _WITHOUT_STATE.match(name + rest):
            continue
        if "push" in words or "pop" in words:
            depths[kind] += 1 if "push" in words else -1
        elif not depths[kind]:
            return True
    return any(depths.values())


def may_change_its_templates(opening: str, later_code: str) -> bool:
    """Return whether the later code declares anything that a template of the opening could see when it is instantiated.

    That is whatever lies in one of the opening's namespaces; and in the global one an operator, a specialisation, or a
    name that the opening calls or announces.
    """
    patterns = set()
    for name, namespaces, _ in declarations.declared_in(later_code):
        if not (namespaces or name):
            return True
        # Each starts with the word itself, for which a search is quick.
        word = namespaces[0] if namespaces else name
        patterns.add(rf"{word}(?<=namespace {word})\b" if namespaces else rf"{word}(?<![\w:.>]{word})\s*[(<;]")
    return len(patterns) > _MOST_NAMES or any(re.search(pattern, opening) for pattern in patterns)
