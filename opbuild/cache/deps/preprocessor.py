"""Asks the preprocessor which folders it searches for a source, and which file names the source's macros produce."""

from __future__ import annotations

import functools
import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path

from opbuild.base.system import tools
from opbuild.cache.deps import include_names
from opbuild.cache.deps.include_names import IncludeNames
from opbuild.cache.deps.inputs import Words
from opbuild.errors import Unsupported
from opbuild.toolchain.cuda.toolkit import place_of_nvcc
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait

_TIMEOUT = 600  # seconds, for all of torch's headers from a slow file system
_SEARCH_LIST = re.compile(r'#include "\.\.\." search starts here:\n(.*)\nEnd of search list', re.DOTALL)
_NOT_SEARCHED = re.compile(r'^ignoring nonexistent directory "(.*)"$', re.MULTILINE)
_DEFINITION = re.compile(r"^#(define|undef) (\w+)(.*)$", re.MULTILINE)
_INCLUDE = re.compile(r"^#(?:include|include_next|import) .*$", re.MULTILINE)
# clang prints each -include flag as an #include under <built-in>. Skip those lines: the flags already name the files.
_BUILT_IN_TEXT = re.compile(r'^# [0-9]+ "<built-in>".*\n(?:(?!# [0-9]).*\n)*', re.MULTILINE)
_STRING = r'"((?:\\.|[^"\\\n])*)"'
_TESTS = ("__has_include", "__has_include_next", "__has_embed")
_LINE_MARKER = re.compile(r'^# [0-9]+ "(.*)"[ 0-9]*$', re.MULTILINE)
_STAND_IN, _BIT, _END = "OPBUILD_TESTED", "OPBUILD_BIT", "OPBUILD_END"


