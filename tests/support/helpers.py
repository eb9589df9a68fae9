"""Inputs, comparisons and looks at compiled programs. Data stays in NumPy, so none of it compiles."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

DTYPES = ["float32", "bfloat16", "float16", "float64"]
LAYOUTS = ["bshd", "bhsd", "sbhd", "shd", "hsd", "bsd", "sbd", "sd"]
PAIRINGS = ["half", "interleaved"]


def allowing(*dtypes):
    """A context with 64-bit types on exactly when one of these dtypes needs them."""
    return jax.enable_x64(any(jnp.dtype(dtype).itemsize == 8 for dtype in dtypes))


def normal(shape, dtype="float32", seed=0):
    """Seeded normal values. Arrays of different shapes are unrelated, even with one seed."""
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(jnp.dtype(dtype))


def integers(shape, low=0, high=1000, dtype="int32", seed=0):
    """Seeded integers in [low, high)."""
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def shape_in(layout, b=2, s=5, h=3, d=16):
    return tuple({"b": b, "s": s, "h": h, "d": d}[axis] for axis in layout)


def _last_place(size, dtype):
    """The distance between neighbouring values of a dtype, around each of these magnitudes."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.ones_like(size)
    info = jnp.finfo(dtype)
    return np.exp2(np.floor(np.log2(np.maximum(size, float(info.smallest_normal))))) * float(info.eps)


def assert_close(actual, expected, dtype=None, *, tolerance=None):
    """Asserts that `actual` is the float64 value `expected`, rounded once to its dtype.

    Beyond that half unit in the last place, it allows the error of the arithmetic: `tolerance` times the
    largest expected value. The default for float32 arithmetic follows from cos and sin within 2e-6, each
    times one channel. NaNs must sit in the same places. `dtype`, if given, is the one `actual` must have.
    """
    actual, expected = np.asarray(actual), oracle.f64(expected)
    assert actual.shape == expected.shape
    assert dtype is None or actual.dtype == jnp.dtype(dtype)
    if tolerance is None:
        tolerance = 1e-12 if actual.dtype == np.float64 else 5e-6
    stored = actual.dtype
    size = np.where(np.isfinite(expected), np.abs(expected), 0)
    slack = tolerance * size.max(initial=0)
    allowed = _last_place(size + slack, stored) / 2 + slack
    actual = oracle.f64(actual)
    with np.errstate(invalid="ignore"):
        right = (np.abs(actual - expected) <= allowed) | (actual == expected)
    wrong = np.argwhere(~(right | (np.isnan(actual) & np.isnan(expected))))
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{len(wrong)} of {actual.size} {stored} values are wrong, shape {actual.shape}. "
            f"First at {at}: {actual[at]} is not {expected[at]} +- {allowed[at]:.1e}. "
            f"Last at {tuple(wrong[-1].tolist())}."
        )


def assert_all_close(actual, expected, *, tolerance=None):
    """`assert_close` on each leaf of two pytrees."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(got, wanted, tolerance=tolerance)


def assert_same_bits(actual, expected):
    """Asserts that the leaves of two pytrees agree in dtype, shape and every bit."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        bits = f"uint{8 * got.dtype.itemsize}"
        np.testing.assert_array_equal(got.view(bits), wanted.view(bits))


def compile_for(function, *args, **jit_options):
    return jax.jit(function, **jit_options).lower(*args).compile()


def kernel_calls(compiled):
    """The FFI target of each call to one of the package's kernels in a compiled program."""
    return re.findall(r'custom_call_target="(jax_rope_\w+)"', compiled.as_text())


def spec(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def nbytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def temporary_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def instructions_of_size(size, compiled):
    """The name of each kind of instruction in a compiled program whose result is an array of `size` elements."""
    found = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", compiled.as_text())
    return {name for shape, name in found if math.prod(map(int, shape.split(","))) == size}


def run(implementation, function, *args, kernels=1, repeats=0, **jit_options):
    """`jit(function)(*args)` as NumPy arrays. "native" must call at least `kernels` kernels, "xla" none.

    The program then runs `repeats` more times, and must give the same bits.
    """
    compiled = compile_for(function, *args, **jit_options)
    calls = kernel_calls(compiled)
    assert len(calls) >= kernels if implementation == "native" else not calls
    results = jax.device_get(compiled(*args))
    for _ in range(repeats):
        assert_same_bits(compiled(*args), results)
    return results


def with_vjp(function):
    """`function(*args)` to `both(cotangent, *args) -> (result, gradients)`, so one program has both."""

    def both(cotangent, *args):
        result, pullback = jax.vjp(function, *args)
        return result, pullback(cotangent)

    return both


def assert_refused(function, *words):
    """Asserts a `ValueError` or `TypeError` whose message holds each of these patterns, as a whole word."""
    with pytest.raises((ValueError, TypeError)) as raised:
        function()
    message = str(raised.value)
    for word in words:
        assert re.search(rf"(?<![a-z0-9]){word}(?![a-z0-9])", message), f"{word!r} is not in: {message}"
