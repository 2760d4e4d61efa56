"""Tells whether a symbol or a shared library is torch's."""

from __future__ import annotations

import functools
import re

from opbuild.base.system import elf
from opbuild.toolchain import torch_build

# A symbol is torch's if its own name is in torch's namespaces. The types of its arguments do not count.
_CORE_SYMBOL = r"_Z[A-Z]*(?:3c10|2at|5torch)[0-9]|aoti_torch_"
SYMBOL = (
    rf"{_CORE_SYMBOL}|torch_|THP"
    r"|_Z(?:Thn?[0-9]+_)?[A-Z]*(?:3c10|2at|5torch|6caffe2|8pybind116detail11type_caster|[0-9]+THP)"
)
# Matches the dynamic string table of a library that links to torch. Prefixes that other projects might also use, such
# as torch_, are left out.
SIGN_OF_USE = rf"\0(?:lib(?:torch|c10)(?:_\w+)?\.so\0|{_CORE_SYMBOL})"
_LIBRARY_OF_ANY_TORCH = (
    r"lib(?:torch|c10)(?:_(?:cpu|cuda(?:_cu|_cpp|_linalg)?|python|hip|xpu|nvshmem|global_deps))?\.so"
)


@functools.cache
def _shipped_or_needed() -> frozenset[str]:
    """Return the names of the libraries in torch's folder and of their dependencies, which conda keeps elsewhere."""
    shipped = list(torch_build.probe().folder.glob("lib/lib*.so*"))
    needed = (elf.libraries_needed_by(path) for path in shipped if path.match("libtorch*.so"))
    return frozenset(path.name for path in shipped).union(*needed)


def is_torchs(name: str) -> bool:
    """Return whether a symbol or the file name of a library is torch's. A user's libtorch_tools.so is not."""
    if ".so" not in name:
        return bool(re.match(SYMBOL, name))
    if re.fullmatch(_LIBRARY_OF_ANY_TORCH, name):
        return True
    is_candidate = name.startswith(("libtorch", "libc10", "libshm"))
    return is_candidate and ((torch_build.probe().folder / "lib" / name).exists() or name in _shipped_or_needed())


def is_torchs_cuda(library: str) -> bool:
    """Return whether this is a CUDA library that torch ships or depends on. The driver's libraries do not count."""
    return (
        bool(re.match(r"lib(?!cuda\.so|nvidia-)(?:cu|nv|nccl|\w+_cuda)", library)) and library in _shipped_or_needed()
    )
