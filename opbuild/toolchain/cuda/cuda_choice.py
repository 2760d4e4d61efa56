"""Decides which CUDA compilers suit the GPUs and the driver, and which architectures each compiler would build."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from opbuild.base.diagnostics.problems import Kind, Problem
from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch, Fit, Gpus, Version, dotted
from opbuild.errors import NoToolkit, OpBuildError
from opbuild.toolchain.cuda.arch_mends import SUFFIX_SINCE, CudaCompiler, buildable, builds, for_uncovered
from opbuild.toolchain.cuda.nvrtc import Nvrtc
from opbuild.toolchain.cuda.toolkit import Toolkit

# The default without a GPU or a list: a cubin for each generation that the compiler knows, and PTX for later GPUs.
_DEFAULT = ((7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0))
# The first CUDA version for each capability. Only error messages use this: the choice asks the compiler itself.
_KNOWN_SINCE = {(8, 6): (11, 1), (8, 7): (11, 4), (8, 8): (13, 0), (8, 9): (11, 8), (9, 0): (11, 8), (10, 0): (12, 8)}
_KNOWN_SINCE |= {(10, 1): (12, 8), (10, 3): (12, 9), (11, 0): (13, 0), (12, 0): (12, 8), (12, 1): (12, 9)}
_NEEDS_ANOTHER_TOOLKIT = (Kind.UNSUITED_TOOLKIT, Kind.NO_PROGRAM, Kind.UNEXPLAINED)


@dataclass(frozen=True)
class CudaRequest:
    """The GPUs and the architectures that a CUDA build must serve."""

    op: str
    gpus: Gpus = field(default_factory=Gpus)  # empty if the build is for other machines
    # The requested architectures. Without a GPU, the compiler must build all that the op supports. With GPUs, if it
    # cannot, only `required` and code for those GPUs are built, since containers set a long TORCH_CUDA_ARCH_LIST.
    listed: tuple[CudaArch, ...] = ()
    required: tuple[CudaArch, ...] = ()
    # The op's own options, such as -gencode. An option that the compiler cannot build is dropped. But if the option
    # names a suffixed architecture such as 9.0a for a visible GPU, the compiler is rejected instead.
    own: tuple[tuple[str, ...], ...] = ()
    images_of: Callable[[Toolkit, tuple[str, ...]], tuple[CudaArch, ...]] = lambda _, __: ()
    spare: tuple[CudaArch, ...] = ()  # a fallback without a GPU, if all of `own` is dropped and `listed` is empty
    oldest_gpu: Version = (0, 0)
    accepts_gpu: Callable[[Version], bool] = lambda _: True
    torch_cuda: Version = (0, 0)
    must_match_torch: bool = False

    def runs_on(self, gpu: Version) -> bool:
        return gpu >= self.oldest_gpu and self.accepts_gpu(gpu)

    @property
    def gpus_needed(self) -> str:
        oldest = f"compute capability {dotted(self.oldest_gpu)} or later"
        return oldest if any(self.oldest_gpu) else "a GPU that its filter_ccs keeps"

    @property
    def wanted(self) -> tuple[CudaArch, ...]:
        return tuple(arch for arch in self.listed if self.runs_on(arch.capability))

    @property
    def own_archs(self) -> tuple[CudaArch, ...]:
        return gpu.named_in(word for option in self.own for word in option)

    @property
    def indispensable(self) -> tuple[CudaArch, ...]:
        special = (arch for device in self.gpus.capabilities for arch in gpu.special_to(self.own_archs, device))
        return (*self.required, *special) if self.gpus.devices else self.wanted

    @property
    def summary(self) -> str:
        purpose = (
            self.gpus if self.gpus.devices else gpu.label(self.listed or self.own_archs) or "the default architectures"
        )
        return f"cannot build {self.op} for {purpose}"


@dataclass(frozen=True)
class CudaChoice:
    """A CUDA compiler, and the architectures that it would build for a request."""

    compiler: CudaCompiler
    added: tuple[CudaArch, ...]  # the architectures that are built in addition to `own_images`
    notes: tuple[str, ...] = ()
    dropped: tuple[CudaArch, ...] = ()  # asked for by TORCH_CUDA_ARCH_LIST or the op's flags, but not built
    changes: tuple[str, ...] = ()  # differences from the request, which the build prints as warnings
    own_flags: tuple[str, ...] = ()
    own_images: tuple[CudaArch, ...] = ()
    gpus: Gpus = field(default_factory=Gpus)  # the visible GPUs that the build is for
    is_default: bool = False  # whether the default architectures are built, as no GPU, list or flag named any

    @property
    def archs(self) -> tuple[CudaArch, ...]:
        return gpu.merged((*self.own_images, *self.added))

    @property
    def flags(self) -> tuple[str, ...]:
        return (*self.own_flags, *gpu.gencode(self.added))


def span(compiler: CudaCompiler) -> str:
    first, last = (CudaArch(compiler.capabilities[end]).number for end in (0, -1))
    return f"builds sm_{first} to sm_{last}"


def _cannot_build(compiler: CudaCompiler, arch: CudaArch, request: CudaRequest) -> Problem:
    kind = Kind.UNKNOWN_OWN_ARCH if arch in request.own_archs else Kind.UNKNOWN_ARCH
    return Problem(kind, f"cannot build {arch}; it {span(compiler)}", str(arch))


def _why_unsuited(compiler: CudaCompiler, request: CudaRequest) -> Problem | None:
    if compiler.problem:
        return compiler.problem
    if compiler.version < SUFFIX_SINCE[""]:
        return Problem(Kind.UNSUITED_TOOLKIT, "is older than 11.0, the first with C++17")
    if request.must_match_torch and compiler.version[0] != request.torch_cuda[0]:
        text = f"does not match torch's CUDA {dotted(request.torch_cuda)}, as an op with torch's headers must"
        return Problem(Kind.UNSUITED_TOOLKIT, text)
    for arch in request.indispensable:
        if not builds(compiler, arch):
            return _cannot_build(compiler, arch, request)
    return None


def _of_own_flags(compiler: CudaCompiler, request: CudaRequest) -> CudaChoice:
    """Return a choice that has only those of the op's own options that this compiler can build."""
    kept = buildable(compiler, request.own)
    flags = tuple(word for option in kept for word in option)
    images = request.images_of(compiler, flags) if flags and isinstance(compiler, Toolkit) else ()
    gone = [word for option in request.own if option not in kept for word in option]
    changes = [f"{' '.join(gone)} is left out, as CUDA {dotted(compiler.version)} {span(compiler)}"] if gone else []
    return CudaChoice(compiler, (), (), gpu.named_in(gone), tuple(changes), flags, images, request.gpus)


