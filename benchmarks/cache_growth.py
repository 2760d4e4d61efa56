"""Times a warm load, and opbuild's own work in a miss, as the versions of an op grow in number.

python benchmarks/cache_growth.py [--versions 10000]

All but ten of the versions are copies of a real entry, filed under other contents. The own work is the CPU time of
the loading process, which leaves out the worker's and the compiler's.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import common

from opbuild import cpp_extension
from opbuild.base.system import digest
from opbuild.cache.store import layout, manifest, publish
from opbuild.jit.loading import loader

SOURCE = 'extern "C" int number() {{ return {}; }}'
_numbers = itertools.count()


def _edit_header(folder: Path) -> Callable[[], object]:
    (folder / "k.cpp").write_text(f'#include "v.h"\n{SOURCE.format("V")}')
    (folder / "v.h").write_text(f"#define V {next(_numbers)}")
    return lambda: cpp_extension.load("k", [folder / "k.cpp"], is_python_module=False)


def _new_variant(_: Path) -> Callable[[], object]:
    text = SOURCE.format(next(_numbers))
    return lambda: cpp_extension.load_inline("k", text, is_python_module=False, no_implicit_headers=True)


def _multiply(cache: Path, count: int, *, in_one_bucket: bool) -> None:
    store = layout.Store(cache, layout.Origin.CACHE)
    real = layout.read_entry(next(store.folders()), store.origin)
    header = real.manifest.looked_for[0].holdings[0].files["v.h" if in_one_bucket else "main.cpp"]
    for number in range(count):
        other = digest.for_value(number)
        records = json.loads(json.dumps(real.manifest.looked_for).replace(header, other[: len(header)]))
        record = real.manifest._replace(looked_for=tuple(map(manifest.Record.from_json, records)))
        with publish.staged(
            store, real.library, record if in_one_bucket else record._replace(source_digest=other)
        ) as staged:
            publish.publish(store, staged)


def _cpu_seconds(call: Callable[[], object]) -> float:
    loader._versions.clear()  # as in a new process
    start = time.process_time()
    call()
    return time.process_time() - start


def _versions(change: Callable[[Path], Callable[[], object]], many: int) -> list[list[object]]:
    with tempfile.TemporaryDirectory() as temporary:
        folder, samples = Path(temporary), {}
        for count in (10, many):
            os.environ["OPBUILD_CACHE_DIR"] = str(folder / str(count))
            for _ in range(10):
                change(folder)()
            _multiply(folder / str(count), count - 10, in_one_bucket=change is _edit_header)
        for _, count in itertools.product(range(15), (10, many)):
            os.environ["OPBUILD_CACHE_DIR"] = str(folder / str(count))
            call = change(folder)
            for work in ("miss", "warm load"):
                samples.setdefault((work, count), []).append(_cpu_seconds(call))
    kind = "edits of a header" if change is _edit_header else "inline variants"
    medians = {
        work: [statistics.median(samples[work, count]) * 1e3 for count in (10, many)] for work in ("warm load", "miss")
    }
    return [
        [f"{kind}: {work}", f"{few:.1f}", f"{lots:.1f}", f"{lots / few:.2f}"] for work, (few, lots) in medians.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", type=int, default=10000)
    many = parser.parse_args().versions
    with contextlib.redirect_stderr(io.StringIO()):
        by_versions = [*_versions(_edit_header, many), *_versions(_new_variant, many)]
    print(common.machine())
    common.print_table(["Versions, in ms", "10", f"{many:,}", "Ratio"], by_versions)


if __name__ == "__main__":
    main()
