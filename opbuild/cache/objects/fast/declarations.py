"""Lists the names that preprocessed headers declare outside classes and functions. It may list too many.

This is not a full C++ parser. A test compares its result for torch's headers with clang's list.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_LITERAL = re.compile(
    r"""R"([^ ()\\\n]{0,16})\((?s:.*?)\)\1"|"(?:[^"\\\n]|\\.)*"|(?<![0-9])'(?:[^'\\\n]|\\[^\n][0-9a-fA-F]*)'"""
    r"|(?m:^#.*)"
)
_ATTRIBUTE = re.compile(r"__attribute(?:__)? *\(\((?:[^()]|\([^()]*\))*\)\)|\[\[.*?\]\]|alignas\([^()]*\)")
_NAMESPACE = re.compile(r"\s*(?:(inline\s+)?namespace\b\s*([\w:]*)|extern)\s*")
_TEMPLATE_PARAMETERS = re.compile(r"\btemplate\s*<(?:[^<>]|<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>)*>")
_CLASS = re.compile(r"\s*(?:struct|class|union|enum)\s+(?:class\s+|struct\s+)?((?:\w+::)*)(\w+)\s*(<|$|final|:(?!:))")
_PLAIN_ENUM = re.compile(r"\s*(?:typedef\s+)?enum\b(?!\s+(?:class|struct)\b)[^(]*")
_ALIAS = re.compile(r"\s*(?:using|namespace)\s+(\w+)\s*=")
_ARGUMENTS = re.compile(r"<[^<>]*>")
_NAME_AT_END = re.compile(r"(?:(\w+)(?:<>)?\s*::\s*~?)?\b(\w+)(<>)?\s*(?:\[[^\]]*\]\s*)*$")
_POINTER_TO_FUNCTION = re.compile(r"\s*typedef[^(]*\(\s*\*\s*(\w+)\s*\)")
WORD = re.compile(r"[A-Za-z_]\w*")


class Declaration(NamedTuple):
    """One declaration in a namespace."""

    name: str  # empty for an operator, a specialisation, or the definition of a class of another scope
    namespaces: tuple[str, ...]
    is_function: bool = False


def without_literals(code: str) -> str:
    return _LITERAL.sub(" ", code)


def _headings(code: str) -> Iterator[tuple[tuple[str, ...], str, str | None]]:
    """Yield each declaration's namespaces, its text before any body, and the start of the body or None."""
    scopes: list[list[str]] = []
    depth = 0  # the number of open braces in the current body
    pieces = re.split(r"([{};])", _ATTRIBUTE.sub(" ", without_literals(code)))
    for text, sign, following in zip(pieces[:-1:2], pieces[1::2], pieces[2::2], strict=True):
        if depth:
            depth += (sign == "{") - (sign == "}")
        elif sign == "}":
            del scopes[-1:]
        elif sign == "{" and (namespace := _NAMESPACE.fullmatch(text)):
            scopes.append([] if namespace[1] else WORD.findall(namespace[2] or ""))
        else:
            depth = int(sign == "{")
            yield tuple(name for scope in scopes for name in scope), text, following if depth else None


def _without_arguments(text: str) -> str:
    """Replace each outermost list of template arguments by <>."""
    while (shorter := _ARGUMENTS.sub("\0", text)) != text:
        text = shorter
    return text.replace("\0", "<>")


def _declared_by(heading: str, namespaces: tuple[str, ...], *, has_body: bool) -> Declaration | None:
    """Return what the heading declares, or None if it adds no name, as with the definition of a member."""
    text = _TEMPLATE_PARAMETERS.sub(" ", heading) if "template" in heading else heading
    if found := _CLASS.match(text):
        outer, name, following = found.groups()
        is_an_addition = outer or following == "<"
        return Declaration("" if is_an_addition else name, namespaces) if has_body or is_an_addition else None
    if found := _ALIAS.match(text) or _POINTER_TO_FUNCTION.match(text):
        return Declaration(found[1], namespaces)
    before, sign = re.split(r"(\(|=|$)", _without_arguments(text).replace("decltype(", "decltype["), maxsplit=1)[:2]
    if re.search(r"\boperator\b", before):
        return Declaration("", namespaces)
    if not (found := _NAME_AT_END.search(before)):
        return None
    owner, name, arguments = found.groups()
    if owner and (arguments or re.search(r"\btemplate\s*<\s*>", heading)):
        return Declaration("", namespaces)
    if before.split()[0] == "using":
        # Argument-dependent lookup finds the functions of at and c10 even without this using-declaration.
        may_be_a_function = owner not in ("at", "c10")
        return None if before.split()[1] == "namespace" else Declaration(name, namespaces, may_be_a_function)
    is_function = sign == "(" and f"{name}(static_cast<" not in text  # name(static_cast<...>) is a variable
    return None if owner or name == "static_assert" else Declaration(name, namespaces, is_function)


def declared_in(code: str) -> Iterator[Declaration]:
    for namespaces, heading, body in _headings(code):
        if body is not None and _PLAIN_ENUM.fullmatch(heading):
            yield from (Declaration(name, namespaces) for name in re.findall(r"(?:^|,)\s*(\w+)", body))
        if heading.split()[:1] == ["extern"]:  # `extern int a, b;` declares several names
            yield from (Declaration(name, namespaces) for name in re.findall(r"(\w+)\s*,", heading.partition("(")[0]))
        if declaration := _declared_by(heading, namespaces, has_body=body is not None):
            yield declaration
