"""Turns the strings passed to `load_inline` into the contents of source files."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from opbuild.errors import OpBuildError

Texts = str | Sequence[str] | None
Functions = str | Sequence[str] | Mapping[str, str] | None


def _listed(op: str, texts: Texts) -> list[str]:
    listed = [texts] if isinstance(texts, str) else texts or []
    if not isinstance(listed, Sequence) or not all(isinstance(text, str) for text in listed):
        raise OpBuildError(f"cannot build {op}", "a string or a list of strings", repr(texts)[:80])
    return list(listed)


def bindings(op: str, functions: Functions, *, translate_errors: bool, gil_not_used: bool) -> list[str]:
    """Return the lines of a pybind11 module that binds these functions."""
    if functions is None:
        return []
    docstrings = functions if isinstance(functions, Mapping) else {name: name for name in _listed(op, functions)}
    lines = []
    for name, docstring in docstrings.items():
        function = f"torch::wrap_pybind_function({name})" if translate_errors else name
        lines.append(f'  module.def("{name}", {function}, {json.dumps(docstring, ensure_ascii=False)});')
    option = ", pybind11::mod_gil_not_used()" if gil_not_used else ""
    return [f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, module{option}) {{", *lines, "}"]


def texts(op: str, cpp: Texts, cuda: Texts, module: Sequence[str], *, implicit_headers: bool) -> dict[str, list[str]]:
    """Return each source file's lines: main.cpp, which ends with the `module` bindings, and cuda.cu if needed."""

    def lines(headers: Sequence[str], *parts: str) -> list[str]:
        includes = [f"#include <{header}>" for header in headers if implicit_headers]
        return [line for part in (*includes, *parts) for line in part.split("\n")]

    files = {"main.cpp": lines(["torch/extension.h"], *_listed(op, cpp), *module)}
    if device := _listed(op, cuda or None):
        files["cuda.cu"] = lines(["torch/types.h", "cuda.h", "cuda_runtime.h"], *device)
    return files
