"""The real DeepSpeed, always in a child process, since the hook cannot be taken off."""

import importlib.metadata
import importlib.util
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tests import support
from tests.support import python

pytestmark = pytest.mark.deepspeed
HERE = Path(__file__).parent
RUN = (sys.executable, "-m", "opbuild", "run", "--")


def release():
    try:
        return tuple(map(int, importlib.metadata.version("deepspeed").split(".")[:3]))
    except importlib.metadata.PackageNotFoundError:
        return ()


def fails_in_0_17(reason):
    return pytest.mark.xfail(
        release()[:2] == (0, 17), reason=f"DeepSpeed 0.17: {reason}", raises=AssertionError, strict=True
    )


@pytest.fixture(autouse=True)
def _deepspeed(monkeypatch, tmp_path):
    support.need_module("deepspeed")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "stock"))
    yield
    assert not (tmp_path / "stock").exists(), "DeepSpeed's own builder ran"


@pytest.mark.slow
def test_deepspeeds_optimizers_run_on_our_kernel_and_trade_checkpoints_with_ours():
    python("""
        import copy, inspect, warnings, deepspeed, torch, opbuild, opbuild.deepspeed as hooked
        from tests import adam
        assert hooked.DeepSpeedCPUAdam is deepspeed.ops.adam.DeepSpeedCPUAdam
        warnings.simplefilter("error")
        for theirs, ours in ((hooked.DeepSpeedCPUAdam, opbuild.CPUAdam), (hooked.FusedAdam, opbuild.FusedAdam)):
            listed = lambda f: inspect.signature(f).parameters.values()
            names = lambda f: [p.name for p in listed(f) if p.kind == p.POSITIONAL_OR_KEYWORD]
            defaults = lambda f: [p.default for p in listed(f) if p.kind == p.POSITIONAL_OR_KEYWORD][1:]
            assert (names(theirs), defaults(theirs)) == (names(ours), defaults(ours))
            unbroken = ours(adam.simple(), weight_decay=0.1)
            params, state = adam.simple(), None
            for kind in (theirs, ours, theirs, ours):
                optimizer = kind(params, weight_decay=0.1)
                if state:
                    optimizer.load_state_dict(copy.deepcopy(state))
                adam.after_steps(optimizer)
                state = optimizer.state_dict()
            adam.assert_same_bits(adam.everything(optimizer), adam.after_steps(unbroken, 12))
        public = {name for name in vars(hooked.DeepSpeedCPUAdam) if name[0] != "_"}
        assert public - set(dir(opbuild.CPUAdam)) == {"optimizer_id"}

        # torch's schedulers stop neither of DeepSpeed's classes, and a rate of NaN stops both.
        import pytest
        from tests import schedules
        warnings.simplefilter("default")
        for kind in (hooked.DeepSpeedCPUAdam, hooked.FusedAdam):
            schedules.check_all(kind)
            with pytest.raises(ValueError, match="lr must be"):
                (optimizer := kind(params := adam.simple())).param_groups[0]["lr"] = float("nan")
                optimizer.step()
            adam.assert_same_bits(params, adam.simple())
    """)


@pytest.mark.slow
def test_deepspeeds_fused_adam_counts_truly_and_its_cpu_adam_does_not_wait_for_py_cpuinfo():
    python("""
        import copy, cpuinfo
        vendor, cpuinfo.get_cpu_info = cpuinfo.get_cpu_info().get("vendor_id_raw", "unknown"), None
        import torch, opbuild, opbuild.deepspeed as hooked
        from tests import adam
        assert hooked.DeepSpeedCPUAdam(adam.simple()).cpu_vendor == vendor.lower()
        assert cpuinfo.get_cpu_info is None

        def mixed():
            return [*adam.simple(), *adam.simple(dtype=adam.BF16)]

        theirs, ours, calls = hooked.FusedAdam(mixed()), opbuild.FusedAdam(mixed(), stochastic_rounding=False), []
        theirs.register_step_post_hook(lambda *_: calls.append(1))
        for optimizer in (theirs, ours):
            adam.after_steps(optimizer, 2)
            optimizer.param_groups[0]["params"][1].grad = None
            adam.after_steps(optimizer, 1)
        adam.assert_same_bits(adam.everything(theirs), adam.everything(ours))
        ours.load_state_dict(adam.saved(theirs))
        assert [state["step"] for state in theirs.state.values()] == [3, 2, 3, 3] and len(calls) == 3
        adam.assert_same_bits(adam.after_steps(theirs), adam.after_steps(ours))

        # A checkpoint of the stock step, which counts in the last state alone.
        adam.after_steps(optimizer := hooked.FusedAdam(adam.simple()))
        stock = copy.deepcopy(optimizer.state_dict())
        stock["state"][0]["step"] = stock["param_groups"][0]["step"] = 0
        resumed = hooked.FusedAdam([adam.parameter(p.detach().clone(), p.grad) for p in optimizer.state])
        resumed.load_state_dict(stock)
        adam.assert_same_bits(adam.after_steps(resumed), adam.after_steps(optimizer))

        # Older releases count in each group alone.
        (optimizer := hooked.FusedAdam([{"params": [param]} for param in adam.simple()])).step()
        for group, state, count in zip(optimizer.param_groups, optimizer.state.values(), (100, 7)):
            group["step"] = count
            del state["step"]
        optimizer.step()
        assert [state["step"] for state in optimizer.state.values()] == [101, 8]
    """)


