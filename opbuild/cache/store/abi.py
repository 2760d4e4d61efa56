"""Describes which versions of torch, Python and CUDA an entry works with, and what restricts it to those versions."""

from __future__ import annotations

import sys
import sysconfig
from typing import TYPE_CHECKING, Any, NamedTuple

from opbuild.base.targets.gpu import dotted

if TYPE_CHECKING:
    from opbuild.toolchain.torch_build import TorchBuild


class VersionConstraint(NamedTuple):
    """The versions of torch, Python or CUDA that an entry accepts: by default, all. The field order is stored."""

    exactly: str = ""  # the only accepted version, if set
    oldest: tuple[int, ...] = ()  # otherwise, the oldest accepted version
    because: str = ""  # the cause: a header that the build read, or a symbol or a library that the entry needs

    def allows(self, name: str, version: tuple[int, ...]) -> bool:
        return name == self.exactly if self.exactly else version >= self.oldest

    def text(self, what: str) -> str:
        if not self.because:
            return f"any {what}"
        oldest = self.oldest[:2] if self.oldest[2:] == (0,) else self.oldest
        return f"{what} {self.exactly or f'{dotted(oldest)} or later'} (for {self.because})"


def limited_api_version() -> tuple[int, ...]:
    """Return this Python's version, or () if this Python has no stable ABI."""
    has_one = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    return tuple(sys.version_info[:2]) if has_one else ()


class AbiRequirements(NamedTuple):
    """An entry's constraints on torch, Python and CUDA."""

    torch: VersionConstraint = VersionConstraint()
    python: VersionConstraint = VersionConstraint()
    cuda: VersionConstraint = VersionConstraint()  # the major version of the CUDA libraries that torch brings

    @classmethod
    def from_json(cls, value: Any) -> AbiRequirements:
        rows = value[: len(cls._fields)]  # ignore rows, and values in a row, that a later release has added
        return cls(*(VersionConstraint(exactly, tuple(oldest), because) for exactly, oldest, because, *_ in rows))

    def why_not(self, torch: TorchBuild) -> str:
        """Return why the entry cannot be used with this torch and this Python, or ""."""
        if not self.torch.allows(torch.identity, torch.numbers):
            return f"it is for {self.torch.text('torch')}, and this is torch {torch.identity}"
        if not self.python.allows(torch.python, limited_api_version()):
            return f"it is for {self.python.text('Python')}, and this is {torch.python}"
        if not self.cuda.allows(str(torch.cuda and torch.cuda[0]), ()):
            here = f"has CUDA {dotted(torch.cuda)}" if torch.cuda else "has none"
            return f"it is for a torch with {self.cuda.text('CUDA')}, and this one {here}"
        return ""

    @property
    def text(self) -> str:
        with_cuda = f" with {self.cuda.text('CUDA')}" if self.cuda.because else ""
        return f"{self.torch.text('torch')}{with_cuda}, {self.python.text('Python')}"
