"""Records the toolchain and the folders with which an entry was built, and compares them with today's.

The comparison runs no tool. It is made only for an entry in a cache, on a machine that can compile.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from opbuild.base.system import digest, stamps
from opbuild.cache.deps import folders
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.cache.doubts import Difference, Doubt
from opbuild.toolchain.flags import options
from opbuild.toolchain.flags.options import Trait


class Provenance(NamedTuple):
    """Everything besides the op's files that decided an entry's code. The field order is part of the store's format."""

    selection: Mapping[str, str]  # the result of `selection_for` at the time of the build
    files: stamps.Stamps  # the tools, the system's headers and archives, and any extra outputs of the build
    place: str = ""  # a digest of the op's folders, if the library holds their paths
    untracked: str = ""  # if set, the reason why no record can prove that the entry is current

    @property
    def timeless(self) -> Provenance:
        """Return a copy without the files' times, which is equal on all nodes that have the same files."""
        return self._replace(files=stamps.without_times(self.files))

    def differences(self, selection: Mapping[str, str], inputs: BuildInputs) -> Iterator[Difference]:
        """Yield each reason why a build might give another library today."""
        if self.untracked:
            yield Difference(Doubt.OTHER_TOOLCHAIN, self.untracked)
        if other := sorted(name for name, _ in selection.items() ^ self.selection.items()):
            yield Difference(Doubt.OTHER_TOOLCHAIN, f"it was built with another {other[0]}")
        if self.place and self.place != place_of(inputs):
            yield Difference(Doubt.OTHER_TOOLCHAIN, "it holds the paths of other folders")
        for doubt, may_be_absent in ((Doubt.MISSING_SYSTEM_FILES, False), (Doubt.OTHER_TOOLCHAIN, True)):
            if not (change := stamps.first_change(self.files, may_be_absent=may_be_absent)):
                return
            yield Difference(doubt, f"it was built with other files: {change}")


def selection_for(inputs: BuildInputs, *, cuda: bool) -> dict[str, str]:
    """Return a digest, by name, of each setting that decides which tools and system folders a build would use."""
    from opbuild.toolchain import identity  # imported late, as loading opbuild's own kernels does not need it

    found = identity.selection(inputs.link_flags, cuda=cuda, cuda_home=inputs.cuda_home, nvcc_host=inputs.nvcc_host)
    # A record omits the contents of system folders. So note the path of any such folder that CPATH or the like names.
    every = (folder for kind in folders.KINDS for folder in folders.for_search(kind, inputs) if folder.place is None)
    found["search path"] = [folder[:2] for folder in every if folders.is_of_the_system(f"{folder.path}/x")]
    return {name: digest.for_value(value)[:12] for name, value in found.items() if value}


def place_of(inputs: BuildInputs) -> str:
    """Return a digest of the op's header folders, and of its build directory if its flags write files there."""
    paths = [folder.path for folder in folders.for_search(folders.HEADER, inputs)]
    leaves_files = options.any_has(Trait.LEAVES_FILES, inputs.all_flags)
    return digest.for_value([paths, inputs.build_directory if leaves_files else ""])[:16]
