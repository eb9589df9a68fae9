"""int8 caches with a fixed scale, and `Quantized` caches, whose scales the kernel works out."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import Norm, Scaled, check_cache, named
from helpers import DTYPES, allowing, assert_close, assert_same_bits, normal, run
from sampling import FLOAT8

import jax_rope
from jax_rope import Rope

BY_HEAD = dict(k_scale=np.float32([0.01, 3]), v_scale=np.float32([0.05, 0.1]))
OUTSIDE = np.int32([[-1, 16, 0, 2**31 - 1, 15], [-(2**31), -16, 17, 6, -1]])
CASES = {
    "int8": dict(cache_dtype="int8", k_scale=0.03, v_scale=0.01, norm=Norm()),
    "int8, scales by head, one array": dict(cache_dtype="int8", **BY_HEAD, cache_layout="ps(h2)d", packing="grouped"),
    "float8, scales by head, one array": dict(cache_dtype=FLOAT8, **BY_HEAD, cache_layout="ps(2h)d"),
    "scaled int8, slots outside": dict(cache_dtype=Scaled(), slots=OUTSIDE),
    "scaled float8, d kept": dict(cache_dtype=Scaled(FLOAT8, keepdims=True), cache_layout="bhsd", cache_index=5),
    "scaled, one array": dict(cache_dtype=Scaled(), cache_layout="l(h2)psd", layer=1, v_norm=Norm()),
    "scaled over the whole head, not the span": dict(cache_dtype=Scaled(), d=22, dim=6, span="back", scale=0.1),
    "scaled after a late norm": dict(cache_dtype=Scaled(), norm=Norm(over="all_heads", after_rope=True)),
    "scaled k beside a plain v": dict(cache_dtype=(Scaled(), "bfloat16")),
    "fixed k beside a scaled v": dict(cache_dtype=("int8", Scaled(FLOAT8, "float16")), k_scale=0.05),
}


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_cache(implementation, **case)


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_of_the_input_and_the_scales(implementation, dtype):
    check_cache(implementation, dtype=dtype, cache_dtype=(Scaled("int8", dtype), Scaled(FLOAT8, "bfloat16")))


def stored(implementation, heads, cache, **options):
    """What a cache [1, 1, K, D] holds of `heads` [K, D]. They are written as k and as v, which must agree."""
    x = heads[None, None]

    def op(x, cache):
        settings = dict(cache_index=0, implementation=implementation, **options)
        return jax_rope.apply_rope_and_cache((x, x, x), cache, cache, None, Rope.identity(), **settings)[1:]

    k_cache, v_cache = run(implementation, op, x, cache)
    assert_same_bits(k_cache, v_cache)
    return [leaf[0, 0] for leaf in k_cache] if isinstance(k_cache, tuple) else k_cache[0, 0]


def empty(heads, values="int8", scales="float32"):
    shape = (1, 1, *heads.shape)
    return jax_rope.Quantized(np.zeros(shape, jnp.dtype(values)), np.zeros(shape[:-1], jnp.dtype(scales)))


@pytest.mark.parametrize("d", [32, 2])
def test_int8_rounds_every_value_to_nearest_even_and_nan_to_zero(implementation, d):
    heads = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(-1, d)
    found = stored(implementation, heads, np.ones((1, 1, *heads.shape), np.int8), k_scale=0.5, v_scale=0.5)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, np.nan_to_num(np.clip(np.rint(oracle.f64(heads) * 2), -127, 127)))


def test_int8_divides_by_a_scale_whose_inverse_is_inexact(implementation):
    """Each quotient is exactly a tie, which a product with the rounded inverse misses."""
    ties = np.arange(-128, 128).reshape(-1, 32) + 0.5
    for scale in (3.0, 41.0):
        heads, cache = (ties * scale).astype(np.float32), np.zeros((1, 1, *ties.shape), np.int8)
        found = stored(implementation, heads, cache, k_scale=scale, v_scale=scale)
        np.testing.assert_array_equal(found, np.clip(np.rint(ties), -127, 127))


@pytest.mark.parametrize(("values", "largest"), [("int8", 127), (FLOAT8, 448)])
@pytest.mark.parametrize("d", [128, 6])
def test_a_nan_or_infinity_gives_its_own_head_a_nan_scale(implementation, values, largest, d):
    heads = normal((7, d))
    heads[1, 0], heads[2, -1], heads[4, 3], heads[5, 2] = np.nan, np.nan, np.inf, -np.inf
    found, scales = stored(implementation, heads, empty(heads, values))
    assert np.isnan(scales).tolist() == [False, True, True, False, True, True, False]
    sound = [0, 3, 6]
    assert_close(scales[sound], np.abs(oracle.f64(heads[sound])).max(axis=1) / largest)
    assert_close(found[sound], oracle.f64(heads[sound]) / scales[sound, None])


@pytest.mark.parametrize("dtype", DTYPES)
def test_scales_stay_in_their_dtypes_positive_normal_range(implementation, dtype):
    heads = np.float32([0, 1e-37, 1e-4, 1, 1e8, 3e38])[:, None] * np.linspace(-1, 0.9, 32, dtype=np.float32)
    heads[np.abs(heads) < 2e-38] = 0  # XLA's CPU backend flushes subnormal inputs.
    with allowing(dtype):
        found, scales = stored(implementation, heads, empty(heads, scales=dtype))
    info = jnp.finfo(jnp.dtype(dtype))
    expected = oracle.head_scales(heads, 127, (float(info.smallest_normal), float(info.max)))
    for head in range(len(heads)):
        if dtype != "float64" or head > 1:  # Below, the quotient underflows in the input's arithmetic.
            assert_close(scales[head : head + 1], expected[head], dtype, tolerance=2e-7)
        assert float(info.smallest_normal) <= float(scales[head]) <= float(info.max)
        assert_close(found[head], np.clip(oracle.f64(heads[head]) / float(scales[head]), -127, 127))


def test_quantized_is_a_named_tuple():
    cache = jax_rope.Quantized(values=1, scales=2)
    assert (tuple(cache), cache._fields) == ((1, 2), ("values", "scales"))
