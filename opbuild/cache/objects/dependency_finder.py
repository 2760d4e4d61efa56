"""Finds the dependencies of one compile, from the depfile, the preprocessor and the text of the files."""

from __future__ import annotations

import functools
import itertools
import os

from opbuild.cache.deps import include_names, tracker
from opbuild.cache.deps.inputs import BuildInputs, Words
from opbuild.cache.deps.recorder import Dependencies, Files, is_under
from opbuild.cache.objects.command import Command
from opbuild.cache.objects.workspace import Workspace
from opbuild.errors import SourcesChanged, Unsupported
from opbuild.toolchain.flags import flag_paths, options
from opbuild.toolchain.flags.options import Trait


class DependencyFinder:
    """A finder that one workspace's commands share, since they mostly use the same folders and headers."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._search_folders: dict[Words, list[str]] = {}
        self._names_in = functools.cache(include_names.in_supplied)
        self._flags_of = functools.cache(self._own_flags)

    def _own_flags(self, compiler: Words) -> Words:
        """Return the flags with real paths. Drop the compilers, and hide the folders of torch, Python and CUDA."""
        workspace = self._workspace
        supplied = {*workspace.owners.versioned, *workspace.owners.stamped}

        def real(path: flag_paths.NamedPath) -> str:
            there = workspace.real_path(path)
            if path.is_folder and there in supplied:
                return "/usr/include"  # a placeholder: records ignore system folders
            return there if path.is_folder or os.path.isfile(there) else path

        flags = itertools.dropwhile(lambda word: not word.startswith("-"), compiler)
        return tuple(flag_paths.rewritten(options.without(Trait.HOST, flags), real))

    def inputs_of(self, command: Command) -> BuildInputs:
        return BuildInputs((command.source,), cxx_flags=self._flags_of(command.compiler))

    def _searched_by(self, command: Command) -> list[str]:
        if command.compiler not in self._search_folders:
            searched = map(self._workspace.real_path, self._workspace.preprocessor(command).search_folders())
            outside = [path.rstrip("/") for path in searched if not path.startswith(str(self._workspace.folder))]
            self._search_folders[command.compiler] = outside
        return self._search_folders[command.compiler]

    def after(self, command: Command, files: Files, of_fast_command: Dependencies | None = None) -> Dependencies:
        """Return a successful compile's dependencies. If given, `of_fast_command` takes the place of the depfile."""
        workspace, found = self._workspace, tracker.named_in(self._flags_of(command.compiler))
        found.shortcuts = of_fast_command.shortcuts if of_fast_command else set()
        listed = of_fast_command.listed if of_fast_command else workspace.take_depfile(command.depfile)
        found.listed = {path for path in listed if not path.startswith(f"{workspace.folder}/")}
        if str(command.source) not in found.listed:
            needed = "a compiler that lists what it reads, with -MD"
            fix = "take the options that start with -M out of its flags"
            raise Unsupported(f"cannot tell what {workspace.label} was built from", needed, fix=fix)
        own = set(filter(files.is_own, found.listed))
        for path in own:
            if not files.scanner.is_file(path):
                raise SourcesChanged.during_build(workspace.label, path)

        found.folders = self._searched_by(command)
        found.in_others = set[str]().union(*map(self._names_in, found.listed - own))
        macros = "\n".join(flag for flag in command.compiler if flag.startswith("-D"))
        texts = [*map(files.in_header, own), include_names.in_source(macros)]
        if "__has_include" in macros or ".inc" in macros or any(text.needs_preprocessor for text in texts):
            conditions = {line for text in texts for line in text.conditions}
            found.from_macros = workspace.preprocessor(command).names_from_macros(conditions)
        found.tested = {name for text in (*texts, found.from_macros) for name in text.tested}
        # As with torch's headers, an assertion's message may name the folder in which another build had the header.
        is_installed = is_under(workspace.installed_folders)
        in_project = (files.in_header(path) for path in own if not is_installed(os.path.dirname(path)))
        found.holds_paths = any(text.names_itself for text in (*in_project, texts[-1]))
        found.holds_the_time = any(text.reads_the_clock for text in texts)
        return found
