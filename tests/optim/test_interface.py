import copy
import math
import pickle
import signal

import pytest
import torch

import opbuild
from opbuild.optim.kernels import python_api
from tests import adam, support
from tests.adam import BF16, after_steps, assert_same_bits, everything, parameter


def test_importing_opbuild_imports_no_torch_and_touches_nothing(cache):
    support.python(
        """
        import sys
        events = []
        effects = ("subprocess.Popen", "os.mkdir", "mmap.__new__")
        sys.addaudithook(lambda name, _: name in effects and events.append(name))
        import opbuild
        assert "torch" not in sys.modules and not events, events
    """,
        PYTHONDONTWRITEBYTECODE=1,
    )


def test_groups_schedulers_closures_and_hooks_work_as_in_torch(make):
    results = []
    for kind in (make, torch.optim.AdamW):
        a, b = adam.simple()
        optimizer = kind([{"params": [a], "weight_decay": 0.3}], lr=torch.tensor(0.1), weight_decay=0.0)
        optimizer.add_param_group({"params": [b], "lr": 0.01, "eps": 1e-3})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=10)  # it moves beta1 too
        calls = []
        optimizer.register_step_pre_hook(lambda *_, calls=calls: calls.append("pre"))
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append("post"))

        def closure(a=a, b=b, optimizer=optimizer):
            optimizer.zero_grad()
            loss = (a**2).sum() + b.sin().sum()
            loss.backward()
            return loss

        for _ in range(8):
            with torch.no_grad():
                loss = optimizer.step(closure)
            scheduler.step()
        assert calls == ["pre", "post"] * 8
        results.append([a, b, loss])
    torch.testing.assert_close(*results)


def test_zero_grad_sets_none_or_zero(make):
    optimizer = make(params := adam.simple())
    optimizer.zero_grad(set_to_none=False)
    assert not params[0].grad.any()
    optimizer.zero_grad()
    assert params[0].grad is None


def test_fused_adams_set_grad_none_is_zero_grads_default():
    opbuild.FusedAdam(params := adam.simple(), set_grad_none=False).zero_grad()
    assert not params[0].grad.any()


def test_each_parameter_has_its_own_true_step_count(make):
    params = [*adam.simple(sizes=(4, 0)), *adam.simple(sizes=(4,), dtype=BF16), parameter(torch.ones(2))]
    optimizer = make(params)
    after_steps(optimizer, 2)
    params[0].grad = None
    after_steps(optimizer, 3)
    assert [optimizer.state[p]["step"] for p in params[:3]] == [2, 5, 5]
    assert params[3] not in optimizer.state


def test_swapped_data_gradients_and_state_are_followed(make):
    optimizer = make([p := parameter(torch.zeros(40), torch.ones(40))], lr=1.0)
    optimizer.step()
    old = p.data
    p.data, p.grad = torch.zeros(50), -torch.ones(50)
    optimizer.state[p] = {"step": torch.tensor(0.0), "exp_avg": torch.zeros(50), "exp_avg_sq": torch.zeros(50)}
    optimizer.step()
    torch.testing.assert_close((old, p.detach()), (-torch.ones(40), torch.ones(50)))


def test_layouts_may_all_differ(make):
    shape = (2, 3, 4, 5)
    plain = parameter(adam.noise(0, *shape), adam.noise(1, 5).expand(shape).contiguous())
    odd = parameter(adam.noise(0, *shape).contiguous(memory_format=torch.channels_last))
    odd.grad = torch._neg_view(-adam.noise(1, 5)).expand(shape)
    optimizers = make([plain]), make([odd])
    for optimizer in optimizers:
        optimizer.step()
    state = optimizers[1].state[odd]
    state["exp_avg"] = state["exp_avg"].transpose(0, 3).contiguous().transpose(0, 3)
    assert_same_bits(*map(after_steps, optimizers))


def test_autograd_notices_a_step_between_forward_and_backward(make):
    optimizer = make(params := adam.simple())
    for _ in range(2):
        loss = (params[0] ** 2).sum()
        optimizer.step()
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def _freed(p, state):
    state["exp_avg"] = torch.zeros(50_000 + len(p))[50_000:]  # the offset keeps its address from being null
    state["exp_avg"].untyped_storage().resize_(0)


