"""Builds sources with the full and with lighter headers, and fails if any function or kernel differs.

python benchmarks/same_program.py [--random STATEMENTS] [--optimisation=-O0] [NAME...]

A name is that of an op of DeepSpeed's, or of a package in tests/frontends/test_real_packages.py.
"""

from __future__ import annotations

import argparse
import collections
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import common

from tests import random_sources, same_program, support
from tests.frontends import test_real_packages

# Each gets a quarter of the random statements. With that flag, clang emits the headers' own inline functions too.
_RANDOM_BUILDS = (
    ("tensors", "clang++", ()),
    ("casters", "clang++", ("-femit-all-decls",)),
    ("tensors", "g++", ()),
    ("casters", "g++", ()),
)


def _build(name: str, folder: Path, **variables: object) -> str:
    variables |= {"TORCH_CUDA_ARCH_LIST": "8.0", "timeout": 36000}
    packages = {
        test_real_packages.QUANTO: test_real_packages.use_quanto(folder / "site"),
        **test_real_packages.CUDA_PACKAGES,
    }
    for requirement, code in packages.items():
        if requirement.startswith(f"{name}=="):
            variables |= test_real_packages.VARIABLES
            return test_real_packages.under_run(requirement, folder / "site", code, **variables).stderr
    return support.cli("prebuild", name, DS_ACCELERATOR="cpu", **variables).stderr


def _from_lighter_headers(cache: Path) -> dict[tuple[str, ...], Path]:
    objects = same_program.objects_in(cache).items()
    return {source: path for source, path in objects if '"lighter headers"' in path.with_name("read.json").read_text()}


def _compared(name: str, optimisation: str) -> tuple[collections.Counter[str], list[str]]:
    counts, differences = collections.Counter[str](), []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # Both builds use one cache, since the path of an inline source ends up in the code.
        cache = folder / "cache"
        variables = {"CXX": same_program.compiler_in(folder, optimisation=optimisation), "OPBUILD_CACHE_DIR": cache}
        said = _build(name, folder, OPBUILD_FAST_BUILD=1, **variables)
        fell_back = [line for line in said.splitlines() if "gets all of torch's headers" in line]
        print(*fell_back, sep="\n", end="\n" * bool(fell_back))
        counts["refused"], quick = len(fell_back), {}
        for number, (source, path) in enumerate(_from_lighter_headers(cache).items()):
            quick[source] = path.rename(folder / f"{number}.o")
            shutil.rmtree(path.parent)
        if quick:
            shutil.rmtree(next(cache.glob("*/ops")))
            _build(name, folder, **variables)
        for source, path in quick.items():
            functions, kernels, different = same_program.compare(same_program.objects_in(cache)[source], path)
            counts.update({"compared": 1, "functions": functions, "kernels": kernels})
            differences += [f"{source[1]}: {each}" for each in different]
    return counts, differences


def _random(seed: int, count: int) -> tuple[collections.Counter[str], list[str]]:
    set_name, compiler, flags = _RANDOM_BUILDS[seed]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OPBUILD_CACHE_DIR"] = f"{folder}/cache"
        return random_sources.compared(Path(folder), seed, count, set_name=set_name, compiler=compiler, flags=flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--random", type=int, default=0, help="statements to make; about half of them compile")
    parser.add_argument("--optimisation", default="-O0", help="of the host code")
    arguments = parser.parse_args()
    works = {name: functools.partial(_compared, name, arguments.optimisation) for name in arguments.names}
    for seed, (set_name, compiler, _) in enumerate(_RANDOM_BUILDS if arguments.random else ()):
        count = arguments.random // len(_RANDOM_BUILDS)
        works[f"random statements: {set_name}, {compiler}"] = functools.partial(_random, seed, count)
    columns, rows = ["refused", "compared", "functions", "kernels"], []
    for name, work in works.items():
        counts, differences = work()
        rows.append([name, *(counts[column] for column in columns), len(differences)])
        print(rows[-1], *differences[:20], sep="\n", flush=True)
    common.print_table(["Sources", *map(str.capitalize, columns), "Different"], rows)
    sys.exit(any(row[-1] for row in rows))


if __name__ == "__main__":
    main()
