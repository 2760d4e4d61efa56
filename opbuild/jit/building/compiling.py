"""Compiles and links a plan's library, records its dependencies in a manifest, and explains a failure."""

from __future__ import annotations

import functools
import importlib
import os
import time
from pathlib import Path

from opbuild.base import settings
from opbuild.base.diagnostics import diagnose
from opbuild.base.system import digest, elf, stamps
from opbuild.cache.deps import lists
from opbuild.cache.deps.folders import HEADER, LIBRARY
from opbuild.cache.deps.include_names import IncludeNames
from opbuild.cache.deps.recorder import Dependencies
from opbuild.cache.deps.tracker import Tracker, named_in
from opbuild.cache.objects.progress import Activity
from opbuild.cache.objects.workspace import Workspace
from opbuild.cache.store import logs, provenance
from opbuild.cache.store.abi import AbiRequirements
from opbuild.cache.store.layout import Entry, Origin, Store
from opbuild.cache.store.manifest import Manifest
from opbuild.errors import OpBuildError, SourcesChanged, Unsupported, announce
from opbuild.jit.building import abi_analysis, left_files
from opbuild.jit.building.commands import Commands
from opbuild.jit.building.plan import Plan
from opbuild.jit.building.runner import Outcome, Worker
from opbuild.toolchain.flags import flag_words, options
from opbuild.toolchain.flags.options import Trait

_SLOW = 8  # seconds
_announce_once = functools.cache(announce)


