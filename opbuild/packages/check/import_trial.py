"""Imports modules as a user would, and records the dynamic loader's errors in a JSON file.

This script runs as `python -S -B -c`, so that it can put the preview in place of site-packages before `site` runs.
It must not import opbuild.
"""

import ctypes
import gc
import importlib.machinery
import json
import os
import signal
import site
import sys
from typing import Any

IMPORT_TIMEOUT = 60  # seconds


def _start_python(prefix: str, shown_prefix: str, packages: str, preview: str) -> None:
    """Run `site.main()` as Python does at start-up, with the preview in place of the environment."""

    def add_folder(folder: str, *more: Any, **named: Any) -> Any:
        if os.path.realpath(sys.prefix) == prefix:  # so that sysconfig leads to the preview too
            sys.prefix = sys.exec_prefix = shown_prefix
        return add(preview if os.path.realpath(folder) == os.path.realpath(packages) else folder, *more, **named)

    add, vars(site)["addsitedir"] = site.addsitedir, add_folder
    site.main()
    site.PREFIXES[:] = [shown_prefix if os.path.realpath(each) == prefix else each for each in site.PREFIXES]
    if preview not in sys.path:  # the destination does not exist yet, or is not a site folder (--target)
        sys.path.insert(0, preview)
        add(preview)


def _watch_the_loader(outcome: dict[str, Any]) -> None:
    """Record each library that fails to open, even if the package catches the error."""

    def watch(owner: type, method: str, path_of: Any) -> None:
        def watched(*arguments: Any, **named: Any) -> Any:
            path = os.path.realpath(path_of(*arguments, **named) or "/")
            outcome["complaints"].pop(path, None)
            try:
                return original(*arguments, **named)
            except Exception as error:
                if not isinstance(error, ModuleNotFoundError):  # this library opened, but then an import in it failed
                    vars(error).setdefault("failed_library", path)
                    outcome["complaints"][path] = str(error)
                    outcome["failed_before_torch"] |= "torch" not in sys.modules
                raise

        original = getattr(owner, method)
        setattr(owner, method, watched)

    for method in ("create_module", "exec_module"):
        watch(importlib.machinery.ExtensionFileLoader, method, lambda loader, _: loader.path)
    watch(ctypes.CDLL, "__init__", lambda _, name, *more, **named: name)


def _try_import(names: list[str], outcome: dict[str, Any]) -> None:
    signal.signal(signal.SIGALRM, signal.default_int_handler)  # unlike a kill, this lets the import release locks
    signal.alarm(IMPORT_TIMEOUT)
    try:
        for name in names:
            importlib.import_module(name)
    except KeyboardInterrupt:
        outcome["error"] = f"did not end within {IMPORT_TIMEOUT} s"
    except BaseException as error:
        outcome["error"] = f"fails with {type(error).__name__}: {error}"
        outcome["is_absent"] = isinstance(error, ModuleNotFoundError) and f"{names[-1]}.".startswith(f"{error.name}.")
        cause: BaseException | None = error
        while cause and not hasattr(cause, "failed_library"):
            cause = cause.__cause__ or cause.__context__
        outcome["failed_library"] = getattr(cause, "failed_library", "")
    signal.alarm(0)


def main(result: str, prefix: str, shown_prefix: str, packages: str, preview: str, *names: str) -> None:
    del sys.argv[1:]  # some packages parse sys.argv when they are imported
    gc.set_threshold(100_000)  # a quarter of torch's import is garbage collection
    outcome: dict[str, Any] = {"complaints": {}, "failed_before_torch": False}
    _start_python(prefix, shown_prefix, packages, preview)
    _watch_the_loader(outcome)
    _try_import(list(names), outcome)
    with open("/proc/self/maps", "rb") as maps:
        outcome["opened"] = sorted({os.fsdecode(line[line.index(b"/") : -1]) for line in maps if b"/" in line})
    with open(result, "w") as file:
        json.dump(outcome, file)
    os.killpg(0, signal.SIGKILL)  # the import may have started threads or processes


if __name__ == "__main__":
    main(*sys.argv[1:])
