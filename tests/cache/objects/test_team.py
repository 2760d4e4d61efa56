"""One member of a team builds a package, and the others take its objects."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests import projects, support
from tests.projects import module, project

pytestmark = pytest.mark.slow

WHEEL = ("run", "--", sys.executable, "setup.py", "bdist_wheel")


def test_a_teammates_objects_serve_without_a_compile_until_a_build_requirements_header_changes(cache, tmp_path):
    index, extensions = tmp_path / "index", "[CppExtension('demo', ['demo.cpp'], include_dirs=[helper.__path__[0]])]"
    files = {"demo.cpp": module("demo", "N", '#include "n.h"')}
    folder = project(
        tmp_path / "a", files=files, extensions=extensions, before="import helper", requires=["helper", "setuptools"]
    )
    source = projects.sdist(folder, index)

    def install(name, number, **variables):
        projects.wheel(index, "helper", "1", {"helper/__init__.py": "", "helper/n.h": f"#define N {number}"})
        (home := tmp_path / name).mkdir()
        env = projects.Environment(home / "env")
        return env, env.install("-f", index, source, HOME=home, OPBUILD_CACHE_DIR=home / "cache", **variables)

    install("first", 1)
    teammates = tmp_path / "first/cache"
    before, only_theirs = support.tree(teammates), {"OPBUILD_PATH": teammates, "OPBUILD_NO_COMPILE": 1}
    env, said = install("second", 1, **only_theirs)
    assert ("1 of 1 objects from the cache" in said, env.number()) == (True, 1)

    env, said = install("third", 2, ok=False, **only_theirs)
    assert said.count("opbuild: demo must be compiled, and OPBUILD_NO_COMPILE is set\n  needed") == 1
    assert "no such object of demo.cpp" in said
    assert (env.installed, list(tmp_path.glob("third/cache/*/costs/*")), support.tree(teammates)) == ([], [], before)

    [row] = support.cli_json("cache", "list", OPBUILD_PATH=teammates)["objects"]
    assert (row["package"], row["count"], row["origin"], row["store"]) == ("demo", 1, "prebuilt", str(teammates))
    assert re.search(rf"(?m)^demo +1 .* {teammates}$", support.cli("cache", "list", OPBUILD_PATH=teammates).stdout)


def test_objects_serve_on_another_machine_with_the_same_image(cache, tmp_path):
    """There, the host has another name, and the compiler and a system header have other inodes and ctimes."""
    files = {"demo.cpp": module("demo", opening="#include <sysexits.h>")}
    support.cli(*WHEEL, cwd=project(tmp_path / "a", files=files))

    compiler = support.run("g++", "-print-prog-name=cc1plus").stdout.strip()
    for path in (compiler, "/usr/include/sysexits.h"):
        shutil.copy2(path, tmp_path)
    mounts = 'mount --bind "$1/cc1plus" "$2" && mount --bind "$1/sysexits.h" /usr/include/sysexits.h'
    build = """unshare -u sh -c 'hostname other && "$0" -m opbuild run -- "$0" setup.py bdist_wheel' "$0" """
    variables = {
        "HOME": tmp_path,
        "OPBUILD_CACHE_DIR": tmp_path / "own",
        "OPBUILD_PATH": shutil.copytree(cache, tmp_path / "copy"),
    }
    second = project(tmp_path / "b", files=files)
    done = support.with_own_mounts(f"{mounts} && {build}", tmp_path, compiler, cwd=second, **variables)
    assert "1 of 1 objects came from the cache" in done.stderr


def test_a_checkout_in_uvs_cache_serves_the_next_checkout(cache, tmp_path):
    files = {"demo.cpp": module("demo", opening="const char* where = __FILE__;")}
    for user, reused in (("one", 0), ("two", 1)):
        folder = project(tmp_path / user / "uv/git-v0/checkouts/0123/4567", files=files)
        assert f"{reused} of 1 objects came from the cache" in support.cli(*WHEEL, cwd=folder).stderr


def test_distcc_spreads_a_package_over_more_jobs_than_there_are_cores(cache, tmp_path):
    """The client has one core, and each compile goes to the server only when all three have started."""
    port, names = support.free_port(), ("demo", "other", "third")
    meet = f"touch {tmp_path}/$$.here; n=0; while [ $(ls {tmp_path}/*.here | wc -l) -lt 3 ]; do"
    meet += " sleep 0.1; n=$((n + 1)); [ $n -lt 300 ] || exit 1; done"
    script = f'case "$*" in *"cpp -o "*.o) {meet};; esac\nexec {support.need("distcc")} g++ "$@"'
    client = {"DISTCC_HOSTS": f"127.0.0.1:{port}/3", "DISTCC_FALLBACK": 0, "DISTCC_DIR": tmp_path, "MAX_JOBS": 3}
    client["CXX"] = support.script(tmp_path / "distcc-g++", script)
    files = {f"{name}.cpp": f"int {name};" for name in names} | {"demo.cpp": module("demo")}
    folder = project(tmp_path / "a", files=files, extensions=f"[CppExtension('demo', {list(files)})]")
    one_core = (support.need("taskset"), "-c", min(os.sched_getaffinity(0)))
    serve = ["--daemon", "--no-detach", "--log-stderr", "--listen", "127.0.0.1", "--allow", "127.0.0.1", "--jobs", "3"]
    command = [support.need("distccd"), *serve, "--port", str(port), "--log-level", "info"]
    with subprocess.Popen(command, env={"PATH": os.defpath}, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("listening on" in line for line in server.stderr)
            support.run(*one_core, sys.executable, "-m", "opbuild", *WHEEL, cwd=folder, **client)
        finally:
            server.terminate()
        assert sorted(re.findall(r"COMPILE_OK.*?(\w+)\.cpp", server.stderr.read())) == list(names)
