"""`apply_rope(..., norm=)`: the result, and the gradients for x and the weights."""

import pickle

import jax
import numpy as np
import oracle
import pytest
from checks import Norm, check_rope, named
from helpers import DTYPES, assert_close, normal, run, with_vjp
from paths import FIXTURES

from jax_rope import RMSNorm, apply_rope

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


def test_stored_pickles_still_open():
    """Never rewrite that file: every release must open it."""
    bare, weighted = pickle.loads((FIXTURES / "norms_v1.pickle").read_bytes())
    assert bare == RMSNorm()
    x, weight = normal((1, 2, 3, 4)), np.float32([1, 2, 3, 4])
    assert_close(apply_rope(x, norm=weighted), oracle.rotate(oracle.rms_norm(x, weight, 0.5, 1.0)))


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
