"""The tables of gpu.py that step the shapes of real models, beside the 8-bit peers and from CUDA graphs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence

import common
import torch
from step_work import GPT2

import opbuild

Shapes = Sequence[tuple[int, ...]]
Step = Callable[[], object]

_LLAMA_LAYER = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), (8192, 2048), (8192, 2048), (2048, 8192)]
LLAMA = [(128256, 2048), *[*_LLAMA_LAYER, (2048,), (2048,)] * 16, (2048,)]
_LINEARS_OF_8B = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
LORA = [shape for outputs, inputs in _LINEARS_OF_8B for shape in ((16, inputs), (outputs, 16))] * 32


def _resnet50() -> Shapes:
    def with_norm(outputs: int, inputs: int, side: int = 1) -> Shapes:
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]

    shapes, inputs = [*with_norm(64, 3, 7)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += [*with_norm(width, inputs), *with_norm(width, width, 3), *with_norm(4 * width, width)]
            shapes += with_norm(4 * width, inputs) if block == 0 else []
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


MODELS = {
    "GPT-2, fp32": (GPT2, torch.float32),
    "Llama 1.2B, bf16": (LLAMA, torch.bfloat16),
    "448 LoRA tensors, bf16": (LORA, torch.bfloat16),
    "ResNet-50, fp32": (_resnet50(), torch.float32),
}


def _from_a_graph(optimizer: torch.optim.Optimizer) -> Step:
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    graph.optimizer = optimizer  # a graph does not keep the state alive
    return graph.replay


def _one_for_each(kind: Callable[..., torch.optim.Optimizer], params: list[torch.Tensor]) -> Step:
    optimizers = [kind([param]) for param in params]
    return lambda: [optimizer.step() for optimizer in optimizers]


def _clipped(params: list[torch.Tensor]) -> Step:
    optimizer = torch.optim.AdamW(params, fused=True)
    return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def _peer(library: str, params: list[torch.Tensor]) -> Step:
    return importlib.import_module(f"{library}.optim").AdamW8bit(params).step


_FUSED = functools.partial(torch.optim.AdamW, fused=True)
CONTESTANTS: dict[str, Callable[[list[torch.Tensor]], Step]] = {
    "opbuild.AdamW": lambda params: opbuild.AdamW(params).step,
    "torch fused": lambda params: _FUSED(params).step,
    "opbuild, max_grad_norm": lambda params: opbuild.AdamW(params, max_grad_norm=1.0).step,
    "torch fused, clip_grad_norm_": _clipped,
    "opbuild, capturable": lambda params: opbuild.AdamW(params, capturable=True).step,
    "opbuild, from a graph": lambda params: _from_a_graph(opbuild.AdamW(params, capturable=True)),
    "torch fused, from a graph": lambda params: _from_a_graph(_FUSED(params, capturable=True)),
    "opbuild, one for each parameter": functools.partial(_one_for_each, opbuild.AdamW),
    "torch fused, one for each parameter": functools.partial(_one_for_each, _FUSED),
    "opbuild, optim_bits=8": lambda params: opbuild.AdamW(params, optim_bits=8).step,
    **{
        f"{library}, AdamW8bit": functools.partial(_peer, library)
        for library in ("bitsandbytes", "torchao")
        if importlib.util.find_spec(library)
    },
}


def main() -> None:
    """Time the contestants one after another, as the states of all would not fit on the GPU together."""
    rows = {name: [name] for name in CONTESTANTS}
    for shapes, dtype in MODELS.values():
        params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype, device="cuda")) for shape in shapes]
        for param in params:
            param.grad = torch.randn_like(param)
        for name, make in CONTESTANTS.items():
            samples = common.interleave({name: make(params)}, 7, 5, torch.cuda.synchronize)
            rows[name].append(common.cell(common.summary(samples[name])))
    common.print_table(["Step, in ms", *MODELS], list(rows.values()))
