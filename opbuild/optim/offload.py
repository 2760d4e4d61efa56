"""Keeps the state of CUDA parameters in page-locked host memory, which the kernel reads and writes across the bus."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opbuild.base.system import cgroups
from opbuild.errors import OpBuildError, logger
from opbuild.optim import sharding
from opbuild.optim.kernels import abi, driver, tensors

KEYS = ("exp_avg", "exp_avg_sq", "master_param", "moment_codes", "moment_scales")  # the entries that are offloaded
_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostRegister: every GPU may use the memory, and kernels may address it


def stand_in(param: Tensor, device: str) -> Tensor:
    """Return an unwritten tensor like the parameter on another device, so that a state made for it lies there too."""
    if sharding.is_sharded(param):
        return torch.empty_like(param, device=device)
    return torch.empty_strided(param.shape, tensors.dense_strides(param), dtype=param.dtype, device=device)


def _slot_size(tensor: Tensor) -> int:
    """Return the bytes to set aside. Large arrays start on a GPU's cache line, and small ones waste less."""
    alignment = 128 if tensor.nbytes >= 4096 else 16
    return -(-tensor.nbytes // alignment) * alignment


def _refusal(size: int, found: str) -> OpBuildError:
    return OpBuildError(
        "cannot keep the optimizer's state on the host, as offload=True asks",
        needed=f"{size / 2**30:.2f} GiB of host memory that CUDA can lock",
        found=found,
        fix="give the job more memory or a higher `ulimit -l`, shrink the state with optim_bits=8, or do not offload",
    )


class _Region(mmap.mmap):
    """One registration with CUDA, cut into slots. It lasts as long as any tensor in it.

    The mapping is shared, as torch's pinned memory is. A fork would copy all locked pages of a private mapping, or on
    an old Linux leave the GPU with pages that the parent no longer sees.
    """

    address: int
    free: dict[int, list[int]]  # the offsets of the unused slots, by their size
    _registered: tuple[int, int] | None = None  # by which process, and through which GPU

    @classmethod
    def with_slots(cls, sizes: Iterable[int], device: int) -> _Region:
        free, size = collections.defaultdict(list), 0
        for slot in sorted(sizes, reverse=True):  # the large slots first, which keeps them aligned
            free[slot].append(size)
            size += slot
        if size > (available := cgroups.free_memory()):  # locking would get the process killed, with no message
            raise _refusal(size, f"{available / 2**30:.2f} GiB are free")
        try:
            region = cls(-1, size, flags=mmap.MAP_SHARED)
            with contextlib.suppress(OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            region.free, region.address = free, ctypes.addressof(ctypes.c_char.from_buffer(region))
            region._register(device)
        except (OSError, driver.DriverError) as error:
            raise _refusal(size, str(error)) from None
        return region

    def _register(self, device: int) -> None:
        start, seen_by_gpu = ctypes.c_void_p(self.address), ctypes.c_void_p()
        with driver.primary_context(device):
            driver.call("cuMemHostRegister_v2", start, ctypes.c_size_t(len(self)), _PORTABLE_AND_MAPPED)
            self._registered = os.getpid(), device
            driver.call("cuMemHostGetDevicePointer_v2", ctypes.byref(seen_by_gpu), start, 0)
        if seen_by_gpu.value != self.address:
            raise _refusal(len(self), f"cuda:{device} cannot use the host's own addresses")

    def take(self, size: int) -> memoryview:
        """Return a free slot, which becomes free again when the result is dropped."""
        offset = self.free[size].pop()
        slot = memoryview(self)[offset : offset + size]
        weakref.finalize(slot, self.free[size].append, offset).atexit = False
        return slot

    def __del__(self) -> None:
        # Unmapping memory that is still registered makes later CUDA calls fail. A forked child must not call CUDA.
        if self._registered and not sys.is_finalizing() and self._registered[0] == os.getpid():
            with contextlib.suppress(driver.DriverError), driver.primary_context(self._registered[1]):
                driver.library().cuCtxSynchronize()  # a graph, or a copy that did not block, may still use the memory
                driver.call("cuMemHostUnregister", ctypes.c_void_p(self.address))


class HostMemory:
    """The registered memory of one optimizer. Its tensors own it, so replacing or dropping them gives it back."""

    def __init__(self) -> None:
        self._regions: weakref.WeakSet[_Region] = weakref.WeakSet()
        self._reserved: _Region | None = None  # the newest region, until a tensor has been made in it
        self.devices: set[int] = set()  # the GPUs that may write to the memory
        self._has_warned = False

    def warn_once_of_a_state_on_the_gpu(self) -> None:
        if not self._has_warned:
            logger.warning("opbuild: something has moved an offloaded state to the GPU, so this step moves it back")
        self._has_warned = True

    def ranges(self) -> tuple[abi.Offloaded, object]:
        """Return the regions' addresses for the native gatherer, and an object that must stay alive with them."""
        regions = list(self._regions)
        ends = [address for each in regions for address in (each.address, each.address + len(each))]
        listed = (ctypes.c_size_t * max(1, len(ends)))(*ends)
        return abi.Offloaded(ctypes.addressof(listed), len(regions)), (listed, regions)

    def _holds(self, shard: Tensor) -> bool:
        if not shard.is_cpu or not shard.numel():
            return shard.is_cpu
        first, end = shard.untyped_storage().data_ptr(), tensors.end_of_storage(shard)
        return any(each.address <= first and end <= each.address + len(each) for each in self._regions)

    def outside(self, state: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
        """Yield the key and the shard of each tensor of a state that has yet to move here."""
        for key in KEYS:
            shard = sharding.shard_of(state.get(key))
            if isinstance(shard, Tensor) and tensors.is_plain(shard) and not self._holds(shard):
                yield key, shard

    def has_whole(self, state: Mapping[str, Any]) -> bool:
        """Return whether the state has tensors, and all of them lie here."""
        return bool(self._regions) and any(key in state for key in KEYS) and not any(self.outside(state))

    def reserve(self, states: Iterable[Mapping[str, Any]], device: int) -> None:
        """Make room for these states with at most one registration, or raise OpBuildError."""
        wanted = collections.Counter(_slot_size(shard) for state in states for _, shard in self.outside(state))
        del wanted[0]
        if self._lacking(wanted):
            self._reserved = None  # it was made for other parameters or dtypes
            self._reserved = _Region.with_slots(self._lacking(wanted).elements(), device)
            self._regions.add(self._reserved)

    def _lacking(self, wanted: collections.Counter[int]) -> collections.Counter[int]:
        regions = list(self._regions)
        return wanted - collections.Counter({size: sum(len(each.free[size]) for each in regions) for size in wanted})

    def _empty_like(self, shard: Tensor) -> Tensor:
        if not (size := _slot_size(shard)):
            return torch.empty_like(shard, device="cpu")
        region = next(each for each in self._regions if each.free[size])
        flat = torch.frombuffer(region.take(size), dtype=shard.dtype, count=shard.numel())
        if region is self._reserved:  # from here on its tensors keep it alive
            self._reserved = None
        return flat.as_strided(shard.shape, tensors.dense_strides(shard)).detach()

    def moved_in(self, state: Mapping[str, Any], device: int, *, is_new: bool = False) -> dict[str, Tensor]:
        """Return a copy in this memory of each tensor of the state that lies elsewhere. A new state's are zeros."""
        self.reserve([state], device)
        self.devices.add(device)
        moved = {}
        for key, shard in self.outside(state):
            home = self._empty_like(shard)
            moved[key] = sharding.with_shard(state[key], home.zero_() if is_new else home.copy_(shard.detach()))
        return moved
