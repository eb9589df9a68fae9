"""The accuracy that every implementation promises: exact angles, one rounding, repeatable bits."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import named
from helpers import PAIRINGS, allowing, assert_close, assert_same_bits, integers, normal, run, with_vjp

from jax_rope import LayerNorm, RMSNorm, Rope, apply_rope, apply_rope_qkv, apply_rope_tables

pytestmark = pytest.mark.optimized  # A fused multiply-add could change the roundings that exact angles rest on.

LOWEST, HIGHEST = -(2**31), 2**31 - 1
POWERS = [sign * (2**power + step) for power in range(31) for step in (-1, 0, 1) for sign in (1, -1)]
POSITIONS = np.int32([LOWEST, HIGHEST, *POWERS, *integers((324,), LOWEST, HIGHEST)])

ANGLES = {
    "any int32 position": dict(positions=POSITIONS),
    "a long context's theta": dict(positions=POSITIONS, inv_freq=oracle.frequencies(64, 1e8)),
    "large and negative frequencies": dict(positions=POSITIONS, inv_freq=3 * normal((32,))),
    "frequencies by head": dict(positions=POSITIONS, inv_freq=normal((1, 32))),
    "sums above int32": dict(positions=POSITIONS, offset=np.int32(HIGHEST)),
    "sums below int32": dict(positions=POSITIONS, offset=np.int32([LOWEST])),
    "default positions past int32": dict(offset=np.int32(HIGHEST - 100)),
    "uint32 positions": dict(positions=POSITIONS.view(np.uint32)),
    "narrow positions with a wide offset": dict(positions=POSITIONS.astype(np.int8), offset=np.int32(1000)),
    "float positions": dict(positions=POSITIONS.astype(np.float32) / np.float32(7)),
    "fractions beside a large offset": dict(positions=normal((512,)), offset=np.int32(2**24 + 1)),
}


def unit_pairs(tokens, dtype):
    """(1, 0) in every pair, which turns into cos and sin themselves."""
    x = np.zeros((1, tokens, 1, 64), jnp.dtype(dtype))
    x[..., :32] = 1
    return x


def assert_angles_are_exact(implementation, dtype="float32", **operands):
    x = unit_pairs(512, dtype)

    def program(x, operands):
        return with_vjp(lambda x: apply_rope(x, implementation=implementation, **operands))(x, x)

    y, (dx,) = run(implementation, program, x, operands, kernels=2)
    np.testing.assert_allclose(y, oracle.rotate(x, **operands), rtol=0, atol=2e-6)
    np.testing.assert_allclose(dx, oracle.rotate(x, transpose=True, **operands), rtol=0, atol=2e-6)


def test_the_oracle_agrees_with_rational_arithmetic():
    turn = 2 * Fraction("3.14159265358979323846264338327950288419716939937510")
    inv_freq = oracle.frequencies(16)
    angles = [[float(int(p) * Fraction(float(f)) % turn) for f in inv_freq] for p in POSITIONS]
    cos, sin = oracle.cos_sin(POSITIONS[:, None], inv_freq)
    np.testing.assert_allclose([cos, sin], [np.cos(angles), np.sin(angles)], rtol=0, atol=1e-14)


def test_the_comparison_notices_a_second_rounding():
    exact = normal((4096,), "float64")
    assert_close(exact.astype(jnp.bfloat16), exact)
    with pytest.raises(AssertionError):
        assert_close(exact.astype(np.float16).astype(jnp.bfloat16), exact)


@pytest.mark.parametrize(**named(ANGLES))
def test_cos_and_sin_are_within_2e_6(implementation, case):
    assert_angles_are_exact(implementation, **case)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["any int32 position", "large and negative frequencies", "sums above int32"])
def test_so_they_are_before_a_16_bit_result_is_rounded(implementation, name, dtype):
    """Entries near zero, or near the middle between two 16-bit numbers, show an error of that size."""
    x = unit_pairs(512, dtype)
    y = run(implementation, lambda x, rest: apply_rope(x, implementation=implementation, **rest), x, ANGLES[name])
    assert_close(y, oracle.rotate(x, **ANGLES[name]), dtype, tolerance=2e-6)


@pytest.mark.parametrize(
    **named(
        {
            "float64 frequencies": dict(positions=POSITIONS, inv_freq=1e4 ** -np.linspace(0, 1, 32)),
            "float64 positions": dict(positions=POSITIONS / 7),
            "int64 positions": dict(positions=POSITIONS.astype(np.int64)),
            "float64 x": dict(positions=POSITIONS, dtype="float64"),
        }
    )
)
def test_64_bit_operands_are_not_rounded(implementation, x64, case):
    assert_angles_are_exact(implementation, **case)


@pytest.mark.parametrize(
    ("position_dtype", "dtype"),
    [("int32", "float32"), ("float32", "float32"), ("int64", "float32"), ("float64", "float64")],
)
def test_an_angle_is_exact_below_2_to_the_50_and_nan_from_there(implementation, position_dtype, dtype):
    largest = 30 if position_dtype == "int32" else 62
    positions = np.exp2(np.linspace(0, largest, 254)) * np.resize([1, -1], 254)
    positions = np.append(positions, [2**30, 2**30 - 64]).astype(position_dtype)
    inv_freq = np.append(np.exp2(np.linspace(-10, 40, 31)) * np.resize([1, 1, -1], 31), 2**20).astype(np.float32)
    x = unit_pairs(256, dtype)

    def program(x, positions, inv_freq):
        return with_vjp(lambda x: apply_rope(x, positions, inv_freq=inv_freq, implementation=implementation))(x, x)

    with allowing(position_dtype):
        y, (dx,) = run(implementation, program, x, positions, inv_freq, kernels=2)
    too_large = np.tile(np.abs(oracle.f64(positions)[:, None] * inv_freq) >= 2.0**50, 2)[:, None]
    for actual, transpose in ((y, False), (dx, True)):
        expected = oracle.rotate(x, positions, inv_freq=inv_freq, transpose=transpose)
        np.testing.assert_allclose(actual, np.where(too_large, np.nan, expected), rtol=0, atol=2e-6)


NORMS = {
    "RMSNorm": (RMSNorm, oracle.rms_norm, oracle.rms_norm_vjp),
    "LayerNorm": (LayerNorm, oracle.layer_norm, oracle.layer_norm_vjp),
}


def tokens_of_size(sizes, dtype="float32"):
    return (normal((1, len(sizes), 2, 64), "float64") * np.reshape(sizes, (-1, 1, 1))).astype(jnp.dtype(dtype))


def normed(implementation, kind, **fields):
    norm = NORMS[kind][0](**fields)
    return lambda x: apply_rope(x, rope=Rope.identity(), norm=norm, implementation=implementation)


@pytest.mark.parametrize(("eps", "smallest", "over"), [(1e-6, -30, "head"), (0.0, -15, "head"), (1e-6, 0, "all_heads")])
@pytest.mark.parametrize("kind", NORMS)
def test_a_norm_and_its_derivatives_are_right_over_its_whole_range(implementation, kind, eps, smallest, over):
    """Cotangents are small, as a mean loss makes them. With no weight the Jacobian is symmetric."""
    x = tokens_of_size(10.0 ** np.arange(smallest, 19))
    change = normal(x.shape, seed=1) * np.float32(1e-9)
    op = normed(implementation, kind, eps=eps, over=over)

    def program(x, change):
        y, (dx,) = with_vjp(op)(change, x)
        return y, dx, jax.jvp(op, (x,), (change,))[1]

    _, forward, backward = NORMS[kind]
    derivative = backward(x, change, eps=eps, over=over)[0]
    expected = forward(x, eps=eps, over=over), derivative, derivative
    for actual, wanted in zip(run(implementation, program, x, change, kernels=2), expected, strict=True):
        for token in range(x.shape[1]):
            assert_close(actual[:, token], wanted[:, token])


@pytest.mark.parametrize("kind", NORMS)
def test_a_norms_second_derivative_scales_with_its_input(implementation, kind):
    """With no `eps`, the gradient at c x is that at x over c. So is its change along c v."""
    sizes = np.float32([1, 2.0**-48, 2.0**58]).reshape(-1, 1, 1)
    x, direction, cotangent = (np.repeat(normal((1, 1, 2, 64), seed=seed), 3, 1) for seed in range(3))
    op = normed(implementation, kind, eps=0.0)

    def program(x, direction):
        return jax.jvp(lambda x: with_vjp(op)(cotangent, x)[1][0], (x,), (direction,))[1]

    found = run(implementation, program, x * sizes, direction * sizes, kernels=0) * sizes
    assert np.abs(found[:, 0]).max() > 0.1
    assert_close(found, np.broadcast_to(found[:, :1], found.shape))


@pytest.mark.parametrize(
    ("dtype", "size", "eps"),
    [("float32", 4e18, 1e-6), ("bfloat16", 1e30, 1e-6), ("float64", 1e160, 1e-6), ("float32", 1e-25, 0.0)],
)
@pytest.mark.parametrize("kind", NORMS)
def test_a_head_whose_squares_leave_the_range_is_nan_and_spoils_no_other(implementation, kind, dtype, size, eps):
    x = tokens_of_size([1, size], dtype)
    x[0, 1, 1] = x[0, 0, 1]
    spoiled = np.zeros(x.shape, bool)
    spoiled[0, 1, 0] = True
    op = normed(implementation, kind, eps=eps)

    def program(x, change):
        return with_vjp(op)(change, x), jax.jvp(op, (x,), (change,))[1]

    with allowing(dtype):
        results = run(implementation, program, x, normal(x.shape, dtype, seed=1), kernels=2)
    for actual in map(oracle.f64, jax.tree.leaves(results)):
        # Squares that vanish are a division by zero, which may give an infinity too.
        np.testing.assert_array_equal(np.isnan(actual) if eps else ~np.isfinite(actual), spoiled)


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_scores_depend_on_distance_alone_at_any_offset(implementation, pairing):
    offsets = np.int32([0, 131_071, 2**24, HIGHEST - 8, LOWEST])
    xs = tuple(np.repeat(normal((1, 8, 1, 128), seed=seed), len(offsets), axis=0) for seed in (0, 1))

    def op(xs, offsets):
        return apply_rope(xs, rope=Rope(128, pairing=pairing), offset=offsets, implementation=implementation)

    q, k = run(implementation, op, xs, offsets)
    scores = np.einsum("bshd,bthd->bst", oracle.f64(q), oracle.f64(k))
    assert_close(scores, np.broadcast_to(scores[0], scores.shape), tolerance=1e-5)


@pytest.mark.parametrize("d", [32, 2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_value_is_read_and_rounded_to_nearest_even(implementation, dtype, d):
    """1.5 x is exact in float32, and is a tie, a subnormal or an overflow for many x."""
    x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    with np.errstate(invalid="ignore", over="ignore"):
        size = np.abs(x.astype(np.float32))
        # Backends may flush float32's own subnormals.
        x = np.where(np.isfinite(size) & (size >= 2.0**-126), x, np.ones_like(x)).reshape(1, -1, 1, d)
        expected = (1.5 * oracle.f64(x)).astype(x.dtype)
    table = np.ones((x.shape[1], d // 2), np.float32)

    def op(x, cos, sin):
        return apply_rope_tables(x, cos, sin, per="pair", implementation=implementation)

    assert_same_bits(run(implementation, op, x, 1.5 * table, 0 * table), expected)


def test_every_run_gives_the_same_bits(implementation):
    """Large enough that many threads or blocks add to each parameter's gradient."""
    qkv = normal((3, 1031, 9, 64))
    cotangents = oracle.split_qkv(normal(qkv.shape, seed=1), 7, 1)

    def op(qkv, q_weight, k_weight, inv_freq):
        norms = {"q_norm": RMSNorm(q_weight), "k_norm": RMSNorm(k_weight)}
        return apply_rope_qkv(
            qkv, num_heads=7, num_kv_heads=1, inv_freq=inv_freq, implementation=implementation, **norms
        )

    args = (cotangents, qkv, normal((64,)), normal((64,), seed=1), oracle.frequencies(64))
    program = jax.jit(with_vjp(op))
    first = program(*args)
    for _ in range(4):
        assert_same_bits(program(*args), first)


def test_table_gradients_have_the_same_bits_on_every_run(implementation):
    """Thousands of tokens share each row, so a scatter with atomic additions would vary."""
    x, table, positions = normal((3, 1031, 2, 16)), normal((3, 8)), integers((3, 1031), 0, 3)

    @jax.jit
    def program(x, table, positions):
        options = {"per": "pair", "positions": positions, "implementation": implementation}
        return with_vjp(lambda cos, sin: apply_rope_tables(x, cos, sin, **options))(x[::-1], table, table)

    first = program(x, table, positions)
    for _ in range(4):
        assert_same_bits(program(x, table, positions), first)
