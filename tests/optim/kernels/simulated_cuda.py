"""A pytest plugin that gives torch one GPU on the strict driver, so that tests for a real GPU run unchanged.

A "CUDA tensor" is a CPU tensor whose storage is marked, and which the driver knows as device memory. torch's functions
pass the mark on, refuse to mix devices, and tell the driver of each wait. Under a capture they are recorded, between
the driver's own graphs of our kernels. Autograd knows none of this, so the tests set `.grad` themselves.
"""

import contextlib
import ctypes
import types
import weakref

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from opbuild.optim.kernels import driver, python_api
from tests import gpu

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_REAL_DEVICE = torch._C.TensorBase.device.__get__
_READS = {Tensor.item, Tensor.tolist, Tensor.__float__, Tensor.__int__, Tensor.__bool__, torch.equal}
_LAUNCH_NOTHING = {torch.empty, torch.empty_like, torch.empty_strided}
now = types.SimpleNamespace(stream=ctypes.c_void_p(), graph=None, forbids_waits=False, in_torch=False, launches=0)
now.allocated = now.peak = 0


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor, "_local_tensor", tensor).untyped_storage()


def is_on_gpu(tensor):
    return not now.in_torch and hasattr(_storage(tensor), "is_on_gpu")


def mark(tensor):
    if not hasattr(storage := _storage(tensor), "is_on_gpu"):
        storage.is_on_gpu, address, size = True, ctypes.c_void_p(storage.data_ptr()), storage.nbytes()
        driver.library().fake_allocate(address, ctypes.c_size_t(size))
        now.allocated += size
        now.peak = max(now.peak, now.allocated)
        weakref.finalize(storage, _free, address, size).atexit = False
    return tensor


def _free(address, size):
    driver.library().fake_free(address)
    now.allocated -= size


def wait(*_):
    assert not now.forbids_waits, "called a synchronizing CUDA operation"
    driver.call("cuStreamSynchronize", now.stream)


def _tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _with_the_cpu_for_cuda(func, arguments, named):
    """Return the call as it runs here, and the device that it asks for, if any."""
    if func in (Tensor.cpu, Tensor.cuda):
        func, arguments, named = Tensor.to, arguments[:1], {"device": CPU if func is Tensor.cpu else GPU}
    asked = named.get("device")
    if func is Tensor.to and len(arguments) > 1 and isinstance(arguments[1], (str, torch.device)):
        asked, arguments = arguments[1], (arguments[0], _without_cuda(arguments[1]), *arguments[2:])
    elif asked is not None:
        named = {**named, "device": _without_cuda(asked)}
    return func, arguments, named, asked and torch.device(asked).type


def _without_cuda(device):
    return CPU if torch.device(device).type == "cuda" else device


