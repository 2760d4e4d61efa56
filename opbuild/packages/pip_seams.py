"""Runs pip in this process, patched to consult the gate before it installs. This relies on pip's private names.

pip still parses the arguments, resolves, fetches, builds and installs. It is patched in four places: once it has its
options (`run`), around its resolver (`make_resolver`), in its wheel cache, and once all wheels exist (`build`).
The newest pip blocks every import after it begins to install, so nothing may be imported after the gate's check.
"""

from __future__ import annotations

import functools
import optparse
import os
import pickle
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from opbuild.base import settings
from opbuild.base.system import children
from opbuild.errors import OpBuildError, announce
from opbuild.packages import hooking, pip_torch
from opbuild.packages.channel import InstallRequest
from opbuild.packages.project import canonical_name
from opbuild.toolchain import torch_build

if TYPE_CHECKING:
    from opbuild.packages.environments import Installed
    from opbuild.packages.gate import Gate

_OUR_OPTIONS: dict[str, Any] = {
    "--cuda-arch": {"action": "append", "metavar": "LIST", "help": "Build for these GPUs only."},
    "--no-check": {"action": "store_true", "help": "Build with opbuild's mends, and refuse nothing."},
}
_FOR_ANOTHER_MACHINE = ("platforms", "python_version", "implementation", "abis")
_FOR_SETUP_PY = ("global_options", "install_options", "build_options")  # older pips ignore these under PEP 517
_FEWEST_BUILDS_AT_ONCE = 6  # each build's own Python holds a torch in memory


class _ResolveAgain(Exception):
    """The signal that pip must resolve again: a prebuilt wheel was refused, or it is now clear which torch there is."""


def _refuse_another_python(python: str) -> NoReturn:
    fix = f"run `opbuild run -- {python} -m pip ...`"
    raise OpBuildError("--python is not supported", found=python, fix=fix)


