from pathlib import Path

import pytest

from tests import support


@pytest.mark.slow
def test_fsdp2_ddp_and_distributed_checkpoints_on_two_ranks(tmp_path):
    assert support.torchrun(Path(__file__).with_name("two_ranks.py"), tmp_path).stdout.count("finished") == 2
