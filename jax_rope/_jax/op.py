"""What an operation declares in order to become a primitive that batches, shards and lowers."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple

from jax.extend.core import Primitive
from jax.sharding import AbstractMesh

from jax_rope._jax import mesh
from jax_rope._jax.operands import Call, OperandsT, Results, ResultTypes
from jax_rope._jax.target import Target


class Lowering(NamedTuple, Generic[OperandsT]):
    function: Callable[[OperandsT], Results]
    explicit_mesh: AbstractMesh | None = None
    """Without one, the function sees no sharding in its types, and the compiler infers it."""


@dataclasses.dataclass(frozen=True)
class Op(Generic[OperandsT]):
    """An operation, less its operands. Subclasses are registered with `primitive.define`."""

    primitive: ClassVar[Primitive]
    has_kernel: ClassVar[bool] = True
    implementation: str | None

    def result_types(self, operands: OperandsT) -> ResultTypes:
        raise NotImplementedError

    def reference(self, operands: OperandsT) -> Results:
        """Compute the results with `jax.numpy`."""
        raise NotImplementedError

    def call(self, operands: OperandsT) -> Call:
        """Describe the kernel call that computes the results, in order. They may need reshaping."""
        raise NotImplementedError

    def aligned(self, operands: OperandsT) -> OperandsT:
        """Make the operands agree on how a mesh splits them."""
        return mesh.align(operands)

    def promote_shared(self, operands: OperandsT) -> OperandsT:
        """Cast shared operands to the dtype that their gradients are summed in, over parts and over shards."""
        return operands

    def lowering(self, types: OperandsT, target: Target) -> Lowering[OperandsT] | None:
        """Return what to compile. None means the kernel on each shard, or the reference where there is no kernel."""
        return None
