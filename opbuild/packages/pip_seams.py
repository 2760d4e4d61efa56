"""Runs pip in this process, and stops it at the gate. No other module knows any of pip's private names.

pip parses the user's words, resolves, fetches, builds and installs. We act in four places: when it has its options
(`run`), around its resolver (`make_resolver`), in its cache of wheels, and when all wheels exist (`build`).
The newest pip refuses every import once it installs, so nothing may be imported after the gate.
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

from opbuild.errors import OpBuildError, announce
from opbuild.packages.channel import Request
from opbuild.packages.project import canonical_name
from opbuild.toolchain import torch_build

if TYPE_CHECKING:
    from opbuild.packages.gate import Gate

_OUR_OPTIONS: dict[str, Any] = {
    "--cuda-arch": {"action": "append", "metavar": "LIST", "help": "Build for these GPUs only."},
    "--no-check": {"action": "store_true", "help": "Build with opbuild's mends, and refuse nothing."},
}
_FOR_ANOTHER_MACHINE = ("platforms", "python_version", "implementation", "abis")
_FOR_SETUP_PY = ("global_options", "install_options", "build_options")  # older pips drop these under PEP 517


class _ResolveAgain(Exception):
    """A ready wheel has been refused, and pip is to take its source."""


def _refuse_another_python(python: str) -> NoReturn:
    fix = "install opbuild beside that Python's torch, and run `THAT_PYTHON -m opbuild pip`"
    raise OpBuildError("--python is not supported", found=python, fix=fix)


def _run_pip(words: Sequence[str], change: Callable[[Any], object]) -> int:
    """Return pip's exit status. `change` gets pip's command before that has parsed its words."""
    from pip._internal.cli import base_command, cmdoptions, main_parser

    def main(command: Any, arguments: list[str]) -> Any:
        change(command)
        return pips_main(command, arguments)

    pips_main, base_command.Command.main = base_command.Command.main, main
    ours = (functools.partial(optparse.Option, name, **fields) for name, fields in _OUR_OPTIONS.items())
    cmdoptions.general_group["options"] += ours
    main_parser.identify_python_interpreter = _refuse_another_python
    sys.argv = ["pip", *words]
    try:
        runpy.run_module("pip", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def _constraint(text: str) -> Any:
    from pip._internal.req.constructors import install_req_from_line

    return install_req_from_line(text, constraint=True)


def _installed_torch() -> str:
    """Return the version under which pip knows torch. It may lack the variant that `torch.__version__` has."""
    import importlib.metadata

    return next((each.version for each in importlib.metadata.distributions(name="torch")), "")


def _only_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that repeats its first result. A file of requirements may be a pipe."""
    results: list[Any] = []

    def repeat(*arguments: Any, **named: Any) -> Any:
        results[:] = results or [function(*arguments, **named)]
        return results[0]

    return repeat


