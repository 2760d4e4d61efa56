"""Implements the functions of DeepSpeed's native cpu_adam and fused_adam modules on opbuild's kernels.

Each function first passes its arguments unchanged to native code. If the native code declines them, slower Python
code validates them, and then runs the call or says what is wrong.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opbuild.jit.loading.op import LoadedOp
from opbuild.optim.kernels import device_kernel, hyperparameters, loading
from opbuild.optim.kernels.abi import CPU, DECLINED
from opbuild.optim.kernels.device_kernel import Kernel

# The number of arguments after optimizer_id: for a plain update, with grad_scale, and with a 16-bit copy as well.
_PLAIN, _SCALED, _WITH_COPY = 11, 12, 13


class CpuAdamModule:
    """A replacement for DeepSpeed's native cpu_adam module. `info` describes the library in use."""

    def __init__(self, op: LoadedOp, adamw_modes: dict[int, bool]) -> None:
        """Bind the library. An optimizer id stores only its AdamW mode, as each update passes the other settings."""
        self._adamw = adamw_modes
        self._kernel = device_kernel.kernel_of(op, CPU)
        self.info = self._kernel.info
        self._apply = self._kernel.apply
        self._step, self._undo = self._kernel.call_target("step"), self._kernel.call_target("undo")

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
        hyperparameters.native_group(lr, beta1, beta2, eps, weight_decay, decoupled=True, bias_correction=True)
        self._adamw[optimizer_id] = bool(adamw_mode)
        if should_log:
            print(f"opbuild: Adam optimizer {optimizer_id} runs on {self.info.target} ({self.info.origin})")
        return 0

    def destroy_adam(self, optimizer_id: int) -> int:
        self._adamw.pop(optimizer_id, None)
        return 0

    # As in DeepSpeed, the arguments have no names. They are optimizer_id, then step, lr, beta1, beta2, eps,
    # weight_decay, bias_correction, param, grad, exp_avg and exp_avg_sq. Each function spells out its own native
    # call, as one more Python frame would slow the update of small tensors.

    def adam_update(self, optimizer_id: int, /, *arguments: Any) -> int:
        status = self._apply((self._step, self._adamw.get(optimizer_id), _PLAIN, arguments))
        return status and self._finish_in_python(status, "adam_update", optimizer_id, _PLAIN, arguments)

    def adam_update_scaled(self, optimizer_id: int, /, *arguments: Any) -> int:
        """Update as `adam_update` does, with `grad_scale` as one more argument after the tensors."""
        status = self._apply((self._step, self._adamw.get(optimizer_id), _SCALED, arguments))
        return status and self._finish_in_python(status, "adam_update_scaled", optimizer_id, _SCALED, arguments)

    def adam_update_scaled_copy(self, optimizer_id: int, /, *arguments: Any) -> int:
        """Update as `adam_update_scaled` does, and write the new weights to a last argument, a 16-bit tensor."""
        status = self._apply((self._step, self._adamw.get(optimizer_id), _WITH_COPY, arguments))
        return status and self._finish_in_python(status, "adam_update_scaled_copy", optimizer_id, _WITH_COPY, arguments)

    def adam_rollback(self, optimizer_id: int, /, *arguments: Any) -> int:
        status = self._apply((self._undo, self._adamw.get(optimizer_id), _PLAIN, arguments))
        return status and self._finish_in_python(status, "adam_rollback", optimizer_id, _PLAIN, arguments)

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_copy_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        """Return 1: a tensor may be updated in pieces that start anywhere, with the same bits as in one call."""
        return 1

    def _finish_in_python(
        self, status: int, name: str, optimizer_id: int, count: int, arguments: tuple[Any, ...]
    ) -> int:
        """Raise the native call's error, or run in Python a call that the native code declined."""
        from opbuild.optim.kernels.table import uniform_table

        if status != DECLINED:
            self._kernel.check(status)
        if len(arguments) != count:
            raise TypeError(f"{name} takes {count + 1} arguments; got {len(arguments) + 1}")
        if optimizer_id not in self._adamw:
            raise RuntimeError(f"{name}: there is no optimizer {optimizer_id}; create_adam makes one")
        step, lr, beta1, beta2, eps, weight_decay, bias_correction, *tensors = arguments
        scale = tensors.pop(4) if count >= _SCALED else 1.0
        modes = {"decoupled": self._adamw[optimizer_id], "bias_correction": bool(bias_correction)}
        group = hyperparameters.native_group(lr, beta1, beta2, eps, weight_decay, **modes)
        entry = "undo" if name == "adam_rollback" else "step"
        table = uniform_table([tensors], group, where=name, step=step, entry=entry)
        if table.devices != {CPU}:
            raise RuntimeError(f"cpu_adam got tensors on cuda:{max(table.devices)}; they must be on the CPU")
        table.run({CPU: self._kernel}, entry, hyperparameters.checked_scale(scale))
        return 0


class FusedAdamModule:
    """A replacement for DeepSpeed's native fused_adam module, for CUDA and CPU tensors. `info` names the library."""

    def __init__(self, *, cuda: bool) -> None:
        self.info = loading.loaded("fused_adam" if cuda else "cpu_adam").info
        self._kernels: dict[int, Kernel] = {}
        self._cpu_target = b""

    def _kernel(self, device: int) -> Kernel:
        if device not in self._kernels:
            self._kernels.setdefault(device, device_kernel.kernel_for(device))
        return self._kernels[device]

    def _natively(self, device: int, mode: int, arguments: tuple[Any, ...]) -> bool:
        """Try the call in native code, and return False if the native code declined the arguments."""
        kernel = self._kernel(device)
        if device == CPU:
            self._cpu_target = self._cpu_target or kernel.call_target("step")
            status = kernel.apply((self._cpu_target, mode, _PLAIN, arguments))
        else:
            with kernel.entered() as stream:
                status = kernel.apply((kernel.call_target("step", stream), mode, _PLAIN, arguments))
        if status and status != DECLINED:
            kernel.check(status)
        return not status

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
        """Take one step. `chunk_size` and `noop_flag` are ignored: neither affects DeepSpeed's own result."""
        if len(tensor_lists) != 4 or mode not in (0, 1):
            raise ValueError("multi_tensor_adam needs [grads, params, exp_avgs, exp_avg_sqs], and a mode of 0 or 1")
        grads, params, exp_avgs, exp_avg_sqs = tensor_lists
        if type(params) is list and params and isinstance(params[0], Tensor):
            device = params[0].get_device() if params[0].is_cuda else CPU
            numbers = (step, lr, beta1, beta2, eps, weight_decay, bias_correction)
            if self._natively(device, mode, (*numbers, params, grads, exp_avgs, exp_avg_sqs)):
                return
        from opbuild.optim.kernels.table import uniform_table

        if len({len(tensors) for tensors in tensor_lists}) != 1:
            raise ValueError(f"multi_tensor_adam got lists of {[len(tensors) for tensors in tensor_lists]} tensors")
        modes = {"decoupled": bool(mode), "bias_correction": bool(bias_correction)}
        group = hyperparameters.native_group(lr, beta1, beta2, eps, weight_decay, **modes)
        rows = list(zip(params, grads, exp_avgs, exp_avg_sqs, strict=True))
        table = uniform_table(rows, group, where="multi_tensor_adam", step=step, entry="step")
        table.run({device: self._kernel(device) for device in table.devices}, "step", 1.0)
