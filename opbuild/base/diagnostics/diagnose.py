"""Finds the kind of a failure in an errno, a signal, or what a compiler, a linker or the loader printed."""

from __future__ import annotations

import errno
import itertools
import os
import re
import signal
from collections.abc import Callable, Sequence

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.errors import shorten

_ERRNOS = {
    errno.ENOSPC: Kind.DISK_FULL,
    errno.EDQUOT: Kind.QUOTA,
    errno.EROFS: Kind.READ_ONLY,
    errno.EACCES: Kind.DENIED,
    errno.EPERM: Kind.DENIED,
    errno.EIO: Kind.IO_ERROR,
    errno.ESTALE: Kind.IO_ERROR,
    errno.ENOTCONN: Kind.IO_ERROR,
    errno.ENAMETOOLONG: Kind.BAD_PATH,
    errno.ELOOP: Kind.BAD_PATH,
    errno.ENOTDIR: Kind.BAD_PATH,
    errno.EFBIG: Kind.FILE_SIZE_LIMIT,
    errno.EAGAIN: Kind.PROCESS_LIMIT,
    errno.ENFILE: Kind.SYSTEM_FILE_LIMIT,  # listed before EMFILE, whose message is a prefix of ENFILE's
    errno.EMFILE: Kind.OPEN_FILE_LIMIT,
    errno.ENOMEM: Kind.MEMORY,
    errno.E2BIG: Kind.ARGUMENT_LIMIT,
}

# Messages which show that the system stopped a tool, as the C library, shells, ninja and Python word them.
_OBSTACLES = (
    *((re.escape(os.strerror(code)), kind) for code, kind in _ERRNOS.items()),
    (r"File size limit exceeded|SIGXFSZ|code=153", Kind.FILE_SIZE_LIMIT),
    (r"CPU time limit exceeded|SIGXCPU|code=152", Kind.CPU_TIME_LIMIT),
    (r"Cannot fork|can't start new thread", Kind.PROCESS_LIMIT),
    (r"\b(?:Killed|SIGKILL|code=137|[Oo]ut of memory|memory exhausted|MemoryError|bad_alloc)\b", Kind.MEMORY),
    (r"failed to map segment", Kind.NOEXEC),
    (r"Segmentation fault|SIGSEGV|code=139", Kind.STACK_LIMIT),
)

# Each key matches a compiler's error about an API that torch has removed. The value says what to write instead.
_REMOVED_FROM_TORCH = {
    r"\bTHC(?:UNN)?/\w+\.(?:h|hpp|cuh)\b": "include <ATen/cuda/CUDAContext.h> in its place",
    r"\bTH(?:NN)?/\w+\.h(?:pp)?\b": "include <ATen/ATen.h> in its place",
    r"DeprecatedTypeProperties\b.*\b(?:c10|at)::ScalarType": "dispatch on x.scalar_type() in the place of x.type()",
    r"\bAT_CHECK\b": "write TORCH_CHECK in the place of AT_CHECK",
    r"\bTHCudaCheck\b": "write C10_CUDA_CHECK, from <c10/cuda/CUDAException.h>, in the place of THCudaCheck",
    r"\bTHCCeilDiv\b": "write at::ceil_div, from <ATen/ceil_div.h>, in the place of THCCeilDiv",
    r"\bTHCuda(?:Malloc|Free)\b": "use c10::cuda::CUDACachingAllocator::raw_alloc and raw_delete",
    r"\bTHCState\w*\b": "take THCState out, and get the stream from at::cuda::getCurrentCUDAStream()",
    r"(?:jit\b.*\bRegisterOperators|RegisterOperators\b.*\bjit)\b": "register the operators with TORCH_LIBRARY",
}
_IS_UNKNOWN = r"(?=.*(?:not name a|not (?:been )?declared|not a member|no (?:member|type)|unknown type|unde[cf]))"
_STANDARD_HEADERS = {
    r"u?int(?:_fast|_least)?(?:8|16|32|64|ptr)_t|U?INT(?:8|16|32|64)_M(?:AX|IN)": "cstdint",
    r"(?:FLT|L?DBL)_(?:MAX|MIN|EPSILON)": "cfloat",
}

