"""`apply_rope_and_cache`: what is stored, where, and that nothing else changes."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import Norm, check_cache, named
from helpers import DTYPES, assert_all_close, assert_close, assert_same_bits, normal, run

from jax_rope import apply_rope_and_cache

LOWEST, HIGHEST = -(2**31), 2**31 - 1
FLOAT8 = "float8_e4m3fn"

# Two sequences of five tokens. A contiguous cache has 8 rows, a paged one 16 slots.
PLACES = {
    "first row": dict(cache_index=2),
    "first row by sequence": dict(cache_index=np.int32([3, 0])),
    "every row": dict(cache_index=np.int32([[6, 7, 0, 1, 2], [4, 3, 2, 1, 0]])),
    "every row, B equal to S": dict(b=2, s=2, cache_index=np.int32([[4, 1], [0, 3]])),
    "rows past the end": dict(cache_index=np.int32([6, 8])),
    "negative first row": dict(cache_index=-1),
    "negative first row by sequence": dict(cache_index=np.int32([-2, 1])),
    "first rows at int32's ends": dict(cache_index=np.int32([HIGHEST, LOWEST])),
    "some rows outside": dict(cache_index=np.int32([[-1, 8, 0, HIGHEST, 7], [LOWEST, -8, 9, 1, -1]])),
    "uint8 first row does not wrap": dict(cache_index=np.uint8([254, 1])),
    "slots": dict(),
    "some slots outside": dict(slots=np.int32([[-1, 16, 0, HIGHEST, 15], [LOWEST, -16, 17, 6, -1]])),
    "uint32 slots": dict(slots=np.uint32([[2**32 - 1, 2**31, 0, 1, 15], [2**31 + 2, 3, 4, 5, 6]])),
    "pages of one": dict(pages=(11, 1)),
    "no batch, first row": dict(layout="shd", cache_index=1, flat=True),
    "no batch, slots": dict(layout="shd"),
}

CASES = {
    "flat, grouped, normed": dict(flat=True, packing="grouped", norm=Norm(), cache_index=1),
    "separate": dict(packing=None),
    "separate, normed": dict(packing=None, norm=(None, Norm()), cache_index=np.int32([0, 3])),
    "separate, v of another width": dict(packing=None, d=(24, 24, 16), dim=8, span="back"),
    "axes, scale, offset": dict(axes=(0, 1, 2, 2) * 2, scale=1.5, offset=np.int32([4, 9])),
    "default positions": dict(positions=None, offset=3, cache_index=1),
    "inv_freq": dict(inv_freq=normal((8,)), pairing="interleaved"),
    "identity": dict(identity=True, d=7),
    "one decoded token": dict(s=1, cache_index=np.int32([3, 1])),
    "narrower cache": dict(cache_dtype="bfloat16"),
    "wider cache": dict(dtype="bfloat16", cache_dtype="float32"),
    "a dtype for each cache": dict(dtype="bfloat16", cache_dtype=("float16", "bfloat16")),
    "float8, no scales": dict(cache_dtype=FLOAT8),
    "float8, scalar scales": dict(cache_dtype=FLOAT8, dtype="bfloat16", k_scale=0.03, v_scale=0.7, norm=Norm()),
    "float8, scales by head": dict(
        cache_dtype=FLOAT8, k_scale=np.float32([0.01, 3]), v_scale=np.float32([50, 0.1]), packing="grouped"
    ),
    "float8 saturates": dict(cache_dtype=FLOAT8, k_scale=1e-3, v_scale=2e-3, cache_index=0),
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(implementation, dtype):
    check_cache(implementation, d=32, dtype=dtype)


@pytest.mark.parametrize(**named(PLACES))
def test_where_tokens_are_stored(implementation, case):
    check_cache(implementation, **case)


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_cache(implementation, **case)


def store(implementation, qkv, k_cache, v_cache, **options):
    return apply_rope_and_cache(qkv, k_cache, v_cache, None, num_heads=1, implementation=implementation, **options)


def test_float8_rounds_every_value_to_nearest_even(implementation):
    v = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, -1, 1, 32)
    cache = np.zeros(v.shape, jnp.dtype(FLOAT8))
    qkv = np.concatenate([np.zeros_like(v), np.zeros_like(v), v], axis=2)
    _, _, stored = run(implementation, lambda *args: store(implementation, *args, cache_index=0), qkv, cache, cache)
    with np.errstate(invalid="ignore"):
        expected = np.clip(oracle.f64(v), -448, 448).astype(cache.dtype)
    np.testing.assert_array_equal(oracle.f64(stored), oracle.f64(expected))


def test_int64_slots_beyond_int32_write_nothing(implementation, x64):
    qkv, cache = normal((1, 3, 3, 8)), np.zeros((2, 2, 1, 8), np.float32)
    slots = np.int64([[2**32 + 1, 2, -(2**32)]])
    _, _, v_cache = run(
        implementation,
        lambda qkv, cache, s: store(implementation, qkv, cache, cache, slots=s, offset=0),
        qkv,
        cache,
        slots,
    )
    assert_close(v_cache, oracle.write_cache(cache, qkv[:, :, 2:], slots=slots))


def test_one_array_as_both_caches_is_left_unchanged(implementation):
    qkv, before = normal((2, 3, 3, 8)), normal((2, 4, 1, 8))
    cache = jnp.asarray(before.copy())
    q, k, v = oracle.split_qkv(qkv, 1, 1)
    written = [oracle.write_cache(before, values, cache_index=1) for values in (oracle.rotate(k), v)]
    assert_all_close(store(implementation, qkv, cache, cache, cache_index=1, offset=0), (oracle.rotate(q), *written))
    assert_same_bits(cache, before)


def test_decoding_token_by_token_equals_one_prefill(implementation):
    qkv, empty = normal((2, 6, 3, 16)), np.zeros((2, 6, 1, 16), np.float32)

    def decode(tokens, cache):
        def step(carry, token):
            index, *caches = carry
            q, *caches = store(implementation, token[:, None], *caches, cache_index=index, offset=index)
            return (index + 1, *caches), q[:, 0]

        (_, *caches), qs = jax.lax.scan(step, (0, cache, cache), tokens.swapaxes(0, 1))
        return qs.swapaxes(0, 1), *caches

    q, k, v = oracle.split_qkv(qkv, 1, 1)
    assert_all_close(run(implementation, decode, qkv, empty), (oracle.rotate(q), oracle.rotate(k), v))
