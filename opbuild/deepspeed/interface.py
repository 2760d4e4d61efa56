"""Checks that an untested release of DeepSpeed calls its native Adam with the same functions as the tested releases."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from pathlib import Path

# The number of arguments of each function that opbuild stands in for.
_ARGUMENTS = {
    **{"create_adam": 8, "destroy_adam": 1, "adam_update": 12, "adam_rollback": 12, "multi_tensor_adam": 11},
    **{"adam_update_scaled": 13, "adam_update_scaled_copy": 14},
    **{"adam_grad_scale_supported": 0, "adam_copy_supported": 0, "adam_block_numel": 0},
}
_BINDINGS = ("ops/csrc/adam/cpu_adam.cpp", "ops/csrc/adam/fused_adam_frontend.cpp")
_DECLARATIONS = "ops/csrc/includes/cpu_adam.h"
_CALLER = "ops/adam/cpu_adam.py"
_OUR_MODULE = "ds_opt_adam"  # the attribute in which DeepSpeedCPUAdam keeps the native module


def _bound(package: Path) -> Iterator[tuple[str, int | None]]:
    """Yield each function that DeepSpeed's C++ exports, with its parameter count (None if it is undeclared)."""
    text = "".join((package / name).read_text(encoding="utf-8") for name in (*_BINDINGS, _DECLARATIONS))
    for name, function in re.findall(r'\bm\.def\(\s*"(\w+)",\s*&?(\w*)', text):
        declared = re.search(rf"^\w+ {function}\(([^()]*)\)", text, re.MULTILINE)
        yield name, len(re.findall(r"[^,]*\w[^,]*", declared[1])) if declared else None


def _called(package: Path) -> Iterator[tuple[str, int | None]]:
    """Yield each native function that DeepSpeedCPUAdam calls, with the number of arguments that it passes."""
    for node in ast.walk(ast.parse((package / _CALLER).read_bytes())):
        function = node.func if isinstance(node, ast.Call) else None
        if isinstance(function, ast.Attribute) and getattr(function.value, "attr", "") == _OUR_MODULE:
            assert isinstance(node, ast.Call)
            yield function.attr, len(node.args) + len(node.keywords)


def why_unlike(package: Path) -> str:
    """Return why opbuild's modules cannot replace the native Adam of the DeepSpeed in this folder, or ""."""
    try:
        functions = [*_bound(package), *_called(package)]
    except (OSError, ValueError, SyntaxError) as error:
        return f"its sources cannot be read: {error}"
    if "adam_update" not in dict(functions):
        return "it has no adam_update"
    for name, count in functions:
        if name.startswith("zenflow_"):  # the hook builds ZenFlow's functions from DeepSpeed's sources
            continue
        if name not in _ARGUMENTS:
            return f"it has a new function, {name}"
        if count not in (None, _ARGUMENTS[name]):
            return f"its {name} takes {count} arguments, not {_ARGUMENTS[name]}"
    return ""
