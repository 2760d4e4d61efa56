"""DTensors and subclasses take the native path, and it notices all that the path through Python does."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import opbuild
from opbuild.optim.step import PendingStep
from tests import adam
from tests.adam import BF16, F32, after_steps, assert_same_bits, parameter


@pytest.fixture(scope="module")
def mesh():
    """Of this process alone. two_ranks.py has real sharding."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield init_device_mesh("cpu", (1,))
        dist.destroy_process_group()


@pytest.fixture
def through_python(monkeypatch):
    """Lists the rows that the native gatherer leaves to Python."""
    rows, add = [], PendingStep._add
    monkeypatch.setattr(PendingStep, "_add", lambda self, index, *more: (rows.append(index), add(self, index, *more)))
    return rows


def placed(tensor, mesh, how):
    return DTensor.from_local(tensor, mesh, [how])


def sharded(plain, mesh, how=lambda _: Shard(0)):
    """Each placement is an object of its own, so that none is equal to another merely by identity."""
    return [
        parameter(placed(p.detach().clone(), mesh, how(number)), placed(p.grad, mesh, how(number)))
        for number, p in enumerate(plain)
    ]


def locals_of(tensors):
    return [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(F32, {}), (F32, {"max_grad_norm": 0.5}), (BF16, {"master_weights": True}), (BF16, {"stochastic_rounding": True})],
    ids=str,
)
def test_dtensors_step_natively_to_the_bits_of_their_shards(mesh, through_python, dtype, options):
    plain = adam.simple(sizes=(5, 0, 70) * 7, dtype=dtype)
    optimizer = opbuild.AdamW(sharded(plain, mesh), **options)
    optimizer.step()
    through_python.clear()
    found = locals_of(after_steps(optimizer))
    assert not through_python
    assert_same_bits(found, after_steps(opbuild.AdamW(plain, **options), 4))


def test_more_placements_than_the_gatherer_remembers_all_count_in_the_norm(mesh, through_python):
    plain = [parameter(adam.noise(k, *[1] * 11), adam.noise(k + 50, *[1] * 11)) for k in range(36)]
    params = sharded(plain, mesh, lambda number: Shard(number % 12) if number % 12 < 11 else Replicate())
    optimizer = opbuild.AdamW([*params, *adam.simple()], max_grad_norm=0.5)
    after_steps(optimizer)
    expected = torch.cat([p.grad.flatten() for p in (*plain, *adam.simple())]).norm()
    torch.testing.assert_close(optimizer.grad_norm, expected)


def test_swapped_shards_gradients_and_states_are_followed(mesh):
    optimizer = opbuild.Adam(params := sharded([parameter(torch.zeros(40), torch.ones(40))], mesh), lr=1.0)
    after_steps(optimizer, 2)
    [p], zeros = params, lambda: placed(torch.zeros(40), mesh, Shard(0))
    old, p._local_tensor = p._local_tensor, torch.zeros(40)  # as FSDP2 does when it loads or moves a model
    p.grad = placed(-torch.ones(40), mesh, Shard(0))
    optimizer.state[p] = {"step": torch.tensor(0.0), "exp_avg": zeros(), "exp_avg_sq": zeros()}
    optimizer.step()
    torch.testing.assert_close((old.detach(), p._local_tensor), (-2 * torch.ones(40), torch.ones(40)))


def _replace_placements(tensor, how):
    tensor._spec = placed(tensor.to_local().detach(), tensor.device_mesh, how)._spec


SPOILERS = {
    "exp_avg is placed": lambda p, state: _replace_placements(state["exp_avg"], Replicate()),
    "exp_avg_sq is placed": lambda p, state: _replace_placements(state["exp_avg_sq"], Partial()),
    "exp_avg and the parameter must both": lambda p, state: state.update(exp_avg=torch.zeros(70)),
    "on one mesh": lambda p, state: state.update(
        exp_avg=placed(torch.zeros(70), init_device_mesh("cpu", (1,), mesh_dim_names=("other",)), Shard(0))
    ),
    "cannot be a partial sum": lambda p, state: [
        _replace_placements(tensor, Partial()) for tensor in (p, p.grad, state["exp_avg"], state["exp_avg_sq"])
    ],
    "grad has shape": lambda p, state: setattr(p.grad, "_local_tensor", torch.ones(0)),
    "freed": lambda p, state: p.grad._local_tensor.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("message", SPOILERS)
def test_a_change_after_many_good_steps_is_refused_whole(mesh, message):
    optimizer = opbuild.AdamW(params := sharded(adam.simple(), mesh))
    after_steps(optimizer)
    before = [p._local_tensor.detach().clone() for p in params]
    SPOILERS[message](params[1], optimizer.state[params[1]])
    with pytest.raises(RuntimeError, match=f"parameter 1 of group 0: .*{message}"):
        optimizer.step()
    assert_same_bits([p._local_tensor for p in params], before)
    assert [state["step"] for state in optimizer.state.values()] == [3, 3]


def test_a_gradient_that_becomes_a_partial_sum_is_left_to_python(mesh, through_python):
    optimizer = opbuild.AdamW(params := sharded(adam.simple(), mesh, lambda _: Replicate()))
    after_steps(optimizer)
    through_python.clear()
    _replace_placements(params[1].grad, Partial())
    optimizer.step()
    assert through_python == [1]


class Plain(torch.nn.Parameter):
    pass


class OfTensor(torch.Tensor):
    pass


class Redirected(torch.nn.Parameter):
    """Keeps its gradient elsewhere, and answers for it through __torch_function__."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func == torch.Tensor.grad.__get__:
            return args[0].main_grad
        return super().__torch_function__(func, types, args, kwargs or {})


def _of_kind(kind, param):
    made = (
        torch.nn.Parameter(param.detach().clone().as_subclass(kind))
        if kind is OfTensor
        else kind(param.detach().clone())
    )
    setattr(made, "main_grad" if kind is Redirected else "grad", param.grad)
    return made


@pytest.mark.parametrize("kinds", [[Plain], [OfTensor], [Redirected], [OfTensor, Redirected, Plain]], ids=str)
def test_subclasses_that_own_their_memory_step_natively(through_python, kinds):
    plain = adam.simple(sizes=(5, 70, 3))
    optimizer = opbuild.AdamW([_of_kind(kinds[number % len(kinds)], p) for number, p in enumerate(plain)])
    optimizer.step()
    through_python.clear()
    found = [tensor.as_subclass(torch.Tensor) for tensor in after_steps(optimizer)]
    assert not through_python
    assert_same_bits(found, after_steps(opbuild.AdamW(plain), 4))


def test_a_subclass_that_does_not_own_its_memory_is_refused_at_any_step():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise AssertionError("nothing should be computed with it")

    optimizer = opbuild.AdamW(params := adam.simple())
    after_steps(optimizer)
    optimizer.state[params[1]]["exp_avg"] = torch.Tensor._make_subclass(Wrapper, torch.zeros(70))
    with pytest.raises(RuntimeError, match="exp_avg is a Wrapper"):
        optimizer.step()