class Compilation:
    """One run of a plan's commands in a worker's folder. Objects and logs are kept in `cache`."""

    def __init__(self, plan: Plan, commands: Commands, worker: Worker, cache: Store, *, precompiles: bool) -> None:
        self._plan, self._commands, self._worker, self._cache = plan, commands, worker, cache
        self._selection = provenance.selection_for(plan.inputs, cuda=plan.spec.cuda)
        self._programs = plan.toolchain.program_stamps(plan.all_flags)
        self._left = left_files.LeftFiles(plan, commands, cache, stamps.without_times(self._programs))
        torch = plan.toolchain.torch
        self._workspace = Workspace(
            worker.folder,
            plan.op,
            plan.toolchain,
            cache,
            commands.torch_folders,
            links=commands.links,
            stand_ins=commands.stand_ins,
            lasting_outputs=self._left.lasting_outputs,
            commands=commands.units,
            lighter_headers=torch.folder if torch and settings.fast_build() else None,
            precompiles=precompiles,
        )
        self._tracker = Tracker(plan.inputs, self._workspace.owners)

    def run(self, activity: Activity, *, is_shipped: bool) -> tuple[Entry, str]:
        """Return the entry, in the worker's folder, and the log. Raise SourcesChanged if an input changes."""
        plan, started = self._plan, time.monotonic()
        self._tracker.look_ahead(HEADER, named_in((*plan.cxx_flags, *plan.nvcc_flags)))
        self._tracker.look_ahead(LIBRARY, self._named_in_link())
        if plan.spec.sources(plan.inputs).digest != plan.source_digest:
            raise SourcesChanged.during_build(plan.op)
        try:
            outcome = self._worker.run(plan, self._commands, self._workspace, activity, self._prepare_manifest)
            log = f"# {plan.op} for {plan.label} with {plan.tools}\n{outcome.transcript}"
            manifest = None if outcome.problem else self._manifest(outcome, is_shipped=is_shipped)
        finally:
            if changes := self._tracker.changes():  # a change also explains any error in reading a file
                raise SourcesChanged.during_build(plan.op, *changes)
        if not manifest:
            raise self._failure(outcome, log)
        is_slow = time.monotonic() - started > _SLOW and not self._workspace.lighter_headers
        if is_slow and self._would_gain_from_lighter_headers(outcome):
            _announce_once("OPBUILD_FAST_BUILD=1 would make such a build quicker, by reading fewer of torch's headers")
        return Entry(self._worker.folder, Origin.BUILT, manifest), log

    @functools.cached_property
    def _torchs_headers(self) -> str:
        return torch.headers_digest() if (torch := self._plan.toolchain.torch) else ""

    def _prepare_manifest(self) -> None:
        """Do the slow parts of the manifest that need no library, while the compilers run."""
        importlib.import_module("elftools.elf.elffile")
        if not self._tracker.files.scanner.first_parts.isdisjoint(("torch", "aten", "c10")):
            _ = self._torchs_headers

    def _would_gain_from_lighter_headers(self, outcome: Outcome) -> bool:
        """Return whether one of the slowest sources, which are the CUDA sources if there are any, reads torch/all.h."""
        slowest = [unit for unit in self._commands.units if unit.is_cuda] or self._commands.units
        read = (outcome.dependencies[unit.output].listed for unit in slowest if unit.output in outcome.dependencies)
        return any(path.endswith("/torch/all.h") for paths in read for path in paths)

    def _named_in_link(self) -> Dependencies:
        named = named_in(self._plan.inputs.link_flags)
        for library in flag_words.libraries_in(self._commands.in_order[-1]):
            exact = library.startswith(":")
            named.from_flags.searched |= {library[1:]} if exact else {f"lib{library}.so", f"lib{library}.a"}
        return named

    def _read_by_link(self, linker_output: str) -> Dependencies:
        listed, linked = set(lists.listed_by_linker(linker_output, self._worker.folder)), self._named_in_link()
        if not listed.intersection(unit.output for unit in self._commands.units):
            needed, fix = "a linker that lists what it reads, with --trace", "use GNU ld, gold, lld or mold"
            raise Unsupported(f"cannot tell what {self._plan.op} was linked from", needed, fix=fix)
        linked.listed = set(map(self._workspace.real_path, listed))
        for name in map(os.path.basename, filter(os.path.isabs, listed)):
            stem, ending = os.path.splitext(name)
            linked.from_flags.searched |= {f"{stem}.a", f"{stem}.so"} if ending in (".a", ".so") else {name}
        return linked

    def _manifest(self, outcome: Outcome, *, is_shipped: bool) -> Manifest:
        plan, tracker, library = self._plan, self._tracker, self._worker.folder / self._commands.library
        compiled, linked = named_in((*plan.cxx_flags, *plan.nvcc_flags)), self._read_by_link(outcome.linker_output)
        for dependencies in outcome.dependencies.values():
            compiled.update(dependencies)
        # Count every reachable file as read if a tool's list is incomplete. NVRTC writes no depfile, and a linker may
        # omit an archive from which it took nothing.
        looked_for = (
            tracker.record(HEADER, compiled, all_are_read=bool(plan.toolchain.nvrtc)),
            tracker.record(LIBRARY, linked, all_are_read=True),
        )
        left = self._left.gather(self._worker.folder, outcome.new_files)
        files = {**self._programs, **tracker.system_stamps(compiled), **tracker.system_stamps(linked), **left}
        has_debug_paths = any(options.any_has(Trait.HOLDS_PATHS, unit.compiler) for unit in self._commands.units)
        place = provenance.place_of(plan.inputs) if compiled.holds_paths or has_debug_paths or self._left.folder else ""
        history = provenance.Provenance(self._selection, files, place, plan.why_untrackable)
        history = history.timeless if is_shipped else history
        headers = self._torchs_headers if any(map(tracker.files.is_versioned, compiled.listed)) else ""
        return Manifest(
            op=plan.op,
            key=plan.key,
            source_digest=plan.source_digest,
            machine=plan.target.machine,
            cpu_target=plan.target.name,
            cpu_features=plan.trial.features,
            cuda_archs=plan.toolchain.archs,
            cuda_version=plan.toolchain.cuda_version,
            glibc=elf.glibc_needed(library),
            abi=plan.abi,
            library_sha256=digest.for_file(library),
            library_size=library.stat().st_size,
            built_with=plan.key_inputs | ({"torch_headers": headers} if plan.spec.uses_torch else {}),
            looked_for=looked_for,
            library_facts=elf.facts_of(library),
            ties=self._abi(library, outcome, linked) if plan.spec.uses_torch else AbiRequirements(),
            code_sha256=elf.code_digest(library),
            provenance=None if plan.spec.serves_any_toolchain else history,
            shortcuts=tuple(sorted(compiled.shortcuts)),
        )

    def _abi(self, library: Path, outcome: Outcome, linked: Dependencies) -> AbiRequirements:
        files, units = self._tracker.files, []
        for unit in self._commands.units:
            dependencies, own_names = outcome.dependencies[unit.output], IncludeNames()
            for names in (dependencies.from_macros, *map(files.in_header, filter(files.is_own, dependencies.listed))):
                own_names.update(names)
            units.append(abi_analysis.CompiledUnit(self._workspace.preprocessor(unit), dependencies.listed, own_names))
        return abi_analysis.requirements_of(library, units, linked.listed)

    def _failure(self, outcome: Outcome, log: str) -> OpBuildError:
        assert outcome.problem
        plan, problem = self._plan, self._plan.true_cause(outcome.problem)
        found = diagnose.findings(outcome.transcript, problem, self._tracker.files.is_own)
        summary, kept = f"cannot build {plan.op} for {plan.label}", logs.keep(self._cache, plan.op, log)
        return problem.error(summary, found=found, log=kept, terms=plan.spec.terms)
