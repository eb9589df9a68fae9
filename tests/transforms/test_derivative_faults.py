"""Derivatives that once went wrong: under `vmap`, in 16 bits, and from run to run."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import SUM_TOLERANCE, Norm, Table, check_qkv
from helpers import assert_all_close, assert_close, integers, normal, run, spec, with_vjp

import jax_rope
from jax_rope import LayerNorm, RMSNorm, apply_rope, apply_rope_tables
from jax_rope._ops.rotation.lookup import sum_by_row
from jax_rope.compat import apex

X, W = normal((1, 2, 3, 8)), normal((8,))
BY_AXIS = {"per": "pair", "axes": (0,) * 8 + (1,) * 16 + (2,) * 16}


def normed(implementation, x, weight):
    return apply_rope(x, norm=RMSNorm(weight), implementation=implementation)


def expected(x, weight):
    return oracle.rotate(oracle.rms_norm(x, weight))


def test_jacfwd_in_a_weight(implementation):
    jacobian = run(implementation, jax.jacfwd(lambda w: normed(implementation, X, w)), W, kernels=0)
    assert_close(jacobian, np.stack([expected(X, unit) for unit in np.eye(8)], axis=-1))


def test_hessian_in_a_weight(implementation):
    hessian = run(implementation, jax.hessian(lambda w: (normed(implementation, X, w) ** 2).sum()), W, kernels=0)
    assert_close(hessian, np.diag(2 * (oracle.rms_norm(X) ** 2).sum((0, 1, 2))), tolerance=SUM_TOLERANCE)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)], ids=["primal alone", "tangent alone"])
@pytest.mark.parametrize("operand", ["x", "weight", "bias", "inv_freq"])
def test_vmap_of_a_jvp_that_maps_one_side(operand, in_axes):
    operands = {"x": X, "weight": W, "bias": normal((8,), seed=1), "inv_freq": normal((4,))}
    shape = operands[operand].shape
    args = [normal(shape if axis is None else (5, *shape), seed=2 + i) for i, axis in enumerate(in_axes)]

    def results(implementation):
        def op(value):
            x, weight, bias, inv_freq = (operands | {operand: value}).values()
            return apply_rope(x, norm=LayerNorm(weight, bias), inv_freq=inv_freq, implementation=implementation)

        return run(implementation, jax.vmap(lambda value, tangent: jax.jvp(op, (value,), (tangent,)), in_axes), *args)

    assert_all_close(results("native"), results("xla"))


@pytest.mark.parametrize("use", ["as it is", "scaled first", "in a scan"])
def test_per_example_gradients_of_a_shared_weight_keep_its_dtype(implementation, use):
    xs, weight, cotangent = normal((4, *X.shape)), W.astype(jnp.bfloat16), normal(X.shape, seed=1)

    def loss(weight, x):
        def once(weight):
            return (normed(implementation, x, weight) * cotangent).sum()

        if use == "in a scan":
            return jax.lax.scan(lambda total, _: (total + once(weight), None), np.float32(0), length=2)[0] / 2
        return once(weight * 2) / 2 if use == "scaled first" else once(weight)

    gradients = run(implementation, jax.vmap(jax.grad(loss), (None, 0)), weight, xs)
    turned = oracle.rotate(cotangent, transpose=True)
    assert_close(gradients, [oracle.rms_norm_vjp(x, turned, weight)[1] for x in xs], "bfloat16")


@pytest.mark.parametrize("operand", ["positions", "inv_freq"])
def test_second_derivatives_of_the_angles_survive_a_scan(implementation, operand):
    """Differentiating a `scan` inlines a `custom_jvp` in its body, and the next derivative sees what lies inside."""
    operands = {"positions": normal((2,)), "inv_freq": normal((4,))}

    def once(value):
        return apply_rope(X, **operands | {operand: value}, implementation=implementation).sum()

    def scanned(value):
        return jax.lax.scan(lambda _, value: (None, once(value)), None, value[None])[1][0]

    def second(function):
        return run(
            implementation,
            jax.grad(lambda value: sum(map(jnp.sum, jax.value_and_grad(function)(value)))),
            operands[operand],
            kernels=0,
        )

    assert_close(second(scanned), second(once), tolerance=SUM_TOLERANCE)


def shared_by_q_and_k(x, table, **options):
    return apply_rope_tables((x[:, :, :2], x[:, :, 2:]), table, 0 * table, per="channel", **options)


def shared_in_a_projection(x, table, **options):
    tables = jax_rope.Tables(table, 0 * table, per="channel")
    return jax_rope.apply_rope_qkv((x[:, :, :2], x[:, :, 2:], x[:, :, 2:]), None, tables, **options)


def shared_by_joined_inputs(x, table, **options):
    first, second = ((part, 0 * part, part) for part in (x[:, :, :2], x[:, :, 2:].repeat(2, axis=2) / 2))
    tables = jax_rope.Tables(table, 0 * table, per="channel")
    return jax_rope.apply_rope_joint([first, second], np.int32([0, 0]), tables, **options)


def shared_by_tokens(x, table, **options):
    x = x.swapaxes(1, 2)
    return apply_rope_tables(x, table, 0 * table, per="channel", positions=np.int32([0, 0, 0]), **options)


def shared_under_vmap(x, table, **options):
    return jax.vmap(lambda x: apply_rope_tables(x, table, 0 * table, per="channel", layout="bsd", **options), 2)(x)


@pytest.mark.parametrize(("dtype", "large"), [("bfloat16", 256), ("float16", 2048)])
@pytest.mark.parametrize(
    "op", [shared_by_q_and_k, shared_in_a_projection, shared_by_joined_inputs, shared_by_tokens, shared_under_vmap]
)
def test_a_16_bit_tables_gradient_is_summed_and_then_rounded(implementation, op, dtype, large):
    """`large + 1` rounds to `large`, so a rounded partial sum leaves 0."""
    x = np.broadcast_to(np.float32([large, 1, -large])[:, None], (1, 1, 3, 8)).astype(jnp.dtype(dtype))

    def gradient(x, table):
        results, pullback = jax.vjp(lambda table: op(x, table, implementation=implementation), table)
        return results, pullback(jax.tree.map(jnp.ones_like, results))[0]

    assert_close(run(implementation, gradient, x, np.ones((1, 8), x.dtype))[1], np.ones((1, 8)), dtype)


def test_so_is_that_of_a_table_that_a_row_of_patches_shares(implementation):
    """The first patch's two heads contribute 257, and the second's -256."""
    x = np.broadcast_to(np.float32([[256, 1], [-256, 0]])[..., None], (1, 2, 2, 8)).astype(jnp.bfloat16)
    table = np.ones((1, 2, 1, 4), x.dtype)

    def op(cos_h):
        return apex.fused_apply_rotary_pos_emb_2d(x, 1, 2, cos_h, table, table, table, implementation=implementation)

    _, (gradient,) = run(implementation, with_vjp(op), np.ones_like(x), table[:, :1])
    assert_close(gradient, np.ones((1, 1, 1, 4)), "bfloat16")


def test_the_gradient_of_tables_read_twice_is_the_same_on_every_run(implementation):
    """A scatter that adds with atomics, as XLA's does on a GPU, takes the repeats in any order."""
    xs, cotangents = (tuple(normal((1, 217, heads, 80), seed=seed) for heads in (4, 2, 1)) for seed in (0, 1))
    cos, sin = normal((3, 1722, 40)), normal((3, 1722, 40), seed=1)
    positions = integers((3, 1, 217), 0, 30) * 59

    def program(cotangents, xs, cos, sin, positions):
        def op(cos, sin):
            return apply_rope_tables(xs, cos, sin, positions=positions, implementation=implementation, **BY_AXIS)

        return with_vjp(op)(cotangents, cos, sin)

    _, gradients = run(implementation, program, cotangents, xs, cos, sin, positions, repeats=20)
    x, cotangent = np.concatenate(xs, 2), np.concatenate(cotangents, 2)
    assert_all_close(gradients, oracle.tables_vjp(x, cotangent, cos.shape, positions=positions, **BY_AXIS))