_MISSING_HEADER = r"(?:fatal error: '?|cannot open source file \")({})(?:: No such file|' file not found|\")"
_MISSING_LIBRARY = r"(?:(?:cannot find|unable to find library) -l|library not found: )([\w+.-]+)"

# The first pattern that matches wins. Its group, if it has any, becomes the problem's subject.
_DIAGNOSTICS = (
    (r"Python\.h'?:? (?:No such file|file not found)", Kind.PYTHON_HEADERS),
    (r"\bomp\.h'?:? (?:No such file|file not found)|cannot find -lg?omp\b", Kind.OPENMP),
    (r"libaio\.h'?:? (?:No such file|file not found)|cannot find -laio\b", Kind.LIBAIO),
    *((rf"error:.*?({pattern})", Kind.REMOVED_FROM_TORCH) for pattern in _REMOVED_FROM_TORCH),
    *((rf"error:{_IS_UNKNOWN}[^;]*?['\"‘]({pattern})['\"’]", Kind.STANDARD_HEADER) for pattern in _STANDARD_HEADERS),  # noqa: RUF001
    (r"arm_sve\.h'?:? (?:No such file|file not found)", Kind.OLD_COMPILER),
    (
        r"cannot execute .cc1plus.*No such file|cannot find -lstdc\+\+|cannot find (?:S?crt\w+\.o|-lc\b)",
        Kind.PARTIAL_TOOLCHAIN,
    ),
    (_MISSING_HEADER.format(r"nvToolsExt\w*\.h"), Kind.OLD_NVTX),
    (_MISSING_HEADER.format(r"[^\s:'\"]+"), Kind.HEADER),
    (_MISSING_LIBRARY, Kind.LIBRARY),
    (r"target specific option mismatch|requires target feature", Kind.INTRINSICS),
    (
        r"(?:unrecognized command.line option|invalid value|Value) .(?:-std=)?c\+\+2|C\+\+2?\d+ or later",
        Kind.OLD_STANDARD,
    ),
    (
        r"no such instruction|unknown mnemonic|bad register name|is not supported on `|unknown architectural ext"
        r"|selected processor does not support",
        Kind.OLD_ASSEMBLER,
    ),
    (
        r"bad value|unknown target CPU|unknown value .* for .-march|invalid feature modifier|does not support .-march"
        r"|unrecognized command.line option .-m",
        Kind.OLD_COMPILER,
    ),
    (r"unsupported (?:GNU|clang) version", Kind.HOST_COMPILER),
    (r"version .((?:GLIBCXX|CXXABI)_[0-9.]+). not found", Kind.OLD_LIBSTDCXX),
    (r"version .(GLIBC_[0-9.]+). not found", Kind.OLD_GLIBC),
    (r"undefined (?:hidden )?(?:symbol: |reference to .)([^']+?)(?:'|, version |$)", Kind.SYMBOL),
    (r"(?<!\S)(\S+): cannot open shared object file: No such file", Kind.SHARED_LIBRARY),
)

# Patterns for the line that states a failure's cause, most reliable first: an error with a file and a line number, an
# error from a program of the toolchain, and any other line that mentions an error.
_WITH_PLACE = r"^[^:]+(?::[0-9]+){1,2}: (?:fatal error|[Ee]rror):|^[^(]+\([0-9]+\): (?:catastrophic )?error"
_FROM_A_TOOL = (
    r"undefined reference|^(?:\S*[/-])?(?:ld|lld|as|cc1plus|[cg]\+\+|gcc|clang(?:\+\+)?|nvcc|ptxas|cicc)(?:[.-]\w+)?"
    r"[ :].*(?:error|fatal|cannot)"
)
_FROM_ANYTHING = r"(?i)(?<![-/\w])(?:\w*error\b(?![\w.]*\.\w)|fatal|undefined |cannot |no space|killed|quota|not found)"
# Lines that never state the cause: commands that ninja echoes, code that a compiler quotes, warnings and notes.
_NO_CAUSE = re.compile(
    r"^(?:[ \[]|ninja: build stopped|FAILED:|bin/launch-|collect2: error|In file included|ERROR: ld\.so:)"
    r"|(?i:\b(?:warning|note) ?[:#])"
)
_PLACE = re.compile(r"^(?:In file included from | +from )?(?P<path>/[^:]*?)[:(](?P<line>[0-9]+)[:,)]")
_PLACE_IN_NVCCS_WORDS = re.compile(r"at line (?P<line>[0-9]+) of (?P<path>/.*)$")
_INSTANTIATION = re.compile(r"note: (?:in|while) |instantiation of|required from")
_MOST_ERRORS = 5
_LONGEST_LINE = 1000  # characters; a template error can fill megabytes, and the cause is at its start


