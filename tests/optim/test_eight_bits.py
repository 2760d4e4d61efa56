"""optim_bits=8. test_replay.py has the other CPUs and compilers, and two_ranks.py the shards."""

import copy
import functools
import random
import warnings

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

import opbuild
from opbuild.optim.kernels import codes
from opbuild.optim.step import PendingStep
from tests import adam, hard_gradients, support
from tests.adam import BF16, F32, after_steps, assert_same_bits, noise, parameter

KINDS = (opbuild.Adam, opbuild.AdamW, opbuild.CPUAdam, opbuild.FusedAdam)
pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint's (8-bit )?moments are (expanded|quantised)")


def _twins(params):
    return [parameter(p.detach().clone(), p.grad) for p in params]


def _expanded(optimizer, **options):
    """An optimizer with fp32 moments, on copies of the same parameters and with the same state."""
    wide = type(optimizer)(_twins(optimizer.param_groups[0]["params"]), fp32_optimizer_states=True, **options)
    wide.load_state_dict(adam.saved(optimizer))
    return wide


def _moments(optimizer):
    return [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]


def _random_problem(seed):
    chance = random.Random(seed)
    params = []
    for n in range(3):
        shape = chance.choice([(4096 + chance.randrange(200),), (64, 128), (67, chance.randrange(62, 99)), (9, 11)])
        dtype = chance.choice(adam.DTYPES)
        grad = adam.relaid(chance, noise(seed + n, *shape, dtype=chance.choice((dtype, *adam.DTYPES))))
        params.append(parameter(adam.relaid(chance, noise(seed - n, *shape, dtype=dtype)), grad))
    options = chance.choice(({}, {"stochastic_rounding": False}, {"master_weights": True}, {"max_grad_norm": 1.0}))
    return chance.choice(KINDS), params, options | {"lr": 0.01, "weight_decay": chance.choice((0, 0.1))}


def test_a_step_moves_the_weights_as_fp32_does_from_the_same_moments_and_stores_the_new_ones_closely():
    for seed in range(60):
        kind, params, options = _random_problem(seed)
        coded = kind(params, optim_bits=8, **options)
        after_steps(coded, 2)
        for param in params:
            param.grad.copy_(noise(seed + 9, *param.shape))
        wide = _expanded(coded, **options)
        coded.step()
        wide.step()
        if all(p.stride() == q.stride() for p, q in zip(params, wide.param_groups[0]["params"], strict=True)):
            assert_same_bits(params, wide.param_groups[0]["params"])
        else:  # the noise of the rounding, and the order of the norm's sum, follow the layout
            torch.testing.assert_close(params, wide.param_groups[0]["params"], rtol=0.01, atol=1e-6)
        for stored, exact in zip(_moments(_expanded(coded, **options)), _moments(wide), strict=True):
            torch.testing.assert_close(stored, exact, rtol=0.26, atol=exact.abs().max().item() * 2**-12)
            assert (stored - exact).norm() <= 0.03 * exact.norm()


def test_every_target_and_thread_count_gives_the_same_bits(monkeypatch):
    results = []
    for threads, target in enumerate((support.BEST, support.RUNNABLE[-1]), 1):
        monkeypatch.setenv("OPBUILD_CPU_TARGET", target)
        monkeypatch.setenv("OPBUILD_NUM_THREADS", str(threads))
        results.append([tensor for seed in range(20) for tensor in adam.coded_buffers_after_steps(seed)])
    assert_same_bits(*results)


