"""A build works in any program: one that forks, embeds Python, patches the standard library or is a daemon."""

import os
import site
import sys
import sysconfig

import pytest

from opbuild import OpBuildError
from opbuild.base.diagnostics.problems import Kind
from opbuild.base.system import children
from tests import support
from tests.support import BEST, LOAD, python

BUILT = [BEST, "built"]
# One thread loads, while the other forks again and again. Each child loads the op too, and then lives on.
FORKING = """
import os, random, sys, threading, time, warnings
import opbuild
warnings.simplefilter("ignore", DeprecationWarning)  # about a fork beside threads
opbuild.base.system.host._LONGEST_POSTPONEMENT = 3600  # so that a deadlock of a fork and a load fails the test
load = lambda: opbuild.load("cpu_adam")
chance, (reports, report), (waits, stop) = random.Random(0), os.pipe(), os.pipe()
(loader := threading.Thread(target=load)).start()
forks = 0
while loader.is_alive():
    forks += 1
    if not os.fork():
        os.close(stop)
        try:
            os.write(report, b"y" if forks > 12 or load().info.path.exists() else b"n")
        except BaseException as error:
            os.write(report, repr(error).encode())
        os.read(waits, 1)
        os._exit(0)
    time.sleep(chance.uniform(0, 0.002 * forks))
answers = b""
while len(answers) < forks:
    answers += os.read(reports, 1000)
assert answers == b"y" * forks and forks > 3, answers
print(load().info.target)
"""


def test_a_build_beside_a_thread_that_forks_ends_and_each_child_gets_the_op_too(cache):
    done = python(FORKING, timeout=120)
    assert (done.stdout, done.stderr.count("opbuild: building")) == (f"{BEST}\n", 1)
    assert (
        done.stderr.count("Traceback") == done.stderr.count("Exception ignored") <= 1
    )  # see opbuild/base/system/host.py


@pytest.mark.slow
def test_so_it_does_beside_a_real_data_loader(cache):
    code = f"""
        import threading, torch
        (loader := threading.Thread(target=exec, args=({support.LOAD_ADAM!r},))).start()
        kept = []
        while loader.is_alive() and len(kept) < 30:
            kept.append(iter(torch.utils.data.DataLoader(range(9), num_workers=1, persistent_workers=True)))
        loader.join()
    """
    assert python(code, timeout=120).stdout.split() == BUILT


def test_a_fork_cannot_fall_into_any_import_that_a_load_makes(cache):
    code = """
        import sys, threading, opbuild
        from opbuild.base.system import host
        from tests import tiny
        def watch(event, arguments):
            assert event != "import" or threading.get_ident() in host._busy_threads, arguments[0]
        sys.addaudithook(watch)
        tiny.load()
    """
    python(code)


def test_two_loads_that_both_fork_do_not_wait_for_each_other_and_ctrl_c_survives_a_postponed_fork():
    code = """
        import os, signal, threading, time, pytest
        from opbuild.base.system import host
        host._LONGEST_POSTPONEMENT = 3600
        signal.signal(signal.SIGINT, signal.default_int_handler)
        both, done = threading.Barrier(2), threading.Event()

        @host.forks_postponed()
        def loading(then):
            both.wait()
            then()

        fork = lambda: os.fork() or os._exit(0)
        (other := threading.Thread(target=loading, args=(fork,))).start()
        loading(fork)
        other.join()

        threading.Thread(target=loading, args=(done.wait,), daemon=True).start()
        both.wait()
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            fork()
            for _ in range(500):
                time.sleep(0.01)
    """
    python(code, timeout=60)


def test_a_variable_with_no_name_is_no_obstacle():
    assert children.run(["true"], {**os.environ, "": "x"}) == ("", None)


def test_a_fork_that_begins_just_before_the_lock_is_taken_or_given_up_delays_nothing(cache):
    code = """
        import os, threading, time, opbuild, filelock
        from tests import tiny
        opbuild.base.system.host._LONGEST_POSTPONEMENT = 3600

        def after_a_fork_has_begun(method):
            def delayed(*arguments, **named):
                threading.Thread(target=lambda: os.fork() or os._exit(0)).start()
                time.sleep(0.1)
                return method(*arguments, **named)
            return delayed

        for name in ("acquire", "release"):
            setattr(filelock.FileLock, name, after_a_fork_has_begun(getattr(filelock.FileLock, name)))
        tiny.load()
        os._exit(0)
    """
    python(code, timeout=60)


