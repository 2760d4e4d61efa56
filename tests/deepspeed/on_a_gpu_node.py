"""Run with DS_ACCELERATOR=cuda: holds each op's plan against what stock DeepSpeed would hand torch on an A100."""

import os
import sys
import types
from unittest import mock

import torch
from torch.utils import cpp_extension

torch.cuda.is_available = lambda: True
torch.cuda.device_count = lambda: 1
torch.cuda.get_device_capability = lambda *_: (8, 0)
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=8, minor=0)
sys.modules["triton"] = None  # DeepSpeed's Triton kernels would ask the GPU about itself
sys.modules["dskernels"] = types.SimpleNamespace(library_path=lambda: "/dskernels")
os.environ["CUTLASS_PATH"] = "DS_IGNORE_CUTLASS_DETECTION"
CUDA_HOME = cpp_extension.CUDA_HOME
# The plan supplies the toolkit, the architectures and the CPU target. torch's headers set the C++ standard, and no
# command line defines the macro that -UC10_USE_GLOG would take back.
THE_PLANS_OWN = ("-gencode", "--threads", "-march", "-std=", "-UC10_USE_GLOG", "-D__AVX", "-D__SCALAR", "-D__NEON")
NEVER_CALLED = {"-lcuda", "-lcudart", "-lcublas", "-lcurand", "-D__ENABLE_CUDA__"}

import deepspeed  # noqa: E402
from deepspeed.ops.op_builder import builder as stock_module  # noqa: E402


def as_stock_would(kind):
    builder = kind()
    builder.is_compatible = lambda *_, **__: True
    with mock.patch.object(cpp_extension, "load") as load, mock.patch.dict(os.environ):
        builder.jit_load(verbose=False)
    stock_module.OpBuilder._loaded_ops.clear()
    return load.call_args.kwargs


def words(flags):
    split = (word for flag in flags or () for word in str(flag).split())
    return {word for word in split if not word.startswith(THE_PLANS_OWN) and CUDA_HOME not in word}


def calls_cuda(paths):
    headers = ("<cuda", "cuda_runtime", "c10/cuda", "ATen/cuda", "cufile.h", "deepcompile.h", "deepspeed_gds")
    return any(path.endswith(".cu") or any(header in open(path).read() for header in headers) for path in paths)


with mock.patch("opbuild.frontends.deepspeed_import.tolerate_no_toolkit"):
    jit_loads = {kind: vars(kind).get("jit_load") for kind in (stock_module.OpBuilder, stock_module.CUDAOpBuilder)}
    from opbuild.deepspeed import builders
    from opbuild.frontends import builder_specs, target

plans = {name: builders.request_for(kind()).spec for name, kind in builders.by_name().items() if "ccl" not in name}
inputs = {name: plan.inputs_for(target.current_target()) for name, plan in plans.items()}
for kind, method in jit_loads.items():
    setattr(kind, "jit_load", method) if method else delattr(kind, "jit_load")

# The CUDA accelerator never offers the CPU one's communication op.
for name in sorted(set(plans) - {"deepspeed_shm_comm"}):
    stock, ours, is_cuda = as_stock_would(builders.by_name()[name]), inputs[name], plans[name].cuda
    assert list(map(str, ours.sources)) == stock["sources"], name
    assert is_cuda == calls_cuda(stock["sources"]), name
    unneeded = set() if is_cuda else NEVER_CALLED
    pairs = {
        "folders": (words(ours.include_paths), words(stock["extra_include_paths"])),
        "cxx": (words(ours.cxx_flags), words(stock["extra_cflags"])),
        "nvcc": (words(ours.nvcc_flags), words(stock.get("extra_cuda_cflags")) if is_cuda else set()),
        "link": (words(ours.link_flags), words(stock["extra_ldflags"])),
    }
    # What later releases add is added for all: bf16's operators, and OpenMP at the link. Host code has no bf16 type.
    harmless = {"-fopenmp", "-D__DISABLE_CUDA__", *builder_specs._BF16_FLAGS}
    for part, (own, theirs) in pairs.items():
        missing = theirs - own - unneeded - (set() if is_cuda else {"-DBF16_AVAILABLE"})
        assert not missing, (name, part, missing)
        assert not own - theirs - harmless, (name, part, own - theirs)
print(f"compared {len(plans)} ops of {deepspeed.__version__}")
