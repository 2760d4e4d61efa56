import itertools
import os

import pytest
import torch

import opbuild
from tests import adam
from tests.adam import assert_same_bits

RATES = (0.1, 0.9, 0.99, 1e-8)
OPTIONS = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.2}


@pytest.fixture
def module():
    module = opbuild.CPUAdamBuilder().load()
    for adamw in (False, True):
        assert module.create_adam(int(adamw), *RATES, 0.0, adamw, False) == 0
    return module


def four(size=1003, dtype=adam.F32):
    p, g, m, v = (adam.noise(k, size) for k in range(4))
    return [tensor.to(dtype) for tensor in (p, g, m, v.abs() + 0.1)]


@pytest.mark.parametrize("adamw", [0, 1])
def test_steps_may_repeat_jump_and_go_back(module, adamw):
    tensors = four()
    for step in (1, 1, 500, 2, torch.tensor(7.0)):
        expected = adam.reference(*tensors, int(step), adamw, **OPTIONS)
        assert module.adam_update(adamw, step, *RATES, 0.2, True, *tensors) == 0
        torch.testing.assert_close([tensors[0], *tensors[2:]], [tensor.float() for tensor in expected])


@pytest.mark.parametrize(("lr", "beta1"), [(-0.1, 0.9), (-1e-5, 1.005)])
@pytest.mark.parametrize("kind", [int, torch.tensor], ids=["natively", "through Python"])
def test_any_finite_rate_is_taken_as_stock_takes_it(module, lr, beta1, kind):
    tensors = four()
    expected = adam.reference(*tensors, 5, 1, **OPTIONS | {"lr": lr, "betas": (beta1, 0.99)})
    module.adam_update(1, kind(5.0), lr, beta1, 0.99, 1e-8, 0.2, True, *tensors)
    torch.testing.assert_close([tensors[0], *tensors[2:]], [tensor.float() for tensor in expected])


def test_scaled_pieces_equal_one_call_on_scaled_gradients(module):
    whole, pieces, copy = four(), four(), torch.zeros(1003, dtype=adam.BF16)
    module.adam_update(1, 3, *RATES, 0.2, True, whole[0], whole[1] * 0.3, *whole[2:])
    assert (module.adam_block_numel(), module.adam_copy_supported(), module.adam_grad_scale_supported()) == (
        1,
        True,
        True,
    )
    for a, b in itertools.pairwise((0, 1, 1, 38, 900)):
        module.adam_update_scaled_copy(1, 3, *RATES, 0.2, True, *(t[a:b] for t in pieces), 0.3, copy[a:b])
    module.adam_update_scaled(1, 3, *RATES, 0.2, True, *(t[900:] for t in pieces), 0.3)
    assert_same_bits([*pieces, copy[:900]], [*whole, whole[0][:900].bfloat16()])


@pytest.mark.parametrize("dtype", adam.DTYPES)
@pytest.mark.parametrize("adamw", [0, 1])
def test_rollback_undoes_a_step(module, dtype, adamw):
    tensors = four(dtype=dtype)
    module.adam_update(adamw, 30, *RATES, 0.2, True, *tensors)
    assert module.adam_rollback(adamw, 30, *RATES, 0.2, True, *tensors) == 0
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(tensors, four(dtype=dtype), rtol=tolerance, atol=tolerance)


def test_rolling_back_a_first_step_leaves_no_negative_variance(module):
    tensors = [*four()[:2], torch.zeros(1003), torch.zeros(1003)]
    module.adam_update(0, 1, *RATES, 0.2, True, *tensors)
    module.adam_rollback(0, 1, *RATES, 0.2, True, *tensors)
    assert (tensors[3] >= 0).all()


