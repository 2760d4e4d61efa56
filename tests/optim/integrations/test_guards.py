"""The guards in opbuild/optim/integrations find other libraries by private names, which a new release may change.

Each test runs the real library in child processes, and fails if a guard no longer sees that library.
"""

import sys
from pathlib import Path

import pytest

from tests import support

pytestmark = [pytest.mark.slow, pytest.mark.every_torch]
HERE = Path(__file__).parent


def check_under_deepspeed(name):
    support.need_module("deepspeed")
    one_rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "DS_ACCELERATOR": "cpu"}
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": support.free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    done = support.run(sys.executable, HERE / "under_deepspeed.py", name, HF_HUB_OFFLINE=1, **one_rank, **loopback)
    assert "finished" in done.stdout


def test_the_optimizer_notices_fsdp1_zero_redundancy_and_pipeline_stages():
    assert support.torchrun(HERE / "whole_norms.py").stdout.count("finished") == 2


def test_set_state_dict_with_other_options_leaves_the_ranks_equal_or_all_refuse(tmp_path):
    assert support.torchrun(HERE / "resumes.py", tmp_path).stdout.count("finished") == 2


@pytest.mark.deepspeed
def test_max_grad_norm_is_refused_on_deepspeeds_partitions():
    check_under_deepspeed("partitions")


@pytest.mark.deepspeed
def test_our_optimizer_says_what_accelerates_swap_drops():
    support.need_module("transformers")  # Accelerate's DeepSpeed plugin imports it
    support.need_module("accelerate")
    check_under_deepspeed("swap_of_our_optimizer")


@pytest.mark.deepspeed
def test_deepspeeds_optimizer_keeps_its_kind_of_decay_in_accelerates_swap():
    support.need_module("accelerate")
    check_under_deepspeed("swap_of_deepspeeds_optimizer")
