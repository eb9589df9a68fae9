"""What an operation declares in order to become a primitive, and what it is told when it is compiled."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar, Generic, NamedTuple, Self

from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_rope._jax.alignment import align
from jax_rope._jax.ffi import FfiCall
from jax_rope._jax.mesh import devices_for
from jax_rope._jax.operands import OperandsT, OpFunction, Results, ResultTypes
from jax_rope._native.availability import Device


@dataclasses.dataclass(frozen=True)
class CompileTarget:
    """The devices that a program is for, which are known only when it is lowered."""

    platforms: Sequence[str]
    accelerators: Sequence[Device]
    """Those that may run the program. Empty where they are unknown, as in an export."""
    devices: int
    """How many the compiler may still shard the operation over."""
    explicit_mesh: AbstractMesh | None
    """Set if there are several, and the operands' types show how they are sharded."""
    use_kernel: bool = False

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext, mesh: AbstractMesh) -> Self:
        module, axes = ctx.module_context, ctx.module_context.axis_context
        if isinstance(axes, mlir.SPMDAxisContext):
            devices = math.prod(size for axis, size in axes.mesh.shape.items() if axis not in axes.manual_axes)
        else:
            devices = axes.num_devices
        present = [] if module.backend is None else module.backend.devices()
        known = [] if module.lowering_parameters.for_export else devices_for(mesh, present)
        accelerators = [device for device in known if device.platform != "cpu"]
        explicit = devices > 1 and mesh.explicit_axes and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
        return cls(module.platforms, accelerators, devices, mesh if explicit else None)

    @property
    def partitioned(self) -> bool:
        """Whether XLA's partitioner shards the operation, in a way that its types do not show."""
        return self.devices > 1 and self.explicit_mesh is None


class Lowering(NamedTuple, Generic[OperandsT]):
    function: OpFunction[OperandsT]
    explicit_mesh: AbstractMesh | None = None
    """Without one, the function sees no sharding in its types, and the compiler infers it."""


@dataclasses.dataclass(frozen=True)
class Op(Generic[OperandsT]):
    """An operation's static settings. Subclasses are registered with `primitive.define`."""

    primitive: ClassVar[Primitive]
    has_kernel: ClassVar[bool] = True
    implementation: str | None

    def result_types(self, operands: OperandsT) -> ResultTypes:
        raise NotImplementedError

    def reference(self, operands: OperandsT) -> Results:
        """Compute the results with `jax.numpy`."""
        raise NotImplementedError

    def ffi_call(self, operands: OperandsT) -> FfiCall:
        """Describe the kernel call that computes the results, in order. They may need reshaping."""
        raise NotImplementedError

    def align(self, operands: OperandsT) -> OperandsT:
        """Make the operands agree on how they are sharded."""
        return align(operands)

    def under_vmap(self, is_mapped: OperandsT) -> Self:
        """The operation that takes one more leading dimension. Each leaf says whether that operand varies along it."""
        return self

    def promote_shared(self, operands: OperandsT) -> OperandsT:
        """Cast shared operands to the dtype that their gradients are summed in, over parts and over shards."""
        return operands

    def lowering(self, types: OperandsT, target: CompileTarget) -> Lowering[OperandsT] | None:
        """Return what to compile. None means the kernel on each shard, or the reference where there is no kernel."""
        return None
