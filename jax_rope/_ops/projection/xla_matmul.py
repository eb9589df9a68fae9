"""x times the weights of q, k and v, by XLA's matmul: as one product, or as three that XLA cannot merge."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.backend import backends
from jax.sharding import NamedSharding, PartitionSpec

from jax_rope._jax import hints, mesh
from jax_rope._ops.plan import compute_dtype, pytree


@pytree
class Linear:
    """x `[..., E]`, and one packed weight or three, each `[E, ...]`."""

    x: Array
    weights: tuple[Array, ...]
    biases: tuple[Array | None, ...]


def plain_products(linear: Linear) -> list[Array]:
    return [_product(linear.x, *pair) for pair in zip(linear.weights, linear.biases, strict=True)]


def separate_products(linear: Linear) -> list[Array]:
    return list(map(_product, hints.separate_copies(linear.x, len(linear.weights)), linear.weights, linear.biases))


def can_concatenate(linear: Linear) -> bool:
    """Whether there are several weights to concatenate, and doing so is sure to need no communication."""
    if len(linear.weights) == 1:
        return False
    device_mesh = mesh.mesh_of(linear)
    if device_mesh.empty:  # The `in_shardings` of `jit` leave no mark on types, and may name any backend's devices.
        return all(jax.device_count(name) == 1 for name in backends())
    return not mesh.is_sharded(linear.weights) and not mesh.has_auto_shards(linear)


def concatenated_product(linear: Linear) -> list[Array]:
    def bias_or_zeros(bias: Array | None, weight: Array) -> Array:
        dtype = compute_dtype(weight.dtype)
        return jnp.zeros(weight.shape[1:], dtype) if bias is None else bias.astype(dtype)

    has_bias = bool(jax.tree.leaves(linear.biases))
    bias = jnp.concatenate(list(map(bias_or_zeros, linear.biases, linear.weights))) if has_bias else None
    return [_product(linear.x, jnp.concatenate(linear.weights, 1), bias)]


def _product(x: Array, weight: Array, bias: Array | None) -> Array:
    spec = (*mesh.spec_of(x)[:-1], *mesh.spec_of(weight)[1:])
    sharding = NamedSharding(mesh.mesh_of((x, weight)), PartitionSpec(*spec)) if mesh.is_sharded((x, weight)) else None
    product = jnp.tensordot(x, weight, 1, out_sharding=sharding)
    return product if bias is None else add_bias(product, bias, sharding)


def add_bias(product: Array, bias: Array, sharding: NamedSharding | None = None) -> Array:
    # Broadcast before it is rounded, so that its gradient is summed in float32 at least.
    wide = jnp.broadcast_to(bias.astype(compute_dtype(product.dtype)), product.shape, out_sharding=sharding)
    return product + wide.astype(product.dtype)
