"""Checkpoints of the real bitsandbytes."""

import importlib
import random

import pytest
import torch

import opbuild
from tests import adam, support
from tests.adam import after_steps, assert_same_bits, everything

pytestmark = [pytest.mark.slow, pytest.mark.peers, pytest.mark.filterwarnings("ignore:The checkpoint", "ignore:Paged")]


@pytest.fixture
def theirs():
    support.need_module("bitsandbytes")
    return importlib.import_module("bitsandbytes")


def model(seed):
    chance = random.Random(seed)
    shapes = [(7,), (chance.randint(4096, 9000),), (chance.randint(70, 400), chance.randint(60, 400))]
    return [
        adam.parameter(adam.noise(seed + n, *shape), adam.noise(seed + n + 9, *shape)) for n, shape in enumerate(shapes)
    ]


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("name", ["Adam8bit", "AdamW8bit", "PagedAdam8bit", "PagedAdamW8bit", "AdamW32bit"])
@pytest.mark.parametrize("kind", [opbuild.Adam, opbuild.AdamW, opbuild.FusedAdam])
def test_a_run_goes_on_as_it_would_in_bitsandbytes(theirs, kind, name, bits):
    seed = len(name) + bits
    source = getattr(theirs.optim, name)(params := model(seed), lr=0.01, betas=(0.8, 0.9), weight_decay=0.5)
    for step in range(4):
        source.step()
        for number, param in enumerate(params):
            param.grad = adam.noise(seed + 10 * step + number, *param.shape)
    ours = kind(twins := [adam.parameter(p.detach().clone(), p.grad) for p in params], optim_bits=bits)
    ours.load_state_dict(adam.saved(source))
    source.step(), ours.step()
    for twin, param in zip(twins, params, strict=True):
        assert float(ours.state[twin]["step"]) == 5
        assert (twin - param).abs().mean() < (2e-4 if bits == 8 else 1e-6)  # a step is about 5e-3
    assert "alpha" not in ours.param_groups[0]


def test_an_earlier_releases_larger_blocks_are_read_too(theirs):
    [param] = params = adam.simple(sizes=(5000,))
    state, expected = {"step": 3}, []
    for number, moment in ((1, adam.noise(0, 5000)), (2, adam.noise(1, 5000).square())):
        values = theirs.functional.create_dynamic_map(signed=number == 1)
        codes, how = theirs.functional.quantize_blockwise(moment, values, blocksize=2048)
        state |= {f"state{number}": codes, f"qmap{number}": values, f"absmax{number}": how.absmax}
        expected.append(theirs.functional.dequantize_blockwise(codes, how))
    (ours := opbuild.AdamW(params)).load_state_dict({"state": {0: state}, "param_groups": [{"params": [0]}]})
    torch.testing.assert_close([ours.state[param]["exp_avg"], ours.state[param]["exp_avg_sq"]], expected)


@pytest.mark.parametrize("name", ["Lion8bit", "AdEMAMix8bit", "RMSprop8bit"])
def test_the_state_of_another_algorithm_is_refused_and_changes_nothing(theirs, name):
    (source := getattr(theirs.optim, name)(model(0))).step()
    before = after_steps(ours := opbuild.AdamW(model(0)))
    with pytest.raises(ValueError, match="bitsandbytes|betas must be two"):
        ours.load_state_dict(source.state_dict())
    assert_same_bits(everything(ours), before)
