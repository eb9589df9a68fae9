"""The largest error in cos and sin against position, beside the usual float32 recipe."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jax_rope

from .. import baselines
from ..inputs import rope_of
from ..results import Row
from ..runner import Options
from ..shapes import LLAMA

_OCTAVES = 31


def _rotated(implementation: str, positions: jax.Array) -> tuple[jax.Array, ...]:
    """Turning the pair (1, 0) gives (cos, sin)."""
    x = jnp.zeros((positions.size, LLAMA.head_dim)).at[:, : LLAMA.head_dim // 2].set(1)
    turned = jax_rope.apply_rope(x, positions, rope_of(LLAMA), layout="sd", implementation=implementation)
    return tuple(jnp.split(turned, 2, -1))


def run(options: Options) -> Iterator[Row]:
    per_octave = 4 if options.smoke else 256
    ends = 2 ** np.arange(1, _OCTAVES + 1)[:, None]
    positions = np.random.default_rng(0).integers(ends // 2, ends, (_OCTAVES, per_octave)).ravel()
    inv_freq = np.asarray(rope_of(LLAMA).inv_freq(), np.float32)
    # The product has up to 55 bits, two more than float64 holds.
    angles = positions.astype(np.longdouble)[:, None] * inv_freq
    exact = np.stack([np.cos(angles), np.sin(angles)]).astype(np.float64)
    recipes = {
        "native": ("jax_rope, native", lambda p: _rotated("native", p)),
        "xla": ("jax_rope, xla", lambda p: _rotated("xla", p)),
        "float32": ("usual float32 recipe", lambda p: baselines.cos_sin(LLAMA, p, inv_freq)),
    }
    for name, (about, recipe) in recipes.items():
        if options.wants(name):
            measured = np.stack(jax.jit(recipe)(positions.astype(np.int32)))
            errors = [float(f"{error:.3g}") for error in np.abs(measured - exact).reshape(2, _OCTAVES, -1).max((0, 2))]
            yield {"job": name, "about": about, "positions_below": ends.ravel().tolist(), "max_error": errors}
