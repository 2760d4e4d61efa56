"""Answers a setup.py's questions about the GPUs that --cuda-arch names, which this machine need not have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from opbuild.base.targets import gpu
from opbuild.base.targets.gpu import CudaArch, Version

# A capability does not decide these figures. They are modest, so that code tuned to them runs on most GPUs.
_MADE_UP: dict[str, object] = {
    "total_memory": 16 << 30,
    "multi_processor_count": 40,
    "max_threads_per_multi_processor": 1024,
    "shared_memory_per_block_optin": 64 << 10,
    "shared_memory_per_multiprocessor": 64 << 10,
    "L2_cache_size": 4 << 20,
    "clock_rate": 1_500_000,  # in kHz, as is the memory's
    "memory_clock_rate": 5_000_000,
    "memory_bus_width": 256,
    "uuid": "00000000-0000-0000-0000-000000000000",
    **dict.fromkeys(("is_integrated", "is_multi_gpu_board", "pci_bus_id", "pci_device_id", "pci_domain_id"), 0),
    "xcc_count": 1,
}


class _Properties:
    """Stands in for the result of `torch.cuda.get_device_properties`, and reports each made-up value that is read."""

    # Every GPU since capability 5.0 has these figures.
    warp_size, max_threads_per_block, regs_per_multiprocessor, shared_memory_per_block = 32, 1024, 65536, 48 << 10

    def __init__(self, name: str, capability: Version, say: Callable[[str], None]) -> None:
        self.major, self.minor = capability
        self._made_up, self._say = {**_MADE_UP, "name": name, "gcnArchName": name}, say

    def __repr__(self) -> str:
        return f"_CudaDeviceProperties(major={self.major}, minor={self.minor})"

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_made_up", ()):
            raise AttributeError(f"a GPU that --cuda-arch names has no attribute {name!r}")
        value = self._made_up[name]
        self._say(f"its script reads a GPU's {name} under --cuda-arch, and may compile in the made-up value {value!r}")
        return value


def answers(archs: Sequence[CudaArch], say: Callable[[str], None]) -> dict[str, object]:
    """Return replacements for functions of torch.cuda. GPU 0 is the oldest, as its code may run on the newer GPUs."""
    import torch

    devices = [_Properties(name, capability, say) for name, capability in gpu.named(archs).devices]

    def properties(device: Any = None) -> _Properties:
        index = device if isinstance(device, int) else torch.device(device or "cuda").index
        return devices[index or 0]

    def do_nothing(device: Any = None) -> None:
        """Stand in for a call that would start the driver."""

    return {
        "is_available": lambda: True,
        "device_count": lambda: len(devices),
        "current_device": lambda: 0,
        "get_device_properties": properties,  # torch's functions for a GPU's name and its capability call this one
        "mem_get_info": lambda device=None: (properties(device).total_memory,) * 2,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or properties().major >= 8,
        **dict.fromkeys(("init", "set_device", "synchronize"), do_nothing),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), lambda device: 0),  # for torch.cuda.device
    }
