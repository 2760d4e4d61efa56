"""Helpers for the tests that need a GPU. optim/kernels/simulated_cuda.py replaces some of them."""

import contextlib

import pytest
import torch

from opbuild.optim.kernels import loading
from opbuild.toolchain.cuda import toolkit
from tests import adam, support
from tests.adam import BF16, F16, F32

OPTIONS = [
    (F32, {}),
    (BF16, {"seed": 3}),
    (F16, {"max_grad_norm": 0.5}),
    (BF16, {"master_weights": True, "max_grad_norm": 0.5}),
    (BF16, {"optim_bits": 8, "max_grad_norm": 0.5}),
    (F16, {"optim_bits": 8, "master_weights": True}),
]


@pytest.fixture(autouse=True, params=["nvcc", "nvrtc"])
def compiler(request, monkeypatch):
    if not torch.cuda.is_available():
        pytest.fail("there is no GPU, or torch is a CPU build")  # a run that skipped all would look like a pass
    if request.param == "nvcc" and not toolkit.candidates():
        support.lacking("there is no nvcc")
    monkeypatch.setenv("OPBUILD_CUDA_COMPILER", request.param)
    assert loading.loaded("fused_adam").manifest.cuda_compiler == request.param


def on_gpu(params):
    return [adam.parameter(param.detach().to("cuda"), param.grad.to("cuda")) for param in params]


def model(dtype):
    """Parameters with gradients: a small one, a large one, an empty one and a transposed one."""
    transposed = adam.parameter(*(adam.noise(seed, 70, 65, dtype=dtype).t() for seed in (7, 8)))
    return on_gpu([*adam.simple(sizes=(5, 4200, 0), dtype=dtype), transposed])


def new_gradients(seed, *models):
    """Give each of these models the same gradients, in the same memory as before."""
    for params in models:
        for number, param in enumerate(params):
            param.grad.copy_(adam.noise(100 * seed + number, *param.shape, dtype=param.dtype))


def keep_busy():
    torch.cuda._sleep(1_000_000_000)


def is_idle():
    return torch.cuda.current_stream().query()


def launches_of(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events())


@contextlib.contextmanager
def one_rank(folder, device="cuda"):
    """Yield a function that makes a CPU tensor into a DTensor on the GPU, sharded by rows."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, init_method=f"file://{folder}/ranks", rank=0, world_size=1)
    try:
        mesh = init_device_mesh(device, (1,))
        yield lambda tensor: DTensor.from_local(tensor.to(device), mesh, [Shard(0)])
    finally:
        torch.distributed.destroy_process_group()
