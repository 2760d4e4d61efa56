"""The libraries as prebuild makes them, on other compilers, other CPUs and sanitizers, against the same bytes."""

import itertools
import struct
import subprocess

import pytest
import torch

import opbuild
from opbuild.optim.kernels import abi, codes
from tests import adam, support
from tests.support import need

SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def _bytes(tensor):
    return bytes(tensor.view(torch.uint8).tolist()) if len(tensor) else b""


@pytest.fixture(scope="module", params=["cpu_adam", pytest.param("cpu_adam_8bit", marks=pytest.mark.slow)])
def op(request):
    return request.param


def _any_codes(seed, size):
    words = torch.randint(-(2**15), 2**15, (size,), dtype=torch.int16, generator=torch.Generator().manual_seed(seed))
    return _bytes(words) + _bytes(100 + adam.noise(seed, 2 * codes.blocks_for(size)).abs())


@pytest.fixture(scope="module")
def rows(op):
    """Every format at sizes around each vector width, with values from subnormal to large."""
    records = []
    for param, grad, wide, copy, options in itertools.product(
        range(3), range(3), (True, False), (1, 2, 3), (0, abi.STOCHASTIC, abi.MASTER)
    ):
        if (copy != abi.ABSENT and param) or (options == abi.MASTER and copy == abi.ABSENT):
            continue
        moments = abi.FLOAT32 if wide else param if copy == abi.ABSENT else copy
        for size in (0, 1, 19, 131) if len(records) else (600_037,):
            seed = len(records)
            spread = 10.0 ** (adam.noise(seed, size) * (3 if seed % 2 else 12)).clamp(-42, 1)
            p, g, m, v = (adam.noise(seed + k, size) * spread for k in (1, 2, 3, 4))
            v = v.abs() + 0.01 * (moments == abi.FLOAT16)  # or the step overflows, and NaN payloads may differ
            arrays = [(p, param), (g, grad), (m, moments), (v, moments), *([(p, copy)] if copy != abi.ABSENT else [])]
            data, form = (
                [_bytes(t.to(adam.DTYPES[dtype])) for t, dtype in arrays],
                abi.make_format(param, grad, moments, copy),
            )
            if op == "cpu_adam_8bit" and wide:
                data[2:4], form = [_any_codes(seed, size)], abi.make_format(param, grad, abi.CODES, copy)
            row = abi.Row(numel=size, step=seed + 1, format=form | options, group=seed // 4 % 2, device=abi.CPU)
            records.append(bytes(row) + b"".join(data))
    groups = [abi.Group(0.01, 0.9, 0.99, 1e-3, 0.1, 5, adamw, True) for adamw in (True, False)]
    return b"".join(map(bytes, groups)) + struct.pack("q", len(records)) + b"".join(records)


def _replayer(folder, compiler):
    source = support.NATIVE / "replay.cpp"
    support.run(*compiler.split(), "-O1", f"-I{support.ROOT}/csrc", source, "-o", folder / "replay", "-ldl", "-pthread")
    return folder / "replay"


def _replay(rows, *command):
    done = subprocess.run(list(map(str, command)), input=rows, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def _build(op, folder, compiler, targets):
    report = support.cli_json("prebuild", op, "--cpu-target", targets, "--output", folder, CXX=compiler)
    return [built["path"] for built in report["ops"]]


@pytest.fixture(scope="module")
def expected(op, rows, tmp_path_factory):
    library = opbuild.load(op).info.path
    output = _replay(rows, _replayer(tmp_path_factory.mktemp("replay"), need("g++")), library, 1)
    assert len(output) > 2 * len(rows)
    return output


@pytest.mark.slow
def test_clang_gives_gccs_bits_on_every_target(op, rows, expected, tmp_path):
    replay = _replayer(tmp_path, need("g++"))
    for library in _build(op, tmp_path, need("clang++"), ",".join(support.RUNNABLE)):
        assert _replay(rows, replay, library, 3) == expected


@pytest.mark.slow
def test_a_wrapper_that_forces_fused_multiply_add_changes_no_bit(op, rows, expected, tmp_path):
    [library] = _build(op, tmp_path, support.wrapper(tmp_path, after="-O3 -ffp-contract=fast"), support.BEST)
    assert _replay(rows, _replayer(tmp_path, need("g++")), library, 2) == expected


@pytest.mark.slow
def test_every_target_is_clean_under_asan_and_ubsan(op, rows, expected, tmp_path):
    support.sanitizer_preload()
    compiler = f"{need('g++')} {SANITIZE}"
    replay = _replayer(tmp_path, compiler)
    for library in _build(op, tmp_path, compiler, ",".join(support.RUNNABLE)):
        assert _replay(rows, replay, library, 3) == expected


@support.on_x86
@pytest.mark.slow
def test_neon_and_sve_at_several_lengths_give_x86s_bits(op, rows, expected, tmp_path):
    compiler, qemu = need("aarch64-linux-gnu-g++"), need("qemu-aarch64")
    neon, sve = _build(op, tmp_path, compiler, "neon,sve")
    replay = _replayer(tmp_path, compiler)
    runs = [("cortex-a53", neon), *((f"max,sve-default-vector-length={size}", sve) for size in (16, 32, 64))]
    for cpu, library in runs:
        assert _replay(rows, qemu, "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, replay, library, 2) == expected, cpu


@support.on_x86
@pytest.mark.parametrize(
    "flags",
    [
        "-march=x86-64-v3 -D__AVX512__",
        "-march=x86-64-v4 -D__AVX256__",
        "-mavx -D__SCALAR__",
        "",
        "-D__SCALAR__ -ffast-math",
    ],
)
def test_the_source_refuses_flags_that_disagree_with_the_macro(flags):
    done = support.run(need("g++"), *flags.split(), "-E", support.ROOT / "csrc/simd/target.h", ok=False)
    assert '#error "opbuild:' in done.stderr
