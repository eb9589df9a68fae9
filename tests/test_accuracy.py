"""The accuracy that every implementation promises: exact angles, one rounding, repeatable bits."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import named
from helpers import PAIRINGS, assert_close, assert_same_bits, integers, normal, run, with_vjp

from jax_rope import RMSNorm, Rope, apply_rope, apply_rope_qkv, apply_rope_tables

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


def assert_angles_are_exact(implementation, dtype="float32", **operands):
    """Turns (1, 0) in every pair, which gives cos and sin themselves, forward and backward."""
    x = np.zeros((1, 512, 1, 64), dtype)
    x[..., :32] = 1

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
