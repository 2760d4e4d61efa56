"""The table of gpu.py that times whole iterations of a 1.2B model. Run alone, it times one contestant."""

from __future__ import annotations

import importlib
import importlib.util
import resource
import sys
from collections.abc import Callable
from typing import Any

import common
import torch

import opbuild

DEVICE, TOKENS = "cuda", (2, 1024)
LLAMA = {
    **{"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True, "use_cache": False},
}
_ON_THE_HOST = {"offload_optimizer": {"device": "cpu", "pin_memory": True}, "overlap_comm": True}
BASELINE = "ZeRO-2 offload"
# The library, and the optimizer's options or ZeRO's. "hook" is DeepSpeed under opbuild's hook.
CONTESTANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "opbuild, resident": ("opbuild", {}),
    "offload=True": ("opbuild", {"offload": True}),
    "offload=True, 8 bits": ("opbuild", {"offload": True, "optim_bits": 8}),
    "offload=True, master weights": ("opbuild", {"offload": True, "master_weights": True}),
    BASELINE: ("deepspeed", {"stage": 2, **_ON_THE_HOST}),
    "Reflow": ("deepspeed", {"stage": 3, "reflow": {}, **_ON_THE_HOST}),
    "torchao's CPUOffloadOptimizer, no clipping": ("torchao", {}),
    "ZeRO 2": ("deepspeed", {"stage": 2}),
    "ZeRO 2 under the hook": ("hook", {"stage": 2}),
}


def _iteration(library: str, options: dict[str, Any]) -> Callable[[], object]:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with torch.device(DEVICE):
        model, tokens = LlamaForCausalLM(LlamaConfig(**LLAMA)).bfloat16(), torch.randint(1000, TOKENS)
    if library in ("deepspeed", "hook"):
        if library == "hook":
            importlib.import_module("opbuild.deepspeed")
        config = {
            "train_micro_batch_size_per_gpu": TOKENS[0],
            "bf16": {"enabled": True},
            "gradient_clipping": 1.0,
            "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
            "zero_optimization": options,
        }
        initialize = importlib.import_module("deepspeed").initialize
        engine, *_ = initialize(model=model, model_parameters=model.parameters(), config=config)
        return lambda: (engine.backward(engine(tokens, labels=tokens).loss), engine.step())
    if library == "torchao":
        kind = importlib.import_module("torchao.optim").CPUOffloadOptimizer
        optimizer = kind(model.parameters(), torch.optim.AdamW, offload_gradients=True, fused=True, lr=1e-4)
    else:
        optimizer = opbuild.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0, **options)
    return lambda: (model(tokens, labels=tokens).loss.backward(), optimizer.step(), optimizer.zero_grad())


def _child(name: str) -> None:
    (iteration := _iteration(*CONTESTANTS[name]))()
    torch.cuda.reset_peak_memory_stats()
    time = common.summary(common.interleave({name: iteration}, 5, 1, torch.cuda.synchronize)[name])
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    common.report({"time": time, "peaks": [torch.cuda.max_memory_allocated(), on_host]})


def main() -> None:
    """Give each contestant a process of its own. One whose library is not installed is left out."""
    results = {}
    for name, (library, _) in CONTESTANTS.items():
        if importlib.util.find_spec("deepspeed" if library == "hook" else library):
            [results[name]] = common.results_of([*common.torchrun(1), __file__, name])
    rows = []
    for name, result in results.items():
        gain = f"{results[BASELINE]['time']['median'] / result['time']['median']:.1f}x" if BASELINE in results else "-"
        rows.append([name, common.cell(result["time"]), gain, *(f"{peak / 1e9:.1f}" for peak in result["peaks"])])
    common.print_table(["Llama 1.2B", "Iteration, ms", f"Against {BASELINE}", "GPU peak, GB", "Host peak, GB"], rows)


if __name__ == "__main__":
    _child(sys.argv[1])