def test_the_native_gatherer_takes_ordinary_parameters_and_gives_pythons_bits(monkeypatch):
    def stepped_once():
        params = [parameter(noise(0, *shape, dtype=BF16), noise(1, *shape, dtype=BF16)) for shape in shapes]
        after_steps(optimizer := opbuild.AdamW(params, optim_bits=8, master_weights=True), 1)
        return optimizer

    shapes = [(4100,), (64, 128), (70, 70), (5,)]
    with monkeypatch.context() as patch:
        patch.setattr(
            PendingStep, "_collect", lambda self, _, gathering, __, params: gathering.declined.extend(range(4))
        )
        expected = after_steps(stepped_once())
    optimizer = stepped_once()
    monkeypatch.setattr(PendingStep, "_add", None)
    assert_same_bits(after_steps(optimizer), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_or_copied_run_has_the_bits_of_an_unbroken_one(kind):
    for seed in range(8):
        _, params, options = _random_problem(seed)
        unbroken = kind(params, optim_bits=8, **options)
        after_steps(unbroken)
        _, twins, _ = _random_problem(seed)
        for twin, param in zip(twins, params, strict=True):
            twin.data.copy_(param)
        resumed = kind(twins, optim_bits=8, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            resumed.load_state_dict(adam.saved(unbroken))
        assert_same_bits(after_steps(resumed), after_steps(unbroken))
    optimizer = kind(adam.simple(sizes=(5000,)), optim_bits=8)
    optimizer.step()
    twin = copy.deepcopy(optimizer)
    twin.param_groups[0]["params"][0].grad = optimizer.param_groups[0]["params"][0].grad
    assert_same_bits(after_steps(twin), after_steps(optimizer))


def test_version_1_of_the_state_means_what_the_manual_says():
    param = parameter(torch.zeros(4096))
    pairs = torch.zeros(4096, 2, dtype=torch.uint8)
    pairs[64:68] = torch.tensor([[255, 127], [16, 256 - 127], [128, 64], [100, 256 - 5]])
    state = {"moment_codes": pairs, "moment_scales": torch.tensor([2.0**35, 2.0**71]).repeat(64, 1)}
    state |= {"step": 7, "code_version": 1, "block_order": 0, "block_cuts": 0}
    optimizer = opbuild.CPUAdam([param])
    with pytest.warns(UserWarning, match="8-bit moments are expanded to torch.float32"):
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: state}})
    exp_avg, exp_avg_sq = (moment[64:68].tolist() for moment in _moments(optimizer))
    assert exp_avg == [31 * 2**23, -31 * 2**23, 64**4, -(2**9)]
    assert exp_avg_sq == [31 * 2**59, 16**8, 128**8, 1.5 * 2**52]
    assert sorted(optimizer.state[param]) == ["exp_avg", "exp_avg_sq", "step"]


def test_torchs_state_is_quantised_with_a_warning_and_can_go_back():
    params = [parameter(noise(0, 300, 301).t(), noise(1, 301, 300)), *adam.simple()]
    theirs, coded = torch.optim.AdamW(params), opbuild.AdamW(_twins(params), optim_bits=8)
    after_steps(theirs)
    saved = adam.saved(theirs)
    saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].contiguous()
    with pytest.warns(UserWarning, match="quantised to 8 bits"):
        coded.load_state_dict(saved)
    back = torch.optim.AdamW(_twins(params))
    back.load_state_dict(_expanded(coded).state_dict())
    for found, exact in zip(_moments(back), _moments(theirs), strict=True):
        assert (found - exact).norm() <= 0.02 * exact.norm()
    back.load_state_dict(coded.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):  # torch cannot misread the codes
        back.step()


def test_a_full_state_dict_that_torch_merges_into_a_fresh_state_is_converted():
    models = [torch.nn.ParameterList([noise(0, 64, 128)]) for _ in range(2)]
    source, target = (
        opbuild.AdamW([{"params": model, "optim_bits": bits}], optim_bits=bits)
        for model, bits in zip(models, (32, 8), strict=True)
    )
    models[0][0].grad = noise(1, 64, 128)
    after_steps(source)
    full = StateDictOptions(full_state_dict=True)
    with pytest.warns(UserWarning, match="quantised"):
        set_optimizer_state_dict(
            models[1], target, get_optimizer_state_dict(models[0], source, options=full), options=full
        )
    for found, exact in zip(_moments(_expanded(target)), _moments(source), strict=True):
        assert (found - exact).norm() <= 0.02 * exact.norm()
    merged = adam.saved(target)
    merged["state"][0] |= {name: torch.zeros(64, 128) for name in ("exp_avg", "exp_avg_sq")}
    source.load_state_dict(merged)
    assert_same_bits(_moments(source), _moments(_expanded(target)))


def test_expanding_into_fp16_warns_of_underflow():
    after_steps(
        coded := opbuild.AdamW(
            params := [parameter(torch.ones(4096).half(), torch.ones(4096).half() / 999)], optim_bits=8
        )
    )
    with pytest.warns(UserWarning, match="underflowed"):
        opbuild.AdamW(params, fp32_optimizer_states=False).load_state_dict(coded.state_dict())