def _for_other_machines(own: CudaChoice, request: CudaRequest) -> CudaChoice | Problem:
    compiler, archs, notes, changes = own.compiler, list(request.wanted), [], list(own.changes)
    if request.own and not (own.archs or archs):
        archs = [arch for arch in request.spare if builds(compiler, arch)]
        if not archs:
            return _cannot_build(compiler, own.dropped[-1], request)
        changes.append(f"{gpu.label(archs)} from the list takes its place")
    if is_default := not (own.archs or archs):
        archs = [CudaArch(each) for each in _DEFAULT if each in compiler.capabilities and request.runs_on(each)]
        if not archs:
            return Problem(Kind.UNSUITED_TOOLKIT, span(compiler))
        archs[-1] = archs[-1]._replace(ptx=True)
        notes.append(f"no architecture was named, so the default is built: {' '.join(map(str, archs))}")
    needs = gpu.driver_needed((*own.archs, *archs), compiler.version)
    return replace(own, added=gpu.merged(archs), notes=(needs, *notes), changes=tuple(changes), is_default=is_default)


def _for_these_gpus(own: CudaChoice, request: CudaRequest) -> CudaChoice | Problem:
    compiler, gpus, version = own.compiler, request.gpus, own.compiler.version
    named = request.wanted if all(builds(compiler, arch) for arch in request.wanted) else request.required
    archs, notes, changes = list(named), [], list(own.changes)
    reachable = gpu.within_reach(gpus, version).capabilities
    uncovered = for_uncovered(compiler, (*own.archs, *named), gpus)
    for device in gpus.capabilities:
        name = f"sm_{CudaArch(device).number}"
        if device not in reachable:
            notes.append(f"{name} is left out, as CUDA {version[0]} does not build for it")
        elif device in uncovered:
            if not (arch := uncovered[device]):
                return Problem(Kind.UNSUITED_TOOLKIT, span(compiler))
            archs.append(arch)
            if arch.capability != device:
                notes.append(f"{gpu.label([arch])} serves {name}, as CUDA {dotted(version)} does not know it")
            if request.own or named:
                whose = "the op's own flags do" if request.own else "TORCH_CUDA_ARCH_LIST does"
                changes.append(f"{gpu.label([arch])} is added, as {whose} not cover this machine's {name}")
    choice = replace(own, added=gpu.merged(archs), notes=tuple(notes))
    if reason := gpu.why_not_runnable(choice.archs, version, gpus):
        return Problem(Kind.UNSUITED_TOOLKIT, reason)
    dropped = [arch for arch in request.wanted if gpu.merged((*choice.archs, arch)) != choice.archs]
    if dropped:
        because = "not all of TORCH_CUDA_ARCH_LIST can be built"
        changes.append(f"{because}, so what no GPU here needs is left out: {gpu.label(dropped)}")
    return replace(choice, dropped=(*own.dropped, *dropped), changes=tuple(changes))


