"""Norms in the rotation, forward and backward: their dtypes, reach, order, centring and parameters' shapes."""

import pickle

import jax
import numpy as np
import oracle
import pytest
from checks import Norm, check_qkv, check_rope, named
from helpers import DTYPES, assert_close, assert_refused, assert_same_bits, normal, run, with_vjp
from sampling import rope_case, seeds

from jax_rope import LayerNorm, RMSNorm, Rope, apply_rope, apply_rope_qkv

CASES = {
    "interleaved": dict(pairing="interleaved", layout="bhsd"),
    "no weight": dict(norm=Norm(None)),
    "weight offset": dict(norm=Norm(weight_offset=1.0)),
    "weight offset, 16-bit weight": dict(norm=Norm("bfloat16", weight_offset=1.0)),
    "16-bit weights": dict(dtype="bfloat16", norm=(Norm("bfloat16"), Norm("float16"))),
    "settings for each array": dict(norm=(Norm(eps=0.5), Norm(eps=1e-2, weight_offset=-2.0))),
    "only q": dict(norm=(Norm(), None)),
    "only k": dict(norm=(None, Norm())),
    "front span": dict(dim=4, span="front", scale=1.5),
    "back span, different widths": dict(d=(24, 9), dim=8, span="back"),
    "axes and blocks": dict(axes=(0, 0, 0, 0, 1, 1, 1, 1), blocks=2, layout="shd"),
    "inv_freq by head": dict(heads=(2, 2), inv_freq=normal((2, 8)), offset=np.int32([1, 2])),
    "identity": dict(identity=True, d=(16, 7)),
    "in place, partial": dict(inplace=True, dim=8, span="front"),
    "no head axis": dict(layout="bsd"),
    "five arrays": dict(heads=(1, 2, 3, 2, 1), norm=(Norm(), None, Norm(None), Norm(), Norm())),
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(implementation, dtype):
    check_rope(implementation, d=32, dtype=dtype, norm=Norm(dtype))


@pytest.mark.parametrize("s", [3, 601], ids=["few tokens", "many tokens"])
@pytest.mark.parametrize("d", [48, 24, 12])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_each_dtype_at_each_vector_width(dtype, d, s):
    """The kernels are compiled separately for each of these."""
    check_rope("native", s=s, d=d, dtype=dtype, norm=(Norm(), None))


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_rope(implementation, **{"norm": Norm(), **case})


def test_only_the_weight_is_a_leaf():
    weight = normal((16,))
    assert [leaf.shape for leaf in jax.tree.leaves(RMSNorm(weight, eps=1e-5))] == [(16,)]
    assert jax.tree.leaves(RMSNorm()) == []


def test_a_norm_can_be_passed_to_jit_and_differentiated(implementation):
    x, cotangent, weight = normal((2, 5, 3, 16)), normal((2, 5, 3, 16), seed=1), normal((16,))
    op = with_vjp(lambda norm: apply_rope(x, norm=norm, implementation=implementation))
    y, (gradient,) = run(implementation, op, cotangent, RMSNorm(weight, 0.1, 1.0), kernels=2)
    assert_close(y, oracle.rotate(oracle.rms_norm(x, weight, 0.1, 1.0)))
    turned = oracle.rotate(cotangent, transpose=True)
    assert_close(gradient.weight, oracle.rms_norm_vjp(x, turned, weight, 0.1, 1.0)[1])


def test_one_weight_for_q_and_k_gets_both_gradients(implementation):
    x, cotangent, weight = normal((2, 5, 4, 16)), normal((2, 5, 4, 16), seed=1), normal((16,))

    def op(weight):
        xs = (x[:, :, :3], x[:, :, 3:])
        return apply_rope(xs, norm=(RMSNorm(weight),) * 2, implementation=implementation)

    _, (gradient,) = run(implementation, with_vjp(op), (cotangent[:, :, :3], cotangent[:, :, 3:]), weight)
    assert_close(gradient, oracle.rms_norm_vjp(x, oracle.rotate(cotangent, transpose=True), weight)[1])


@pytest.mark.parametrize(("dtype", "size"), [("float16", 1e4), ("bfloat16", 1e-4), ("float32", 0.0)])
def test_huge_tiny_and_zero_heads(implementation, dtype, size):
    """Squares that overflow float16; heads where eps decides the result; a weight with a zero in it."""
    x = (size * normal((2, 5, 3, 32))).astype(jax.numpy.dtype(dtype))
    cotangent, weight = normal(x.shape, dtype, 1), normal((32,))
    weight[3] = 0

    def op(x, weight):
        return apply_rope(x, norm=RMSNorm(weight), implementation=implementation)

    y, (dx, dweight) = run(implementation, with_vjp(op), cotangent, x, weight, kernels=2)
    expected_dx, expected_dweight = oracle.rms_norm_vjp(x, oracle.rotate(cotangent, transpose=True), weight)
    assert_close(y, oracle.rotate(oracle.rms_norm(x, weight)))
    assert_close(dx, expected_dx)
    assert_close(dweight, expected_dweight)


LAYER = dict(centered=True, bias="float32")
WIDE = dict(over="all_heads")
OVER = ["head", "all_heads"]

KINDS = {
    "all heads": dict(norm=Norm(**WIDE, shape="(hd)")),
    "all heads, shared weight, heads before tokens": dict(norm=Norm(**WIDE), layout="bhsd"),
    "all heads, no weight, partial": dict(norm=Norm(None, **WIDE), dim=8, span="back"),
    "all heads, in place": dict(norm=Norm(**WIDE, shape="hd"), inplace=True, dim=8, span="front"),
    "all heads, no head axis": dict(norm=Norm(**WIDE), layout="bsd"),
    "all heads for q alone": dict(norm=(Norm(**WIDE), Norm())),
    "weights by head, H equal to D": dict(norm=Norm(shape="hd", weight_offset=1.0), heads=(8, 8), d=8),
    "after the rope, scaled, partial": dict(norm=Norm(after_rope=True, eps=0.5), scale=3.0, dim=8, span="front"),
    "after the rope for k alone": dict(norm=(Norm(), Norm(after_rope=True)), pairing="interleaved"),
    "layer norm": dict(norm=Norm(**LAYER), scale=1.5, dim=8, span="back"),
    "layer norm, bare": dict(norm=Norm(None, centered=True)),
    "layer norm, bias alone": dict(norm=Norm(None, **LAYER, shape="hd")),
    "layer norm, bias by head, shared weight": dict(norm=Norm(**LAYER, bias_shape="hd")),
    "layer norm, identity": dict(norm=Norm(**LAYER, after_rope=True), identity=True, d=7),
    "a kind for each of four arrays": dict(
        heads=(3, 1, 2, 5), norm=(Norm(**WIDE), Norm(**LAYER), None, Norm(after_rope=True, shape="hd"))
    ),
    "learned frequencies, after the rope": dict(norm=Norm(after_rope=True), inv_freq=normal((8,)), learned=True),
    "no tokens": dict(norm=Norm(**LAYER, **WIDE, shape="hd"), s=0),
    "no heads in k": dict(norm=Norm(**LAYER, **WIDE), heads=(3, 0)),
}


@pytest.mark.filterwarnings("ignore:Mean of empty slice", "ignore:invalid value encountered")
@pytest.mark.parametrize(**named(KINDS))
def test_kinds(implementation, case):
    check_rope(implementation, **case)


@pytest.mark.parametrize("dtype", DTYPES)
def test_everything_at_once_in_each_dtype(implementation, dtype):
    norm = Norm(dtype, centered=True, bias=dtype, over="all_heads", after_rope=True, shape="hd")
    check_rope(implementation, dtype=dtype, norm=norm)


@pytest.mark.parametrize(**seeds(native=24, xla=6))
def test_random_combinations(implementation, seed):
    check_rope(implementation, **rope_case(seed))


@pytest.mark.parametrize(
    "case",
    [
        dict(v_norm=Norm(None), norm=Norm()),
        dict(v_norm=Norm(**LAYER, **WIDE, shape="hd"), packing="grouped"),
        dict(v_norm=Norm(after_rope=True), scale=2.0, packing=None, d=(16, 16, 10)),
        dict(norm=Norm(**WIDE, shape="(hd)"), packing="grouped", flat=True),
    ],
    ids=["on v too", "on v alone, grouped", "after_rope means nothing to v", "all heads, across groups"],
)
def test_norms_of_a_projection(implementation, case):
    check_qkv(implementation, **case)


@pytest.mark.parametrize("over", OVER)
@pytest.mark.parametrize("d", [128, 6])
def test_layer_norm_where_the_mean_dwarfs_the_spread(implementation, over, d):
    """Rounding the mean to float32 alone costs 3e-5. A mean of squares less a squared mean would cost 3e-2."""
    x, cotangent, weight = normal((1, 9, 4, d)) + np.float32(1000), normal((1, 9, 4, d), seed=1), normal((d,))

    def op(x, weight):
        return apply_rope(x, norm=LayerNorm(weight, over=over), implementation=implementation)

    y, gradients = run(implementation, with_vjp(op), cotangent, x, weight, kernels=2)
    assert_close(y, oracle.rotate(oracle.layer_norm(x, weight, over=over)), tolerance=3e-4)
    expected = oracle.layer_norm_vjp(x, oracle.rotate(cotangent, transpose=True), weight, over=over)
    for got, wanted in zip(gradients, expected[:2], strict=True):
        assert_close(got, wanted, tolerance=3e-4)


def test_layer_norm_of_a_constant_head_is_its_bias(implementation):
    x, norm = np.full((1, 3, 2, 16), 5, np.float32), LayerNorm(normal((16,)), normal((16,), seed=1))
    y = run(implementation, lambda x, norm: apply_rope(x, norm=norm, implementation=implementation), x, norm)
    assert_close(y, oracle.rotate(np.broadcast_to(norm.bias, x.shape)))


def test_a_bias_is_no_part_of_a_tangent(implementation):
    """With the statistics fixed the op is affine, and a rule that took it for linear would add the bias again."""
    x, norm = normal((1, 3, 2, 16)), LayerNorm(bias=normal((16,)))

    def tangent(x, dx):
        return jax.jvp(lambda x: apply_rope(x, norm=norm, implementation=implementation), (x,), (dx,))

    np.testing.assert_array_equal(run(implementation, tangent, x, np.zeros_like(x))[1], 0)


@pytest.mark.parametrize("over", OVER)
@pytest.mark.parametrize("kind", [RMSNorm, LayerNorm])
def test_a_nan_spreads_no_further_than_the_mean_it_joins(implementation, kind, over):
    qkv, norm = normal((2, 3, 8, 32), "bfloat16"), kind(over=over)
    qkv[1, 1, 2, 5] = np.nan

    def op(qkv):
        return apply_rope_qkv(qkv, num_heads=4, num_kv_heads=2, q_norm=norm, k_norm=norm, implementation=implementation)

    q, k, v = (np.isnan(oracle.f64(y)) for y in run(implementation, op, qkv))
    expected = np.zeros(q.shape, bool)
    expected[1, 1, 2 if over == "head" else slice(None)] = True
    np.testing.assert_array_equal(q, expected)
    assert not k.any() and not v.any()


def test_a_mapped_axis_is_not_among_all_heads(implementation):
    x, weight = normal((3, 1, 4, 2, 16)), normal((3, 2, 16))

    def op(x, weight):
        return apply_rope(x, None, Rope(16), norm=RMSNorm(weight, over="all_heads"), implementation=implementation)

    expected = [oracle.rotate(oracle.rms_norm(*each, over="all_heads")) for each in zip(x, weight, strict=True)]
    assert_close(run(implementation, jax.vmap(op), x, weight), expected)


def test_a_layer_norm_is_a_pytree_of_its_weight_and_bias():
    norm = LayerNorm(normal((4,)), normal((4,), seed=1), 0.5, 1.0, over="all_heads", after_rope=True)
    assert_same_bits(jax.tree.leaves(norm), [norm.weight, norm.bias])
    for copy in (jax.tree.map(np.copy, norm), pickle.loads(pickle.dumps(norm))):
        assert (copy.eps, copy.weight_offset, copy.over, copy.after_rope) == (0.5, 1.0, "all_heads", True)
        assert_same_bits(copy, norm)
    assert (LayerNorm().eps, LayerNorm().over, LayerNorm().after_rope) == (1e-5, "head", False)


X = normal((1, 2, 3, 8))


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
def test_a_flax_norm_is_told_what_to_pass(kind):
    nnx = pytest.importorskip("flax.nnx")
    module = getattr(nnx, kind)(8, rngs=nnx.Rngs(0))
    words = "[Ff]lax", "scale", rf"jax_rope\.{kind}"
    assert_refused(lambda: apply_rope(X, norm=module), *words)
    assert_refused(lambda: apply_rope_qkv((X, X, X), k_norm=module), "k_norm", *words)