def _rlimit_is_below(name: str, most: float) -> bool:
    import resource

    soft = resource.getrlimit(getattr(resource, name))[0]
    return soft != resource.RLIM_INFINITY and soft < most


def _refined_by_rlimits(kind: Kind, text: str) -> Kind:
    """Blame a kill, a crash or a failed allocation on a resource limit, if a limit that can cause it is low."""
    is_kill = bool(re.search("Killed|SIGKILL|code=137", text))
    if is_kill and _rlimit_is_below("RLIMIT_CPU", 600):
        return Kind.CPU_TIME_LIMIT
    if kind is Kind.STACK_LIMIT and _rlimit_is_below("RLIMIT_STACK", 8 << 20):
        return kind
    may_lack_memory = kind in (Kind.MEMORY, Kind.NOEXEC, Kind.STACK_LIMIT) and not is_kill
    if may_lack_memory and any(_rlimit_is_below(name, 64 << 30) for name in ("RLIMIT_AS", "RLIMIT_DATA")):
        return Kind.ADDRESS_LIMIT
    return Kind.UNEXPLAINED if kind is Kind.STACK_LIMIT else kind


def from_os_error(error: OSError, place: object) -> Problem:
    """Return the problem behind an OSError that was raised while working in the folder `place`."""
    kind = _ERRNOS.get(error.errno or 0, Kind.BAD_PATH if error.errno == errno.ENOENT else Kind.UNEXPLAINED)
    text = f"{error.filename or place}: {error.strerror or error}"
    return Problem(_refined_by_rlimits(kind, text), text, str(place))


def ending(status: int) -> str:
    """Describe how a process ended. `status` may give a signal as -N, as Python does, or as 128 + N, as shells do."""
    number = -status if status < 0 else status - 128
    return f"was killed by {signal.Signals(number).name}" if 0 < number < 32 else f"exited with status {status}"


def _is_in_own_file(diagnostic: str, is_own: Callable[[str], bool]) -> bool:
    path = re.split(r"[:(]", diagnostic)[0]
    return not os.path.isabs(path) or is_own(path)


def _reached_from(lines: Sequence[str], at: int, is_own: Callable[[str], bool]) -> list[str]:
    """Return the line in the op's own files that led to the error `lines[at]`, if that error is in a foreign header."""
    if not (place := _PLACE.search(lines[at])) or is_own(place["path"]):
        return []
    # gcc prints the chain of includes and instantiations before an error. clang and nvcc print instantiations after.
    after = itertools.takewhile(lambda line: not re.search(_WITH_PLACE, line), lines[at + 1 :])
    for line in (*filter(_INSTANTIATION.search, after), *reversed(lines[:at])):
        place = _PLACE_IN_NVCCS_WORDS.search(line) or _PLACE.search(line)
        if place and is_own(place["path"]):
            return [f"reached from {place['path']}:{place['line']}"]
    return []


def _quoted_code(lines: Sequence[str]) -> str:
    """Return the source line that a compiler quotes in `lines`, which are the two lines after an error."""
    code = re.match(r" *[0-9]+ \| (.*)", lines[0]) if lines else None
    has_caret = len(lines) > 1 and re.fullmatch(r"[ ~]*\^[ ~]*", lines[1])  # clang and nvcc print no line number
    return (code[1] if code else lines[0] if has_caret else "").strip()


