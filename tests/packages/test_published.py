"""Published wheels that have torch ops raise no false alarm. Most are made for one torch, so this runs on the oldest."""

import json

import pytest

from tests import projects

# What to install, and what its users import.
WHEELS = {
    "vesin-torch==0.7.0": "vesin_torch",
    "metatensor-torch==0.10.9": "metatensor.torch",
    "metatomic-torch==0.1.21": "metatomic.torch",
    "featomic-torch==0.7.6": "featomic.torch",
    "sphericart-torch==2.0.4": "sphericart.torch",
    "torchvision==0.22.1": "torchvision",
    "torchaudio==2.7.1": "torchaudio",
    "torchao==0.18.0": "torchao",
    "torchao==0.12.0": "torchao",
    "bitsandbytes==0.51.0": "bitsandbytes",
    "xformers==0.0.31.post1": "xformers",
    "torchrl==0.9.2": "torchrl",
    "fbgemm-gpu-cpu==1.2.0": "fbgemm_gpu",
    "torch-c-dlpack-ext==0.1.5": "torch_c_dlpack_ext",
    "dgl==2.1.0": "dgl",
    "fairseq2n==0.5.0": "fairseq2n",
    "torchcodec==0.5": "torchcodec",
    "deepmd-kit==3.1.0": "deepmd",
    "torch-harmonics": "torch_harmonics",
    "autoawq-kernels": "awq_ext",
    "aimet-torch==2.10.0": "aimet_torch",
    "cuequivariance-ops-torch-cu12==0.5.1": "cuequivariance_ops_torch",
    "sgl-kernel==0.2.5": "sgl_kernel",
}


@pytest.mark.published
@pytest.mark.parametrize("requirement", WHEELS)
def test_a_published_wheel_that_works_is_installed(requirement, tmp_path, cache):
    env = projects.Environment(tmp_path / "env")
    done = env.opbuild("pip", "install", "-q", "--only-binary", ":all:", requirement, ok=None)
    print("\nSAID", requirement, done.returncode, done.stderr[-900:])
    if done.returncode:
        env.run("-m", "pip", "install", "--only-binary", ":all:", requirement, "torch==2.7.1")
    r = env.run("-c", f"import torch, {WHEELS[requirement]}", cwd="/", ok=None)
    print("IMPORT", r.returncode, r.stderr[-200:])
    report = json.loads(env.opbuild("doctor", "--installed", "--json", ok=None).stdout)
    print("DOCTOR", [(each["name"], each["status"]) for each in report["packages"]])
