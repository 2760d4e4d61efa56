"""Implements `opbuild cache list`, `prune` and `clear`."""

from __future__ import annotations

import argparse
import os
from typing import Any

from opbuild.base import settings
from opbuild.base.targets.gpu import Gpus
from opbuild.cache.store import places, prune
from opbuild.cache.store.layout import Origin, Store
from opbuild.cache.store.manifest import Manifest
from opbuild.cli import output
from opbuild.errors import OpBuildError, announce, shorten
from opbuild.jit.loading import policy, selection
from opbuild.jit.loading.policy import Situation
from opbuild.optim.kernels.definitions import BUILT_IN
from opbuild.prebuild import wanted
from opbuild.toolchain import cpu as cpu_probe
from opbuild.toolchain import torch_build
from opbuild.toolchain.cuda import gpu as gpu_probe

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "day": 86400, "days": 86400, "w": 604800}
_KINDS = {"entry": "entries", "object": "objects", "header": "headers", "source": "inline sources", "note": "logs"}
_KINDS |= {"files": "left files"}


def _age_text(seconds: float) -> str:
    unit = next((unit for unit in ("d", "h", "min") if seconds >= _SECONDS[unit]), "s")
    return f"{seconds // _SECONDS[unit]:.0f} {unit}"


def _why_unusable(manifest: Manifest, store: Store, gpus: Gpus | None) -> str:
    """Return why the entry cannot run on this machine, or "" if it can."""
    if reason := selection.why_not_here(manifest, cpu_probe.probe(), gpus):
        return reason
    if manifest.cuda_archs and gpus and not gpus.devices:
        return str(gpus)
    if manifest.abi:  # a user's op: its sources are not known here, so check only torch and Python
        try:
            return manifest.runs_on.why_not(torch_build.probe())
        except OpBuildError as error:
            return error.summary
    spec = BUILT_IN.get(manifest.op)
    if spec and policy.objection(manifest, spec.sources(spec.inputs), Situation.CANNOT_BUILD.for_store(store.origin)):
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
        "shortcuts": item.manifest.shortcuts if item.manifest else None,
    }


def _files_read(manifest: Manifest) -> set[tuple[str, str]]:
    holdings = (holding for record in manifest.looked_for or () for holding in record.holdings)
    return {file for holding in holdings for file in holding.files.items()}


def _difference(manifest: Manifest, newest: Manifest) -> str:
    """Return the files or build inputs in which an entry differs from the newest entry for its op and target."""
    files = sorted({name for name, _ in _files_read(manifest) ^ _files_read(newest)})
    inputs = [name for name, value in manifest.built_with.items() if newest.built_with.get(name) != value]
    return shorten(", ".join(files or ["flags" if name == "sources" else name for name in inputs]), 40)


def _sizes(cache: Store, entries: list[prune.Item]) -> dict[str, int]:
    """Return the cache's disk usage in bytes, by kind of item."""
    sizes = dict.fromkeys(_KINDS.values(), 0)
    for item in (*entries, *prune.leftovers(cache)):
        if item.store == cache and item.kind in _KINDS:
            sizes[_KINDS[item.kind]] += item.size
    return sizes | {"other": max(0, prune.size_on_disk(cache.root) - sum(sizes.values()))}


def _rows(items: list[prune.Item]) -> list[dict[str, Any]]:
    manifests = [item.manifest for item in sorted(items, key=lambda item: -item.age) if item.manifest]
    newest = {(manifest.op, manifest.target): manifest for manifest in manifests}
    gpus = gpu_probe.probe() if any(manifest.cuda_archs for manifest in manifests) else None
    rows = []
    for item in items:
        manifest = item.manifest
        reason = _why_unusable(manifest, item.store, gpus) if manifest else item.problem
        differs_in = _difference(manifest, newest[manifest.op, manifest.target]) if manifest else ""
        usability = {"runs_here": not reason, "reason": reason, "runs_on": manifest and manifest.runs_on.text}
        rows.append(_fields(item) | usability | {"differs_in": differs_in})
    return rows


