"""Which way to project is the fastest, by shape. The constants were fitted on an H100 and an H200."""

import math
from collections.abc import Callable, Sequence

import jax

from jax_rope._base.checks import is_symbolic
from jax_rope._jax import mesh
from jax_rope._ops.projection.xla_matmul import Linear

_SLAB = 64  # tokens
_WAVE = 132 * 128  # columns: for one slab, the most of which the GPU holds all split-K blocks at once


def suits_split_k(tokens: int, columns: int) -> bool:
    """Only that kernel applies an input norm or writes a cache. A second wave of its blocks would double its time."""
    slabs = 1 if tokens <= _SLAB else 2 * math.ceil(tokens / (2 * _SLAB))  # Past one, each block has two.
    return slabs <= 4 and slabs * columns <= _WAVE


def has_few_tokens(linear: Linear) -> bool:
    tokens, _, widths = _sizes(linear)
    return suits_split_k(tokens, sum(widths))


def fusing_pays(linear: Linear, *, then_writes_cache: bool = False) -> bool:
    """XLA wins only with a packed weight or three very wide ones: past a few tokens, until tiles fill the GPU often.

    `then_writes_cache` says that k and v take a second kernel either way.
    """
    tokens, _, widths = _sizes(linear)
    columns = sum(widths)
    tiles = math.ceil(tokens / _SLAB) * math.ceil(columns / 128)
    is_small = suits_split_k(tokens, columns) and tokens * columns <= 800_000
    return is_small or (len(widths) > 1 and columns <= _WAVE) or tiles >= (1024 if then_writes_cache else 512)


def fusing_input_norm_pays(linear: Linear) -> bool:
    """The kernel applies the norm's weight to x again for each head."""
    tokens, hidden, _ = _sizes(linear)
    return has_few_tokens(linear) and (hidden < 2048 or (tokens <= _SLAB and tokens * hidden <= 330_000))


def concatenating_pays(linear: Linear, *, training: bool) -> bool:
    """Concatenating copies the weights, and their gradient. It saves launches, and passes over x and its gradient."""
    tokens, hidden, widths = _sizes(linear)
    bound_by_x = min(widths) < 512  # Wider matmuls hide the time to read it again.
    on_gpu = mesh.devices_for(mesh.mesh_of(linear), jax.local_devices())[0].platform in ("gpu", "cuda")
    launch_cost = 3_000_000 if on_gpu else 0  # In elements that could be copied meanwhile.
    return (training or bound_by_x) and hidden * (sum(widths) - tokens) < launch_cost


def count_on_device(array: jax.Array, dims: Callable[[Sequence], Sequence]) -> int:
    """The elements along some of an array's dimensions on one device, as far as its type tells."""
    shape, spec = dims(array.shape), dims(mesh.spec_of(array))
    return 2**31 if is_symbolic(*shape) else math.prod(shape) // mesh.shard_count(mesh.mesh_of(array), spec)


def _sizes(linear: Linear) -> tuple[int, int, list[int]]:
    """The tokens, the hidden width and each weight's columns on one device."""
    tokens = count_on_device(linear.x, lambda dims: dims[:-1])
    hidden = count_on_device(linear.x, lambda dims: dims[-1:])
    return tokens, hidden, [count_on_device(weight, linear.of_columns) for weight in linear.weights]
