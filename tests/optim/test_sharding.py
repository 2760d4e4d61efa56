from pathlib import Path

import pytest

from tests import support


@pytest.mark.slow
def test_fsdp2_ddp_and_distributed_checkpoints_on_two_ranks(tmp_path):
    assert support.torchrun(Path(__file__).with_name("two_ranks.py"), tmp_path).stdout.count("finished") == 2


@pytest.mark.slow
@pytest.mark.every_torch
def test_norms_are_whole_and_checkpoints_resume_under_fsdp1_and_zero_redundancy():
    assert support.torchrun(Path(__file__).with_name("whole_norms.py")).stdout.count("finished") == 2


@pytest.mark.slow
@pytest.mark.every_torch
def test_a_resume_with_other_options_leaves_the_ranks_equal_or_all_refuse(tmp_path):
    assert support.torchrun(Path(__file__).with_name("resumes.py"), tmp_path).stdout.count("finished") == 2
