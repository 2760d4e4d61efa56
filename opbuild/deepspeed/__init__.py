"""Importing this makes an unmodified DeepSpeed get its native ops from opbuild.

DeepSpeed compares optimizer types exactly, so its own classes stay. They are re-exported here, for scripts that
pass an optimizer to `deepspeed.initialize`.
"""

from opbuild.deepspeed import hook

hook.install()

from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam  # noqa: E402

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
