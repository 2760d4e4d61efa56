"""Asks a unit's preprocessor where it searches, and which names of files the unit's macros give."""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

from opbuild.compile.commands import Unit, Words, is_cuda
from opbuild.compile.plan import Plan
from opbuild.compile.tracking import mentions
from opbuild.compile.tracking.mentions import Mentions
from opbuild.errors import Unsupported
from opbuild.probe import tools

_PATIENCE = 600  # seconds, for all of torch's headers from a slow file system
_SEARCH_LIST = re.compile(r'#include "\.\.\." search starts here:\n(.*)\nEnd of search list', re.DOTALL)
_NOT_SEARCHED = re.compile(r'^ignoring nonexistent directory "(.*)"$', re.MULTILINE)
_DEFINITION = re.compile(r"^#(define|undef) (\w+)(.*)$", re.MULTILINE)
_INCLUDE = re.compile(r"^#(?:include|include_next|import) .*$", re.MULTILINE)
# clang shows each -include flag there as a directive. Those are known from the flags, and by less than a full path.
_BUILT_IN_TEXT = re.compile(r'^# [0-9]+ "<built-in>".*\n(?:(?!# [0-9]).*\n)*', re.MULTILINE)
_STRING = r'"((?:\\.|[^"\\\n])*)"'
_TESTS = ("__has_include", "__has_include_next", "__has_embed")
_LINE_MARKER = re.compile(r'^# [0-9]+ "(.*)"[ 0-9]*$', re.MULTILINE)
_STAND_IN, _BIT, _END = "OPBUILD_TESTED", "OPBUILD_BIT", "OPBUILD_END"
_OUTPUT = "preprocessed.txt"


