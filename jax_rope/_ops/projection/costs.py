"""Which way to project is the fastest, by shape. The constants were fitted on an H100."""

import math
from collections.abc import Sequence

import jax
from jax import Array

from jax_rope._jax import mesh
from jax_rope._ops.projection.products import Linear, shards


def fusing_pays(linear: Linear) -> bool:
    """One block of the kernel walks the whole hidden width. Where few blocks have a long way, cuBLAS shares it out."""
    tokens, hidden, widths = _sizes(linear)
    blocks = math.ceil(tokens / 64) * math.ceil(sum(widths) / 128)
    return blocks >= min(128, (hidden - 4096) / 64)


def joining_pays(linear: Linear, *, training: bool) -> bool:
    """Joining copies the weights, and their gradient. It saves launches, and passes over x and its gradient."""
    tokens, hidden, widths = _sizes(linear)
    bound_by_x = min(widths) < 512  # Wider matmuls hide the time to read it again.
    launches = 3_000_000 if jax.default_backend() == "gpu" else 0  # In elements that could be copied meanwhile.
    return (training or bound_by_x) and hidden * (sum(widths) - tokens) < launches


def _sizes(linear: Linear) -> tuple[int, int, list[int]]:
    """The tokens, the hidden width and each weight's columns on one device, as far as types tell."""

    def on_device(array: Array, dims: Sequence[int]) -> int:
        size, spec = math.prod(array.shape[dim] for dim in dims), mesh.spec_of(array)
        return 2**31 if jax.export.is_symbolic_dim(size) else size // shards(array, [spec[dim] for dim in dims])

    x = linear.x
    return on_device(x, range(x.ndim - 1)), on_device(x, [-1]), [on_device(weight, [1]) for weight in linear.weights]