def _run_pip(words: Sequence[str], patch: Callable[[Any], object], *, is_under_run: bool = False) -> int:
    """Run pip and return its exit status. `patch` receives pip's command object before the arguments are parsed."""
    from pip._internal.cli import base_command, cmdoptions, main_parser

    def main(command: Any, arguments: list[str]) -> Any:
        patch(command)
        return pips_main(command, arguments)

    pips_main, base_command.Command.main = base_command.Command.main, main
    ours = (functools.partial(optparse.Option, name, **fields) for name, fields in _OUR_OPTIONS.items())
    cmdoptions.general_group["options"] += ours
    if not is_under_run:  # there, the other Python's pip is hooked too
        main_parser.identify_python_interpreter = _refuse_another_python
    sys.argv = ["pip", *words]
    try:
        runpy.run_module("pip", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def _only_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cache the function's first result. pip may resolve twice, but a requirements pipe can be read only once."""
    results: list[Any] = []

    def repeat(*arguments: Any, **named: Any) -> Any:
        results[:] = results or [function(*arguments, **named)]
        return results[0]

    return repeat


class _GatedCommand:
    """The patches that make pip's `install` or `wheel` command object consult the gate."""

    def __init__(self, gate: Gate, command: Any) -> None:
        self._gate, self._command, module = gate, command, sys.modules[type(command).__module__]
        self._pips_run, command.run = command.run, self._run
        self._sources: dict[str, list[Any]] = {}  # the sdists of each package whose prebuilt wheel was refused
        self._may_use_cached: dict[str, bool] = {}  # whether each wheel in pip's cache may be used, by URL
        self._has_torch = True  # False once it is clear that no torch is installed or named; pip then runs as it is
        self._has_changed_torch = self._installs_only_torch = False
        seams = {"make_resolver": command, "get_requirements": command, "_build_package_finder": command}
        self._missing = [name for name, owner in (seams | {"build": module}).items() if not hasattr(owner, name)]
        if self._missing:
            return
        self._pips_resolver, command.make_resolver = command.make_resolver, self._make_resolver
        self._pips_build, vars(module)["build"] = module.build, self._build
        command.get_requirements = _only_once(command.get_requirements)
        command._build_package_finder = _only_once(command._build_package_finder)

    def _run(self, options: Any, arguments: list[str]) -> int:
        self._options, self._build_constraints = options, getattr(options, "build_constraints", None)
        self._is_for_this_machine = not any(getattr(options, name, None) for name in _FOR_ANOTHER_MACHINE)
        self._is_dry_run = getattr(options, "dry_run", False)
        names = ("build_isolation", "check_build_deps", "build_constraints")
        self._pips_isolation = {name: getattr(options, name, None) for name in names}
        is_isolated = bool(options.build_isolation)
        if is_isolated:  # turn off pip's isolation: opbuild supplies the build requirements, with the installed torch
            if self._build_constraints:
                self._command.check_build_constraints(options)
            options.build_isolation, options.check_build_deps, options.build_constraints = False, False, []
        # Force PEP 517. Otherwise an older pip runs `setup.py install`, and there is no wheel to check.
        is_unset = getattr(options, "use_pep517", None) is None
        self._forces_pep517 = is_unset and not any(getattr(options, name, None) for name in _FOR_SETUP_PY)
        if self._forces_pep517:
            options.use_pep517 = True
        try:
            self._gate.start(
                hooking.Options(options.cuda_arch or (), bool(options.no_check)),
                checks=self._is_for_this_machine,
                fetches_requirements=is_isolated,
                has_constraints=bool(self._build_constraints or options.constraints),
            )
            if self._missing:
                self._gate.settle_torch()
                self._gate.check_afterwards(f"this pip has no `{self._missing[0]}` at which to stop it")
            while True:
                try:
                    return self._run_once(arguments)
                except _ResolveAgain:
                    options.pre = False  # the finder already has --pre, and pip refuses to apply it twice
        except OpBuildError as error:  # keep the error for the gate to print; pip would show a traceback
            self._gate.errors.append(error)
            return 1

    def _run_once(self, arguments: list[str]) -> int:
        status = 1
        try:
            return (status := int(self._pips_run(self._options, arguments)))
        except Exception as error:
            if self._installs_only_torch:
                print(f"ERROR: {error}", file=sys.stderr)
            raise
        finally:
            if self._installs_only_torch:  # this is a fork, and the temporary folders belong to its parent
                sys.stdout.flush()
                os._exit(status)

    def _index_options(self) -> bytes:
        """Return pip's index options, pickled. Only the finder knows the options that requirements files set."""
        finder, groups = self._finder, set(self._command.parser.option_groups) - {self._command.cmd_opts}
        values = {each.dest: getattr(self._options, each.dest, None) for group in groups for each in group.option_list}
        first, *others = finder.index_urls or [""]
        values |= {"index_url": first, "extra_index_urls": others, "no_index": not first}
        values |= {"find_links": list(finder.find_links), "trusted_hosts": list(finder.trusted_hosts)}
        values |= {name: getattr(finder, name, None) for name in ("format_control", "release_control", "prefer_binary")}
        values["pre"] = getattr(finder, "allow_all_prereleases", False)
        if self._build_constraints is not None:  # a pip with --build-constraint does not apply -c to builds
            values["constraints"] = self._build_constraints
        return pickle.dumps(values)

    def _find_destination(self) -> None:
        from pip._internal.locations import get_scheme

        names = ("target_dir", "prefix_path", "root_path", "use_user_site", "wheel_dir")
        target, prefix, root, user, wheels = (getattr(self._options, name, None) for name in names)
        scheme = get_scheme("", user=bool(user), root=root, prefix=prefix, isolated=self._options.isolated_mode)
        top, packages = (Path(os.path.abspath(target or folder)) for folder in (scheme.data, scheme.platlib))
        in_use = (*([torch_build.probe().folder.parent] if pip_torch.installed() else []), get_scheme("").platlib)
        self._is_elsewhere = bool(wheels) or not (user or os.path.realpath(packages) in map(os.path.realpath, in_use))
        keeps_old_folders = bool(target and not self._options.upgrade)
        self._gate.set_destination(top, packages, wheels, self._index_options(), keeps_old_folders=keeps_old_folders)

    def _best_candidate(self, project_name: str, specifier: Any = None, hashes: Any = None) -> Any:
        if sources := self._sources.get(canonical_name(project_name)):
            evaluator = self._finder.make_candidate_evaluator(project_name, specifier, hashes)
            return evaluator.compute_best_candidate(sources)
        return type(self._finder).find_best_candidate(self._finder, project_name, specifier, hashes)

    def _cache_entry(self, cache: Any, link: Any, package_name: str, supported_tags: Any) -> Any:
        entry = type(cache).get_cache_entry(cache, link, package_name, supported_tags)
        if entry and self._may_use_cached.setdefault(entry.link.url, True):
            return entry if self._gate.may_reuse(canonical_name(package_name), Path(entry.link.file_path)) else None
        return None

    def _make_resolver(self, **named: Any) -> Any:
        self._finder, self._preparer, cache = named["finder"], named["preparer"], named["wheel_cache"]
        self._finder.find_best_candidate = self._best_candidate
        cache.get_cache_entry = functools.partial(self._cache_entry, cache)
        # `pip wheel` saves prebuilt wheels before it builds the rest. Postpone the saving until the check has passed.
        self._unsaved: list[Any] = []
        self._preparer.save_linked_requirement = self._unsaved.append
        self._find_destination()
        resolver = self._pips_resolver(**named)
        resolver.resolve = functools.partial(self._resolve, resolver.resolve)
        return resolver

    def _install_torch_first(self, resolve: Callable[[list[Any]], Any], roots: list[Any]) -> Any:
        """Have a fork of this pip install the user's torch. Only that fork returns, with what it must install."""
        if not (first := pip_torch.resolve_alone(resolve, roots, self._finder, self._preparer)):
            return None
        old, new = pip_torch.installed(), first.requirements["torch"].get_dist().version
        announce(f"you ask for torch {new}{f', not {old}' if old else ''}, so that is installed first")
        if (status := children.fork_and_wait()) is None:
            self._installs_only_torch, self._options.json_report_file = True, None
            return first
        if status:
            raise OpBuildError(f"pip cannot install torch {new}", fix="see its message above")
        self._has_changed_torch = True
        self._gate.note_new_torch(str(new))
        raise _ResolveAgain

    def _resolve(self, pips_resolve: Callable[..., Any], roots: list[Any], **named: Any) -> Any:
        resolve = functools.partial(pips_resolve, **named)
        for root in roots:
            if self._forces_pep517 and any(getattr(root, name, None) for name in _FOR_SETUP_PY):
                root.use_pep517 = None
        wants_another = not self._has_changed_torch and pip_torch.is_another_named(roots, self._options)
        may_change = self._is_for_this_machine and not (self._is_elsewhere or self._is_dry_run)
        if wants_another and may_change and (only_torch := self._install_torch_first(resolve, roots)):
            return only_torch
        if not (torch := pip_torch.installed()):
            return self._resolve_without_torch(resolve, roots)
        self._gate.settle_torch()
        pins = [f"{name}==={sources[0].version}" for name, sources in self._sources.items()]
        if self._is_for_this_machine and (may_change or not wants_another):
            pins.append(torch.pin(is_elsewhere=self._is_elsewhere))
        with pip_torch.conflicts_explained(roots, torch):
            chosen = resolve([*roots, *map(pip_torch.constraint, pins)])
        if self._has_changed_torch:
            chosen.requirements.pop("torch", None)  # --force-reinstall would install it a second time
        self._chosen = {canonical_name(name): each for name, each in chosen.requirements.items()}
        self._chosen = {name: each for name, each in self._chosen.items() if not (each.constraint or each.satisfied_by)}
        if not self._is_dry_run and (new_torch := self._chosen.get("torch")):
            self._vet(new_torch, torch)
        named_by_user = {canonical_name(root.name) for root in roots if root.name and not root.constraint}
        is_settled = wants_another or self._has_changed_torch
        if "torch" in named_by_user and getattr(self._options, "upgrade", False) and not is_settled:
            announce("the installed torch meets the requirements, and stays; to upgrade it, name it in the command")
        self._gate.note_resolution(self._chosen.keys(), kept=named_by_user - self._chosen.keys())
        return chosen

    def _resolve_without_torch(self, resolve: Callable[[list[Any]], Any], roots: list[Any]) -> Any:
        """Let pip resolve as it would alone, with its own build isolation."""
        if self._has_torch:
            self._has_torch = False
            vars(self._options).update(self._pips_isolation)
            raise _ResolveAgain
        try:
            chosen = resolve(roots)
        except Exception as error:
            if pip_torch.is_a_failed_build(error):
                self._gate.suspect_the_lack_of_torch()
            raise
        self._installs_torch = "torch" in chosen.requirements
        return chosen

    def _vet(self, new_torch: Any, installed: Installed) -> None:
        """Raise unless this torch goes to another folder. If it is another release, nothing can be built for it."""
        if new_torch.should_reinstall or not self._is_elsewhere:
            raise installed.would_be_replaced([f"pip would install {new_torch.link.filename}"])
        version = str(new_torch.get_dist().version)
        if not self._is_for_this_machine or version.partition("+")[0] == installed.release:
            return
        for name, each in self._chosen.items():
            if not each.is_wheel or each.link.url in self._may_use_cached:
                fix = f"run this command in an environment that has torch {version}"
                raise OpBuildError(f"cannot build {name} here", f"torch {version}", f"torch {installed}", fix)
        self._gate.check_nothing(f"torch {version} is not this environment's")

    def _fall_back_to_source(self, name: str, version: str) -> bool:
        """Make pip's next attempt use the source instead of the refused wheel. Return False if no source is allowed."""
        wheel = self._chosen[name]
        if self._may_use_cached.get(wheel.link.url):
            self._may_use_cached[wheel.link.url] = False
            return True
        is_pinned_to_file = wheel.original_link or sum(map(len, wheel.hash_options.values())) == 1
        if is_pinned_to_file or name in self._sources or "legacy-resolver" in self._options.deprecated_features_enabled:
            return False
        sources = (each for each in self._finder.find_all_candidates(name) if not each.link.is_wheel)
        self._sources[name] = [each for each in sources if each.version == type(each.version)(version)]
        return bool(self._sources[name])

    def _build_together(self, requirements: list[Any], **named: Any) -> tuple[list[Any], list[Any]]:
        """Have pip build each package in a thread of its own. Their compiles share one budget of cores and memory."""
        from concurrent.futures import ThreadPoolExecutor

        from pip._internal.cli import spinners

        self._gate.note_sources(
            {each.unpacked_source_directory: each.link.url for each in requirements if each.link and each.source_dir}
        )
        if len(requirements) < 2 or settings.max_jobs() == 1:
            return self._pips_build(requirements, **named)  # type: ignore[no-any-return]
        spinners.InteractiveSpinner = spinners.NonInteractiveSpinner  # several would write over each other
        pool = ThreadPoolExecutor(max(_FEWEST_BUILDS_AT_ONCE, len(os.sched_getaffinity(0)) // 2))
        try:
            results = list(pool.map(lambda each: self._pips_build([each], **named), requirements))
        finally:
            pool.shutdown(cancel_futures=True)
        return [each for built, _ in results for each in built], [each for _, failed in results for each in failed]

    def _build(self, requirements: list[Any], **named: Any) -> Any:
        if self._installs_only_torch or not self._has_torch:
            built, failed = self._pips_build(requirements, **named)
            if not self._has_torch and failed:
                self._gate.suspect_the_lack_of_torch()
            elif not self._has_torch:
                self._gate.go_on_without_torch(builds=bool(requirements), installs_torch=self._installs_torch)
            for each in self._unsaved:
                type(self._preparer).save_linked_requirement(self._preparer, each)
            return built, failed
        prebuilt = {name for name, each in self._chosen.items() if each.is_wheel}
        built, failed = self._build_together(list(requirements), **named)
        if self._command.name == "install" and any(getattr(each, "use_pep517", True) for each in failed):
            return built, failed  # pip will report the failure and install nothing
        if failed and self._gate.has_a_faulty_build():
            return [], failed  # report no wheel as built, so that `pip wheel` saves none
        wheels = {name: Path(each.local_file_path) for name, each in self._chosen.items() if each.is_wheel}
        if refused := self._gate.check_wheels(wheels, prebuilt):
            for name, version in refused.items():
                if not (name in prebuilt and self._fall_back_to_source(name, version)):
                    raise self._gate.refusal(name)
            self._gate.announce_source_builds(refused)
            raise _ResolveAgain
        if self._command.name == "install" and (others := self._chosen.keys() - wheels.keys()):
            self._gate.check_afterwards(f"pip runs the setup.py of {min(others)} to install it, with no wheel")
        for each in self._unsaved:
            type(self._preparer).save_linked_requirement(self._preparer, each)
        return built, failed


def run(words: Sequence[str], gate: Gate, *, is_under_run: bool) -> int:
    """Run pip with the user's arguments, and return its exit status. Under `opbuild run`, any command may come."""

    def patch(command: Any) -> None:
        if command.name in ("install", "wheel"):
            _GatedCommand(gate, command)
        elif not is_under_run:
            fix = "for example: opbuild pip install torch-scatter. For anything else, run pip itself"
            raise OpBuildError("pip needs a command", "install or wheel", command.name, fix)

    return _run_pip(words, patch, is_under_run=is_under_run)


def fetch(requirements: Sequence[str], folder: str, request: InstallRequest, *, only_missing: bool) -> int:
    """Install build requirements into `folder`, and return pip's exit status. Call this only in a child process."""
    from pip._internal.req.req_install import InstallRequirement

    def patch(command: Any) -> None:
        pips_run, pips_resolver, pips_requirements = command.run, command.make_resolver, command.get_requirements

        def run_for_the_build(options: Any, arguments: list[str]) -> Any:
            # Reset the install options from pip.conf and PIP_ variables, except for those that select candidates.
            kept = (None, "constraints", "format_control", "pre", "prefer_binary")
            own = (each.dest for each in command.cmd_opts.option_list if each.dest not in kept)
            values = {name: command.parser.defaults[name] for name in own}
            values |= pickle.loads(request.index_options) if request.index_options else {}
            vars(options).update(values, target_dir=folder, compile=False, warn_about_conflicts=False)
            return pips_run(options, arguments)

        command.run = run_for_the_build
        if only_missing:
            installed = pip_torch.installed()
            torch = [pip_torch.constraint(installed.pin(is_elsewhere=False))] if installed else []
            command.get_requirements = lambda *arguments: [*pips_requirements(*arguments), *torch]
            command.make_resolver = lambda **named: pips_resolver(**named | {"ignore_installed": False})
            # pip now sees the environment, so stop it from uninstalling another version there. The attribute is read
            # first, so that a pip which has renamed the method fails here.
            InstallRequirement.uninstall = InstallRequirement.uninstall and (lambda *_, **__: None)

    os.chdir(request.cwd)
    return _run_pip(["install", "--quiet", "--disable-pip-version-check", "--", *requirements], patch)
