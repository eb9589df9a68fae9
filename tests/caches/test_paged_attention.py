"""JAX's own paged attention reads caches filled by prefill and decoding, and matches dense attention."""

import importlib.util

import jax
import numpy as np
import oracle
import pytest
from helpers import assert_close, assert_refused, normal
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention, quantization_utils
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

from jax_rope import Quantized, RMSNorm, apply_rope_and_cache

# The readers are not written for strict promotion.
pytestmark = pytest.mark.standard_promotion

HEADS, KV_HEADS, WIDTH, PAGE = 4, 2, 128, 8
PROMPTS, STEPS = np.int32([13, 2, 7]), 3
BLOCK_TABLES = np.random.default_rng(0).permutation(12).astype(np.int32).reshape(3, 4)
QKV, WEIGHT = normal((3, 16, HEADS + 2 * KV_HEADS, WIDTH)), 1 + normal((WIDTH,)) / 8
# The readers apply no scale of their own.
OPTIONS = dict(num_heads=HEADS, num_kv_heads=KV_HEADS, q_multiplier=WIDTH**-0.5)
OPTIONS |= dict(q_norm=RMSNorm(WEIGHT), k_norm=RMSNorm(WEIGHT))
GPU_READER = "jax.experimental.pallas.ops.gpu.paged_attention"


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


def fill(write, caches):
    """Returns the last token's q, and the caches after a padded prefill and some steps of decoding."""

    def slots_of(positions):
        return np.take_along_axis(BLOCK_TABLES, positions // PAGE, axis=1) * PAGE + positions % PAGE

    write, positions = jax.jit(write), np.tile(np.arange(13, dtype=np.int32), (3, 1))
    q, caches = write(QKV[:, :13], caches, positions, np.where(positions < PROMPTS[:, None], slots_of(positions), -1))
    for step in range(STEPS):
        positions = PROMPTS[:, None] + step
        q, caches = write(QKV[np.arange(3)[:, None], positions], caches, positions, slots_of(positions))
    return jax.device_get((q[:, 0], caches))


def tpu_reader(q, caches):
    if isinstance(caches[0], Quantized):
        caches = [quantization_utils.QuantizedTensor(values, 127.5 * scales[..., None]) for values, scales in caches]
    with pltpu.force_tpu_interpret_mode(), jax.default_device(jax.devices("cpu")[0]):
        return paged_attention(q, *jax.device_get(caches), PROMPTS + STEPS, BLOCK_TABLES, pages_per_compute_block=2)


def gpu_reader(q, caches):
    pages, scales = zip(*caches, strict=True) if isinstance(caches[0], Quantized) else (caches, ())
    settings = dict(pages_per_compute_block=2, k_splits=1, interpret=True)
    return importlib.import_module(GPU_READER).paged_attention(
        q, *pages, BLOCK_TABLES, PROMPTS + STEPS, *scales, **settings
    )


# The TPU's reader rounds k and v to bfloat16. int8 keeps each value within 1/254 of its head's largest.
READERS = [(tpu_reader, False, 1e-2), (tpu_reader, True, 2e-2)]
if importlib.util.find_spec(GPU_READER):  # JAX 0.12 has none.
    READERS += [(gpu_reader, False, 2e-5), (gpu_reader, True, 2e-2)]


@pytest.mark.parametrize(("reader", "quantized", "tolerance"), READERS)
def test_separate_caches(implementation, reader, quantized, tolerance):
    def write(qkv, caches, positions, slots):
        options = dict(slots=slots, cache_layout="hpsd", implementation=implementation)
        q, *caches = apply_rope_and_cache(qkv, *caches, positions, **options, **OPTIONS)
        return q, caches

    stale = normal((KV_HEADS, BLOCK_TABLES.size, PAGE, WIDTH))
    caches = [Quantized(stale.astype(np.int8), stale[..., 0].copy()) if quantized else stale] * 2
    with jax.default_matmul_precision("highest"):
        assert_close(reader(*fill(write, caches)), dense_attention(), tolerance=tolerance)


@pytest.mark.parametrize(
    ("layout", "heads", "dtype", "scales", "tolerance"),
    [
        ("psh2d", (KV_HEADS, 2), "bfloat16", {}, 1e-2),
        ("ps(h2)d", (2 * KV_HEADS,), "int8", dict(k_scale=1 / 25, v_scale=1 / 32), 3e-2),
    ],
)
def test_one_cache_of_alternating_heads(implementation, layout, heads, dtype, scales, tolerance):
    def write(qkv, cache, positions, slots):
        options = dict(slots=slots, cache_layout=layout, implementation=implementation)
        return apply_rope_and_cache(qkv, cache, None, positions, **options, **scales, **OPTIONS)[:2]

    q, cache = fill(write, normal((BLOCK_TABLES.size, PAGE, *heads, WIDTH), dtype))
    pages, starts = cache.reshape(-1, PAGE, 2 * KV_HEADS, WIDTH), np.arange(4, dtype=np.int32)
    found = ref_ragged_paged_attention(q, pages, PROMPTS + STEPS, BLOCK_TABLES, starts, np.int32([3]), **scales)
    assert_close(found, dense_attention(), tolerance=tolerance)


@pytest.mark.parametrize(
    ("width", "stored", "dtype"),
    [(96, (2, 2, 128), "bfloat16"), (64, (1, 2, 128), "bfloat16"), (128, (1, 4, 128), "float8_e4m3fn")],
    ids=["padded channels", "k beside v", "four to a word"],
)
def test_the_other_caches_of_tpu_inference_are_refused(width, stored, dtype):
    qkv, cache, slots = [normal((1, 1, 2, width))] * 3, normal((2, PAGE, *stored), dtype), np.int32([[0]])
    assert_refused(lambda: apply_rope_and_cache(qkv, cache, None, slots, slots=slots, cache_layout="psh2d"), "k_cache")
