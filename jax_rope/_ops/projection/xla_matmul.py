"""x times the weights of q, k and v, by XLA's matmul: as one product, or as three that XLA cannot merge.

Each product is flat, `[..., heads * D]`.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.backend import backends
from jax.sharding import NamedSharding, PartitionSpec

from jax_rope._jax import hints, mesh
from jax_rope._jax.operands import T
from jax_rope._ops.plan import SliceNorm, compute_dtype, pytree, static
from jax_rope._ops.rotation.reference import rms_norm


@pytree
class Linear:
    """x `[..., E]`, and one packed weight or three, in the shapes that the caller gave."""

    x: Array
    weights: tuple[Array, ...]
    biases: tuple[Array | None, ...]
    input_norm: SliceNorm | None = None
    """Its weight is `[E]`."""
    weight_layout: str = static()

    def hidden_dim(self, weight: Array) -> int:
        return hidden_dim(self.weight_layout, weight.ndim)

    def of_columns(self, entries: Sequence[T]) -> tuple[T, ...]:
        """A weight's shape or spec, less the entry for E."""
        return tuple(entry for dim, entry in enumerate(entries) if dim != hidden_dim(self.weight_layout, len(entries)))


def hidden_dim(weight_layout: str, rank: int) -> int:
    """Which of a weight's dimensions E is."""
    return min(weight_layout.index("e"), rank - 1)


def with_norm_applied(linear: Linear) -> Linear:
    if linear.input_norm is None:
        return linear
    return dataclasses.replace(linear, x=apply_input_norm(linear.x, linear.input_norm), input_norm=None)


def apply_input_norm(x: Array, norm: SliceNorm) -> Array:
    of_full_rank = jax.tree.map(lambda weight: jnp.expand_dims(weight, range(x.ndim - weight.ndim)), norm)
    return rms_norm(of_full_rank, x.astype(compute_dtype(x.dtype))).astype(x.dtype)


def with_weights_gathered(linear: Linear) -> Linear:
    """Along E, over Explicit axes."""

    def gathered(weight: Array) -> Array:
        spec = [None if dim == linear.hidden_dim(weight) else axes for dim, axes in enumerate(mesh.spec_of(weight))]
        return mesh.reshard(weight, spec, mesh.mesh_of(weight))

    return dataclasses.replace(linear, weights=tuple(map(gathered, linear.weights)))


def as_matrices(linear: Linear) -> Linear:
    """Merge each weight's heads with their channels, where they lie side by side, and each bias's."""
    weights, first = linear.weights, linear.weight_layout.index("h")
    if linear.weight_layout != "hed":
        weights = tuple(_merged(weight, first, weight.ndim - 1) for weight in weights)
    biases = jax.tree.map(lambda bias: _merged(bias, 0, bias.ndim), linear.biases)
    return dataclasses.replace(linear, weights=weights, biases=biases)


def _merged(array: Array, first: int, count: int) -> Array:
    """Merge `count` dimensions, from `first` on."""
    shape, spec, end = array.shape, mesh.spec_of(array), first + count
    merged = (*shape[:first], math.prod(shape[first:end]), *shape[end:])
    return array if count == 1 else mesh.reshape(array, merged, spec[: first + 1] + spec[end:])


def plain_products(linear: Linear) -> list[Array]:
    linear = as_matrices(with_norm_applied(linear))
    return [_product(linear, linear.x, *pair) for pair in zip(linear.weights, linear.biases, strict=True)]


def separate_products(linear: Linear) -> list[Array]:
    linear = as_matrices(with_norm_applied(linear))
    copies = hints.separate_copies(linear.x, len(linear.weights))
    return [_product(linear, *each) for each in zip(copies, linear.weights, linear.biases, strict=True)]


def can_concatenate(linear: Linear) -> bool:
    """Whether there are several weights to concatenate, and doing so is sure to need no communication."""
    if len(linear.weights) == 1:
        return False
    if linear.weight_layout == "hed" and len({weight.shape[-1] for weight in linear.weights}) > 1:
        return False
    device_mesh = mesh.mesh_of(linear)
    if device_mesh.empty:  # The `in_shardings` of `jit` leave no mark on types, and may name any backend's devices.
        return all(jax.device_count(name) == 1 for name in backends())
    return not mesh.is_sharded(linear.weights) and not mesh.has_auto_shards(linear)


def concatenated_product(linear: Linear) -> list[Array]:
    linear = as_matrices(with_norm_applied(linear))

    def bias_or_zeros(bias: Array | None, weight: Array) -> Array:
        dtype = compute_dtype(weight.dtype)
        return jnp.zeros(math.prod(linear.of_columns(weight.shape)), dtype) if bias is None else bias.astype(dtype)

    has_bias = bool(jax.tree.leaves(linear.biases))
    bias = jnp.concatenate(list(map(bias_or_zeros, linear.biases, linear.weights))) if has_bias else None
    return [_product(linear, linear.x, jnp.concatenate(linear.weights, linear.weight_layout.index("h")), bias)]


def _product(linear: Linear, x: Array, weight: Array, bias: Array | None) -> Array:
    spec = (*mesh.spec_of(x)[:-1], *linear.of_columns(mesh.spec_of(weight)))
    sharding = NamedSharding(mesh.mesh_of((x, weight)), PartitionSpec(*spec)) if mesh.is_sharded((x, weight)) else None
    product = jnp.tensordot(x, weight, (x.ndim - 1, linear.hidden_dim(weight)), out_sharding=sharding)
    product = _merged(product, x.ndim - 1, weight.ndim - 1)
    return product if bias is None else add_bias(product, bias)


def add_bias(product: Array, bias: Array) -> Array:
    sharding = jax.typeof(product).sharding if mesh.is_sharded((product, bias)) else None
    # Broadcast before it is rounded, so that its gradient is summed in float32 at least.
    wide = jnp.broadcast_to(bias.astype(compute_dtype(product.dtype)), product.shape, out_sharding=sharding)
    return product + wide.astype(product.dtype)