def test_slow_changes_are_still_kept_after_2_to_the_24_steps():
    optimizers = []
    for bits in (8, 32):
        param = parameter(torch.zeros(4096), torch.where(torch.arange(4096) % 64 == 0, 1.0, 0.05))
        optimizers.append(optimizer := opbuild.Adam([param], optim_bits=bits))
        after_steps(optimizer, 300)
        optimizer.state[param]["step"].fill_(2**24)
        param.grad[param.grad < 1] = 0.1
        after_steps(optimizer, 1000)
    torch.testing.assert_close(_moments(_expanded(optimizers[0])), _moments(optimizers[1]), rtol=0.3, atol=0)


def test_a_state_keeps_its_blocks_when_the_parameter_gets_another_layout():
    def make(layout):
        weight, grad = (noise(seed, 20, 30, 3, 3).contiguous(memory_format=layout) for seed in (0, 1))
        return opbuild.AdamW([parameter(weight, grad)], optim_bits=8)

    for old, new in ((torch.channels_last, torch.contiguous_format), (torch.contiguous_format, torch.channels_last)):
        unbroken, changed, resumed = make(old), make(old), make(new)
        after_steps(unbroken), after_steps(changed)
        [param], [state] = changed.param_groups[0]["params"], changed.state.values()
        for tensor in (param, param.grad):
            tensor.data = tensor.data.contiguous(memory_format=new)
        state["moment_codes"] = state["moment_codes"].contiguous()
        resumed.param_groups[0]["params"][0].data.copy_(param)
        with pytest.warns(UserWarning, match="another layout"):
            resumed.load_state_dict(saved := adam.saved(changed))
        tensors = [
            [each["state"][0][name] for name in ("moment_codes", "moment_scales")]
            for each in (saved, copy.deepcopy(saved))
        ]
        expected = after_steps(unbroken)
        assert_same_bits([*after_steps(changed), *after_steps(resumed)], expected * 2)
        assert len(set(map(torch.equal, *tensors))) == 1  # the checkpoint shares both with the state, or neither
        assert_same_bits(_moments(_expanded(resumed)), _moments(_expanded(unbroken)))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("code_version", lambda _: 2, "code_version 2"),
        ("block_order", lambda _: 11, "block_order 11"),
        ("block_cuts", lambda _: 5, "another sharding"),
        ("moment_codes", lambda words: words.bfloat16(), "moment_codes in torch.uint8"),
        ("moment_codes", lambda words: words[:-1], "moment_codes in torch.uint8 of shape"),
        ("moment_codes", lambda words: words.view(128, 64, 2), "moment_codes in torch.uint8 of shape"),
        ("moment_scales", lambda scales: scales[:-1], "moment_scales in torch.float32 of shape"),
        ("moment_scales", lambda scales: scales.flatten(), "moment_scales in torch.float32 of shape"),
        ("moment_scales", lambda scales: scales.bfloat16(), "moment_scales in torch.float32"),
        ("moment_scales", lambda _: None, "moment_scales .*got None"),
    ],
)
def test_a_state_that_could_be_misread_is_refused_by_a_load_and_by_a_step(name, spoil, message):
    params = [*adam.simple(), parameter(noise(0, 64, 128), noise(1, 64, 128))]
    optimizer = opbuild.FusedAdam(params, optim_bits=8)
    before, saved, state = after_steps(optimizer), adam.saved(optimizer), optimizer.state[params[2]]
    saved["state"][2][name] = spoil(good := state[name])
    for loader in (optimizer, opbuild.FusedAdam(params)):
        with pytest.raises(ValueError, match=message):
            loader.load_state_dict(saved)
    state[name] = spoil(good)
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    state[name] = good
    assert_same_bits(adam.everything(optimizer), before)


@pytest.mark.parametrize("name", ["moment_codes", "moment_scales"])
def test_a_state_whose_memory_has_shrunk_is_refused(name):
    after_steps(optimizer := opbuild.AdamW(params := adam.simple(sizes=(9000,)), optim_bits=8))
    optimizer.state[params[0]][name].untyped_storage().resize_(256)
    with pytest.raises(RuntimeError, match=f"{name} has had its memory freed"):
        optimizer.step()