AS_ROCM = "from opbuild.toolchain import torch_build as t; rocm = t.probe()._replace(rocm=True); t.probe = lambda: rocm"


@pytest.mark.parametrize(
    ("change", "line", "is_served"),
    [
        ("deepspeed.__version__ = '0.21.0'", "0.21.0 is outside the tested 0.16 to 0.20. Its native Adam has", True),
        ("accelerator._name = 'xpu'", "all ops but cpu_adam are left to DeepSpeed's own builder", True),
        (f"accelerator._name = 'cuda'; {AS_ROCM}", "opbuild does not build for ROCm", True),
        ("del builder.CUDAOpBuilder.compute_capability_args", "it lacks its usual builder classes", False),
    ],
)
@pytest.mark.slow
def test_what_is_not_tested_is_served_or_left_to_deepspeed_with_one_line(change, line, is_served, tmp_path):
    code = f"""
        import deepspeed, opbuild, os, pytest
        from deepspeed.ops.op_builder import builder, CPUAdamBuilder
        accelerator, before = deepspeed.get_accelerator(), dict(vars(builder.OpBuilder))
        {change}
        import opbuild.deepspeed
        if {is_served}:
            assert CPUAdamBuilder().load().info.target
            os.environ.update(OPBUILD_NO_COMPILE="1", OPBUILD_CACHE_DIR={str(tmp_path)!r})
            with pytest.raises(opbuild.OpBuildError, match="OPBUILD_NO_COMPILE is set"):
                accelerator.create_op_builder("ShareMemCommBuilder").jit_load()
        else:
            assert dict(vars(builder.OpBuilder)) == before
    """
    assert python(code).stderr.count(line) == 1


def test_the_interface_of_this_release_checks_out_and_a_changed_one_does_not(tmp_path):
    installed = importlib.util.find_spec("deepspeed").submodule_search_locations[0]
    for name in ("ops/adam", "ops/csrc/adam", "ops/csrc/includes"):
        shutil.copytree(f"{installed}/{name}", tmp_path / name)
    why_unlike = runpy.run_path(support.ROOT / "opbuild/deepspeed/interface.py")["why_unlike"]  # without the hook
    assert why_unlike(tmp_path) == ""
    caller = tmp_path / "ops/adam/cpu_adam.py"
    text = caller.read_text()
    caller.write_text(text.replace(".create_adam(", ".create_adam(0, "))
    assert why_unlike(tmp_path) == "its create_adam takes 9 arguments, not 8"
    caller.write_text(text.replace(".destroy_adam(", ".free_adam("))
    assert why_unlike(tmp_path) == "it has a new function, free_adam"


@pytest.mark.slow
def test_run_reaches_a_spawned_worker(tmp_path):
    (tmp_path / "job.py").write_text(
        "import multiprocessing\n"
        "def work():\n"
        "    from deepspeed.ops.op_builder import CPUAdamBuilder\n"
        "    print('target', CPUAdamBuilder().load().info.target)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.get_context('spawn').Process(target=work).start()\n"
    )
    assert f"target {support.BEST}" in support.run(*RUN, sys.executable, tmp_path / "job.py").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage", [2, pytest.param(3, marks=fails_in_0_17("it can read parameters before they are gathered"))]
)
@pytest.mark.long
def test_zero_follows_torch_and_resumes_exactly_with_no_edit(tmp_path, shared, stage):
    assert support.torchrun(HERE / "zero.py", tmp_path, stage, before=RUN).stdout.count("finished") == 2
    assert "deepspeed_shm_comm" in {library.stem for library in support.libraries(shared / "cache")}


@pytest.mark.slow
@pytest.mark.long
def test_a_hugging_face_trainer_follows_torch_under_zero_offload(tmp_path):
    support.need_module("transformers")
    assert support.torchrun(HERE / "trainer.py", tmp_path).stdout.count("finished") == 2


