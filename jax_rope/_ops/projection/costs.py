"""Which way to project is the fastest, by shape. The constants were fitted on an H100 and an H200."""

import math
from collections.abc import Sequence

import jax

from jax_rope._base.checks import is_symbolic
from jax_rope._jax import mesh
from jax_rope._ops.projection.xla_matmul import Linear

FEW_TOKENS = 128
"""A tile of the split-K kernel. Only that kernel applies an input norm or writes a cache."""
_SHORT_HIDDEN = 2048


def has_few_tokens(linear: Linear) -> bool:
    """With a short hidden width, a second tile of tokens pays too, while the GPU holds all blocks at once."""
    tokens, hidden, widths = _sizes(linear)
    return tokens <= FEW_TOKENS * (2 if hidden < _SHORT_HIDDEN and sum(widths) <= 4096 else 1)


def fusing_pays(linear: Linear, *, then_writes_cache: bool = False) -> bool:
    """Only XLA's one matmul of a packed weight can beat it: past a few tokens, until its tiles fill the GPU often.

    `then_writes_cache` says that k and v take a second kernel either way.
    """
    tokens, _, widths = _sizes(linear)
    tiles = math.ceil(tokens / 64) * math.ceil(sum(widths) / 128)
    return len(widths) > 1 or tokens * sum(widths) <= 200_000 or tiles >= (1024 if then_writes_cache else 512)


def fusing_input_norm_pays(linear: Linear) -> bool:
    """The kernel applies the norm's weight to x again for each head."""
    tokens, hidden, _ = _sizes(linear)
    return has_few_tokens(linear) if hidden < _SHORT_HIDDEN else tokens <= FEW_TOKENS // 2


def concatenating_pays(linear: Linear, *, training: bool) -> bool:
    """Concatenating copies the weights, and their gradient. It saves launches, and passes over x and its gradient."""
    tokens, hidden, widths = _sizes(linear)
    bound_by_x = min(widths) < 512  # Wider matmuls hide the time to read it again.
    on_gpu = mesh.devices_for(mesh.mesh_of(linear), jax.local_devices())[0].platform in ("gpu", "cuda")
    launch_cost = 3_000_000 if on_gpu else 0  # In elements that could be copied meanwhile.
    return (training or bound_by_x) and hidden * (sum(widths) - tokens) < launch_cost


def _sizes(linear: Linear) -> tuple[int, int, list[int]]:
    """The tokens, the hidden width and each weight's columns on one device, as far as types tell."""

    def on_device(shape: Sequence[int], spec: Sequence[mesh.MeshAxes]) -> int:
        return 2**31 if is_symbolic(*shape) else math.prod(shape) // mesh.shard_count(mesh.mesh_of(linear), spec)

    shape, spec = linear.x.shape, mesh.spec_of(linear.x)
    widths = [
        on_device(linear.of_columns(each.shape), linear.of_columns(mesh.spec_of(each))) for each in linear.weights
    ]
    return on_device(shape[:-1], spec[:-1]), on_device(shape[-1:], spec[-1:]), widths