def _drawbacks(choice: CudaChoice, request: CudaRequest) -> dict[str, int]:
    """Map each drawback that ranks a choice below NVRTC to a count, worst first. A count of 0 means it is absent."""
    on_each_gpu = gpu.fits(choice.archs, choice.compiler.version, request.gpus)
    # With no driver here, assume only that the machines that will run the op have a driver for torch's CUDA version.
    may_be_too_new = not request.gpus.driver and 0 < request.torch_cuda[0] < choice.compiler.version[0]
    is_our_pick = not (isinstance(choice.compiler, Toolkit) and choice.compiler.chosen_by_user)
    return {
        "does not build for every GPU here": on_each_gpu.count(Fit.NONE),
        "has only PTX for a GPU here": is_our_pick * on_each_gpu.count(Fit.PTX),
        f"needs a newer driver than torch's CUDA {dotted(request.torch_cuda)} does": is_our_pick * may_be_too_new,
    }


def _preference(choice: CudaChoice, request: CudaRequest) -> tuple[object, ...]:
    """Return a key for sorting, in which lower is better."""
    return (
        *_drawbacks(choice, request).values(),
        isinstance(choice.compiler, Nvrtc),
        gpu.fits(choice.archs, choice.compiler.version, request.gpus).count(Fit.COMPATIBLE),
        len(choice.dropped),
        not request.gpus.driver and choice.compiler.version[0] != request.torch_cuda[0],
    )


def choose(compilers: Sequence[CudaCompiler], request: CudaRequest) -> tuple[list[CudaChoice], list[Problem]]:
    """Return the suitable compilers, best first, and why each other compiler was rejected. Raise if none suits."""
    if devices := request.gpus.capabilities:
        is_for_no_gpu = not any(map(request.runs_on, devices))
    else:
        is_for_no_gpu = bool(request.listed) and not request.wanted
    if is_for_no_gpu:
        raise OpBuildError(request.summary, request.gpus_needed, fix="build it for another GPU")
    complete = _for_these_gpus if request.gpus.devices else _for_other_machines
    suited, rejections = [], []
    for compiler in compilers:
        verdict = _why_unsuited(compiler, request) or complete(_of_own_flags(compiler, request), request)
        if isinstance(verdict, Problem):
            rejections.append(verdict.about(compiler))
        else:
            suited.append(verdict)
    # If the user names a toolkit, no other toolkit may be chosen, even if the named toolkit does not suit.
    named = next((each for each in compilers if isinstance(each, Toolkit) and each.chosen_by_user), None)
    choices = [each for each in suited if not named or each.compiler is named or isinstance(each.compiler, Nvrtc)]
    if not choices:
        fix = f"unset {named.origin}, which wins over {suited[0].compiler}" if named and suited else ""
        has_the_extra = any(isinstance(each, Toolkit) and each.origin == "pip" for each in compilers)
        raise _refusal(request, rejections, fix, has_the_extra=has_the_extra)
    choices.sort(key=lambda choice: _preference(choice, request))
    if isinstance(choices[0].compiler, Nvrtc):
        for loser in choices[1:]:
            drawback = next(text for text, count in _drawbacks(loser, request).items() if count)
            rejections.append(Problem(Kind.UNSUITED_TOOLKIT, drawback).about(loser.compiler))
    too_old = [arch for arch in request.listed if arch not in request.wanted]
    notes = [f"not {arch}: {request.op} needs {request.gpus_needed}" for arch in too_old]
    return [replace(choice, notes=(*notes, *choice.notes)) for choice in choices], rejections


