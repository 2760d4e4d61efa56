"""Turns a plan into a published entry."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from pathlib import Path

from opbuild import digest, manifest
from opbuild.compile import diagnose, runner
from opbuild.errors import OpBuildError, announce, logger
from opbuild.plan import Plan
from opbuild.store import publish
from opbuild.store.layout import Entry, Store


def _glibc_floor(library: bytes) -> tuple[int, ...]:
    """The newest symbol version that the library names in its string tables."""
    return max(((int(a), int(b)) for a, b in re.findall(rb"\0GLIBC_([0-9]+)\.([0-9]+)", library)), default=())


def _describe(plan: Plan, library: Path) -> manifest.Manifest:
    return manifest.Manifest(
        op=plan.op,
        key=plan.key,
        source_digest=plan.source_digest,
        machine=plan.target.machine,
        cpu_target=plan.target.name,
        cpu_features=plan.target.features,
        cuda_archs=plan.archs,
        cuda_version=plan.cuda_version,
        glibc=_glibc_floor(library.read_bytes()),
        abi=plan.abi,
        library_sha256=digest.of_file(library),
        library_size=library.stat().st_size,
        built_with=plan.key_inputs,
    )


def build(plan: Plan, store: Store, check: Callable[[Path], None] = lambda _: None) -> Entry:
    announce(f"building {plan.op} for {plan.label} with {plan.tools}")
    for note in plan.spec.notes:
        logger.warning("opbuild: %s: %s", plan.op, note)
    started = time.monotonic()
    try:
        with publish.staging(store) as folder:
            (entry := folder / "entry").mkdir()
            library = runner.compile_in(folder / "build", plan, store.home / "logs").rename(entry / f"{plan.op}.so")
            if digest.of_spec(plan.op, plan.spec) != plan.source_digest:
                raise OpBuildError(f"the sources of {plan.op} changed while it was built", fix="run again")
            record = _describe(plan, library)
            (entry / manifest.FILE_NAME).write_text(manifest.dumps(record))
            check(library)
            published = publish.publish(store, entry, record)
    except OSError as error:
        raise diagnose.write_failure(plan, store.root, error) from error
    logger.info("built %s in %.1f s", published.library, time.monotonic() - started)
    return published
