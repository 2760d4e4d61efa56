"""Replaces ds_report's table of ops, which says OKAY without trying a build, by the output of `opbuild doctor`."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable
from types import ModuleType

from opbuild.base import settings
from opbuild.base.system import children
from opbuild.packages.integrations.site.opbuild_import_hook import ImportHook

_MODULE = "deepspeed.env_report"


def _op_report(verbose: bool = True) -> None:
    rule = "-" * 50
    print(f"{rule}\nDeepSpeed's ops, as opbuild builds them (`opbuild doctor`)\n{rule}", flush=True)
    doctor = [children.python_program(), "-m", "opbuild", "doctor"]
    print(children.run(doctor, settings.environment(), timeout=math.inf).output + rule)


def _replace_in(module: ModuleType, execute: Callable[[ModuleType], None] = lambda _: None) -> None:
    execute(module)
    vars(module)["op_report"] = _op_report


def install() -> None:
    if _MODULE in sys.modules:
        _replace_in(sys.modules[_MODULE])
    sys.meta_path.insert(0, ImportHook({_MODULE: _replace_in}))
    if sys.argv[:1] == ["-m"] and _MODULE in sys.orig_argv:  # `python -m` bypasses the import hook, so run it here
        sys.exit(importlib.import_module(_MODULE).cli_main())
