"""Rotate Llama-3-8B-shaped q and k, check the result and its gradient in float64, and time both beside jnp.

Runs offline, on the GPU if there is one: `python examples/demo.py`.
"""

import statistics
import sys
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jax_rope import Rope, apply_rope

HEADS, KV_HEADS, HEAD_DIM, THETA = 32, 8, 128, 500_000.0
# Rounding once to bfloat16 moves a value by at most 2^-8 of itself.
RELATIVE, ABSOLUTE = 2.0**-8, 2e-5

Pair = tuple[jax.Array, jax.Array]


def partners(pairing: str) -> tuple[slice, slice]:
    half = HEAD_DIM // 2
    return (np.s_[:half], np.s_[half:]) if pairing == "half" else (np.s_[0::2], np.s_[1::2])


def in_float64(x: jax.Array, angles: np.ndarray, pairing: str) -> np.ndarray:
    first, second = partners(pairing)
    result = np.array(x, np.float64)
    turned = (result[..., first] + 1j * result[..., second]) * np.exp(1j * angles)
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def by_slicing(x: jax.Array, cos: jax.Array, sin: jax.Array, pairing: str) -> jax.Array:
    a, b = (x[..., channels] for channels in partners(pairing))
    parts = [a * cos - b * sin, b * cos + a * sin]
    joined = jnp.concatenate(parts, -1) if pairing == "half" else jnp.stack(parts, -1)
    return joined.astype(x.dtype).reshape(x.shape)


def by_flipping(x: jax.Array, cos: jax.Array, sin: jax.Array, pairing: str) -> jax.Array:
    axis, shape = (-2, (2, -1)) if pairing == "half" else (-1, (-1, 2))
    pairs = x.reshape(*x.shape[:-1], *shape)
    turned = pairs * jnp.expand_dims(cos, axis) + jnp.flip(pairs, axis) * jnp.stack([-sin, sin], axis)
    return turned.astype(x.dtype).reshape(x.shape)


def passes(rotate: Callable[..., Pair]) -> tuple[Callable[..., Pair], Callable[..., Pair]]:
    """The forward pass, and the backward pass alone. Both are linear, so both take `(q and k, ...)`."""

    def backward(cotangents: Pair, *rest: jax.Array) -> Pair:
        return jax.vjp(lambda qk: rotate(qk, *rest), cotangents)[1](cotangents)[0]

    return jax.jit(rotate), jax.jit(backward)


def milliseconds(function: Callable[..., Pair], *args: object) -> float:
    # A GPU call is shorter than the wait for its result, so several are queued at a time.
    queued = 1 if jax.default_backend() == "cpu" else 20
    times = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(queued):
            result = function(*args)
        jax.block_until_ready(result)
        times.append((time.perf_counter() - start) / queued)
    return 1e3 * statistics.median(times[1:])


def compare(qk: Pair, positions: jax.Array, pairing: str) -> bool:
    """Print a line for each direction, and return whether both were right."""
    rope = Rope(HEAD_DIM, THETA, pairing=pairing)
    ours = passes(lambda qk, positions: apply_rope(qk, positions, rope))
    rivals = [
        passes(lambda qk, cos, sin, spell=spell: tuple(spell(x, cos, sin, pairing) for x in qk))
        for spell in (by_slicing, by_flipping)
    ]
    inv_freq = (THETA ** (-np.arange(0, HEAD_DIM, 2) / HEAD_DIM)).astype(np.float32)
    angles = np.asarray(positions, np.float64)[:, None, None] * inv_freq
    tables = [jnp.asarray(function(angles)[None], jnp.float32) for function in (np.cos, np.sin)]

    all_right = True
    for index, (direction, sign) in enumerate((("forward", 1), ("gradient", -1))):
        right, error = True, 0.0
        for x, y in zip(qk, ours[index](qk, positions), strict=True):
            expected = in_float64(x[-1], sign * angles, pairing)
            difference = np.abs(np.asarray(y[-1], np.float64) - expected)
            right &= bool(np.all(difference <= RELATIVE * np.abs(expected) + ABSOLUTE))
            error = max(error, difference.max())
        our_ms = milliseconds(ours[index], qk, positions)
        jnp_ms = min(milliseconds(rival[index], qk, *tables) for rival in rivals)
        times = f"{our_ms:11.3f} {jnp_ms:9.3f} {jnp_ms / our_ms:8.2f}x"
        print(f"{pairing:12} {direction:9} {error:9.1e} {'ok' if right else 'WRONG':5} {times}", flush=True)
        all_right &= right
    return all_right


def main(batch: int, seq: int) -> int:
    rng = np.random.default_rng(0)
    q, k = (
        jnp.asarray(rng.standard_normal((batch, seq, heads, HEAD_DIM), np.float32), jnp.bfloat16)
        for heads in (HEADS, KV_HEADS)
    )
    print(f"q {q.shape} and k {k.shape} in bfloat16, on {jax.devices()[0].device_kind}\n")
    print(f"{'pairing':12} {'pass':9} {'max error':>9} {'':5} {'jax_rope ms':>11} {'jnp ms':>9} {'speed-up':>9}")
    results = [compare((q, k), jnp.arange(seq), pairing) for pairing in ("half", "interleaved")]
    print("\nok: within one bfloat16 rounding of float64, over the last sequence.")
    print("jnp: the faster of two spellings, on ready-made tables. `python -m benchmarks` measures more.")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(1, 2048) if jax.default_backend() == "cpu" else main(4, 4096))
