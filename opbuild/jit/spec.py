"""Describes an op as plain data. Each front end makes one for itself, and a recording stores it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opbuild.base.diagnostics.problems import Terms
from opbuild.base.targets.cpu import CpuTarget
from opbuild.base.targets.gpu import Version, dotted
from opbuild.cache.deps.inputs import BuildInputs
from opbuild.cache.store.sources import Sources


class Result(enum.Enum):
    """What opening an op's library gives."""

    LIBRARY = "a ctypes library, whatever it holds"
    MODULE = "the Python module that it defines"
    WHATEVER_IT_HOLDS = "that module, or else the namespace torch.ops.<name> that it fills, or else a ctypes library"


class OpSpec(NamedTuple):
    """All that a load or a build needs to know about one op. The defaults are those of a user's op."""

    name: str
    kind: str  # its front end: "opbuild", "deepspeed", "builder", "load" or "load_inline"
    inputs: BuildInputs  # for the best portable level here
    levels: Mapping[str, BuildInputs] = {}  # by the name of each portable level, if they differ
    texts: Mapping[str, Sequence[str]] = {}  # the lines of each source that was given as a string, by its file's name
    result: Result = Result.WHATEVER_IT_HOLDS
    tuned: bool = False  # its flags say something about the CPU, so one of the portable levels can be chosen for it
    asked_target: CpuTarget | None = None  # what its own flags make; None if it leaves the choice of a level to us
    uses_torch: bool = True  # it is built with torch's and Python's headers, flags and libraries
    opens_others_first: bool = False  # its builder's `load` may first open a library whose symbols this one needs
    terms: Terms = Terms()  # how advice names what its user can change
    package_store: Path | None = None  # the folder `prebuilt` in the package that the op belongs to
    recorded_as: Mapping[str, str] = {}  # what a recording holds in the place of all this, if a name is enough

    cuda: bool = False
    oldest_gpu: Version = (0, 0)
    refused_gpus: tuple[str, ...] = ()  # such as "8.6"
    own_gpus_replace_the_list: bool = False  # if it has `gpu_flags`, TORCH_CUDA_ARCH_LIST adds nothing to them
    may_need_exact_gpu: bool = True  # it may use instructions that only an architecture such as 9.0a gives
    static_cuda_runtime: bool = False  # or else it shares the libcudart that torch has loaded
    instead_of_cuda: str = ""  # advice for a user whose torch cannot build it

    exact_math: bool = False  # its results must not change with the compiler, so fast-math is refused
    # "module:function", which checks a new library's results in a child process. It gets the open library, its GPU
    # architectures and the version of CUDA that built it, and returns any Problem.
    verify: str = ""
    serves_any_toolchain: bool = False  # for an op whose check shows that every toolchain gives the same results

    def inputs_for(self, target: CpuTarget) -> BuildInputs:
        """Return the inputs for this target, with a note on each of the op's flags that a portable level overrules."""
        if target.is_as_asked:
            return self.inputs
        inputs, same = self.levels.get(target.name, self.inputs), (*target.flags, f"-D{target.simd_macro}")
        overruled = (flag for flag in (*inputs.cpu_flags, *inputs.nvcc_cpu_flags) if flag not in same)
        notes = (f"{flag} gives way to the portable level {target.name}" for flag in overruled)
        return inputs._replace(notes=(*inputs.notes, *notes))

    def sources(self, inputs: BuildInputs) -> Sources:
        return Sources(self.name, inputs, cuda=self.cuda, serves_any_toolchain=self.serves_any_toolchain)

    def runs_on(self, gpu: Version) -> bool:
        return gpu >= self.oldest_gpu and dotted(gpu) not in self.refused_gpus


class OpRequest(NamedTuple):
    """A spec, with what its caller wants done if it must be built."""

    spec: OpSpec
    check_buildable: Callable[[], None] = lambda: None  # raises if the op's builder says that it cannot be
    own_load: Callable[[], object] | None = None  # the builder's `load`, if it opens others first
    verbose: bool = False  # show the commands and the warnings
    precompiles: bool = False  # torch's headers, whether or not that will pay
