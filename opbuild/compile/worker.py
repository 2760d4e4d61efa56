"""Runs one build through torch.utils.cpp_extension, as a script in a process of its own.

cpp_extension reads globals, remembers failed builds and can initialise CUDA, so it stays out of the user's process.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import sys
import sysconfig
import threading
from typing import Any


def _stop_with_parent() -> None:
    """The parent holds our stdin open. When it dies, ninja gets SIGTERM and ends its compilers."""
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGTERM)


def _alias(path: str) -> str:
    """cpp_extension pastes paths into ninja's file and a shell line, so it only ever sees plain names."""
    name = f"system{len([name for name in os.listdir() if name.startswith('system')])}"
    os.symlink(path, name)
    return name


def _build(job: dict[str, Any]) -> None:
    import torch
    from torch.utils import cpp_extension

    extension: Any = cpp_extension
    headers: list[str] = []
    if job["uses_torch"]:
        headers = [*cpp_extension.include_paths(), sysconfig.get_path("include", scheme="posix_prefix")]
        extension.TORCH_LIB_PATH = _alias(cpp_extension.TORCH_LIB_PATH)
    else:
        extension.TORCH_LIB_PATH = "lib"  # empty stand-ins, so nothing of torch is linked
    aliases = [_alias(path) for path in headers]
    extension.include_paths = lambda *_, **__: list(aliases)
    extension.sysconfig = type("NoHeaders", (), {"get_path": staticmethod(lambda *_, **__: None)})
    extension.CUDNN_HOME = None
    extension._get_cuda_arch_flags = lambda *_, **__: []  # before 2.9 it adds its own list to ours
    # A standalone build would not be loaded either, but it gets a RUNPATH into torch's folder.
    setattr(torch.ops, "load_library", lambda _: None)  # noqa: B010
    cpp_extension.load(**job["arguments"], verbose=True, is_python_module=False)


def main() -> None:
    gc.disable()  # a fifth of the time that importing torch takes
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with open("job.json", encoding="utf-8") as file:
        job = json.load(file)
    sys.path[:] = job["sys_path"]
    status = 0
    try:
        _build(job)
    except BaseException as error:
        status = 1
        if not str(error).startswith("Error building extension"):  # else the compiler has already spoken
            import traceback

            traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # torch takes a while to tear down


if __name__ == "__main__":
    main()
