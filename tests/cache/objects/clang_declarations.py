"""Prints, as JSON, what clang's syntax tree has in the namespaces of a unit. It needs a Python with clang's bindings.

python3 clang_declarations.py SOURCE FLAG...
"""

import json
import os
import sys

from clang.cindex import CursorKind as Kind
from clang.cindex import Index, StorageClass, TranslationUnit, conf

CLASSES = {Kind.CLASS_DECL, Kind.STRUCT_DECL, Kind.UNION_DECL, Kind.ENUM_DECL, Kind.CLASS_TEMPLATE}
METHODS = {Kind.CXX_METHOD, Kind.CONSTRUCTOR, Kind.DESTRUCTOR, Kind.CONVERSION_FUNCTION}
FUNCTIONS = {Kind.FUNCTION_DECL, Kind.FUNCTION_TEMPLATE, *METHODS}
ALIASES = {Kind.TYPEDEF_DECL, Kind.TYPE_ALIAS_DECL, Kind.TYPE_ALIAS_TEMPLATE_DECL}
SCOPES = {Kind.NAMESPACE, Kind.UNEXPOSED_DECL}  # the second is extern "C", among others


def kind_of(cursor):
    try:
        return cursor.kind
    except ValueError:  # the bindings lag behind the library
        return Kind.UNEXPOSED_EXPR


def path_to(cursor):
    """The names of the namespaces and classes around it."""
    names = []
    while (cursor := cursor.semantic_parent) and kind_of(cursor) != Kind.TRANSLATION_UNIT:
        names[:0] = [cursor.spelling] if cursor.spelling else []
    return names


def types_in(cursor):
    """The classes that it is written with, also through aliases, but not those of its members."""
    for child in cursor.get_children():
        if kind_of(child) in (Kind.TYPE_REF, Kind.TEMPLATE_REF) and (named := child.referenced):
            yield from types_in(named) if kind_of(named) in ALIASES else ["::".join([*path_to(named), named.spelling])]
        elif kind_of(child) in (Kind.PARM_DECL, *ALIASES) and kind_of(cursor) not in CLASSES:
            yield from types_in(child)


def role_of(cursor):
    kind = kind_of(cursor)
    if kind == Kind.CLASS_TEMPLATE_PARTIAL_SPECIALIZATION:
        return "specialisation"
    if kind in CLASSES | FUNCTIONS and conf.lib.clang_getSpecializedCursorTemplate(cursor):
        return "specialisation"
    if kind in CLASSES:
        return "class" if cursor.is_definition() else "announcement"
    if kind in FUNCTIONS:
        is_operator = cursor.spelling.startswith("operator") and not cursor.spelling.isidentifier()
        return "operator" if is_operator else "function"
    if kind == Kind.VAR_DECL:
        words = {token.spelling for token in cursor.get_tokens()}
        is_initialised = cursor.is_definition() and cursor.storage_class != StorageClass.EXTERN
        return "variable" if is_initialised and "constexpr" not in words else "constant"
    roles = {Kind.USING_DIRECTIVE: "directive", Kind.FIELD_DECL: "field", Kind.UNEXPOSED_DECL: "template"}
    return roles.get(kind, "name" if kind.is_declaration() and cursor.spelling else "")


def declarations(scope, is_in_class=False):
    for cursor in scope.get_children():
        kind, file = kind_of(cursor), cursor.location.file
        if kind == Kind.NAMESPACE or (kind in SCOPES and not cursor.spelling) or kind == Kind.FRIEND_DECL:
            yield from declarations(cursor, is_in_class)
        elif file and "/torch/include/" in file.name and "/ATen/ops/" not in file.name and (role := role_of(cursor)):
            name = cursor.spelling or "::".join(child.spelling for child in cursor.get_children())
            parent = cursor.semantic_parent
            yield {
                "file": os.path.normpath(file.name),
                "role": role,
                "name": name,
                "shown": cursor.displayname or name,
                "path": path_to(cursor),
                "is_member": bool(parent) and kind_of(parent) not in {*SCOPES, Kind.TRANSLATION_UNIT, Kind.ENUM_DECL},
                "is_in_class": is_in_class,
                "types": sorted(set(types_in(cursor))),
                "parameters": sorted(
                    {t for c in cursor.get_children() if kind_of(c) == Kind.PARM_DECL for t in types_in(c)}
                ),
            }
            if kind == Kind.ENUM_DECL and not cursor.is_scoped_enum() and not is_in_class:
                yield from ({**each, "path": path_to(cursor)} for each in declarations(cursor))
            elif role in ("class", "specialisation") and kind not in (*FUNCTIONS, Kind.ENUM_DECL):
                yield from declarations(cursor, is_in_class=True)


if __name__ == "__main__":
    unit = Index.create().parse(sys.argv[1], sys.argv[2:], options=TranslationUnit.PARSE_SKIP_FUNCTION_BODIES)
    if errors := [str(each) for each in unit.diagnostics if each.severity >= each.Error]:
        sys.exit("\n".join(errors))
    json.dump(list(declarations(unit.cursor)), sys.stdout)
