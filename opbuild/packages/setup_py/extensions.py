"""Builds the extensions of one BuildExtension. torch and setuptools still write each command, and decide the order."""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from setuptools.errors import CompileError, LinkError

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.system import scratch
from opbuild.cache.objects import core
from opbuild.cache.objects.command import take_apart
from opbuild.cache.objects.workspace import CheckoutUse
from opbuild.errors import OpBuildError
from opbuild.packages import project
from opbuild.packages.build import PackageBuild
from opbuild.packages.setup_py.steps import Step, Steps

# The type of `patches._commands_going_to`. Its arguments are a compiler, a callback for compiles and one for links.
Catcher = Callable[[Any, Callable[[list[Step]], None], Callable[[Step], None]], contextlib.AbstractContextManager[None]]
_NOT_THE_PACKAGES = ("opbuild", "setuptools", "distutils", "Cython")
_CLONED_BY_UV = re.compile(r"/git-v[0-9]+/checkouts/")


class CompileFailed(OpBuildError, CompileError):  # type: ignore[misc, valid-type]
    """A build without ninja has failed. setuptools catches this type for an optional extension."""


class LinkFailed(OpBuildError, LinkError):  # type: ignore[misc, valid-type]
    """A link has failed. setuptools catches this type too."""


class _Rehearsed(Exception):
    """Stops the dry run of an extension once its compile commands are known, before anything is linked."""


def _label(command: Any) -> str:
    return project.canonical_name(command.distribution.get_name())


def _checkout_use(build: PackageBuild, command: Any) -> CheckoutUse:
    if project.is_temporary(build.root) or _CLONED_BY_UV.search(str(build.root)):
        return CheckoutUse.TEMPORARY
    is_installed_elsewhere = {"bdist_wheel", "install"}.intersection(getattr(command.distribution, "commands", ()))
    return CheckoutUse.KEPT if is_installed_elsewhere else CheckoutUse.IN_USE


def why_left_to_torch(command: Any) -> str:
    import torch

    if torch.version.hip:
        return "this torch is for ROCm"
    has_sycl = any(str(source).endswith(".sycl") for extension in command.extensions for source in extension.sources)
    return "it has SYCL sources" if has_sycl else ""


def note_library_in_place(build: PackageBuild, command: Any, built: str, path: str) -> None:
    """Note a library that an editable install is about to put into the checkout. A refusal restores the old library."""
    path = os.path.abspath(path)
    build.libraries_in_place[path] = os.path.relpath(built, command.build_lib)
    if build.request.destination and os.path.isfile(path):
        build.channel.keep_until_installed(path)


class ExtensionBuilder:
    """Builds the extensions of one run of `build_extensions`."""

    def __init__(self, build: PackageBuild, command: Any, steps: Steps, catch: Catcher) -> None:
        self._build, self._command, self._steps, self._catch = build, command, steps, catch
        self._has_started = False

    def _compile_all_ahead(self, build_one: Callable[[Any], None]) -> None:
        """Collect the compile commands of all extensions in a dry run, and then run those commands in parallel."""
        found: list[Step] = []

        def note(steps: list[Step]) -> None:
            found.extend(steps)
            raise _Rehearsed

        for extension in self._command.extensions:
            # Ignore any error: the real build will raise it again, where the setup script can catch it.
            with self._catch(self._command.compiler, note, lambda link: note([])), contextlib.suppress(Exception):
                build_one(copy.deepcopy(extension))
        self._steps.compile_all(found, is_ahead=True)

    def _acts_between_extensions(self) -> bool:
        """Return whether the package has its own `build_extension`, which may change flags or generate sources."""
        owners = (self._command, *type(self._command).__mro__)
        methods = filter(None, (vars(owner).get("build_extension") for owner in owners))
        # Read each method's module from its globals, because functools.wraps overwrites `__module__`.
        modules = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods)
        return any(module.partition(".")[0] not in _NOT_THE_PACKAGES for module in modules)

    def build(self, extension: Any, build_one: Callable[[Any], None]) -> None:
        """Build one extension with setuptools' `build_one`."""
        command, no_compile = self._command, settings.no_compile()
        failure_type = OpBuildError if command.use_ninja or no_compile else CompileFailed

        def compile_steps(steps: list[Step]) -> None:
            for words, cwd in steps if no_compile else ():
                if "-c" in words[1:] and "-o" in words and not take_apart(words, cwd):  # the cache would never see it
                    raise core.not_stored(_label(command), os.path.basename(words[words.index("-o") - 1]))
            self._steps.run(steps)

        def link(step: Step) -> None:
            nonlocal failure_type
            failure_type = LinkFailed
            self._steps.run_as_it_is(step)

        try:
            # Delete any old library, or it would go into the wheel if this build fails and the setup script goes on.
            Path(command.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
            is_first, self._has_started = not self._has_started, True
            if is_first and len(command.extensions) > 1 and not self._acts_between_extensions():
                self._compile_all_ahead(build_one)
            with self._catch(command.compiler, compile_steps, link):
                build_one(extension)
        except (OpBuildError, OSError) as failure:
            if not isinstance(failure, OpBuildError):
                failure = diagnose.from_os_error(failure, ".").error(f"cannot build {_label(command)}")
            self._build.channel.fail(failure)
            raise failure_type(failure.summary) from None


@contextlib.contextmanager
def started(build: PackageBuild, command: Any, catch: Catcher) -> Iterator[ExtensionBuilder]:
    label = _label(command)
    # Without ninja, setuptools would keep a library whose headers or flags have changed.
    command.force = command.compiler.force = True
    command.parallel = None  # setuptools' parallel builds would share one patched compiler object
    with contextlib.ExitStack() as stack:
        try:
            settings.refuse_misspelt_names()
            settings.no_compile()  # refuses a bad value here, where the user gets the message
            steps = Steps(build, label, _checkout_use(build, command), stack.enter_context(scratch.private_folder()))
        except OpBuildError as error:
            build.channel.fail(error)
            raise OpBuildError(error.summary) from None
        try:
            yield ExtensionBuilder(build, command, steps, catch)
        finally:
            build.channel.built(steps.tally)