def test_what_cannot_work_is_refused_by_name():
    params = adam.simple(sizes=(5000,))
    for bits in (4, 16, "8", None):
        with pytest.raises(ValueError, match="optim_bits must be 8 or 32"):
            opbuild.AdamW(params, optim_bits=bits)
    after_steps(coded := opbuild.CPUAdam(params, optim_bits=8))
    with pytest.raises(AttributeError):
        coded.optim_bits = 32
    with pytest.raises(NotImplementedError, match="subgroups"):
        coded.step_subgroup(0)
    (wide := opbuild.CPUAdam(params)).state.update(coded.state)
    with pytest.raises(RuntimeError, match="pass optim_bits=8"):
        wide.step()


def test_bf16_copy_goes_by_whole_blocks_and_changes_no_bit():
    whole, in_pieces = (opbuild.CPUAdam(adam.simple(sizes=(5000, 9)), optim_bits=8) for _ in range(2))
    copies = {param: torch.empty_like(param, dtype=BF16) for param in in_pieces.param_groups[0]["params"]}
    pieces = (1000, lambda param, start, count: copies[param][start : start + count], lambda *_: None)
    assert in_pieces.aligned_piece_numel(1000) == 1024
    assert_same_bits(after_steps(in_pieces, bf16_copy=pieces), after_steps(whole))
    assert_same_bits(copies.values(), [param.bfloat16() for param in copies])


def test_a_grad_scaler_unscales_and_skips_an_overflow():
    [param], plain = adam.simple(sizes=(5000,)), opbuild.AdamW(adam.simple(sizes=(5000,)), optim_bits=8)
    optimizer, grad = opbuild.AdamW([param], optim_bits=8, amp_scaling=True), param.grad.clone()
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1.0, torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale((param * grad).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same_bits(adam.everything(optimizer), after_steps(plain, 2))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e30, 1e10])
def test_a_bad_gradient_spoils_its_element_and_a_huge_one_only_slows_its_block(dtype, bad):
    def weights(spike):
        optimizer = opbuild.Adam([param := parameter(torch.zeros(4100, dtype=dtype))], optim_bits=8)
        for step in range(6):
            param.grad = torch.ones_like(param)
            param.grad[70] = spike if step == 2 else 1
            optimizer.step()
        return param.detach()

    found, usual = weights(bad), weights(1)
    differs = (found != usual).nonzero().flatten().tolist()
    assert differs == (list(range(codes.BLOCK, 2 * codes.BLOCK)) if bad == 1e10 else [70])
    assert (found.abs() <= usual.abs()).logical_not().nonzero().flatten().tolist() in ([], [70])


@pytest.mark.slow
@pytest.mark.parametrize("pattern", hard_gradients.PATTERNS.values(), ids=hard_gradients.PATTERNS)
def test_hard_gradients_move_the_weights_about_as_far_as_in_fp32(pattern):
    coded, wide = (hard_gradients.travel(functools.partial(opbuild.Adam, optim_bits=bits), pattern) for bits in (8, 32))
    *distances, largest_step = (coded / wide).tolist()
    assert distances == pytest.approx([1, 1], abs=0.15)
    assert largest_step < 3


@pytest.mark.slow
def test_no_step_save_or_load_needs_memory_of_the_tensors_size(tmp_path):
    code = """
        import pathlib, re, sys, torch, opbuild
        def grows_by(work):
            peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
            pathlib.Path("/proc/self/clear_refs").write_text("5")
            before = peak()
            work()
            return (peak() - before) * 1024 / param.numel()
        for rows in (500, 16_000):  # the first round imports all that is needed
            param = torch.nn.Parameter(torch.ones(2000, rows, dtype=torch.bfloat16).t())
            param.grad = torch.ones_like(param)
            coded, other = (opbuild.AdamW([param], optim_bits=8, max_grad_norm=1.0) for _ in range(2))
            wide = opbuild.AdamW([param], fp32_optimizer_states=True)
            found = [
                grows_by(coded.step),
                grows_by(coded.step),
                grows_by(lambda: torch.save(coded.state_dict(), sys.argv[1])),
                grows_by(lambda: other.load_state_dict(coded.state_dict())),
                grows_by(lambda: wide.load_state_dict(coded.state_dict())),
                grows_by(lambda: other.load_state_dict(wide.state_dict())),
            ]
        print(*found)
    """
    found = list(map(float, support.python(code, tmp_path / "saved", OMP_NUM_THREADS=1).stdout.split()))
    assert found == pytest.approx([2.125, 0, 0, 0, 8, 2.125], abs=0.3)
    assert found[0] < 2.2
