import errno
import os
import resource

import pytest

from opbuild.base.diagnostics import diagnose
from opbuild.base.diagnostics.problems import Kind

CHATTER = [
    "ERROR: ld.so: object 'libx.so' from LD_PRELOAD cannot be preloaded (cannot open shared object file): ignored.",
    "distcc[71] ERROR: failed to connect: Permission denied",
    "sccache: error: the server was not found; compiling here",
    "/bin/bash: warning: setlocale: LC_ALL: cannot change locale",
    "[1/3] c++ -Werror errors.cpp",
]


@pytest.mark.parametrize("before", ["", *CHATTER])
@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("x.h:1:10: fatal error: Python.h: No such file or directory", "Python's headers"),
        ("x.cpp:1:10: fatal error: 'omp.h' file not found", "OpenMP"),
        ("x.cpp:1:10: fatal error: cutlass/gemm.h: No such file or directory", "the header cutlass/gemm.h"),
        ("/usr/bin/ld: cannot find -lcurand: No such file or directory", "the library libcurand"),
        ("x.h:9:1: error: inlining failed in call to 'f': target specific option mismatch", "intrinsics"),
        ("x.cpp:(.text+0x5): undefined reference to `missing'", "a definition of missing"),
        ("g++: fatal error: Killed signal terminated program cc1plus", "out of memory"),
        ("x.cpp:9:1: fatal error: error writing to /t/cc.s: No space left on device", "room in /t"),
        ('k.cu(7): error: identifier "x" is undefined', ""),
        ('k.cu(7): error: identifier "FLT_MAX" is undefined', "<cfloat>"),
        ('k.cu(7): error: namespace "std" has no member "uint32_t"', "<cstdint>"),
        ("k.cpp:7:1: error: unknown type name 'int64_t'", "<cstdint>"),
        ("k.cpp:7:1: error: 'x' was not declared in this scope; did you mean 'int64_t'?", ""),
        ("k.cu:1:10: fatal error: THC/THC.h: No such file or directory", "has removed"),
        ("k.o: undefined reference to `void f<int>(int, float)'", "a definition of void f<int>(int, float)"),
        ("a.cpp:3:14: error: 'bad_alloc' is not a member of 'std'", ""),
    ],
)
def test_the_tools_own_diagnostic_is_the_cause_whatever_is_printed_before_it(before, line, needed):
    problem = diagnose.from_output(f"FAILED: op.o\n{before}\n{line}\nninja: build stopped: subcommand failed.", "/t")
    assert problem.text == line
    assert needed in problem.needed
    assert bool(needed) == bool(problem.needed)


@pytest.mark.parametrize(
    ("message", "needed"),
    [
        ("libstdc++.so.6: version `GLIBCXX_3.4.30' not found (required by op.so)", "GLIBCXX_3.4.30"),
        ("op.so: undefined symbol: _Z1fv", "a definition of _Z1fv"),
        ("op.so: undefined symbol: _ZTIN3c1016OutOfMemoryErrorE", "a definition of _ZTI"),
        ("libaio.so.1: cannot open shared object file: No such file or directory", "libaio.so.1"),
        ("op.so: failed to map segment from shared object", "without noexec"),
    ],
)
def test_the_loaders_failures_are_translated(message, needed):
    assert needed in diagnose.from_output(message, "/t").needed


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("ENOSPC", "free some space"),
        ("EDQUOT", "remove files of yours"),
        ("EROFS", "set TMPDIR or OPBUILD_CACHE_DIR"),
        ("EACCES", "umask"),
        ("EIO", "have that disk or mount checked"),
        ("ESTALE", "have that disk or mount checked"),
        ("ENAMETOOLONG", "shorten it"),
        ("EFBIG", "ulimit -f"),
        ("EAGAIN", "ulimit -u"),
        ("EMFILE", "ulimit -n"),
        ("ENFILE", "fs.file-max"),
        ("ENOMEM", "more memory"),
        ("E2BIG", "unset large variables"),
    ],
)
def test_each_errno_has_its_own_fix_whether_python_or_a_tool_met_it(name, fix):
    code = getattr(errno, name)
    raised = diagnose.from_os_error(OSError(code, os.strerror(code), "/t/f"), "/t")
    printed = diagnose.from_output(f"g++: fatal error: cannot go on: {os.strerror(code)}", "/t")
    assert fix in raised.fix
    assert raised.kind is printed.kind
    assert not raised.kind.is_lasting


@pytest.mark.parametrize(
    ("limit", "value", "line", "kind"),
    [
        ("RLIMIT_AS", 1 << 30, "cc1plus: out of memory allocating 65536 bytes", Kind.ADDRESS_LIMIT),
        ("RLIMIT_CPU", 5, "g++: fatal error: Killed signal terminated program cc1plus", Kind.CPU_TIME_LIMIT),
        ("RLIMIT_STACK", 1 << 17, "g++: internal compiler error: Segmentation fault", Kind.STACK_LIMIT),
        ("RLIMIT_STACK", 8 << 20, "g++: internal compiler error: Segmentation fault", Kind.UNEXPLAINED),
    ],
)
def test_a_kill_or_a_crash_is_put_down_to_a_limit_only_if_that_is_low(monkeypatch, limit, value, line, kind):
    limits = {getattr(resource, limit): value}
    monkeypatch.setattr(resource, "getrlimit", lambda which: (limits.get(which, resource.RLIM_INFINITY),) * 2)
    assert diagnose.from_output(line, "/t").kind is kind


def test_patterns_never_see_more_than_the_start_of_a_huge_line(monkeypatch):
    lengths, search = [], diagnose.re.search
    monkeypatch.setattr(diagnose.re, "search", lambda pattern, text: lengths.append(len(text)) or search(pattern, text))
    assert diagnose.from_output(f"k.cpp:1:1: error: {'x' * 300_000}", "/t").text.startswith("k.cpp:1:1: error: xxx")
    assert 0 < max(lengths) <= 1000
