"""Builds against real limits, full disks and odd file systems: each works, or names what is in the way."""

import os
import re
import sys

import pytest

from tests import support
from tests.support import BEST, LOAD, load, python, with_own_mounts, wrapper

BUILT = [BEST, "built"]
# What becomes of a load, for a process that has imported all that a build needs and then runs the setup in argv.
AFTER_SETUP = """
import ninja, os, resource, sys, opbuild, opbuild.jit.building.on_a_miss
from tests import tiny
exec(sys.argv[1])
try:
    print(tiny.load().info.origin)
except opbuild.OpBuildError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("limit", "value", "named"),
    [
        ("NOFILE", 9, "ulimit -n"),
        ("FSIZE", 10_000, "ulimit -f"),
        ("AS", 40 << 20, "ulimit -v"),
        ("CPU", 1, "ulimit -t"),
    ],
)
def test_a_resource_limit_is_named(cache, tmp_path, limit, value, named):
    spinning = wrapper(tmp_path, first=support.when_compiling("while :; do :; done"))
    setup = f"resource.setrlimit(resource.RLIMIT_{limit}, ({value}, {value}))"
    output = python(AFTER_SETUP, setup, CXX=spinning if limit == "CPU" else None).stdout
    assert named in output
    assert not support.libraries(cache)


@pytest.mark.parametrize("processes", [1, 2, 4, pytest.param(7, marks=pytest.mark.slow)])  # gcc retries for 15 s
def test_a_limit_on_processes_is_named(tmp_path, processes):
    if os.geteuid() != 0:
        support.lacking("only root can become a user who has no other processes")
    # The limit does not bind root. This user keeps root's right to read and write everything.
    user, capability = 54300 + processes, "+dac_override"
    become = [support.need("setpriv"), f"--reuid={user}", f"--inh-caps={capability}", f"--ambient-caps={capability}"]
    setup = f"os.access = lambda *_, **__: True; resource.setrlimit(resource.RLIMIT_NPROC, ({processes},) * 2)"
    variables = {"OPBUILD_CACHE_DIR": tmp_path, "CXX": support.need("g++"), "PYTHONDONTWRITEBYTECODE": 1}
    assert "ulimit -u" in support.run(*become, sys.executable, "-c", AFTER_SETUP, setup, **variables).stdout


def test_a_deleted_working_directory_is_no_obstacle(cache, tmp_path):
    (tmp_path / "gone").mkdir()
    assert python(f"import os; os.rmdir(os.getcwd()); {LOAD}", cwd=tmp_path / "gone").stdout.split() == BUILT


@pytest.mark.parametrize("options", ["size=4k", "noexec", "ro"])
def test_a_tmpdir_that_is_full_noexec_or_read_only_is_passed_over(cache, tmp_path, options):
    (tmp_path / "tmp").mkdir()
    shell = 'mount -t tmpfs -o $1 none "$TMPDIR" && "$0" -c "$2"'
    assert with_own_mounts(shell, options, LOAD, TMPDIR=tmp_path / "tmp").stdout.split() == BUILT


def test_where_every_temporary_folder_is_noexec_the_store_itself_is_built_in(tmp_path):
    store = tmp_path / "jo@corp"
    code = f"""
        import os, types
        from opbuild.cli.main import main
        real = os.statvfs
        def statvfs(path):
            facts = {{name: getattr(real(path), name) for name in dir(os.statvfs_result) if name.startswith("f_")}}
            return types.SimpleNamespace(**facts | {{"f_flag": 0 if "jo@corp" in str(path) else os.ST_NOEXEC}})
        os.statvfs = statvfs
        assert main(["prebuild", {support.TINY!r}, "--output", {str(store)!r}]) == 0
    """
    python(code)
    assert os.listdir(store / "opbuild-v1") == ["ops"]


def test_a_build_needs_no_proc(cache):
    assert with_own_mounts('mount -t tmpfs none /proc && "$0" -c "$1"', LOAD).stdout.split() == BUILT


def test_the_cache_needs_no_links_and_no_modes(cache):
    refuse = f"""
import sys
def refuse(event, arguments):
    if event in ("os.symlink", "os.link", "os.chmod") and {str(cache)!r} in str(arguments[event != "os.chmod"]):
        raise PermissionError(1, "Operation not permitted")
sys.addaudithook(refuse)
"""
    assert python(refuse + LOAD).stdout.split() == BUILT
    assert load() == (BEST, "cache")


@pytest.mark.slow
@pytest.mark.parametrize("size", ["8k", "20k"])
def test_with_a_full_cache_a_load_uses_its_build_and_prebuild_fails(cache, size):
    cache.mkdir()
    shell = """
        mount -t tmpfs -o size=$2 none "$1" && "$0" -c "$3" && ! "$0" -m opbuild prebuild "$4" &&
        mount -o remount,size=9m "$1" && "$0" -c "$3" && "$0" -c "$3"
    """
    done = with_own_mounts(shell, cache, size, LOAD, support.TINY)
    assert len(re.findall("(?s)built, but not kept.*?No space left on device.*?free some space", done.stderr)) == 2
    assert done.stdout.split() == [*BUILT, *BUILT, BEST, "cache"]


def test_an_op_that_a_teams_cache_refuses_is_opened_once_and_used(cache, tmp_path):
    (tmp_path / "k.cpp").write_text(
        '#include <stdio.h>\nstatic int opened = puts("opened") + fflush(stdout);' + support.c_module("own", 7)
    )
    code = """
        import os, sys, opbuild
        def refuse(event, arguments):
            if event == "os.mkdir" and "/ops/own" in str(arguments[0]):
                raise PermissionError(13, "Permission denied", str(arguments[0]))
        sys.addaudithook(refuse)
        class Builder(opbuild.OpBuilder):
            NAME = "own"
            def sources(self): return ["k.cpp"]
        print(Builder().load().number, Builder().load().number)
        module = Builder().load()
        assert os.path.isfile(module.__file__) and module.__spec__.origin == module.__file__
    """
    done = python(code, cwd=tmp_path)
    assert done.stdout == "opened\n7 7\n"
    assert re.search("(?s)own was built, but not kept.*Permission denied.*umask", done.stderr)


@pytest.mark.slow
def test_another_system_gets_its_message_and_no_import_error():
    code = """
        import os, sys, pytest, torch._dynamo
        sys.modules.update(grp=None, pwd=None, resource=None, fcntl=None)
        del os.register_at_fork, os.sched_getaffinity, os.geteuid
        sys.platform = "win32"
        import opbuild
        from opbuild.cli.main import main
        for use in (lambda: opbuild.load("cpu_adam"), opbuild.CPUAdamBuilder().load, opbuild.FusedAdamBuilder().load):
            with pytest.raises(opbuild.OpBuildError, match="64-bit Linux"):
                use()
        assert opbuild.CPUAdam and main(["cache", "list"]) == 1
    """
    assert "WSL 2" in python(code).stderr