class Preprocessor:
    """The preprocessor of one compile, which runs in `cwd`. nvcc has a host pass and a pass for each architecture."""

    def __init__(self, label: str, host: Words, compiler: Words, source: str, folder: Path, cwd: Path) -> None:
        """Prepare to ask about one source.

        `host` is the bare C++ compiler. `compiler` is the compile's command with all its flags. `folder` is a private
        folder for scratch files.
        """
        self._label, self._host, self._compiler, self._input, self._cwd = label, host, compiler, source, cwd
        self._scratch = f"{folder}/scratch/{os.urandom(4).hex()}"  # the prefix of this instance's scratch files
        (folder / "scratch").mkdir(exist_ok=True)

    @functools.cached_property
    def passes(self) -> list[Words]:
        """Return the command of each preprocessing pass, without its input and output files. The host pass is last."""
        if not self._input.endswith(".cu"):
            return [(*self._compiler, "-E")]
        nvcc = self._compiler[place_of_nvcc(self._compiler) :]
        one_thread = options.without(Trait.THREADS, nvcc)  # nvcc 12.0 fails on --dryrun with --threads
        steps = self._ask([*one_thread, "--dryrun", "-c", self._input])
        lines = map(shlex.split, re.findall(r"^#\$ (.* -E .*)$", steps, re.MULTILINE))
        passes = [words[: words.index(self._input)] for words in lines if self._input in words]
        passes.sort(key=lambda words: not any("__CUDA_ARCH__=" in word for word in words))
        # The host compiler may be a script in the build folder.
        return [(re.sub(r"^\./", lambda _: f"{self._cwd}/", program), *flags) for program, *flags in passes]

    def _write(self, name: str, text: str) -> str:
        Path(path := f"{self._scratch}-{name}").write_bytes(os.fsencode(text))
        return path

    def _output_of(self, command: Iterable[str]) -> str:
        output = Path(f"{self._scratch}-output")
        self._ask([*command, "-o", str(output)])
        try:
            return os.fsdecode(output.read_bytes())
        finally:
            output.unlink()

    def _cannot_tell(self, needed: str) -> Unsupported:
        return Unsupported(f"cannot tell what {self._label} was built from", needed, fix="set CXX to gcc or clang")

    def _ask(self, command: Iterable[str]) -> str:
        answer = tools.ask(list(command), cwd=self._cwd, timeout=_TIMEOUT)
        if answer.problem:
            raise answer.problem.error(f"cannot tell what {self._label} was built from")
        return answer.output

    def search_folders(self) -> list[str]:
        """Return the folders that the preprocessor searches, including the folders that it skips as nonexistent."""
        empty = self._write(f"empty{Path(self._input).suffix}", "")
        # The compiler prints the folders before it reads any header, so a later failure does no harm.
        answers = [tools.ask([*words, "-v", empty, "-o", os.devnull], cwd=self._cwd) for words in self.passes[-1:]]
        output = "".join(answer.output for answer in answers)
        if not (listed := _SEARCH_LIST.search(output)):
            raise self._cannot_tell("a compiler that lists its search folders, with -E -v")
        return [line[1:] for line in listed[1].split("\n") if line.startswith(" ")] + _NOT_SEARCHED.findall(output)

    def value_and_words(self, macro: str, is_wanted: Callable[[str], object]) -> tuple[int | None, set[str]]:
        """Return a macro's final value, or None if undefined, and the words in the files that `is_wanted` accepts."""
        tests = [f"#if ({macro} + 0) >> {bit} & 1\n{_BIT} {bit}\n#endif" for bit in range(64)]
        text = "\n".join([f"#ifdef {macro}", _END, *tests, "#endif", ""])
        question = self._write(f"question{Path(self._input).suffix}", text)
        _, *pieces = _LINE_MARKER.split(self._output_of([*self.passes[-1], "-w", "-include", self._input, question]))
        wanted = [text for file, text in zip(pieces[::2], pieces[1::2], strict=True) if is_wanted(file)]
        answer = "".join(text for file, text in zip(pieces[::2], pieces[1::2], strict=True) if file == question)
        value = sum(1 << int(bit) for bit in re.findall(rf"{_BIT} ([0-9]+)", answer))
        return value if _END in answer else None, set(re.findall(r"\w+", " ".join(wanted)))

    def _tested_names(self, text: str, conditions: Iterable[str]) -> set[str]:
        """Return the file names that these #if conditions pass to __has_include, after macro expansion.

        No compiler option shows those names. So this replays the macro definitions in `text`, and has the preprocessor
        expand each condition as ordinary text. A condition is expanded again after every change of a macro that it can
        reach, which covers every state in which the real compile can have evaluated it.
        """
        definitions = _DEFINITION.findall(text)
        uses: dict[str, set[str]] = {}
        for _, name, body in definitions:
            uses.setdefault(name, set()).update(re.findall(r"\w+|##", body))
        reach = {condition: _words_reached_from(condition, uses) for condition in conditions}
        testing = [condition for condition, names in reach.items() if not names.isdisjoint(_TESTS)]
        relevant = set[str]().union(*(reach[condition] for condition in testing))
        lines = []
        for directive, name, body in definitions:
            if name not in _TESTS:
                lines.append(f"#{directive} {name}{body}")
                if name in relevant or "##" in relevant:  # token pasting can produce any macro's name
                    lines += testing
        replay = re.sub(rf"\b(?:{'|'.join(_TESTS)})\b", _STAND_IN, "\n".join([*lines, *testing, _END, ""]))
        source = self._write("replay.cc", replay)
        # The replay has errors wherever a macro is not yet defined as a condition expects. The preprocessor must go on.
        command = [*self._host, *(["-ferror-limit=0"] if "__clang__" in uses else []), "-E", "-P", source]
        without_errors = ["/bin/sh", "-c", '"$@" 2>/dev/null', "sh", *command]
        output = tools.ask(without_errors, cwd=self._cwd, timeout=_TIMEOUT).output
        if not re.search(rf"^\s*{_END}$", output, re.MULTILINE):
            raise self._cannot_tell("a preprocessor that expands the op's uses of __has_include")
        names = {quoted or angled for quoted, angled in re.findall(rf'{_STAND_IN}\s*\(\s*(?:"(.+?)"|<(.+?)>)', output)}
        return names | {name.replace(" ", "") for name in names}

    def names_from_macros(self, conditions: Iterable[str]) -> IncludeNames:
        """Return the file names that macros produce. `conditions` are the #if conditions in the op's own files."""
        found = IncludeNames()
        for words in self.passes:
            text = self._output_of([*words, "-dD", "-dI", "-w", self._input])
            includes = _INCLUDE.findall(_BUILT_IN_TEXT.sub("", text))
            found.update(include_names.in_source("\n".join(includes)))
            tested = self._tested_names(text, conditions)
            found.update(IncludeNames(searched=tested, beside=tested, tested=tested))
            found.add_assembler_inputs(_assembly_in(text))
        return found


def _words_reached_from(condition: str, uses: dict[str, set[str]]) -> set[str]:
    """Return every word that can appear while the condition is expanded. `uses` maps a macro to its body's words."""
    reached = set(re.findall(r"\w+", condition))
    queue = list(reached)
    for word in queue:  # the loop appends to this list
        new = uses.get(word, set()) - reached
        reached |= new
        queue += new
    return reached


def _assembly_in(text: str) -> str:
    """Return the code plus its string literals, joined and unescaped, so that an .incbin in asm() can be found."""
    code = re.sub(r"^#.*$", "", text, flags=re.MULTILINE)
    strings = ("".join(re.findall(_STRING, run[0])) for run in re.finditer(rf"(?:{_STRING}\s*)+", code))
    return "\n".join([code, *strings]).replace('\\"', '"').replace("\\t", " ")
