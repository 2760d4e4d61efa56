"""Published wheels that have torch ops raise no false alarm, at the gate or from the doctor."""

import pytest

from tests import projects

# What users import, by what they install. Most wheels are made for one torch.
FOR_THE_OLDEST_TORCH = {
    "vesin-torch==0.6.2": "vesin_torch",
    "metatensor-torch==0.10.8": "metatensor.torch",
    "metatomic-torch==0.1.19": "metatomic.torch",
    "featomic-torch==0.7.6": "featomic.torch",
    "sphericart-torch==2.0.4": "sphericart.torch",
    "torchvision==0.22.1": "torchvision",
    "torchaudio==2.7.1": "torchaudio",
    "torchao==0.12.0": "torchao",
    "bitsandbytes==0.51.0": "bitsandbytes",
    "xformers==0.0.31.post1": "xformers",
    "torchrl==0.9.2": "torchrl",
    "fbgemm-gpu-cpu==1.2.0": "fbgemm_gpu",
    "torch-c-dlpack-ext==0.1.5": "torch_c_dlpack_ext",
    "deepmd-kit==3.1.0": "deepmd",
    "aimet-torch==2.10.0": "aimet_torch",
}
FOR_A_CPU_TORCH = {"vesin-torch==0.7.0": "vesin_torch", "torchao==0.18.0": "torchao"}
FOR_THE_NEWEST_TORCH = {"torchvision": "torchvision", "torchao": "torchao", "bitsandbytes": "bitsandbytes"}


def assert_no_alarm(wheels, folder):
    env = projects.Environment(folder, without=list(wheels.values()))
    said = env.opbuild("pip", "install", "--only-binary", ":all:", *wheels).stderr
    assert "but `import" not in said
    for name in wheels.values():
        env.run("-c", f"import {name}", cwd="/")
    env.opbuild("doctor", "--installed")
    return said


@pytest.mark.published
@pytest.mark.parametrize("requirement", FOR_THE_OLDEST_TORCH)
def test_on_the_oldest_torch(requirement, tmp_path, cache):
    assert_no_alarm({requirement: FOR_THE_OLDEST_TORCH[requirement]}, tmp_path / "env")


@pytest.mark.slow
def test_on_a_torch_for_the_cpu(tmp_path, cache):
    assert "vesin-torch 0.7.0: used a prebuilt wheel with 9 libraries" in assert_no_alarm(
        FOR_A_CPU_TORCH, tmp_path / "env"
    )


@pytest.mark.nvcc
def test_on_the_newest_torch(tmp_path, cache):
    assert assert_no_alarm(FOR_THE_NEWEST_TORCH, tmp_path / "env").count("; checked\n") == 2  # one has no op of torch's
