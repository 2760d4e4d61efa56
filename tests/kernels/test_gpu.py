"""pytest -m gpu"""

import pytest
import torch

import opbuild
from tests import adam, support
from tests.adam import after_steps, assert_same_bits, parameter

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _gpu():
    if not torch.cuda.is_available():
        support.lacking("there is no GPU, or torch is a CPU build")


def _on(device, params):
    return [parameter(p.detach().to(device), p.grad.to(device)) for p in params]


def test_the_gpu_gives_the_cpus_bits():
    for seed in range(200):
        cases = [adam.problem(seed, device, extras=True) for device in ("cuda", "cpu")]
        assert_same_bits(
            *(after_steps(opbuild.FusedAdam(c.params, adam_w_mode=bool(seed % 2), **c.options)) for c in cases)
        )


def test_thousands_of_tensors_and_a_group_that_mixes_devices():
    sizes = [size % 300 for size in range(3000)]
    mixed = [p if i % 7 == 0 else _on("cuda", [p])[0] for i, p in enumerate(adam.simple(sizes=sizes))]
    assert_same_bits(*(after_steps(opbuild.FusedAdam(params)) for params in (mixed, adam.simple(sizes=sizes))))


def test_clipping_matches_torch():
    ours, theirs = (_on("cuda", adam.simple(sizes=(7, 5_000_003))) for _ in range(2))
    optimizer = opbuild.FusedAdam(ours, eps=1e-3, max_grad_norm=1.0)
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, torch.nn.utils.clip_grad_norm_(theirs, 1.0), rtol=1e-4, atol=0)
    torch.optim.Adam(theirs, eps=1e-3).step()
    torch.testing.assert_close(ours, theirs)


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


def test_the_last_of_more_than_2_to_the_31_elements_updates():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB on the GPU")
    p = parameter(*(torch.zeros(2**31 + 37, dtype=adam.BF16, device="cuda") for _ in range(2)))
    p.grad[-1] = 1
    opbuild.FusedAdam([p], lr=0.5).step()
    assert p[-2:].tolist() == [0, -0.5]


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
    assert support.cli_json("doctor")["ops"]["fused_adam"]["status"] == "OK"