def findings(output: str, cause: Problem, is_own: Callable[[str], bool]) -> list[Problem]:
    """Return the cause and the next few errors in the sources, each followed by its line of code."""
    lines = [line[:_LONGEST_LINE].rstrip() for line in output.splitlines()]
    errors: dict[str, int] = {}  # maps each source location to the index of its first error in `lines`
    for number, line in enumerate(lines):
        if (place := re.search(_WITH_PLACE, line)) and (not errors or _is_in_own_file(line, is_own)):
            errors.setdefault(place[0], number)
    found = [] if any(shorten(lines[number]) == cause.text for number in errors.values()) else [cause]
    for number in list(errors.values())[:_MOST_ERRORS]:
        found.append(Problem(cause.kind, shorten(lines[number])))
        if code := _quoted_code(lines[number + 1 : number + 3]):
            found.append(Problem(cause.kind, shorten(f"    {code}", 160)))
        found += [Problem(cause.kind, shorten(text)) for text in _reached_from(lines, number, is_own)]
    return found


def missing_libraries(output: str) -> list[str]:
    """Return the -l name of each library that a linker says it has not found."""
    return re.findall(_MISSING_LIBRARY, output)


def demangled(symbol: str) -> str:
    """Demangle a C++ symbol by calling libstdc++. Return a C symbol unchanged."""
    import ctypes

    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return symbol
    demangle.restype = ctypes.c_char_p
    text = demangle(os.fsencode(symbol), None, None, None) if symbol.startswith("_Z") else None
    return os.fsdecode(text) if text else symbol


def _with_precise_advice(problem: Problem, output: str) -> Problem:
    """Fill in the replacement or the header for an outdated source, or recognise a kernel that CUDA 13 hides."""
    table = {Kind.REMOVED_FROM_TORCH: _REMOVED_FROM_TORCH, Kind.STANDARD_HEADER: _STANDARD_HEADERS}.get(problem.kind)
    if table:
        return problem._replace(subject=next(text for key, text in table.items() if re.search(key, problem.subject)))
    is_kernel_template = problem.kind is Kind.SYMBOL and re.match(r"void .*<.*>\(", problem.subject)
    return problem._replace(kind=Kind.HIDDEN_KERNEL) if is_kernel_template and "hidden symbol" in output else problem


def from_output(output: str, place: object, *, otherwise: str = "") -> Problem:
    """Find the cause in the output of a tool that failed while working in the folder `place`.

    If the output states no cause, report `otherwise`, which usually says how the tool ended.
    """
    lines = [line[:_LONGEST_LINE].rstrip() for line in output.splitlines() if line.strip()]
    candidates = [line for line in lines if not _NO_CAUSE.search(line)]
    patterns = (_WITH_PLACE, _FROM_A_TOOL, _FROM_ANYTHING)
    stated = next((line for pattern in patterns for line in candidates if re.search(pattern, line)), "")
    cause = stated or otherwise or next(reversed(candidates or lines), "")
    for pattern, kind in _DIAGNOSTICS:
        if match := re.search(pattern, cause):
            return _with_precise_advice(Problem(kind, shorten(cause), match[1] if match.groups() else ""), output)
    if re.search(_WITH_PLACE, cause):
        # A compiler's error may quote any text from the source, so a system error counts only at the line's end.
        for code, kind in _ERRNOS.items():
            if cause.endswith(f": {os.strerror(code)}"):
                return Problem(kind, shorten(cause), str(place))
        return Problem(Kind.UNEXPLAINED, shorten(cause))
    # A tool that the system stopped may have printed nothing. Then its shell or ninja reports the cause.
    for text in (cause, *candidates, otherwise, *(line for line in lines if line.startswith("FAILED:"))):
        for pattern, kind in _OBSTACLES:
            if re.search(pattern, text) and (kind := _refined_by_rlimits(kind, text)) is not Kind.UNEXPLAINED:
                return Problem(kind, shorten(text), str(place))
    return Problem(Kind.UNEXPLAINED, shorten(cause))