def test_so_is_that_of_tables_in_a_projection(implementation):
    check_qkv(implementation, b=3, s=217, d=64, table=Table("channel"), norm=Norm(), learned=True, repeats=20)


def test_no_scatter_adds_up_the_gradient_of_tables_on_a_gpu():
    """One scatter may be in order by itself, but XLA merges those of several arrays into one that is not."""
    xs, tables = [spec(1, 217, heads, 80) for heads in (4, 2, 1)], [spec(3, 1722, 40, dtype="float32")] * 2

    def program(xs, tables, positions):
        def op(cos, sin):
            return apply_rope_tables(tuple(xs), cos, sin, positions=positions, implementation="xla", **BY_AXIS)

        return with_vjp(op)(tuple(xs), *tables)

    traced = jax.jit(program).trace(xs, tables, spec(3, 1, 217, dtype="int32"))
    assert "stablehlo.scatter" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "stablehlo.scatter" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("tokens", [1, 2, 16, 217])
def test_the_sum_that_a_gpu_takes_instead_is_right(tokens):
    values, rows = normal((3, 2, tokens, 1, 1, 4)), integers((3, 2, tokens, 1, 1, 1), 0, 9)
    hits = rows == np.arange(11)[:, None]
    sums = jax.jit(lambda values, rows: sum_by_row(values, rows, 11, sequence_axis=-4))(values, rows)
    assert_close(sums, (oracle.f64(values) * hits).sum(2, keepdims=True))