class _Cuda(TorchFunctionMode):
    def __torch_function__(self, func, _, arguments=(), named=None):
        if getattr(func, "__name__", "") in ("__get__", "__set__", "as_subclass", "_make_subclass") or now.in_torch:
            return func(*arguments, **named or {})
        func, arguments, named, asked = _with_the_cpu_for_cuda(func, arguments, named or {})
        inputs = _tensors_in(arguments[:1] if func is Tensor.__deepcopy__ else (arguments, named))
        reads_gpu = any(map(is_on_gpu, inputs))
        gives_gpu = asked == "cuda" if asked else reads_gpu
        reads_host = any(each.dim() and not is_on_gpu(each) for each in inputs)
        crosses = (func is Tensor.to and gives_gpu != reads_gpu) or (func is Tensor.copy_ and reads_gpu and reads_host)
        if crosses or (reads_gpu and func in _READS) or (gives_gpu and func is torch.tensor):
            wait()
        elif reads_gpu and reads_host:
            raise RuntimeError(f"{func} expected all tensors to be on the same device")
        if crosses and func is Tensor.to:
            named = {**named, "copy": True}
        name = getattr(func, "__name__", "")
        writes = name in ("__iadd__", "__imul__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        if now.graph and reads_gpu and writes:
            now.graph.record(lambda: func(*arguments, **named))
            return arguments[0]
        now.in_torch = True
        try:
            result = func(*arguments, **named)
        finally:
            now.in_torch = False
        old = {id(_storage(each)) for each in inputs}
        made = [mark(each) for each in _tensors_in(result) if gives_gpu and id(_storage(each)) not in old]
        computes = gives_gpu and (writes or (made and func not in _LAUNCH_NOTHING))
        now.launches += bool(computes)
        if now.graph:
            now.graph.pool += made
            if computes:
                now.graph.record(lambda: torch._foreach_copy_(made, _tensors_in(func(*arguments, **named))))
        return result


class Graph:
    """torch.cuda.CUDAGraph. Its pool keeps the memory that was allocated during the capture."""

    def __init__(self):
        self.parts, self.pool = [], []

    def begin(self):
        driver.call("cuStreamBeginCapture_v2", now.stream, 0)

    def end(self):
        driver.call("cuStreamEndCapture", now.stream, ctypes.byref(kernels := ctypes.c_void_p()))
        self.parts.append(lambda: driver.call("cuGraphLaunch", kernels, now.stream))

    def record(self, torchs_work):
        self.end()
        self.parts.append(torchs_work)
        self.begin()

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for part in self.parts:
                part()


@contextlib.contextmanager
def _capturing(graph):
    graph.begin()
    now.graph = graph
    try:
        yield
    finally:
        now.graph = None
        graph.end()


def _tell_dlpack():
    """The native gatherer sees a tensor's device through DLPack."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    real = signature(python_api._describe_function())

    @signature
    def describe(tensor, out):
        status = real(tensor, out)
        if is_on_gpu(tensor):
            (ctypes.c_int32 * 2).from_address(out + 8)[:] = 2, 0  # kDLCUDA, and the ordinal
        return status

    python_api._describe_function = lambda: ctypes.cast(describe, ctypes.c_void_p).value


def _install():
    driver.call("cuInit", 0)
    now.context = driver.primary_context(0)
    now.context.__enter__()
    driver.call("cuStreamCreate", ctypes.byref(now.stream), 0)
    Tensor.device = property(lambda tensor: GPU if is_on_gpu(tensor) else _REAL_DEVICE(tensor))
    Tensor.is_cuda, Tensor.is_cpu = property(is_on_gpu), property(lambda tensor: tensor.device == CPU)
    Tensor.get_device = lambda tensor: 0 if is_on_gpu(tensor) else -1
    vars(torch.cuda).update(
        is_available=lambda: True,
        CUDAGraph=Graph,
        graph=_capturing,
        is_current_stream_capturing=lambda: bool(now.graph),
        current_device=lambda: 0,
        current_stream=lambda *_: types.SimpleNamespace(synchronize=wait),
        synchronize=wait,
        set_sync_debug_mode=lambda mode: setattr(now, "forbids_waits", mode == "error"),
        memory_allocated=lambda: now.allocated,
        max_memory_allocated=lambda: now.peak,
        reset_peak_memory_stats=lambda: setattr(now, "peak", now.allocated),
    )
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda _: None  # it would start CUDA
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch._C._cuda_getCurrentRawStream = lambda _: now.stream.value
    vars(gpu).update(
        launches_of=_launches_of,
        keep_busy=_keep_busy,
        is_idle=lambda: driver.library().fake_waits() > now.waits_when_busy,
        one_rank=_one_rank,
    )
    _tell_dlpack()


def pytest_configure():
    _install()


@pytest.fixture(autouse=True)
def _with_cuda_tensors():
    with _Cuda():
        yield


def _launches_of(work):
    before = now.launches + driver.library().fake_launches(0)
    work()
    return now.launches + driver.library().fake_launches(0) - before


def _keep_busy():
    now.waits_when_busy = driver.library().fake_waits()


@contextlib.contextmanager
def _one_rank(folder, real=gpu.one_rank):
    """No mesh of GPUs can be made here, so the shards of a CPU mesh are marked."""
    with real(folder, "cpu") as sharded:
        yield lambda tensor: mark(sharded(tensor))
