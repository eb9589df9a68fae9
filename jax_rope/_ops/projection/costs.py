"""Which way to project is the fastest, by shape. The constants were fitted on an H100."""

import math
from collections.abc import Sequence

import jax
from jax import Array

from jax_rope._base.checks import is_symbolic
from jax_rope._jax import mesh
from jax_rope._ops.projection.xla_matmul import Linear


def fusing_pays(linear: Linear) -> bool:
    """The fused kernel has no split-K, so cuBLAS wins where there are few tiles and the hidden width is large."""
    tokens, hidden, widths = _sizes(linear)
    tiles = math.ceil(tokens / 64) * math.ceil(sum(widths) / 128)
    return tiles >= min(128, (hidden - 4096) / 64)


def concatenating_pays(linear: Linear, *, training: bool) -> bool:
    """Concatenating copies the weights, and their gradient. It saves launches, and passes over x and its gradient."""
    tokens, hidden, widths = _sizes(linear)
    bound_by_x = min(widths) < 512  # Wider matmuls hide the time to read it again.
    launch_cost = 3_000_000 if jax.default_backend() == "gpu" else 0  # In elements that could be copied meanwhile.
    return (training or bound_by_x) and hidden * (sum(widths) - tokens) < launch_cost


def _sizes(linear: Linear) -> tuple[int, int, list[int]]:
    """The tokens, the hidden width and each weight's columns on one device, as far as types tell."""

    def on_device(array: Array, dims: Sequence[int]) -> int:
        size, spec = math.prod(array.shape[dim] for dim in dims), [mesh.spec_of(array)[dim] for dim in dims]
        return 2**31 if is_symbolic(size) else size // mesh.shard_count(mesh.mesh_of(array), spec)

    x = linear.x
    return on_device(x, range(x.ndim - 1)), on_device(x, [-1]), [on_device(weight, [1]) for weight in linear.weights]
