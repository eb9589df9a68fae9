"""JAX's own Pallas paged attention reads a cache filled by prefill and decoding, and matches dense attention."""

import jax
import numpy as np
import oracle
import pytest
from helpers import assert_close, normal, run

import jax_rope
from jax_rope import RMSNorm

# The reader is not written for strict promotion.
pytestmark = pytest.mark.standard_promotion

HEADS, KV_HEADS, WIDTH, PAGE = 4, 2, 32, 8
PROMPTS, STEPS = np.int32([13, 2, 7]), 3
BLOCK_TABLES = np.random.default_rng(0).permutation(12).astype(np.int32).reshape(3, 4)
QKV, WEIGHT = normal((3, 16, HEADS + 2 * KV_HEADS, WIDTH)), 1 + normal((WIDTH,)) / 8


def dense_attention():
    """The last token of each sequence, attending to all of it."""
    q, k, v = oracle.split_qkv(QKV, HEADS, KV_HEADS)
    q, k = (oracle.rotate(oracle.rms_norm(x, WEIGHT)) for x in (q, k))
    k, v = (np.repeat(oracle.f64(x), HEADS // KV_HEADS, axis=2) for x in (k, v))
    results = []
    for b, length in enumerate(PROMPTS + STEPS):
        weights = np.exp(np.einsum("hd,thd->ht", q[b, length - 1], k[b, :length]) / np.sqrt(WIDTH))
        results.append(np.einsum("ht,thd->hd", weights / weights.sum(-1, keepdims=True), v[b, :length]))
    return np.stack(results)


# int8 keeps each value within 1/254 of its head's largest, about 1% of a typical one.
@pytest.mark.parametrize(("quantized", "tolerance"), [(False, 2e-5), (True, 2e-2)], ids=["float32", "scaled int8"])
def test_prefill_then_decode(implementation, quantized, tolerance):
    reader = pytest.importorskip("jax.experimental.pallas.ops.gpu.paged_attention")

    def write(qkv, caches, positions, slots):
        # The reader applies no scale of its own.
        options = dict(num_heads=HEADS, num_kv_heads=KV_HEADS, q_multiplier=WIDTH**-0.5, cache_layout="hpsd")
        options |= dict(q_norm=RMSNorm(WEIGHT), k_norm=RMSNorm(WEIGHT), implementation=implementation)
        return jax_rope.apply_rope_and_cache(qkv, *caches, positions, slots=slots, **options)

    def slots_of(positions):
        return np.take_along_axis(BLOCK_TABLES, positions // PAGE, axis=1) * PAGE + positions % PAGE

    stale = normal((KV_HEADS, BLOCK_TABLES.size, PAGE, WIDTH))
    caches = [jax_rope.Quantized(stale.astype(np.int8), stale[..., 0].copy()) if quantized else stale] * 2
    positions = np.tile(np.arange(13, dtype=np.int32), (3, 1))
    slots = np.where(positions < PROMPTS[:, None], slots_of(positions), -1)
    q, *caches = run(implementation, write, QKV[:, :13], caches, positions, slots)
    for step in range(STEPS):
        positions = PROMPTS[:, None] + step
        q, *caches = jax.jit(write)(QKV[np.arange(3)[:, None], positions], caches, positions, slots_of(positions))

    pages, scales = zip(*caches, strict=True) if quantized else (caches, ())
    settings = dict(pages_per_compute_block=2, k_splits=1, interpret=True)
    with jax.default_matmul_precision("highest"):
        found = reader.paged_attention(q[:, 0], *pages, BLOCK_TABLES, PROMPTS + STEPS, *scales, **settings)
    assert_close(found, dense_attention(), tolerance=tolerance)
