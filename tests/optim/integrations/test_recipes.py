"""The recipes of docs/switching.md with the real frameworks, in child processes, as those change global state."""

import sys
from pathlib import Path

import pytest

from tests import support

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def test_the_trainer_trl_accelerate_lightning_and_hydra_train_and_resume(tmp_path):
    for module in ("transformers", "trl", "accelerate", "lightning", "hydra"):
        support.need_module(module)
    offline = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "HF_HOME": tmp_path / "home"}
    assert support.run(sys.executable, HERE / "one_process.py", tmp_path, **offline).stdout.endswith("finished\n")


def test_fsdp2_with_cpu_offload_trains_and_resumes_on_two_ranks(tmp_path):
    assert support.torchrun(HERE / "fsdp2_offload.py", tmp_path).stdout.count("finished") == 2
