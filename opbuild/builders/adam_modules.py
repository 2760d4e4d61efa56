"""The functions of DeepSpeed's native cpu_adam and fused_adam modules, on our kernels.

Each first hands its arguments to native code as they are. What that declines takes the checked path in Python,
which handles it or says what is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opbuild.kernels import abi, devices, single
from opbuild.kernels.abi import CPU
from opbuild.kernels.library import Kernel


class CpuAdamModule:
    def __init__(self) -> None:
        self._kernel = devices.cpu_kernel()
        self.info = self._kernel.info
        self._apply = self._kernel.apply
        self._step, self._undo = self._kernel.route("step"), self._kernel.route("undo")
        # Every call brings its own step and hyper-parameters, so only the mode is kept.
        self._adamw: dict[int, bool] = {}

    def create_adam(
        self,
        optimizer_id: int,
        lr: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adamw_mode: bool = True,
        should_log: bool = False,
    ) -> int:
        abi.make_group(lr, (beta1, beta2), eps, weight_decay, True, True)
        self._adamw[optimizer_id] = bool(adamw_mode)
        if should_log:
            print(f"opbuild: Adam optimizer {optimizer_id} runs on {self.info.target} ({self.info.origin})")
        return 0

    def destroy_adam(self, optimizer_id: int) -> int:
        self._adamw.pop(optimizer_id, None)
        return 0

    # As in DeepSpeed, the arguments have no names. They are optimizer_id, then step, lr, beta1, beta2, eps,
    # weight_decay, bias_correction, param, grad, exp_avg and exp_avg_sq. Each function spells out its own native
    # call, as one more Python frame would show on small tensors.

    def adam_update(self, optimizer_id: int, /, *a: Any) -> int:
        status = self._apply((self._step, self._adamw.get(optimizer_id), 11, a))
        return status and self._settle(status, "adam_update", optimizer_id, 11, a)

    def adam_update_scaled(self, optimizer_id: int, /, *a: Any) -> int:
        """Takes `grad_scale` after the tensors."""
        status = self._apply((self._step, self._adamw.get(optimizer_id), 12, a))
        return status and self._settle(status, "adam_update_scaled", optimizer_id, 12, a)

    def adam_update_scaled_copy(self, optimizer_id: int, /, *a: Any) -> int:
        """Takes `grad_scale` and then a 16-bit tensor, which receives the new parameters."""
        status = self._apply((self._step, self._adamw.get(optimizer_id), 13, a))
        return status and self._settle(status, "adam_update_scaled_copy", optimizer_id, 13, a)

    def adam_rollback(self, optimizer_id: int, /, *a: Any) -> int:
        status = self._apply((self._undo, self._adamw.get(optimizer_id), 11, a))
        return status and self._settle(status, "adam_rollback", optimizer_id, 11, a)

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_copy_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        """Pieces give the bits of one whole call wherever they start."""
        return 1

    def _settle(self, status: int, name: str, optimizer_id: int, count: int, a: tuple[Any, ...]) -> int:
        if status != abi.DECLINED:
            self._kernel.check(status, CPU)
        if len(a) != count:
            raise TypeError(f"{name} takes {count + 1} arguments; got {len(a) + 1}")
        if optimizer_id not in self._adamw:
            raise RuntimeError(f"{name}: there is no optimizer {optimizer_id}; create_adam makes one")
        step, lr, beta1, beta2, eps, decay, correct = a[:7]
        group = abi.make_group(lr, (beta1, beta2), eps, decay, self._adamw[optimizer_id], bool(correct))
        entry, scale = "undo" if name == "adam_rollback" else "step", a[11] if count > 11 else 1.0
        single.run(self._only_cpu, name, entry, group, step, scale, [(*a[7:11], *a[12:])])
        return 0

    def _only_cpu(self, device: int) -> Kernel:
        if device != CPU:
            raise RuntimeError(f"cpu_adam got tensors on cuda:{device}; they must be on the CPU")
        return self._kernel


class FusedAdamModule:
    def __init__(self, cuda: bool) -> None:
        from opbuild.loader import load

        self.info = load("fused_adam" if cuda else "cpu_adam").info
        self._kernels: dict[int, tuple[Kernel, bytes]] = {}

    def _kernel(self, device: int) -> tuple[Kernel, bytes]:
        if device not in self._kernels:
            kernel = devices.kernel_for(device)
            self._kernels[device] = kernel, kernel.route("step")
        return self._kernels[device]

    def multi_tensor_adam(
        self,
        chunk_size: int,
        noop_flag: Tensor,
        tensor_lists: Sequence[Sequence[Tensor]],
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        step: int,
        mode: int,
        bias_correction: int,
        weight_decay: float,
    ) -> None:
        """`chunk_size` cannot change the result, and DeepSpeed's own Adam kernels never read `noop_flag`."""
        if len(tensor_lists) != 4 or mode not in (0, 1):
            raise ValueError("multi_tensor_adam needs [grads, params, exp_avgs, exp_avg_sqs], and a mode of 0 or 1")
        grads, params, exp_avgs, exp_avg_sqs = tensor_lists
        if type(params) is list and params and isinstance(params[0], Tensor):
            device = params[0].get_device() if params[0].is_cuda else CPU
            kernel, route = self._kernel(device)
            a = (step, lr, beta1, beta2, eps, weight_decay, bias_correction, params, grads, exp_avgs, exp_avg_sqs)
            if device == CPU:
                status = kernel.apply((route, mode, 11, a))
            else:
                with kernel.entered(device) as stream:
                    status = kernel.apply((kernel.route("step", device, stream), mode, 11, a))
            if status != abi.DECLINED:
                return kernel.check(status, device)
        if len({len(tensors) for tensors in tensor_lists}) != 1:
            raise ValueError(f"multi_tensor_adam got lists of {[len(tensors) for tensors in tensor_lists]} tensors")
        group = abi.make_group(lr, (beta1, beta2), eps, weight_decay, bool(mode), bool(bias_correction))
        rows = list(zip(params, grads, exp_avgs, exp_avg_sqs, strict=True))
        return single.run(lambda device: self._kernel(device)[0], "multi_tensor_adam", "step", group, step, 1.0, rows)
