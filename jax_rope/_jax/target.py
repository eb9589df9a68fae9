"""What an operation is being compiled for, which is known only when a program is lowered."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh


@dataclasses.dataclass(frozen=True)
class Target:
    platforms: Sequence[str]
    accelerators: Sequence[jax.Device]
    """Those that may run the program. Empty where they are unknown, as in an export."""
    devices: int
    """How many the compiler may still split the operation over."""
    explicit_mesh: AbstractMesh | None
    """Set if there are several, and the operands' types show how they are split."""
    use_kernel: bool = False

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> Self:
        module, axes = ctx.module_context, ctx.module_context.axis_context
        if isinstance(axes, mlir.SPMDAxisContext):
            devices = math.prod(size for axis, size in axes.mesh.shape.items() if axis not in axes.manual_axes)
        else:
            devices = axes.num_devices
        backend = None if module.lowering_parameters.for_export else module.backend
        accelerators = [] if backend is None else [device for device in backend.devices() if device.platform != "cpu"]
        explicit = devices > 1 and mesh.explicit_axes and not mesh.auto_axes
        return cls(module.platforms, accelerators, devices, mesh if explicit else None)

    @property
    def partitioned(self) -> bool:
        """Whether XLA's partitioner splits the operation, in a way that its types do not show."""
        return self.devices > 1 and self.explicit_mesh is None