SPOILERS = {
    "not dense": lambda p, state: setattr(p, "grad", p.grad.to_sparse()),
    "grad has shape": lambda p, state: setattr(p.grad, "data", torch.ones(71)),
    "grad is torch.float64": lambda p, state: setattr(p.grad, "data", p.grad.double()),
    "exp_avg has shape": lambda p, state: state.update(exp_avg=torch.zeros(69)),
    "exp_avg_sq is on meta": lambda p, state: state.update(exp_avg_sq=torch.zeros(70, device="meta")),
    "both moments": lambda p, state: state.update(exp_avg=state["exp_avg"].half()),
    "share memory": lambda p, state: state.update(exp_avg=state["exp_avg_sq"]),
    "elements that share": lambda p, state: state.update(exp_avg=torch.zeros(1).expand(70)),
    "not a tensor": lambda p, state: state.pop("exp_avg"),
    "step must be": lambda p, state: state.update(step=-1),
    "freed": _freed,
}


@pytest.mark.parametrize("message", SPOILERS)
def test_a_bad_tensor_is_refused_before_anything_changes(make, message):
    good, bad, late = adam.simple(sizes=(5, 70, 3))
    late_grad, late.grad = late.grad, None
    optimizer = make([{"params": [good, late]}, {"params": [bad]}])
    optimizer.step()
    late.grad, kept = late_grad, dict(optimizer.state[bad])
    before = everything(optimizer)
    SPOILERS[message](bad, optimizer.state[bad])
    with pytest.raises((RuntimeError, ValueError), match=f"parameter 0 of group 1: .*{message}"):
        optimizer.step()
    assert optimizer.state[bad]["step"] in (1, -1)
    optimizer.state[bad] = kept
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize(
    "values", [torch.ones(3).double(), torch.ones(3, dtype=torch.cfloat), torch.ones(3, device="meta")]
)
def test_an_unsupported_parameter_is_named_and_gets_no_state(make, values):
    optimizer = make([("fine", adam.simple()[0]), ("odd", parameter(values, values.clone()))])
    with pytest.raises(RuntimeError, match="parameter 'odd': param is"):
        optimizer.step()
    assert not optimizer.state


BAD = [
    *({"lr": value} for value in (-1, math.nan, math.inf, "0.1", None)),
    *({"betas": value} for value in ((1.0, 0.9), (0.9, -0.1), (0.9,), 0.9)),
    {"eps": -1e-8},
    {"weight_decay": -0.1},
    {"bias_correction": "false"},
    {"amsgrad": True},
]


