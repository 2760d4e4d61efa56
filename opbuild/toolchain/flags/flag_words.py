"""Splits the flags that users wrote into words, and the words into options with their values."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator

from opbuild.errors import OpBuildError, Unsupported
from opbuild.toolchain.flags import flag_paths
from opbuild.toolchain.flags.options import Trait, having, is_known

_RESPELT, _JOINED = having(Trait.RESPELT), having(Trait.JOINED)
# Matches one flag in a string of several flags. The next flag starts at a dash after a space, outside quotes.
_ONE_FLAG = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\S|\s+(?=[^\s-]))+"""


_WORD_IN_A_FILE = r"""(?:\\.|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^ \t\n\r\f\v])+"""
_QUOTED_PART = r"""\\(.)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'"""
_WORD_IN_NVCCS_FILE = r"""(?:\\.|"(?:\\.|[^"\\])*"|[^ \t\n\r])+"""
_DEEPEST_FILE = 20


class Word(str):
    """A flag that is exactly one argument already, and must not be split again."""


def _lines(op: str, flags: Iterable[object]) -> Iterator[str]:
    if isinstance(flags, str):
        raise OpBuildError(f"cannot build {op}", "a list of flags", f"the string {flags!r}", "put it in a list")
    for item in flags:
        flag = item if isinstance(item, Word) else str(item).strip()
        if re.search(r"[\n\r\0]", flag):
            raise OpBuildError(f"cannot build {op}", "flags of one line", repr(flag), "remove the line break")
        yield flag


def _is_a_path(flag: str) -> bool:
    return os.path.exists(flag) or (flag.startswith(("-I", "-L")) and os.path.exists(flag[2:]))


def as_a_shell_would(op: str, flags: Iterable[object] | None) -> list[Word]:
    """Split flags that were written for torch's `load`, which passes them through ninja to a shell.

    ninja's $$ becomes one $. Variables and patterns are not expanded.
    """
    words: list[str] = []
    for line in filter(None, _lines(op, flags or ())):
        try:
            words += [line] if _is_a_path(line) else shlex.split(line.replace("$$", "$"))
        except ValueError as error:
            raise Unsupported(f"cannot build {op}", "flags with balanced quotes", f"{flags}: {error}") from None
    return list(map(Word, words))


def needs_a_shell(flag: str) -> bool:
    """Return whether torch's shell would run a command in this flag, or expand a variable, a pattern or a ~."""
    live = re.sub(r"""\\\$\$|\\.|'[^']*'|("(?:\\.|[^"\\])*")""", lambda part: part[1] or "", flag)
    if re.search(r"`|\$\$", re.sub(r"\\\$\$|\\.", "", live)):
        return True
    unquoted = re.sub(r'"(?:\\.|[^"\\])*"', "", live).split()
    return any(word.startswith("~") or ("*" in word and not word.startswith("-")) for word in unquoted)


def starting_at(folder: str | os.PathLike[str], words: Iterable[str]) -> list[Word]:
    """Return the words, with each relative path that exists in `folder` replaced by its absolute path there."""

    def moved(path: str) -> str:
        there = os.path.join(folder, path)
        is_there = path and not path.startswith("-") and os.path.exists(there)
        return flag_paths.absolute(there) if is_there else path

    whole_words = (f"@{moved(word[1:])}" if word.startswith("@") else moved(word) for word in words)
    return list(map(Word, flag_paths.rewritten(whole_words, moved)))


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text, flags=re.DOTALL)


def words_of_response_file(text: str) -> list[str]:
    """Split the text as gcc, clang and linkers do. Unlike in a shell, a backslash escapes any character anywhere."""

    def unquoted(part: re.Match[str]) -> str:
        return part[1] or _unescaped(part[2] or part[3] or "")

    words = re.findall(_WORD_IN_A_FILE, text, re.DOTALL)
    return [re.sub(_QUOTED_PART, unquoted, word, flags=re.DOTALL) for word in words]


def words_of_options_file(text: str) -> list[str]:
    """Split the text as nvcc splits its --options-file.

    Single quotes are ordinary characters. nvcc first removes one level of backslashes, and then removes each double
    quote that is not escaped.
    """
    words = map(_unescaped, re.findall(_WORD_IN_NVCCS_FILE, text, re.DOTALL))
    return [re.sub(r'(\\.)|"', r"\1", word, flags=re.DOTALL) for word in words]


