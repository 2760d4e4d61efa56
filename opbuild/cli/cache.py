"""opbuild cache list, prune and clear"""

from __future__ import annotations

import argparse
import re
from typing import Any

from opbuild import settings
from opbuild.ahead import names
from opbuild.cli import output
from opbuild.errors import OpBuildError, announce, shorten
from opbuild.kernels.definitions import BUILT_IN
from opbuild.ops.sources import Sources
from opbuild.probe import cpu as cpu_probe
from opbuild.probe import gpu as gpu_probe
from opbuild.probe import torch_build
from opbuild.store import lookup, places, prune, selection
from opbuild.store.layout import Origin, Store
from opbuild.store.manifest import Manifest
from opbuild.targets import cpu
from opbuild.targets.gpu import Gpus

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "day": 86400, "days": 86400, "w": 604800}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def quantity(option: str, text: str | None, units: dict[str, int], examples: str) -> int | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in units:
        needed = f"a number and a unit, such as {examples}"
        raise OpBuildError(f"{option} is not valid", needed, shorten(repr(text), 80))
    return int(float(match[1]) * units[match[2]])


def _age_text(seconds: float) -> str:
    unit = next((unit for unit in ("d", "h", "min") if seconds >= _SECONDS[unit]), "s")
    return f"{seconds // _SECONDS[unit]:.0f} {unit}"


def _why_not(manifest: Manifest, store: Store, gpus: Gpus | None) -> str:
    if reason := selection.why_not_here(manifest, cpu_probe.probe(), gpus):
        return reason
    if manifest.cuda_archs and gpus and not gpus.devices:
        return str(gpus)
    if manifest.abi:  # whose sources only its builder knows
        try:
            return manifest.runs_on.why_not(torch_build.probe())
        except OpBuildError as error:
            return error.summary
    if ours := BUILT_IN.get(manifest.op):
        sources = Sources(ours, ours.inputs_for(cpu.TABLE[0]))  # they are the same for every target
        if selection.why_stale(manifest, sources, lookup.leniency_for(store.origin, can_build=False)):
            return "it is from another version of opbuild"
    return ""


def _fields(item: prune.Item) -> dict[str, Any]:
    return {
        "op": item.manifest.op if item.manifest else None,
        "target": item.manifest.target if item.manifest else None,
        "kind": item.kind,
        "origin": item.store.origin.value,
        "bytes": item.size,
        "age_seconds": round(item.age),
        "path": str(item.path),
    }


def _list(stores: list[Store], as_json: bool) -> int:
    items = [item for store in stores for item in prune.entries(store)]
    gpus = gpu_probe.probe() if any(item.manifest and item.manifest.cuda_archs for item in items) else None
    rows: list[dict[str, Any]] = []
    for item in items:
        reason = _why_not(item.manifest, item.store, gpus) if item.manifest else item.problem
        rows.append(
            _fields(item)
            | {"runs_here": not reason, "reason": reason, "runs_on": item.manifest and item.manifest.runs_on.text}
        )
    if as_json:
        output.print_json(
            {"caches": [str(store.root) for store in stores if store.origin is Origin.CACHE], "entries": rows}
        )
        return 0
    table = [("OP", "TARGET", "SIZE", "AGE", "STORE", "RUNS HERE", "SERVES")] if rows else []
    for row in rows:
        verdict = "yes" if row["runs_here"] else f"no: {row['reason']}" + ("" if row["op"] else f" ({row['path']})")
        size, age = output.size_text(row["bytes"]), _age_text(row["age_seconds"])
        table.append((row["op"] or "?", row["target"] or "?", size, age, row["origin"], verdict, row["runs_on"] or ""))
    output.print_table(table)
    used = (
        dict.fromkeys(item.store for item in items) or [store for store in stores if store.origin is Origin.CACHE][:1]
    )
    total = output.size_text(sum(item.size for item in items))
    print(f"{len(items)} in {', '.join(str(store.root) for store in used) or 'no usable cache'}, {total}")
    return 0


def _remove(items: list[prune.Item], arguments: argparse.Namespace) -> int:
    removed, failures = [], []
    for item in items:
        try:
            if not arguments.dry_run:
                prune.remove(item)
            removed.append(item)
        except OSError as error:
            failures.append(f"cannot remove {item.path}: {error.strerror}")
            announce(failures[-1])
    total = sum(item.size for item in removed)
    if arguments.json:
        report = {"dry_run": arguments.dry_run, "removed": list(map(_fields, removed)), "bytes": total}
        output.print_json(report | {"failures": failures})
    else:
        verb = "would remove" if arguments.dry_run else "removed"
        for item in removed:
            print(f"{verb} {item.kind} {item.path}")
        print(f"{verb} {len(removed)} in all, {output.size_text(total)}")
    return 1 if failures else 0


def _of_ops(items: list[prune.Item], given: list[str]) -> list[prune.Item]:
    """A name is that of a cached op, which `load` may have given it, or else any that `prebuild` takes."""
    cached, ops = {item.op for item in items}, set()
    for name in given:
        try:
            with output.stdout_to_stderr():
                ops.add(name if name in cached else names.definition_named(name).name)
        except OpBuildError as error:
            found = f"the cache holds {', '.join(sorted(filter(None, cached))) or 'nothing'}"
            raise OpBuildError(error.summary, found=[found, *error.found], fix=error.fix) from None
    return [item for item in items if item.op in ops]


def main(arguments: argparse.Namespace) -> int:
    settings.refuse_misspelt_names()
    stores, refusals = places.caches()
    for problem in places.problems() if arguments.action == "list" else refusals:
        announce(problem)
    if arguments.action == "list":
        return _list(places.readable(), arguments.json)
    older_than: int | None = 0
    max_size = None
    if arguments.action == "prune":
        older_than = quantity("--older-than", arguments.older_than, _SECONDS, "12h or 30d")
        max_size = quantity("--max-size", arguments.max_size, _BYTES, "500M or 2G")
    items = [item for store in stores for item in (*prune.entries(store), *prune.leftovers(store))]
    if arguments.action == "clear" and arguments.ops:
        items = _of_ops(items, arguments.ops)
    return _remove(prune.to_prune(items, older_than, max_size), arguments)