class Preprocessor:
    """That of one unit, which is built in `folder`. nvcc has a pass for the host and one for each architecture."""

    def __init__(self, plan: Plan, unit: Unit, folder: Path) -> None:
        self._op, self._host, self._unit, self._folder = plan.op, plan.command, unit, folder

    @functools.cached_property
    def passes(self) -> list[Words]:
        """The command of each, less the files that it reads and writes. That for the host comes last."""
        unit = self._unit
        if not is_cuda(unit.source):
            return [(*unit.compiler, "-E")]
        one_thread = (word for word in unit.compiler if not word.startswith("--threads="))  # or nvcc 12.0 fails
        steps = self._ask([*one_thread, "--dryrun", "-c", unit.input])
        lines = map(shlex.split, re.findall(r"^#\$ (.* -E .*)$", steps, re.MULTILINE))
        passes = [words[: words.index(unit.input)] for words in lines if unit.input in words]
        passes.sort(key=lambda words: not any("__CUDA_ARCH__=" in word for word in words))
        # The host compiler may be a script in the build folder.
        return [(re.sub(r"^\./", lambda _: f"{self._folder}/", program), *flags) for program, *flags in passes]

    def _cannot_tell(self, needed: str) -> Unsupported:
        return Unsupported(f"cannot tell what {self._op} was built from", needed, fix="set CXX to gcc or clang")

    def _ask(self, command: Iterable[str]) -> str:
        answer = tools.ask(list(command), cwd=self._folder, patience=_PATIENCE)
        if answer.problem:
            raise answer.problem.error(f"cannot tell what {self._op} was built from")
        return answer.output

    def search_folders(self) -> list[str]:
        """All that it searches, and those that it would if they existed."""
        empty = self._folder / f"empty{Path(self._unit.input).suffix}"
        empty.touch()
        # The list comes before any header is read, so a failure after it does no harm.
        answers = [
            tools.ask([*words, "-v", empty.name, "-o", os.devnull], cwd=self._folder) for words in self.passes[-1:]
        ]
        output = "".join(answer.output for answer in answers)
        if not (listed := _SEARCH_LIST.search(output)):
            raise self._cannot_tell("a compiler that lists its search folders, with -E -v")
        return [line[1:] for line in listed[1].split("\n") if line.startswith(" ")] + _NOT_SEARCHED.findall(output)

    def _preprocessed(self, words: Words) -> str:
        self._ask([*words, "-dD", "-dI", "-w", self._unit.input, "-o", _OUTPUT])
        return os.fsdecode((self._folder / _OUTPUT).read_bytes())

    def value_and_words(self, macro: str, is_wanted: Callable[[str], object]) -> tuple[int | None, set[str]]:
        """The number that a macro has at the end of the unit, and the words that come from the wanted files."""
        tests = [f"#if ({macro} + 0) >> {bit} & 1\n{_BIT} {bit}\n#endif" for bit in range(64)]
        question = self._folder / f"question{Path(self._unit.input).suffix}"
        question.write_text("\n".join([f"#ifdef {macro}", _END, *tests, "#endif", ""]))
        self._ask([*self.passes[-1], "-w", "-include", self._unit.input, question.name, "-o", _OUTPUT])
        _, *pieces = _LINE_MARKER.split(os.fsdecode((self._folder / _OUTPUT).read_bytes()))
        wanted = [text for file, text in zip(pieces[::2], pieces[1::2], strict=True) if is_wanted(file)]
        answer = "".join(text for file, text in zip(pieces[::2], pieces[1::2], strict=True) if file == question.name)
        value = sum(1 << int(bit) for bit in re.findall(rf"{_BIT} ([0-9]+)", answer))
        return value if _END in answer else None, set(re.findall(r"\w+", " ".join(wanted)))

    def _tested_names(self, text: str, conditions: Iterable[str]) -> set[str]:
        """No option shows what __has_include was given. So the preprocessor expands each condition again, as text.

        It does that after every change of a macro that can reach such a condition, which covers each state in which
        the condition can have been read.
        """
        definitions = _DEFINITION.findall(text)
        uses: dict[str, set[str]] = {}
        for _, name, body in definitions:
            uses.setdefault(name, set()).update(re.findall(r"\w+|##", body))
        reach = {condition: _reached(condition, uses) for condition in conditions}
        testing = [condition for condition, names in reach.items() if not names.isdisjoint(_TESTS)]
        relevant = set[str]().union(*(reach[condition] for condition in testing))
        lines = []
        for directive, name, body in definitions:
            if name not in _TESTS:
                lines.append(f"#{directive} {name}{body}")
                if name in relevant or "##" in relevant:  # pasting can make any name
                    lines += testing
        replay = re.sub(rf"\b(?:{'|'.join(_TESTS)})\b", _STAND_IN, "\n".join([*lines, *testing, _END, ""]))
        (self._folder / "replay.cc").write_bytes(os.fsencode(replay))
        # It fails at states in which a macro is not yet what the condition expects, and goes on.
        command = [*self._host, *(["-ferror-limit=0"] if "__clang__" in uses else []), "-E", "-P", "replay.cc"]
        without_errors = ["/bin/sh", "-c", '"$@" 2>/dev/null', "sh", *command]
        output = tools.ask(without_errors, cwd=self._folder, patience=_PATIENCE).output
        if not re.search(rf"^\s*{_END}$", output, re.MULTILINE):
            raise self._cannot_tell("a preprocessor that expands the op's uses of __has_include")
        names = {quoted or angled for quoted, angled in re.findall(rf'{_STAND_IN}\s*\(\s*(?:"(.+?)"|<(.+?)>)', output)}
        return names | {name.replace(" ", "") for name in names}

    def names_from_macros(self, conditions: Iterable[str]) -> Mentions:
        """`conditions` are those of the op's own files."""
        found = Mentions()
        for words in self.passes:
            text = self._preprocessed(words)
            includes = _INCLUDE.findall(_BUILT_IN_TEXT.sub("", text))
            found.update(mentions.in_source("\n".join(includes)))
            tested = self._tested_names(text, conditions)
            found.update(Mentions(searched=tested, beside=tested, tested=tested))
            found.add_assembler_inputs(_assembly_in(text))
        return found


def _reached(condition: str, uses: dict[str, set[str]]) -> set[str]:
    """Every word that expanding the condition can meet."""
    reached = set(re.findall(r"\w+", condition))
    queue = list(reached)
    for word in queue:  # it grows on the way
        new = uses.get(word, set()) - reached
        reached |= new
        queue += new
    return reached


def _assembly_in(text: str) -> str:
    """The text, with adjacent string literals joined and their quotes unescaped."""
    code = re.sub(r"^#.*$", "", text, flags=re.MULTILINE)
    strings = ("".join(re.findall(_STRING, run[0])) for run in re.finditer(rf"(?:{_STRING}\s*)+", code))
    return "\n".join([code, *strings]).replace('\\"', '"').replace("\\t", " ")
