"""Describes an op as plain data. Each front end makes such a spec, and a recording stores the spec."""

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


class LoadResult(enum.Enum):
    """The kind of object that loading an op returns."""

    LIBRARY = "a ctypes library, whatever it holds"
    MODULE = "the Python module that it defines"
    WHATEVER_IT_HOLDS = "that module, or else the namespace torch.ops.<name> that it fills, or else a ctypes library"


class OpSpec(NamedTuple):
    """The description of one op, with all that a load or a build needs to know. The defaults suit a user's op."""

    name: str
    kind: str  # the front end that made the spec: "opbuild", "deepspeed", "builder", "load" or "load_inline"
    inputs: BuildInputs  # the inputs for the best portable CPU level that this machine runs
    levels: Mapping[str, BuildInputs] = {}  # the inputs for each portable level by name, if the levels differ
    texts: Mapping[str, Sequence[str]] = {}  # maps a file name to its lines, for each source given as a string
    result: LoadResult = LoadResult.WHATEVER_IT_HOLDS
    tuned: bool = False  # the op has CPU-specific flags, so it is built for the best CPU level, not for the baseline
    asked_target: CpuTarget | None = None  # the target that the op's flags ask for; None lets opbuild choose
    uses_torch: bool = True  # the op is built with the headers, flags and libraries of torch and Python
    opens_others_first: bool = False  # the builder's `load` may first open a library whose symbols the op needs
    terms: Terms = Terms()  # the phrases for advice in error messages
    package_store: Path | None = None  # the folder `prebuilt` in the package that the op belongs to
    recorded_as: Mapping[str, str] = {}  # if set, a recording stores just this mapping, not the whole spec

    cuda: bool = False
    oldest_gpu: Version = (0, 0)
    refused_gpus: tuple[str, ...] = ()  # such as "8.6"
    own_gpus_replace_the_list: bool = False  # if the op has `gpu_flags`, TORCH_CUDA_ARCH_LIST is ignored
    may_need_exact_gpu: bool = True  # the op may use instructions that only a suffixed architecture, like 9.0a, has
    static_cuda_runtime: bool = False  # if False, the op shares the libcudart that torch has loaded
    instead_of_cuda: str = ""  # what to use instead, for a user whose torch cannot build CUDA ops

    exact_math: bool = False  # the op's results must not depend on the compiler, so fast-math is refused
    # The "module:function" that checks a new library's results in a child process. The function gets the open library,
    # its GPU architectures and the CUDA version that built it, and returns a Problem or None.
    verify: str = ""
    serves_any_toolchain: bool = False  # accept an entry from any toolchain, because `verify` has checked its results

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
    """A spec, with the caller's options for the case that the op must be built."""

    spec: OpSpec
    check_buildable: Callable[[], None] = lambda: None  # raises if the op's builder says that it cannot build here
    own_load: Callable[[], object] | None = None  # the builder's `load`, if `spec.opens_others_first`
    verbose: bool = False  # show the commands and the warnings
    precompiles: bool = False  # the caller has asked to precompile the preamble of torch's headers