@pytest.mark.slow
@pytest.mark.skipif("x86-64-v3" not in support.RUNNABLE, reason="needs AVX2")
@fails_in_0_17("its vector code masks with -1.0 where it means the sign bit")
@pytest.mark.long
def test_cpu_lion_builds_and_steps_under_a_compiler_that_forces_v3(cache, tmp_path):
    compiler = support.wrapper(tmp_path, after="-march=x86-64-v3 -O0 -g0")
    [op] = support.cli_json("prebuild", "cpu_lion", CXX=compiler)["ops"]
    assert (op["target"], op["cxx_flags"][-1], support.registers(op["path"])) == ("x86-64-v3", "-D__AVX256__", "ymm")
    code = """
        import deepspeed, opbuild.deepspeed, torch
        from deepspeed.ops.lion import DeepSpeedCPULion, cpu_lion
        # Older releases offer this builder on their CUDA accelerator only.
        cpu_lion.CPULionBuilder = opbuild.deepspeed.builders.by_name()["cpu_lion"]
        p = torch.nn.Parameter(torch.zeros(1003)); p.grad = torch.arange(1003) - 500.5
        DeepSpeedCPULion([p], lr=0.25).step()
        assert torch.equal(p.detach(), -0.25 * p.grad.sign())
    """
    assert "building" not in python(code, CXX=compiler).stderr


@pytest.mark.slow
@pytest.mark.long
def test_zenflow_gets_the_stock_kernel_through_our_store_and_updates_then_have_its_bits(cache):
    if release() < (0, 19, 3):
        pytest.skip("this DeepSpeed has no native ZenFlow functions")
    code = """
        import opbuild.deepspeed, threading, torch
        from deepspeed.ops.op_builder import CPUAdamBuilder
        from tests import adam
        module, numbers = CPUAdamBuilder().load(), (0.1, 0.9, 0.99, 1e-8, 0.1)
        module.create_adam(3, *numbers, False, False)
        before, after, (param, grad, *moments) = ([adam.noise(k, 1003).abs() for k in range(4)] for _ in range(3))
        module.adam_update(3, 5, *numbers, True, *before)

        handle = module.zenflow_adam_create(3, [0])
        both_buffers = (tensor for tensor in (grad, *moments) for _ in range(2))
        module.zenflow_adam_register_group(handle, param, *both_buffers, param.clone())
        control = torch.zeros(module.zenflow_adam_ctrl_size(), dtype=torch.uint8)
        module.zenflow_adam_ctrl_init(control.data_ptr(), 1)
        (worker := threading.Thread(target=module.zenflow_adam_run_worker, args=(handle, control.data_ptr()))).start()
        module.zenflow_adam_submit(control.data_ptr(), 0, 5, *([number] for number in numbers), [1])
        is_done = module.zenflow_adam_wait(control.data_ptr(), 60.0)
        module.zenflow_adam_ctrl_exit(control.data_ptr())
        worker.join()
        module.zenflow_adam_destroy(handle)

        module.adam_update(3, 5, *numbers, True, *after)
        assert is_done
        adam.assert_same_bits(after, [param, grad, *moments])
        torch.testing.assert_close(before, after)
        print(module._stock.__file__)
    """
    assert python(code).stdout.split()[-1].startswith(str(cache))


@pytest.mark.slow
def test_the_folders_in_cflags_and_ldflags_reach_deepspeeds_ops():
    site = {"CFLAGS": "-O1 -I/conda/include", "LDFLAGS": "-Wl,--gc-sections -L /conda/lib"}
    [op] = support.cli_json("prebuild", "cpu_lion", "--dry-run", **site)["ops"]
    assert ("/conda/include" in op["cxx_flags"], "-L/conda/lib" in op["link_flags"]) == (True, True)
    assert not {"-O1", "-Wl,--gc-sections"} & {*op["cxx_flags"], *op["link_flags"]}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ds_report", "-m deepspeed.env_report"])
def test_ds_report_shows_what_the_doctor_finds(cache, way):
    words = way.split() if way.startswith("-m") else ["-c", "from deepspeed.env_report import cli_main; cli_main()"]
    said = support.cli("run", "--", sys.executable, *words, CXX="false", DS_ACCELERATOR="cpu").stdout
    assert ("cpu_adam: FAILED" in said, "OKAY" in said, "lacks no tool" in said) == (True, False, False)
    assert re.search(r"async_io +needs .*compiler.*false", said)
    assert "torch install path" in said
