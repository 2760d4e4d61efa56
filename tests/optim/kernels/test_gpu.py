"""pytest -m gpu: needs a GPU, but no network and no install. Each test runs with both compilers."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opbuild
from tests import adam, support
from tests.adam import after_steps, assert_same_bits, parameter
from tests.gpu import compiler  # noqa: F401

pytestmark = pytest.mark.gpu


def _on(device, params):
    return [parameter(p.detach().to(device), p.grad.to(device)) for p in params]


def test_the_gpu_gives_the_cpus_bits():
    for seed in range(200):
        cases = [adam.problem(seed, device, extras=True) for device in ("cuda", "cpu")]
        assert_same_bits(
            *(after_steps(opbuild.FusedAdam(c.params, adam_w_mode=bool(seed % 2), **c.options)) for c in cases)
        )


def test_every_format_gives_them_in_views_that_start_anywhere():
    for seed in range(100):
        assert_same_bits(*(adam.buffers_after_steps(opbuild.FusedAdam, seed, device=d) for d in ("cuda", "cpu")))


def test_8_bit_moments_give_them_too():
    for seed in range(100):
        assert_same_bits(*(adam.coded_buffers_after_steps(seed, device=device) for device in ("cuda", "cpu")))


@pytest.mark.parametrize("dtype", [adam.BF16, adam.F16])
def test_every_16_bit_value_survives_a_step_that_moves_nothing(dtype):
    every = torch.arange(-32768, 32768, dtype=torch.int32).to(torch.int16).view(dtype).to("cuda")
    opbuild.FusedAdam([p := parameter(every.clone(), torch.zeros_like(every))]).step()
    assert_same_bits([p], [every])


@pytest.mark.parametrize("dtype", [adam.BF16, adam.F16])
def test_every_16_bit_value_is_rounded_at_random_as_on_the_cpu(dtype):
    assert_same_bits(adam.whole_range(dtype, "cuda"), adam.whole_range(dtype))


def test_overlapping_parameters_are_stepped_in_turn():
    results = []
    for device in ("cuda", "cpu"):
        buffer = adam.noise(0, 3_000_000).to(device)
        parts = (buffer[:-1024], buffer[::2], buffer[1024:])
        after_steps(opbuild.AdamW([parameter(part, adam.noise(1, len(part)).to(device)) for part in parts], lr=0.1))
        results.append([buffer.cpu()])
    assert_same_bits(*results)


@pytest.mark.parametrize(
    "options", [{"amsgrad": True}, {"amsgrad": True, "fused": True}, {"amsgrad": True, "capturable": True}], ids=str
)
def test_torchs_own_step_gives_torchs_bits_across_a_resume(options):
    ours, theirs = (kind(_on("cuda", adam.simple()), **options) for kind in (opbuild.AdamW, torch.optim.AdamW))
    after_steps(ours)
    ours.load_state_dict(adam.saved(ours))
    assert_same_bits(after_steps(ours), after_steps(theirs, 6))


def test_torchs_own_step_replays_from_a_cuda_graph():
    ours, theirs = (
        kind(_on("cuda", adam.simple()), amsgrad=True, capturable=True) for kind in (opbuild.AdamW, torch.optim.AdamW)
    )
    ours.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for _ in range(3):
        graph.replay()
    assert_same_bits(adam.everything(ours), after_steps(theirs, 4))


@pytest.mark.parametrize("kind", [opbuild.FusedAdam, opbuild.AdamW])
def test_a_small_transformers_loss_follows_torchs_adamw(kind):
    def losses(make):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        model = torch.nn.Sequential(torch.nn.Embedding(50, 64), layer, torch.nn.Linear(64, 50)).to("cuda")
        optimizer, tokens = make(model.parameters(), lr=1e-3, weight_decay=0.01), torch.randint(50, (8, 32)).to("cuda")
        found = []
        for _ in range(40):
            loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % 50)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    ours = losses(kind)
    torch.testing.assert_close(ours, losses(torch.optim.AdamW), rtol=2e-3, atol=0)
    assert ours[-1] < ours[0] / 2


def test_dtensors_step_and_clip_as_plain_tensors_do():
    code = """
        import torch, torch.distributed as dist, opbuild
        from torch.distributed.tensor import DTensor, Shard, init_device_mesh
        from tests import adam
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        mesh = init_device_mesh("cuda", (1,))
        results = []
        for wrap in (lambda t: t, lambda t: DTensor.from_local(t, mesh, [Shard(0)])):
            pairs = [(p.detach().to("cuda"), p.grad.to("cuda")) for p in adam.simple(sizes=(5, 9001), dtype=adam.BF16)]
            params = [adam.parameter(wrap(p), wrap(grad)) for p, grad in pairs]
            optimizer = opbuild.FusedAdam(params, lr=0.1, max_grad_norm=1.0, master_weights=True)
            for _ in range(3):
                optimizer.step()
            results.append([optimizer.grad_norm, *(p for p, _ in pairs)])
        adam.assert_same_bits(*results)
        assert not torch.equal(pairs[0][0].cpu(), adam.simple(dtype=adam.BF16)[0])
        dist.destroy_process_group()
    """
    support.python(code, NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")


def test_compute_sanitizer_finds_no_bad_access():
    sanitizer = shutil.which("compute-sanitizer") or support.lacking("compute-sanitizer is not on PATH")
    code = """if True:
        import functools, opbuild
        from tests import adam
        for seed in range(12):
            adam.buffers_after_steps(functools.partial(opbuild.FusedAdam, max_grad_norm=1.0), seed, device="cuda")
            adam.coded_buffers_after_steps(seed, device="cuda")
        print("stepped")
    """
    only_ours = (
        "--kernel-name",
        "kns=step_",
        "--kernel-name",
        "kns=sum_squares",
        "--kernel-name",
        "kns=finish_norm",
        "--kernel-name",
        "kns=advance_counts",
        "--report-api-errors",
        "no",
    )
    # Without torch's allocator, each tensor is an allocation of exactly its size.
    command = (sanitizer, "--error-exitcode", 9, *only_ours, sys.executable, "-c", code)
    done = support.run(*command, ok=None, timeout=150, PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer cannot attach to this GPU")
    assert (done.returncode, "stepped" in done.stdout) == (0, True), done.stdout[-3000:] + done.stderr[-3000:]


def test_a_thread_that_has_not_used_cuda_can_step():
    optimizer = opbuild.FusedAdam(_on("cuda", adam.simple()))
    optimizer.step()
    ThreadPoolExecutor(1).submit(optimizer.step).result()
    assert_same_bits(adam.everything(optimizer), after_steps(opbuild.FusedAdam(adam.simple()), 2))


def test_thousands_of_tensors_and_a_group_that_mixes_devices():
    sizes = [size % 300 for size in range(3000)]
    mixed = [p if i % 7 == 0 else _on("cuda", [p])[0] for i, p in enumerate(adam.simple(sizes=sizes))]
    assert_same_bits(*(after_steps(opbuild.FusedAdam(params)) for params in (mixed, adam.simple(sizes=sizes))))


def test_clipping_matches_torch_in_float64():
    ours = _on("cuda", adam.simple(sizes=(7, 5_000_003)))
    theirs = [parameter(p.detach().double(), p.grad.double()) for p in ours]
    optimizer = opbuild.FusedAdam(ours, eps=1e-3, max_grad_norm=1.0)
    optimizer.step()
    norm = torch.nn.utils.clip_grad_norm_(theirs, 1.0)
    torch.testing.assert_close(optimizer.grad_norm, norm.float(), rtol=1e-5, atol=0)
    torch.optim.Adam(theirs, eps=1e-3).step()
    torch.testing.assert_close(ours, [p.float() for p in theirs])


@pytest.mark.parametrize("amp_scaling", [False, True])
def test_a_grad_scaler_unscales_and_skips_an_overflow(amp_scaling):
    [param], plain = _on("cuda", adam.simple(sizes=(9001,))), opbuild.AdamW(adam.simple(sizes=(9001,)))
    optimizer, grad = opbuild.AdamW([param], max_grad_norm=1e9, amp_scaling=amp_scaling), param.grad.clone()
    scaler = torch.amp.GradScaler("cuda", init_scale=1024.0)
    for factor in (1.0, torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale((param * grad).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.grad_norm.device == param.device
    assert scaler.get_scale() == 512
    assert_same_bits(adam.everything(optimizer), after_steps(plain, 2))


def test_a_capture_is_refused_and_changes_nothing():
    optimizer = opbuild.AdamW(_on("cuda", adam.simple()))
    before = after_steps(optimizer, 1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="cannot be captured"):
        optimizer.step()
    assert_same_bits(adam.everything(optimizer), before)


def test_a_step_queues_on_the_current_stream_and_does_not_wait():
    p = parameter(torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda"))
    optimizer = opbuild.FusedAdam([p], lr=1.0, bias_correction=False, betas=(0.0, 0.0), max_grad_norm=1e9)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        p.grad.fill_(0)
        optimizer.step()  # the allocator's first use of a stream may wait
        torch.cuda._sleep(4_000_000_000)
        p.grad.fill_(1)
        optimizer.step()
        assert not stream.query()
    stream.synchronize()
    torch.testing.assert_close(p.detach(), torch.full_like(p, -1))


def test_each_device_steps_its_own_tensors_and_the_current_one_is_kept():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    params = [_on(f"cuda:{i}", [p])[0] for i, p in enumerate(adam.simple())]
    assert_same_bits(after_steps(opbuild.FusedAdam(params)), after_steps(opbuild.FusedAdam(adam.simple())))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("optim_bits", [32, 8])
def test_elements_beyond_2_to_the_31_update_in_the_body_and_in_the_tail(optim_bits):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB on the GPU")
    p = parameter(*(torch.zeros(2**31 + 3 * 4096 + 37, dtype=adam.BF16, device="cuda") for _ in range(2)))
    chosen = [2**30 + 5, 2**31 - 1, 2**31, 2**31 + 2 * 4096 + 300, len(p) - 1]  # only the last is in the tail
    for index in chosen:
        p.grad[index] = 1
    opbuild.FusedAdam([p], lr=0.5, optim_bits=optim_bits).step()
    assert [p[index].item() for index in chosen] == [-0.5] * len(chosen)
    assert sum(part.count_nonzero().item() for part in p.detach().split(2**26)) == len(chosen)


def test_deepspeeds_function_takes_cuda_tensors():
    lists = {d: [[adam.noise(k, n).abs().to(d) for n in (5, 9001)] for k in range(4)] for d in ("cuda", "cpu")}
    for tensors in lists.values():
        opbuild.FusedAdamBuilder().load().multi_tensor_adam(65536, None, tensors, 0.1, 0.9, 0.99, 1e-8, 3, 1, 1, 0.1)
    assert_same_bits([tensor.cpu() for tensor in lists["cuda"][1]], lists["cpu"][1])


def test_tensors_on_the_wrong_device_are_refused():
    with pytest.raises(RuntimeError, match="use FusedAdam"):
        opbuild.CPUAdam(_on("cuda", adam.simple())).step()
    optimizer = opbuild.FusedAdam(params := _on("cuda", adam.simple()))
    optimizer.step()
    optimizer.state[params[1]]["exp_avg"] = optimizer.state[params[1]]["exp_avg"].cpu()
    with pytest.raises(RuntimeError, match="exp_avg is on cpu"):
        optimizer.step()


def test_cuda_works_in_a_child_forked_after_a_load():
    support.python("""
        import os, opbuild, torch
        opbuild.load("fused_adam")
        if not os.fork():
            os._exit(int(torch.ones(3, device="cuda").sum().item() != 3))
        assert os.wait()[1] == 0
    """)


def test_the_doctor_runs_fused_adam():
    assert support.cli_json("doctor", "fused_adam")["ops"]["fused_adam"]["status"] == "OK"
