"""Records with which toolchain and in which folders an entry was built, and tells whether that still holds.

Only a cache on a machine that can compile asks. No tool runs.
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
    """What else than its own files decided an entry's code. The order of the fields is part of the store's format."""

    selection: Mapping[str, str]  # as `selection_for` gives it
    files: stamps.Stamps  # the programs, the system's headers and archives, and any files that the build left
    place: str = ""  # a digest of the op's folders, if the library holds their paths
    untracked: str = ""  # why no record could show that the entry is current

    @property
    def timeless(self) -> Provenance:
        """Return it as it is on every node that has the same files."""
        return self._replace(files=stamps.without_times(self.files))

    def differences(self, selection: Mapping[str, str], inputs: BuildInputs) -> Iterator[Difference]:
        """Yield each reason why a build might give another program today."""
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
    """Return a digest of each thing that decides today which tools and system folders a build takes, by its name."""
    from opbuild.toolchain import identity  # a load of our own kernels does not need it

    found = identity.selection(inputs.link_flags, cuda=cuda, cuda_home=inputs.cuda_home, nvcc_host=inputs.nvcc_host)
    # No record says what the system's folders hold, so those that variables name count by their paths.
    every = (folder for kind in folders.KINDS for folder in folders.for_search(kind, inputs) if folder.place is None)
    found["search path"] = [folder[:2] for folder in every if folders.is_of_the_system(f"{folder.path}/x")]
    return {name: digest.for_value(value)[:12] for name, value in found.items() if value}


def place_of(inputs: BuildInputs) -> str:
    """Return a digest of the folders in which the op's files may lie, and of where its flags leave any."""
    paths = [folder.path for folder in folders.for_search(folders.HEADER, inputs)]
    leaves_files = options.any_has(Trait.LEAVES_FILES, inputs.all_flags)
    return digest.for_value([paths, inputs.build_directory if leaves_files else ""])[:16]