@pytest.mark.parametrize("options", BAD, ids=str)
def test_bad_hyper_parameters_raise_wherever_they_come_in(make, options):
    refused = pytest.raises((ValueError, NotImplementedError), match=next(iter(options)))
    with refused:
        make(adam.simple(), **options)
    optimizer = make(adam.simple())
    with refused:
        optimizer.add_param_group({"params": adam.simple(), **options})
    before = after_steps(optimizer)
    optimizer.param_groups[0].update(options)
    with refused:
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize(
    "options",
    [{"max_grad_norm": 0}, {"max_grad_norm": -1}, {"seed": 3, "stochastic_rounding": False}, {"master_weights": "yes"}],
)
def test_bad_options_raise(make, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make(adam.simple(), **options)


@pytest.mark.parametrize(
    "option", [{"maximize": True}, {"differentiable": True}, {"max_grad_norm": 1.0}, {"adamw_mode": False}, {"seed": 1}]
)
def test_a_group_option_that_would_be_ignored_raises(make, option):
    with pytest.raises((ValueError, NotImplementedError), match=next(iter(option))):
        make([{"params": adam.simple(), **option}])


@pytest.mark.filterwarnings("ignore:optimizer contains")
def test_a_parameter_listed_twice_is_refused(make):
    with pytest.raises(ValueError, match="twice"):
        make(adam.simple()[:1] * 2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_pickled_optimizer_goes_on_with_the_same_bits(make, clone):
    options = {"max_grad_norm": 0.5, "stochastic_rounding": True, "seed": 9, "fp32_optimizer_states": True}
    optimizer = make(adam.simple(dtype=BF16), weight_decay=0.1, **options)
    optimizer.adam_w_mode = False
    after_steps(optimizer)
    twin = clone(optimizer)
    for new, old in zip(twin.param_groups[0]["params"], optimizer.param_groups[0]["params"], strict=True):
        new.grad = old.grad
    assert_same_bits(after_steps(twin), after_steps(optimizer))
    twin.zero_grad()


def test_bf16_copy_in_pieces_equals_one_whole_step():
    whole, pieces = (opbuild.CPUAdam(adam.simple(sizes=(1000, 0, 13)), weight_decay=0.1) for _ in range(2))
    copies = {p: torch.zeros(len(p), dtype=BF16) for p in pieces.param_groups[0]["params"]}

    def after(param, start, count, out):
        copies[param][start : start + count] = out

    arguments = (pieces.aligned_piece_numel(99), lambda param, start, count: torch.empty(count, dtype=BF16), after)
    assert pieces.copy_supported()
    assert pieces.grad_scale_supported()
    assert_same_bits(after_steps(pieces, grad_scale=0.5, bf16_copy=arguments), after_steps(whole, grad_scale=0.5))
    assert_same_bits(copies.values(), [p.bfloat16() for p in copies])


def test_each_piece_is_stepped_between_its_own_two_callbacks():
    optimizer, seen = opbuild.CPUAdam([p := parameter(torch.ones(8), torch.zeros(8))], lr=0.5), []

    def before(param, start, count):
        param.grad[start : start + count] = 1  # as when a piece of the gradient arrives from a GPU
        return torch.empty(count, dtype=BF16)

    handler = signal.getsignal(signal.SIGINT)
    optimizer.step(bf16_copy=(4, before, lambda *_: seen.append(p.sum().item())))
    assert seen == pytest.approx([6, 4])
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_bad_first_piece_changes_nothing():
    optimizer = opbuild.CPUAdam(adam.simple())
    before = after_steps(optimizer)
    with pytest.raises(RuntimeError, match="bfloat16"):
        optimizer.step(bf16_copy=(64, lambda param, start, count: torch.empty(count), print))
    assert_same_bits(everything(optimizer), before)


@pytest.mark.parametrize("adamw", [True, False])
def test_a_subgroup_steps_and_rolls_back(adamw):
    [p], [twin] = adam.simple(sizes=(70,)), adam.simple(sizes=(70,))
    optimizer, plain = (opbuild.CPUAdam([q], lr=0.1, weight_decay=0.1, adamw_mode=adamw) for q in (p, twin))
    with pytest.raises(RuntimeError, match="no step"):
        optimizer.rollback_subgroup(4)
    plain.step()
    optimizer.step_subgroup(4)
    optimizer.step_subgroup(4)
    optimizer.rollback_subgroup(4)
    torch.testing.assert_close([p, optimizer.state[4]], [twin, plain.state[twin]])


def test_deepspeeds_name_is_the_same_class():
    assert opbuild.DeepSpeedCPUAdam is opbuild.CPUAdam


def test_a_subgroups_state_survives_a_checkpoint():
    first, second = (opbuild.CPUAdam(adam.simple(sizes=(9,))) for _ in range(2))
    first.step_subgroup(0)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer in (first, second):
        optimizer.step_subgroup(0)
    torch.testing.assert_close(dict(second.state), dict(first.state), rtol=0, atol=0)


@pytest.mark.parametrize("can_peek", [True, False])
@pytest.mark.parametrize("role", ["param", "grad", "exp_avg", "exp_avg_sq"])
def test_a_storage_that_shrinks_after_the_first_step_is_refused(make, role, can_peek, monkeypatch, unbound):
    assert all(python_api._storage_words())
    if not can_peek:
        monkeypatch.setattr(python_api, "_storage_words", lambda: (0, 0, 0))
    [p] = adam.simple(sizes=(1000,))
    optimizer = make([p])
    optimizer.step()
    {"param": p, "grad": p.grad, **optimizer.state[p]}[role].untyped_storage().resize_(3996)
    with pytest.raises(RuntimeError, match=f"{role} has had its memory freed"):
        optimizer.step()
    assert optimizer.state[p]["step"] == 1


def test_capturable_in_a_group_as_torch_compile_writes_it_does_not_stop_a_step(make):
    optimizer = make(adam.simple())
    optimizer.param_groups[0]["capturable"] = True
    assert_same_bits(after_steps(optimizer), after_steps(make(adam.simple())))


def test_a_lazily_negated_number_keeps_its_sign(make):
    optimizer = make([p := parameter(torch.tensor(0.0), torch.tensor(1j).conj().imag)], lr=1.0)
    after_steps(optimizer)
    assert p.item() == pytest.approx(3)


@pytest.mark.parametrize("can_peek", [True, False])
@pytest.mark.parametrize("role", ["param", "grad", "exp_avg", "exp_avg_sq"])
def test_any_dense_tensor_may_be_lazily_negated(make, role, can_peek, monkeypatch, unbound):
    if not can_peek:
        monkeypatch.setattr(python_api, "_negation_bit", lambda: 0)
    results = []
    for is_negated in (False, True):
        tensors = {name: adam.noise(k, 70).abs() for k, name in enumerate(("param", "grad", "exp_avg", "exp_avg_sq"))}
        if is_negated:
            tensors[role] = torch._neg_view(-tensors[role])
        optimizer = make([p := parameter(tensors.pop("param"), tensors.pop("grad"))], lr=0.1)
        optimizer.state[p] = {"step": 0, **tensors}
        results.append(after_steps(optimizer))
    assert_same_bits(*results)


FOR_NOTHING = {"fused": True, "foreach": None, "maximize": False, "capturable": False, "differentiable": False}
FOR_NOTHING |= {"decoupled_weight_decay": True, "adam_w_mode": True, "set_grad_none": True}


def test_torchs_and_apexs_arguments_that_ask_for_nothing_change_nothing(make):
    plain, given = make(adam.simple(), weight_decay=0.1), make(params=adam.simple(), weight_decay=0.1, **FOR_NOTHING)
    unused = dict.fromkeys(("grads", "output_params", "scale", "grad_norms", "grad_scaler"))
    assert_same_bits(after_steps(given, **unused), after_steps(plain))
    assert given.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


@pytest.mark.parametrize(
    ("arguments", "error", "advice"),
    [
        ({"maximize": True}, NotImplementedError, "opbuild.AdamW"),
        ({"differentiable": True}, NotImplementedError, "opbuild.AdamW"),
        ({"decoupled_weight_decay": False}, ValueError, "adamw_mode"),
        ({"fused": "no"}, ValueError, "True or False"),
        ({"fuzed": True}, TypeError, "fuzed"),
    ],
)
def test_those_that_ask_for_something_raise(make, arguments, error, advice):
    with pytest.raises(error, match=advice):
        make(adam.simple(), **arguments)


@pytest.mark.parametrize(("name", "error"), [("grad_scaler", NotImplementedError), ("scal", TypeError)])
def test_a_step_with_an_argument_that_it_would_ignore_is_refused(make, name, error):
    optimizer = make(adam.simple())
    with pytest.raises(error, match=name):
        optimizer.step(**{name: 2.0})
    assert not optimizer.state


def test_cpu_adam_takes_its_parameters_under_either_name_but_once():
    assert len(opbuild.CPUAdam(model_params=adam.simple()).param_groups[0]["params"]) == 2
    for arguments in ({}, {"params": adam.simple(), "model_params": adam.simple()}):
        with pytest.raises(TypeError, match="once"):
            opbuild.CPUAdam(**arguments)


def test_a_device_that_refuses_the_step_leaves_the_counters_alone(make, monkeypatch):
    optimizer = make(adam.simple())
    before = after_steps(optimizer)
    monkeypatch.setattr(optimizer._kernels[-1], "entered", lambda _: 1 / 0)  # as during CUDA graph capture
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert_same_bits(everything(optimizer), before)


def test_many_optimizers_share_one_look_at_the_cores_and_one_binding(make, monkeypatch):
    first = make(adam.simple())
    monkeypatch.setattr("opbuild.optim.threads.cores.own", lambda: pytest.fail("the cores were probed again"))
    assert make(adam.simple())._kernels[-1] is first._kernels[-1]
    monkeypatch.setenv("OPBUILD_NUM_THREADS", "7")
    assert make(adam.simple())._kernels[-1]._count_threads() == 7


@pytest.mark.slow
def test_a_compiled_function_can_set_the_rate_and_step():
    for kind in (opbuild.Adam, opbuild.AdamW, opbuild.CPUAdam, opbuild.FusedAdam):
        optimizer, plain = kind(adam.simple()), kind(adam.simple(), lr=0.5)

        def step(optimizer=optimizer):
            optimizer.param_groups[0]["lr"] = 0.5
            optimizer.step()

        torch.compile(step, backend="eager")()
        assert_same_bits(after_steps(optimizer, 1), after_steps(plain, 2))


def test_only_cpu_adam_refuses_capturable():
    with pytest.raises(NotImplementedError, match="capturable"):
        opbuild.CPUAdam(adam.simple(), capturable=True)
    assert_same_bits(*(after_steps(opbuild.FusedAdam(adam.simple(), capturable=each)) for each in (True, False)))
