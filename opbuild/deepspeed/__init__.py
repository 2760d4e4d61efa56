"""Makes an unmodified DeepSpeed get its native ops from opbuild, as soon as this package is imported.

DeepSpeed compares optimizer types exactly, so its own classes stay in use. They are re-exported here, for scripts that
pass an optimizer to `deepspeed.initialize`.
"""

from opbuild.deepspeed import hook

hook.install()

from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam  # noqa: E402

__all__ = ["DeepSpeedCPUAdam", "FusedAdam"]
