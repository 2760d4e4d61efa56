"""Turns the strings that `load_inline` is given into source files."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from opbuild import diagnose
from opbuild.errors import OpBuildError
from opbuild.store import places, publish
from opbuild.store.layout import SHORT

Texts = str | Sequence[str] | None
Functions = str | Sequence[str] | Mapping[str, str] | None


def _listed(op: str, texts: Texts) -> list[str]:
    listed = [texts] if isinstance(texts, str) else texts or []
    if not isinstance(listed, Sequence) or not all(isinstance(text, str) for text in listed):
        raise OpBuildError(f"cannot build {op}", "a string or a list of strings", repr(texts)[:80])
    return list(listed)


def bindings(op: str, functions: Functions, *, translate_errors: bool, gil_not_used: bool) -> list[str]:
    """The lines of a pybind11 module that offers these functions."""
    if functions is None:
        return []
    docstrings = functions if isinstance(functions, Mapping) else {name: name for name in _listed(op, functions)}
    lines = []
    for name, docstring in docstrings.items():
        function = f"torch::wrap_pybind_function({name})" if translate_errors else name
        lines.append(f'  module.def("{name}", {function}, {json.dumps(docstring, ensure_ascii=False)});')
    option = ", pybind11::mod_gil_not_used()" if gil_not_used else ""
    return [f"PYBIND11_MODULE(TORCH_EXTENSION_NAME, module{option}) {{", *lines, "}"]


def as_file(op: str, name: str, lines: Sequence[str]) -> Path:
    """In a cache, under a digest of its text, so that ranks share it and a later load writes nothing."""
    text = "".join(f"{line}\n" for line in lines).encode()
    place = Path("inline", op, hashlib.sha256(text).hexdigest()[:SHORT], name)
    for store in places.caches()[0]:
        with contextlib.suppress(OSError):
            if (store.home / place).read_bytes() == text:
                return store.home / place
    store = places.writable()
    path = store.home / place
    try:
        with publish.staging(store) as staging:
            (staging / name).write_bytes(text)
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.is_file() or path.read_bytes() != text:  # another rank may be compiling it by now
                (staging / name).rename(path)
    except OSError as error:
        raise diagnose.of_os_error(error, store.root).error(f"cannot write the sources of {op}") from None
    return path


def sources(op: str, cpp: Texts, cuda: Texts, module: Sequence[str], *, implicit_headers: bool) -> list[Path]:
    """The C++ file, which ends with the lines of `module`, and a CUDA file if there is any such text."""

    def including(*headers: str) -> list[str]:
        return [f"#include <{header}>" for header in headers if implicit_headers]

    files = [as_file(op, "main.cpp", [*including("torch/extension.h"), *_listed(op, cpp), *module])]
    if device := _listed(op, cuda or None):
        files.append(as_file(op, "cuda.cu", [*including("torch/types.h", "cuda.h", "cuda_runtime.h"), *device]))
    return files
