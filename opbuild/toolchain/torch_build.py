"""Describes the installed torch from its files, which is seconds quicker than importing torch."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from opbuild.base.system import digest
from opbuild.errors import OpBuildError

CPP_EXTENSION = "torch.utils.cpp_extension"


class TorchBuild(NamedTuple):
    """The folder, the version and the build options of the installed torch."""

    folder: Path
    version: str
    commit: str
    cuda: tuple[int, int] | None
    rocm: bool

    @property
    def release(self) -> tuple[int, ...]:
        return self.numbers[:2]

    @property
    def cxx_standard(self) -> int:
        """Return the C++ standard that torch's headers are written for."""
        return 20 if self.release >= (2, 12) else 17

    @property
    def oldest_accepted_standard(self) -> int:
        """Return the oldest C++ standard that passes the #error check in torch's headers."""
        header = self.folder / "include/ATen/ATen.h"
        year = re.search(r"__cplusplus < 20([0-9]{2})", header.read_text()) if header.exists() else None
        return int(year[1]) if year else self.cxx_standard

    @property
    def header_folders(self) -> tuple[str, ...]:
        """Return torch's and Python's include folders, spelled as BuildExtension spells them."""
        include = self.folder / "include"
        return str(include), str(include / "torch/csrc/api/include"), sysconfig.get_path("include")

    @property
    def numbers(self) -> tuple[int, ...]:
        """Return the major, minor and patch numbers of torch's version."""
        return tuple(map(int, re.findall(r"[0-9]+", self.version)[:3]))

    @property
    def identity(self) -> str:
        return f"{self.version} ({self.commit[:10]})"

    @property
    def python(self) -> str:
        """Return the ABI tag of the running Python."""
        return str(sysconfig.get_config_var("SOABI") or sys.implementation.cache_tag)

    @property
    def abi(self) -> str:
        """Return the torch build and the Python ABI as one string. An op that uses their headers may need both."""
        return f"torch {self.identity}, {self.python}"

    def headers_digest(self) -> str:
        """Return a digest of all of torch's headers, to detect a patched header. This takes a tenth of a second."""
        paths = (f"{folder}/{name}" for folder, _, names in os.walk(self.folder / "include") for name in names)
        return digest.for_value(sorted(map(digest.for_file, filter(os.path.isfile, paths))))[:16]


@functools.cache
def probe() -> TorchBuild:
    try:
        spec = importlib.util.find_spec("torch")
        if not spec or not spec.origin:
            raise ImportError("torch is not installed")
        folder = Path(spec.origin).parent
        facts: dict[str, str | None] = {}
        exec((folder / "version.py").read_text(), facts)
    except (ImportError, OSError, ValueError, SyntaxError) as error:
        raise OpBuildError(
            "cannot find a working torch", "torch 2.7 or later", str(error), "pip install torch"
        ) from None
    cuda = re.match(r"([0-9]+)\.([0-9]+)", facts.get("cuda") or "")
    return TorchBuild(
        folder,
        str(facts.get("__version__")),
        str(facts.get("git_version")),
        (int(cuda[1]), int(cuda[2])) if cuda else None,
        bool(facts.get("hip")),
    )
