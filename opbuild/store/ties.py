"""Which versions of torch and of Python an entry serves, and what ties it to them."""

from __future__ import annotations

import sys
import sysconfig
from typing import TYPE_CHECKING, Any, NamedTuple

from opbuild.targets.gpu import dotted

if TYPE_CHECKING:
    from opbuild.probe.torch_build import TorchBuild


class Tie(NamedTuple):
    """What an entry needs of one of them. The default is nothing. The names of the fields are part of the format."""

    exactly: str = ""  # the one version that serves
    oldest: tuple[int, ...] = ()  # or else the first of all those that do
    because: str = ""  # a header that the build read, or a symbol or a library that the entry needs

    @classmethod
    def from_json(cls, value: Any) -> Tie:
        exactly, oldest, because = value
        if not (isinstance(exactly, str) and isinstance(because, str) and set(map(type, oldest)) <= {int}):
            raise ValueError(value)
        return cls(exactly, tuple(oldest), because)

    def allows(self, name: str, version: tuple[int, ...]) -> bool:
        return name == self.exactly if self.exactly else version >= self.oldest

    def text(self, what: str) -> str:
        if not self.because:
            return f"any {what}"
        oldest = self.oldest[:2] if self.oldest[2:] == (0,) else self.oldest
        return f"{what} {self.exactly or f'{dotted(oldest)} or later'} (for {self.because})"


def limited_api_version() -> tuple[int, ...]:
    """This Python's version, or nothing if it has no stable ABI."""
    has_one = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
    return tuple(sys.version_info[:2]) if has_one else ()


class Ties(NamedTuple):
    """All that an entry needs of the software around it."""

    torch: Tie = Tie()
    python: Tie = Tie()
    cuda: Tie = Tie()  # the major version of the CUDA libraries that torch brings

    @classmethod
    def from_json(cls, value: Any) -> Ties:
        torch, python, cuda = map(Tie.from_json, value)
        return cls(torch, python, cuda)

    @classmethod
    def of_earlier_release(cls, abi: str) -> Ties:
        """Such an entry serves only the torch and the Python that built it."""
        torch, _, python = abi.removeprefix("torch ").rpartition(", ")
        return cls(*(Tie(each, because="an earlier release's build") for each in (torch, python))) if abi else cls()

    def why_not(self, torch: TorchBuild) -> str:
        """Empty if the entry serves this torch in this Python."""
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