class _GatedCommand:
    """pip's `install` or `wheel`, changed in place."""

    def __init__(self, gate: Gate, command: Any) -> None:
        if command.name not in ("install", "wheel"):
            fix = "for example: opbuild pip install torch-scatter. For anything else, run pip itself"
            raise OpBuildError("pip needs a command", "install or wheel", command.name, fix)
        self._gate, self._command, module = gate, command, sys.modules[type(command).__module__]
        self._pips_run, command.run = command.run, self._run
        self._sources: dict[str, list[Any]] = {}  # pip's only candidates for a package whose ready wheel was refused
        self._may_use_cached: dict[str, bool] = {}  # by the URL of each wheel that pip has found in its cache
        seams = {"make_resolver": command, "get_requirements": command, "_build_package_finder": command}
        self._lacking = [name for name, owner in (seams | {"build": module}).items() if not hasattr(owner, name)]
        if self._lacking:
            return
        self._pips_resolver, command.make_resolver = command.make_resolver, self._make_resolver
        self._pips_build, vars(module)["build"] = module.build, self._build
        command.get_requirements = _only_once(command.get_requirements)
        command._build_package_finder = _only_once(command._build_package_finder)

    def _run(self, options: Any, arguments: list[str]) -> int:
        self._options, self._build_constraints = options, getattr(options, "build_constraints", None)
        self._is_for_this_machine = not any(getattr(options, name, None) for name in _FOR_ANOTHER_MACHINE)
        is_isolated = bool(options.build_isolation)
        if is_isolated:  # each backend gets its requirements from us, beside the installed torch
            if self._build_constraints:
                self._command.check_build_constraints(options)
            options.build_isolation, options.check_build_deps, options.build_constraints = False, False, []
        # Or else an older pip runs `setup.py install` itself, and there is no wheel to check.
        has_no_choice = getattr(options, "use_pep517", None) is None
        self._forces_pep517 = has_no_choice and not any(getattr(options, name, None) for name in _FOR_SETUP_PY)
        if self._forces_pep517:
            options.use_pep517 = True
        try:
            self._gate.start(
                options.cuda_arch or (),
                checks=self._is_for_this_machine and not options.no_check,
                fetches_requirements=is_isolated,
                has_constraints=bool(self._build_constraints or options.constraints),
            )
            if self._lacking:
                self._gate.check_afterwards(f"this pip has no `{self._lacking[0]}` at which to stop it")
            while True:
                try:
                    return int(self._pips_run(options, arguments))
                except _ResolveAgain:
                    options.pre = False  # the finder has it by now, and pip would refuse to apply it twice
        except OpBuildError as error:  # pip would print a traceback
            self._gate.errors.append(error)
            return 1

    def _index_options(self) -> bytes:
        """Return the options that say where packages come from. Those in requirements files reach only the finder."""
        finder, groups = self._finder, set(self._command.parser.option_groups) - {self._command.cmd_opts}
        values = {each.dest: getattr(self._options, each.dest, None) for group in groups for each in group.option_list}
        first, *others = finder.index_urls or [""]
        values |= {"index_url": first, "extra_index_urls": others, "no_index": not first}
        values |= {"find_links": list(finder.find_links), "trusted_hosts": list(finder.trusted_hosts)}
        values |= {name: getattr(finder, name, None) for name in ("format_control", "release_control", "prefer_binary")}
        values["pre"] = getattr(finder, "allow_all_prereleases", False)
        if self._build_constraints is not None:  # a pip that has these keeps other constraints out of builds
            values["constraints"] = self._build_constraints
        return pickle.dumps(values)

    def _find_destination(self) -> None:
        from pip._internal.locations import get_scheme

        names = ("target_dir", "prefix_path", "root_path", "use_user_site", "wheel_dir")
        target, prefix, root, user, wheels = (getattr(self._options, name, None) for name in names)
        scheme = get_scheme("", user=bool(user), root=root, prefix=prefix, isolated=self._options.isolated_mode)
        top, packages = (Path(os.path.abspath(target or folder)) for folder in (scheme.data, scheme.platlib))
        in_use = (torch_build.probe().folder.parent, get_scheme("").platlib)
        self._is_elsewhere = bool(wheels) or not (user or os.path.realpath(packages) in map(os.path.realpath, in_use))
        keeps_old_folders = bool(target and not self._options.upgrade)
        self._gate.direct(top, packages, wheels, self._index_options(), keeps_old_folders=keeps_old_folders)

    def _best_candidate(self, project_name: str, specifier: Any = None, hashes: Any = None) -> Any:
        if sources := self._sources.get(canonical_name(project_name)):
            return self._finder.make_candidate_evaluator(project_name, specifier, hashes).compute_best_candidate(
                sources
            )
        return type(self._finder).find_best_candidate(self._finder, project_name, specifier, hashes)

    def _cache_entry(self, cache: Any, link: Any, package_name: str, supported_tags: Any) -> Any:
        entry = type(cache).get_cache_entry(cache, link, package_name, supported_tags)
        if entry and self._may_use_cached.setdefault(entry.link.url, True):
            return entry if self._gate.trusts_cached(canonical_name(package_name), Path(entry.link.file_path)) else None
        return None

    def _make_resolver(self, **named: Any) -> Any:
        self._finder, self._preparer, cache = named["finder"], named["preparer"], named["wheel_cache"]
        self._finder.find_best_candidate = self._best_candidate
        cache.get_cache_entry = functools.partial(self._cache_entry, cache)
        # `pip wheel` saves each ready wheel before it builds the others. That must wait for the gate.
        self._unsaved: list[Any] = []
        self._preparer.save_linked_requirement = self._unsaved.append
        self._find_destination()
        resolver = self._pips_resolver(**named)
        resolver.resolve = functools.partial(self._resolve, resolver.resolve)
        return resolver

    def _resolve(self, resolve: Callable[..., Any], roots: list[Any], **named: Any) -> Any:
        for root in roots:
            if self._forces_pep517 and any(getattr(root, name, None) for name in _FOR_SETUP_PY):
                root.use_pep517 = None
        pins = [f"{name}==={sources[0].version}" for name, sources in self._sources.items()]
        if self._is_for_this_machine and (torch := _installed_torch()):
            # A copy that goes elsewhere may be of another variant, as few indexes have such as 2.13.0+cpu.
            pins.append(f"torch=={torch.partition('+')[0]}" if self._is_elsewhere else f"torch==={torch}")
        try:
            chosen = resolve([*roots, *map(_constraint, pins)], **named)
        except Exception as error:
            conflicts = getattr(error.__cause__, "causes", ())
            if wanting := [str(each.requirement) for each in conflicts if each.requirement.project_name == "torch"]:
                raise self._gate.torch_stays(wanting) from None
            raise
        self._chosen = {canonical_name(name): each for name, each in chosen.requirements.items()}
        self._chosen = {name: each for name, each in self._chosen.items() if not (each.constraint or each.satisfied_by)}
        new_torch = not getattr(self._options, "dry_run", False) and self._chosen.get("torch")
        if new_torch and (new_torch.should_reinstall or not self._is_elsewhere):
            raise self._gate.torch_stays([f"pip would install {new_torch.link.filename}"])
        named_by_user = {canonical_name(root.name) for root in roots if root.name and not root.constraint}
        if "torch" in named_by_user and getattr(self._options, "upgrade", False):
            announce("torch is never upgraded here; do that with pip itself")
        self._gate.resolved(self._chosen.keys(), kept=named_by_user - self._chosen.keys())
        return chosen

    def _turn_to_the_source(self, name: str, version: str) -> bool:
        """Have pip's next attempt take the source in place of a ready wheel. Return False if there is none to take."""
        wheel = self._chosen[name]
        if self._may_use_cached.get(wheel.link.url):
            self._may_use_cached[wheel.link.url] = False
            return True
        is_this_very_file = wheel.original_link or sum(map(len, wheel.hash_options.values())) == 1
        if is_this_very_file or name in self._sources or "legacy-resolver" in self._options.deprecated_features_enabled:
            return False
        sources = (each for each in self._finder.find_all_candidates(name) if not each.link.is_wheel)
        self._sources[name] = [each for each in sources if each.version == type(each.version)(version)]
        return bool(self._sources[name])

    def _build(self, requirements: list[Any], **named: Any) -> Any:
        ready = {name for name, each in self._chosen.items() if each.is_wheel}
        built, failed = self._pips_build(requirements, **named)
        if self._command.name == "install" and any(getattr(each, "use_pep517", True) for each in failed):
            return built, failed  # pip is about to stop
        if failed and self._gate.has_faulted_a_build():
            return [], failed  # or `pip wheel` would save the other wheels
        wheels = {name: Path(each.local_file_path) for name, each in self._chosen.items() if each.is_wheel}
        if refused := self._gate.refusals(wheels, ready):
            for name, version in refused.items():
                if not (name in ready and self._turn_to_the_source(name, version)):
                    raise self._gate.refusal(name)
            self._gate.build_instead(refused)
            raise _ResolveAgain
        if self._command.name == "install" and (others := self._chosen.keys() - wheels.keys()):
            self._gate.check_afterwards(f"pip runs the setup.py of {min(others)} to install it, with no wheel")
        for each in self._unsaved:
            type(self._preparer).save_linked_requirement(self._preparer, each)
        return built, failed