def test_a_pipe_that_native_code_leaks_to_a_fork_delays_no_answer(tmp_path, monkeypatch):
    leaked, pipe = [], children.posix.pipe
    monkeypatch.setattr(children.posix, "pipe", lambda: leaked.extend(map(os.dup, ends := pipe())) or ends)
    assert children.run(["cat"], os.environ, stdin="text", timeout=30) == ("text", None)
    with children.Python(os.environ, timeout=30) as child:
        assert child.call(abs, -3) == 3
    for descriptor in leaked:
        os.close(descriptor)


@pytest.mark.parametrize("executable", ["None", "''", "'/bin/false'", "'/usr/bin/uwsgi_python311'"])
def test_sys_executable_need_not_be_a_python(cache, executable):
    assert python(f"import sys; sys.executable = {executable}; {LOAD}").stdout.split() == BUILT


def test_a_program_that_really_embeds_python_builds(cache, tmp_path):
    library = "{LIBDIR}/{LDLIBRARY}".format(**sysconfig.get_config_vars())
    if not (library.endswith(".so") and os.path.exists(library)):
        pytest.skip("this Python has no shared library to embed")
    build = ["-x", "c++", support.NATIVE / "embedding_host.c", "-x", "none", f"-I{sysconfig.get_path('include')}"]
    support.run("g++", *build, library, f"-Wl,-rpath,{os.path.dirname(library)}", "-o", tmp_path / "server")
    code = f"import site, sys; site.addsitedir({site.getsitepackages()[0]!r}); print(sys.executable); {LOAD}"
    done = support.run(tmp_path / "server", code, PYTHONHOME=sys.base_prefix)
    assert done.stdout.split() == [str(tmp_path / "server"), *BUILT]


def test_an_embedded_python_with_no_program_names_that_cause(cache):
    code = f"import sys; sys.executable, sys.exec_prefix, sys.base_exec_prefix = '', '/a', '/b'; {LOAD}"
    assert "to run a build in\n  found   the build process: sys.executable is ''" in python(code, ok=False).stderr


@pytest.mark.parametrize(
    ("package", "patch"),
    [("eventlet", "import eventlet; eventlet.monkey_patch()"), ("gevent", "import gevent.monkey as m; m.patch_all()")],
)
def test_green_threads_build_once_see_a_tool_fail_and_keep_running_meanwhile(cache, package, patch):
    support.need_module(package)
    code = f"""
        {patch}
        import threading, time
        from tests import tiny
        assert not tiny.Builder().has_function("cos", ["none"])
        results, ticks = [], 0
        for _ in range(2):
            threading.Thread(target=lambda: results.append(tiny.load())).start()
        while len(results) < 2:
            time.sleep(0.01)
            ticks += 1
        assert results[0] is results[1] and ticks > 5
        print(results[0].info.target, results[0].info.origin)
    """
    assert python(code, timeout=120).stdout.split() == BUILT


def test_a_daemon_with_no_standard_streams_and_many_open_files_builds(cache):
    code = """
        import os, resource, sys
        from tests import tiny
        resource.setrlimit(resource.RLIMIT_NOFILE, (2000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        many = [os.dup(0) for _ in range(1100)]
        sys.stdin = sys.stdout = sys.stderr = None
        os.closerange(0, 3)
        os._exit(tiny.load().info.origin != "built")
    """
    python(code)


def test_a_child_gets_none_of_the_programs_other_files():
    with open(os.devnull) as file:
        os.set_inheritable(file.fileno(), True)
        assert children.run(["test", "!", "-e", f"/proc/self/fd/{file.fileno()}"], os.environ) == ("", None)


def test_a_tool_that_hangs_is_stopped():
    assert children.run(["sleep", "600"], os.environ, timeout=0.2).problem.kind is Kind.NO_ANSWER


def test_a_call_gives_its_result_our_error_or_how_the_child_ended():
    large = bytes(range(256)) * 4000  # more than a pipe holds
    with children.Python(os.environ) as child:
        assert child.call(bytes.hex, large) == large.hex()
        with pytest.raises(OpBuildError, match="no op named"):
            child.call(exec, "import opbuild; print('noise'); opbuild.load('none')")
        with pytest.raises(children.ChildFailed, match="killed by SIGABRT") as caught:
            child.call(os.abort)
    assert caught.value.output == "noise\n"


def test_a_child_finds_an_opbuild_that_is_not_on_the_path_as_in_an_editable_install(tmp_path):
    code = """
        import os, sys
        from opbuild.base.system import children
        sys.path[:] = [entry for entry in sys.path if not os.path.isdir(f"{entry}/opbuild")]
        with children.Python({}, with_site=False) as child:
            print(child.call(os.getpid) == child.pid)
    """
    assert support.python(code, cwd=tmp_path).stdout == "True\n"
