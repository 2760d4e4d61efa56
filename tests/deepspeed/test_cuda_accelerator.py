"""DeepSpeed's cuda accelerator, which needs no GPU. OTHER_DEEPSPEEDS names folders that each hold one release.

The older releases do not import on the newest torch, so CI runs these on the oldest, with CUDA_HOME set.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from tests import cuda, support

pytestmark = pytest.mark.cuda_accelerator
RELEASES = ["0.16.0", "0.17.5", "0.19.4", "0.20.3"]


def with_release(version, **more):
    cuda.major()
    folder = Path(os.environ.get("OTHER_DEEPSPEEDS", "/nowhere"), version)
    if not (folder / "deepspeed").is_dir():
        support.lacking(f"OTHER_DEEPSPEEDS has no folder {version}")
    return {"PYTHONPATH": f"{support.ROOT}:{folder}", "DS_ACCELERATOR": "cuda", **more}


@pytest.fixture(scope="module")
def home():
    return Path(cuda.find_toolkit("CUDA_HOME", "pip").nvcc).parent.parent


@pytest.mark.parametrize("version", RELEASES)
def test_every_ops_plan_is_what_stock_would_compile_and_link_on_a_gpu_node(version, driver, home):
    variables = with_release(version, CUDA_HOME=home, DS_SKIP_CUDA_CHECK=1, **driver("80"))
    output = support.run(sys.executable, Path(__file__).with_name("on_a_gpu_node.py"), **variables).stdout
    assert int(re.search(rf"compared (\d+) ops of {version}", output)[1]) >= 20


GPU_AND_NO_TOOLKIT = """
import sys, types, torch
from torch.utils import cpp_extension
cpp_extension.CUDA_HOME = None
sys.modules["triton"] = None
torch.cuda.is_available = lambda: True
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=8, minor=0)
"""


@pytest.mark.parametrize(("version", "way"), [("0.16.0", "import"), ("0.17.5", "run"), ("0.19.4", "import")])
def test_deepspeed_imports_on_a_gpu_node_with_no_toolkit(version, way):
    launcher = [sys.executable, "-m", "opbuild", "run", "--"] if way == "run" else []
    code = f"{GPU_AND_NO_TOOLKIT}import {'deepspeed' if launcher else 'opbuild.deepspeed'}\n"
    code += "from deepspeed.ops.op_builder import CPUAdamBuilder; print(CPUAdamBuilder().load().info.target)"
    assert support.BEST in support.run(*launcher, sys.executable, "-c", code, **with_release(version)).stdout


def test_async_io_links_libaio_and_deep_compile_is_a_cuda_op():
    ops = ("async_io", "dc", "--cuda-arch", "8.0", "--dry-run")
    aio, deep_compile = support.cli_json("prebuild", *ops, **with_release("0.17.5"))["ops"]
    assert ("-laio" in aio["link_flags"], "nvcc" in aio["tools"]) == (True, False)
    assert (deep_compile["target"], "nvcc" in deep_compile["tools"]) == ("sm_80", True)