def test_strided_and_differently_shaped_tensors_are_updated_in_place(module):
    plain, odd = four(12), four(12)
    odd = [odd[0].view(3, 4), odd[1], torch.zeros(24)[::2].copy_(odd[2]), odd[3]]
    for tensors in (plain, odd):
        module.adam_update(1, 2, *RATES, 0.0, True, *tensors)
    assert_same_bits([tensor.flatten() for tensor in odd], plain)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("no optimizer 9", lambda m, t: m.adam_update(9, 1, *RATES, 0.0, True, *t)),
        ("step must be", lambda m, t: m.adam_update(1, 0, *RATES, 0.0, True, *t)),
        ("lr must be", lambda m, t: m.adam_update(1, 1, float("nan"), *RATES[1:], 0.0, True, *t)),
        ("must not be 1", lambda m, t: m.adam_update(1, 1, 0.1, 1.0, *RATES[2:], 0.0, True, *t)),
        ("grad has shape", lambda m, t: m.adam_update(1, 1, *RATES, 0.0, True, t[0], t[1][1:], *t[2:])),
        ("not a tensor", lambda m, t: m.adam_update(1, 1, *RATES, 0.0, True, *t[:3], None)),
        ("not a tensor", lambda m, t: m.adam_update_scaled_copy(1, 1, *RATES, 0.0, True, *t, 1.0, None)),
        ("takes 12 arguments", lambda m, t: m.adam_update(1, 1, *RATES, 0.0, True, *t, 0.5)),
        ("16-bit copy", lambda m, t: m.adam_update_scaled_copy(1, 1, *RATES, 0.0, True, *t, 1.0, t[0].clone())),
        ("cannot be rolled back", lambda m, t: m.adam_rollback(1, 1, 0.1, 0.0, 0.9, 1e-8, 0.0, True, *t)),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(module, message, call):
    tensors = four()
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        call(module, tensors)
    assert_same_bits(tensors, four())


def test_a_destroyed_optimizer_is_gone(module):
    module.destroy_adam(1)
    with pytest.raises(RuntimeError, match="no optimizer 1"):
        opbuild.CPUAdamBuilder().load().adam_update(1, 1, *RATES, 0.0, True, *four())


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("sizes", [(5, 70), (5, 0, 70), ()])
def test_multi_tensor_adam_takes_cpu_tensors(mode, sizes):
    rows = [four(size) for size in sizes]
    lists = [[row[k] for row in rows] for k in (1, 0, 2, 3)]
    assert opbuild.FusedAdamBuilder().is_compatible()
    opbuild.FusedAdamBuilder().load().multi_tensor_adam(65536, torch.zeros(1), lists, *RATES, 4, mode, 1, 0.2)
    torch.testing.assert_close(lists[1], [adam.reference(*four(size), 4, mode, **OPTIONS)[0].float() for size in sizes])


def test_multi_tensor_adam_checks_every_tensor_before_the_first_update():
    lists = [[four(5)[k], four(70 + (k == 3))[k]] for k in (1, 0, 2, 3)]
    with pytest.raises(RuntimeError, match="tensor 1: exp_avg_sq has shape"):
        opbuild.FusedAdamBuilder().load().multi_tensor_adam(65536, None, lists, *RATES, 4, 1, 1, 0.2)
    assert_same_bits(lists[1][:1], four(5)[:1])


def test_ids_outlast_a_change_of_settings(module, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert opbuild.CPUAdamBuilder().load().adam_update(1, 1, *RATES, 0.0, True, *four()) == 0


@pytest.mark.parametrize("kind", [opbuild.CPUAdamBuilder, opbuild.FusedAdamBuilder])
def test_the_builders_have_the_methods_that_callers_use_on_deepspeeds(kind, monkeypatch):
    builder = kind()
    assert (builder.absolute_name(), builder.BUILD_VAR) == (
        f"deepspeed.ops.adam.{builder.name}_op",
        f"DS_BUILD_{builder.NAME.upper()}",
    )
    assert all(map(os.path.exists, [*builder.sources(), *builder.include_paths()]))
    assert (builder.cpu_arch() in builder.cxx_args()) == (not builder.nvcc_args())
    assert builder.jit_load().info == builder.load().info
    with pytest.raises(opbuild.OpBuildError, match="OPBUILD_PREBUILD"):
        builder.builder()
    monkeypatch.setenv("OPBUILD_CPU_TARGET", "z80")
    assert not builder.is_compatible()
    assert "z80" in builder.error_log