def with_response_files(op: str, words: Iterable[str], folder: str | os.PathLike[str], depth: int = 0) -> list[Word]:
    """Replace each @file and nvcc --options-file by the file's words. A relative path is first tried in `folder`."""

    def located(path: str) -> str:
        return next(filter(os.path.isfile, (os.path.join(folder, path), path)), "")

    def held_by(path: str, split: Callable[[str], list[str]] = words_of_response_file) -> list[Word]:
        if depth > _DEEPEST_FILE:
            raise OpBuildError(f"cannot build {op}", "response files that do not name each other in a circle", path)
        try:
            with open(located(path) or path, "rb") as file:
                return with_response_files(op, split(os.fsdecode(file.read())), folder, depth + 1)
        except OSError as error:
            found = f"{path}: {error.strerror}"
            raise OpBuildError(f"cannot read a response file of {op}", found=found, fix="correct the path") from None

    expanded: list[str] = []
    remaining = iter(words)
    for word in remaining:
        previous = expanded[-1] if expanded else ""
        option, _, value = word.partition("=")
        forwarded = re.fullmatch(r"(-W[lpa],|-Xcompiler=)@([^,]+)", word)
        if option in having(Trait.RESPONSE):
            paths = (value or next(remaining, "")).split(",")
            expanded += [each for path in paths for each in held_by(path, words_of_options_file)]
        elif forwarded and located(forwarded[2]):
            expanded += [forwarded[1] + each for each in held_by(forwarded[2])]
        elif word.startswith("@") and previous in having(Trait.TO_HOST):
            expanded[-1:] = [f"-Xcompiler={each}" for each in held_by(word[1:])]
        elif word.startswith("@") and (previous != "-Xlinker" or located(word[1:])):
            expanded += held_by(word[1:])
        else:
            expanded.append(word)
    return list(map(Word, expanded))


def libraries_in(words: Iterable[str]) -> list[str]:
    """Return the name of each library that a link command gives with -l, also through -Wl or -Xlinker."""
    parts = [part for word in words if word != "-Xlinker" for part in word.removeprefix("-Wl,").split(",")]
    attached = [match[1] for part in parts if (match := re.fullmatch(r"(?:-l|--library=)(.+)", part))]
    return attached + [name for option, name in itertools.pairwise(parts) if option in ("-l", "--library")]


def _split(flag: str) -> Iterator[str]:
    """Split a string of several flags, which torch's shell allows. Quotes stay as they are."""
    for part in re.findall(_ONE_FLAG, flag):
        option, _, value = part.strip().partition(" ")
        is_string_escaped_for_a_shell = re.fullmatch(r'-D\w+=\\"[^"]*\\"', part)
        if value and option in having(Trait.VALUE):
            yield from (option, value.strip())
        elif is_string_escaped_for_a_shell:
            yield part.replace('\\"', '"')
        else:
            yield part.strip()


def words_of(op: str, flags: Iterable[object]) -> Iterator[str]:
    for flag in filter(None, _lines(op, flags)):
        if isinstance(flag, Word) or _is_a_path(flag):
            yield flag
        else:
            yield from _split(flag)


def options(op: str, flags: Iterable[object]) -> Iterator[tuple[str, str | None]]:
    """Yield (option, value) for options that take a value, in any spelling, and (flag, None) for other flags."""
    words = words_of(op, flags)
    for word in words:
        name, equals, value = word.partition("=")
        if word in having(Trait.FORWARDS):
            yield from ((word, None), (next(words, ""), None))
        elif word in _RESPELT:
            yield word, next(words, "")
        elif equals and name in _RESPELT:
            yield name, value
        elif word.startswith(_JOINED) and not is_known(word):
            option = next(filter(word.startswith, _JOINED))
            yield option, word.removeprefix(option)
        else:
            yield word, None


def values_of(source: str, words: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """Return the values of the `wanted` options in `words`. `source` names the words' variable, for error messages."""
    return [value for option, value in options(source, map(Word, words)) if value and option in wanted]