def _oldest_cuda(request: CudaRequest) -> Version:
    """Return the first version of CUDA that could serve the request."""
    archs = request.indispensable
    floors = [SUFFIX_SINCE[""], *(SUFFIX_SINCE[arch.suffix] for arch in archs)]
    for capability in (*request.gpus.capabilities, *(arch.capability for arch in archs)):
        floors.append(_KNOWN_SINCE.get(capability, (0, 0)))
    if request.must_match_torch:
        floors.append((request.torch_cuda[0], 0))
    return max(floors)


def _newest_cuda(request: CudaRequest) -> tuple[int, str] | None:
    """Return the newest major version of CUDA that could serve the request and the reason, or None if any will do."""
    gpus, ceilings = request.gpus, []
    listed = [arch.capability for arch in request.indispensable]
    # Among visible GPUs the newest decides, as older GPUs may be left out. In a list, the oldest entry decides.
    decisive = max(gpus.capabilities) if gpus.devices else min(listed, default=None)
    if decisive and decisive < (7, 5):
        ceilings.append((12, "the last for these GPUs"))
    if gpus.devices and gpus.driver:
        ceilings.append((gpus.driver[0], "for this driver"))
    if request.must_match_torch:
        ceilings.append((request.torch_cuda[0], "like torch's"))
    return min(ceilings, default=None)


def _how_to_install(major: int, oldest: Version, torch_cuda: Version, *, has_the_extra: bool) -> str:
    # The [cuda] extra pins CUDA 13. With a torch for another CUDA, pip would replace torch to install the extra.
    if major == torch_cuda[0] == 13 and oldest <= (13, 0) and not has_the_extra:
        return "install opbuild's [cuda] extra"
    version = dotted(max(oldest, torch_cuda)) if major == torch_cuda[0] else major
    return f"run `conda install -c conda-forge cuda-nvcc={version}`" if major >= 12 else "install one"


def _refusal(request: CudaRequest, rejections: Sequence[Problem], fix: str, *, has_the_extra: bool) -> OpBuildError:
    """Return an error that names the suitable CUDA versions, and how to install a toolkit without replacing torch."""
    oldest, ceiling = _oldest_cuda(request), _newest_cuda(request)
    found = [problem.text for problem in rejections] or ["no nvcc"]
    major = max(request.torch_cuda[0], oldest[0])
    needed = f"a CUDA toolkit of {dotted(oldest)} or later"
    if ceiling:
        newest, why = ceiling
        if newest < oldest[0]:
            needed = f"CUDA {dotted(oldest)} or later, and also {newest}.x or earlier ({why})"
            fix = fix or "use a torch and a driver for one CUDA that suits"
            return NoToolkit(request.summary, needed, found, fix)
        major = min(major, newest)
        needed += f", up to {newest}.x ({why})"
    install = _how_to_install(major, oldest, request.torch_cuda, has_the_extra=has_the_extra)
    fixes = [problem.fix for problem in rejections if problem.kind not in _NEEDS_ANOTHER_TOOLKIT]
    fixes.append(f"set CUDA_HOME to such a toolkit, {install}, or load a prebuilt wheel")
    return NoToolkit(request.summary, needed, found, fix or fixes[0])
