"""Lists what a preprocessed header declares outside classes and functions. It errs toward too much.

This is no parser of C++. It only has to find whatever could take part in a user's code in silence: overloads,
operators and specialisations. If it misses anything else, the compiler says that a name is undeclared.
"""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

_LITERAL = re.compile(
    r"""R"([^ ()\\\n]{0,16})\((?s:.*?)\)\1"|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\[^\n][0-9a-fA-F]*)'|\n#.*"""
)
_ATTRIBUTE = re.compile(r"__attribute(?:__)? *\(\((?:[^()]|\([^()]*\))*\)\)|\[\[.*?\]\]|alignas\([^()]*\)")
_NAMESPACE = re.compile(r"\s*(?:(inline\s+)?namespace\b\s*([\w:]*)|extern)\s*")
_TEMPLATE_PARAMETERS = re.compile(r"\btemplate\s*<(?:[^<>]|<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>)*>")
_CLASS = re.compile(r"\s*(?:struct|class|union|enum)\s+(?:class\s+|struct\s+)?((?:\w+::)*)(\w+)\s*(<|$|final|:(?!:))")
_ALIAS = re.compile(r"\s*(?:using|namespace)\s+(\w+)\s*=")
_ARGUMENTS = re.compile(r"<[^<>]*>")
_NAME_AT_END = re.compile(r"(?:(\w+)(?:<>)?\s*::\s*~?)?\b(\w+)(<>)?\s*(?:\[[^\]]*\]\s*)*$")
WORD = re.compile(r"[A-Za-z_]\w*")


class Kind(enum.Enum):
    """How a declaration comes to take part in other code."""

    CLASS = enum.auto()  # these three, when the code has their name
    ALIAS = enum.auto()
    VALUE = enum.auto()
    FUNCTION = enum.auto()  # also through the namespace of an argument's type
    OPERATOR = enum.auto()  # as a function, but with no name
    ADDITION = enum.auto()  # a specialisation or a member's definition; its name is that of what it adds to


class Declaration(NamedTuple):
    """One of them, with all the words up to its body."""

    kind: Kind
    namespaces: tuple[str, ...]
    name: str
    heading: str


def without_literals(code: str) -> str:
    return _LITERAL.sub(" ", code)


def _headings(code: str) -> Iterator[tuple[tuple[str, ...], str, bool]]:
    """Yield the namespaces around each declaration, its text up to any body, and whether it has one."""
    scopes: list[list[str]] = []
    depth = 0  # within a body
    *pieces, _ = re.split(r"([{};])", _ATTRIBUTE.sub(" ", without_literals(code)))
    for text, sign in zip(pieces[::2], pieces[1::2], strict=True):
        if depth:
            depth += (sign == "{") - (sign == "}")
        elif sign == "}":
            del scopes[-1:]
        elif sign == "{" and (opening := _NAMESPACE.fullmatch(text)):
            scopes.append([] if opening[1] else WORD.findall(opening[2] or ""))
        else:
            depth = int(sign == "{")
            yield tuple(name for scope in scopes for name in scope), text, sign == "{"


def _without_arguments(text: str) -> str:
    """Replace each outermost list of template arguments by <>."""
    while (shorter := _ARGUMENTS.sub("\0", text)) != text:
        text = shorter
    return text.replace("\0", "<>")


def _kind_and_name(heading: str, *, has_body: bool) -> tuple[Kind, str] | None:
    is_template = "template" in heading
    text = _TEMPLATE_PARAMETERS.sub(" ", heading) if is_template else heading
    if found := _CLASS.match(text):
        outer, name, following = found.groups()
        if outer or following == "<":
            return Kind.ADDITION, name
        return (Kind.CLASS, name) if has_body or is_template else None  # or it only announces a class
    if found := _ALIAS.match(text):
        return Kind.ALIAS, found[1]
    if re.search(r"\boperator\b", text):
        return Kind.OPERATOR, ""
    before, sign = re.split(r"(\(|=|$)", _without_arguments(text).replace("decltype(", "decltype["), maxsplit=1)[:2]
    if not (found := _NAME_AT_END.search(before)):
        return None
    owner, name, arguments = found.groups()
    if before.split()[0] in ("using", "typedef"):
        return Kind.VALUE if owner else Kind.ALIAS, name
    if owner or arguments or re.match(r"\s*template\s*<\s*>", heading):
        return Kind.ADDITION, owner or name
    return None if name == "static_assert" else (Kind.FUNCTION if sign == "(" else Kind.VALUE, name)


@functools.cache  # an op's units read the same headers
def declared_in(code: str) -> list[Declaration]:
    declared = []
    for namespaces, heading, has_body in _headings(code):
        if found := _kind_and_name(heading, has_body=has_body):
            declared.append(Declaration(found[0], namespaces, found[1], heading))
    return declared