def run(words: Sequence[str], gate: Gate) -> int:
    """Run pip with the user's words, and return its exit status."""
    return _run_pip(words, functools.partial(_GatedCommand, gate))


def fetch(requirements: Sequence[str], folder: str, request: Request, *, only_missing: bool) -> int:
    """Install build requirements into `folder`, and return pip's exit status. Only a process of ours may call this."""
    from pip._internal.req.req_install import InstallRequirement

    def change(command: Any) -> None:
        pips_run, pips_resolver, pips_requirements = command.run, command.make_resolver, command.get_requirements

        def run_for_the_build(options: Any, arguments: list[str]) -> Any:
            # pip.conf and variables may say what to install and where. Only what they say of the source counts.
            kept = (None, "constraints", "format_control", "pre", "prefer_binary")
            own = (each.dest for each in command.cmd_opts.option_list if each.dest not in kept)
            values = {name: command.parser.defaults[name] for name in own}
            values |= pickle.loads(request.index_options) if request.index_options else {}
            vars(options).update(values, target_dir=folder, compile=False, warn_about_conflicts=False)
            return pips_run(options, arguments)

        command.run = run_for_the_build
        if only_missing:
            torch = [_constraint(f"torch==={version}") for version in filter(None, [_installed_torch()])]
            command.get_requirements = lambda *arguments: [*pips_requirements(*arguments), *torch]
            command.make_resolver = lambda **named: pips_resolver(**named | {"ignore_installed": False})
            # pip now sees the environment, and would remove any other version there. Reading the name proves it right.
            InstallRequirement.uninstall = InstallRequirement.uninstall and (lambda *_, **__: None)

    os.chdir(request.cwd)
    return _run_pip(["install", "--quiet", "--disable-pip-version-check", "--", *requirements], change)