def _objects(stores: list[Store]) -> list[dict[str, Any]]:
    """Return a row for the objects of each package or op in each store."""
    rows: dict[tuple[Store, str | None], dict[str, Any]] = {}
    for item in (item for store in stores for item in prune.objects(store)):
        where = {"package": item.op, "origin": item.store.origin.value, "store": str(item.store.root)}
        row = rows.setdefault((item.store, item.op), where | {"count": 0, "bytes": 0, "age_seconds": round(item.age)})
        row["count"] += 1
        row["bytes"] += item.size
        row["age_seconds"] = min(row["age_seconds"], round(item.age))
    return list(rows.values())


def _print_objects(rows: list[dict[str, Any]]) -> None:
    table = [("PACKAGE OR OP", "OBJECTS", "SIZE", "AGE", "STORE")] if rows else []
    for row in rows:
        size, age = output.size_text(row["bytes"]), _age_text(row["age_seconds"])
        table.append((row["package"], str(row["count"]), size, age, row["store"]))
    output.print_table(table)


def _list(stores: list[Store], *, as_json: bool) -> int:
    items = [item for store in stores for item in prune.entries(store)]
    rows, caches = _rows(items), [store for store in stores if store.origin is Origin.CACHE]
    sizes = {str(cache.root): _sizes(cache, items) for cache in caches if cache.home.is_dir()}
    objects = _objects(stores)
    if as_json:
        report = {"caches": [str(cache.root) for cache in caches], "entries": rows, "objects": objects, "sizes": sizes}
        output.print_json(report)
        return 0
    table = [("OP", "TARGET", "ID", "DIFFERS IN", "SIZE", "AGE", "STORE", "RUNS HERE", "SERVES")] if rows else []
    for row in rows:
        verdict = "yes" if row["runs_here"] else f"no: {row['reason']}" + ("" if row["op"] else f" ({row['path']})")
        which = (row["op"] or "?", row["target"] or "?", os.path.basename(row["path"])[:8], row["differs_in"])
        size, age = output.size_text(row["bytes"]), _age_text(row["age_seconds"])
        table.append((*which, size, age, row["origin"], verdict, row["runs_on"] or ""))
    output.print_table(table)
    used = dict.fromkeys(item.store for item in items) or caches[:1]
    if items or not objects:
        print(f"{len(items)} in {', '.join(str(store.root) for store in used) or 'no usable cache'}")
    _print_objects(objects)
    for root, of_kinds in sizes.items():
        parts = ", ".join(f"{kind} {output.size_text(size)}" for kind, size in of_kinds.items() if size)
        print(f"{root} takes {output.size_text(sum(of_kinds.values()))}: {parts}")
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


def _belonging_to(items: list[prune.Item], given: list[str]) -> list[prune.Item]:
    """Return the items of the named ops. Each name is a cached op's name, or any name that `prebuild` accepts."""
    cached, ops = {item.op for item in items}, set()
    for name in given:
        try:
            with output.stdout_to_stderr():
                ops.add(name if name in cached else wanted.named(name).make_request().spec.name)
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
        return _list(places.readable(), as_json=arguments.json)
    older_than = 0 if arguments.action == "clear" else None
    max_size = None
    if arguments.action == "prune" and arguments.older_than is not None:
        older_than = settings.quantity("--older-than", arguments.older_than, _SECONDS, "12h or 30d")
    if arguments.action == "prune" and arguments.max_size is not None:
        max_size = settings.size("--max-size", arguments.max_size)
    items = [item for store in stores for item in (*prune.entries(store), *prune.leftovers(store))]
    if arguments.action == "clear" and arguments.ops:
        items = _belonging_to(items, arguments.ops)
    return _remove(prune.to_prune(items, older_than, max_size), arguments)
