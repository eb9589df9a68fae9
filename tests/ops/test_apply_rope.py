"""`apply_rope`, forward and backward, option by option."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import check_rope, named
from helpers import (
    DTYPES,
    PAIRINGS,
    allowing,
    assert_all_close,
    assert_close,
    assert_same_bits,
    integers,
    normal,
    run,
    with_vjp,
)

from jax_rope import (
    RMSNorm,
    Rope,
    apply_rope,
    apply_rope_tables,
)

X = normal((2, 5, 3, 16))

CASES = {
    "theta": dict(theta=500_000.0),
    "front span": dict(dim=8, span="front"),
    "back span": dict(dim=6, span="back", pairing="interleaved"),
    "span of the whole head": dict(span="back"),
    "q and k of different widths": dict(d=(24, 8), dim=8, span="back"),
    "q and k of different dtypes": dict(dtype=("bfloat16", "float32")),
    "blocks": dict(blocks=2),
    "blocks in a span": dict(dim=12, span="back", blocks=3),
    "axes": dict(axes=(0, 0, 1, 2, 1, 2, 0, 1)),
    "axes and blocks": dict(axes=(0, 0, 0, 0, 1, 1, 1, 1), blocks=2, positions="one row"),
    "axes, a batch of three": dict(b=3, axes=(0, 1, 2, 0, 1, 2, 0, 0), offset=np.int32([5, -7, 0])),
    "axes, no batch": dict(layout="shd", axes=(1, 1, 1, 0, 0, 0, 0, 0)),
    "axes, default positions": dict(axes=(0, 1) * 4, positions=None, offset=3),
    "default positions": dict(positions=None),
    "shared positions": dict(positions="shared", layout="bhsd"),
    "one row of positions": dict(positions="one row", layout="sbhd"),
    "fractional positions": dict(positions=100 * normal((2, 5))),
    "fractional positions, offset": dict(positions=normal((5,)), offset=np.int32([3, -4])),
    "scalar offset": dict(offset=17),
    "offset by sequence": dict(positions=None, offset=np.int32([100, -3])),
    "offset by sequence, shared positions": dict(b=5, positions="shared", offset=integers((5,), seed=1)),
    "inv_freq": dict(inv_freq=normal((8,))),
    "inv_freq by head": dict(heads=(3, 3), inv_freq=normal((3, 8)), layout="bhsd"),
    "inv_freq by head, axes": dict(heads=(2,), inv_freq=normal((2, 8)), axes=(0, 1) * 4),
    "scale leaves the rest alone": dict(dim=8, span="front", scale=1.25),
    "inverse": dict(inverse=True, scale=0.7, offset=4),
    "in place": dict(inplace=True),
    "in place, partial": dict(inplace=True, dim=4, span="back", dtype="bfloat16"),
    "six arrays": dict(heads=(1, 2, 3, 4, 5, 6)),
    "one token": dict(b=1, s=1, heads=(1,)),
}


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_pairings(implementation, dtype, pairing):
    check_rope(implementation, d=32, dtype=dtype, pairing=pairing, scale=1.1)


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_rope(implementation, **case)


def test_defaults_are_native_half_pairing_over_the_whole_head():
    assert_close(run("native", apply_rope, X), oracle.rotate(X), "float32")


def test_thd_is_another_name_for_shd():
    assert_close(apply_rope(X[0], layout="thd"), oracle.rotate(X[0], layout="shd"))


def test_result_has_the_structure_of_x(implementation):
    def result(x):
        return jax.eval_shape(lambda x: apply_rope(x, implementation=implementation), x)

    for x in (X, (X,), (X, X[:, :, :1])):
        assert jax.tree.structure(result(x)) == jax.tree.structure(x)


@pytest.mark.parametrize("as_given", [list, np.asarray, jnp.asarray])
def test_concrete_positions_and_offsets(implementation, as_given):
    positions, offset = [3, 1, 4, 1, 5], [9, -2]
    y = apply_rope(X, as_given(positions), offset=as_given(offset), implementation=implementation)
    assert isinstance(y, jax.Array)
    assert_close(y, oracle.rotate(X, positions, offset=offset))


def test_explicit_frequencies_may_be_negative_or_zero(implementation):
    frequencies = [1.0, -1.0, 0.0, 0.3, -0.01, 7.5, 1e-6, 100.0]
    rope = Rope(16, frequencies=frequencies)
    y = run(implementation, lambda x: apply_rope(x, rope=rope, implementation=implementation), X)
    assert_close(y, oracle.rotate(X, inv_freq=np.float32(frequencies)))


def test_axial_frequencies_restart_on_each_axis(implementation):
    rope, positions = Rope.axial((4, 6, 6), pairing="interleaved"), integers((3, 2, 5))
    y = run(implementation, lambda x, p: apply_rope(x, p, rope, implementation=implementation), X, positions)
    parts = zip(np.split(X, [4, 10], axis=-1), positions, strict=True)
    assert_close(y, np.concatenate([oracle.rotate(x, p, pairing="interleaved") for x, p in parts], axis=-1))


def test_identity_returns_x_at_any_width(implementation):
    xs = (normal((2, 5, 3, 7)), normal((2, 5, 1, 16), "bfloat16"))
    assert_same_bits(apply_rope(xs, np.arange(5), Rope.identity(), implementation=implementation), xs)


@pytest.mark.parametrize(
    ("dtype", "span", "d"),
    [("float32", "front", 32), ("bfloat16", "back", 32), ("float16", "front", 23), ("float64", "back", 23)],
)
def test_channels_outside_the_span_keep_their_bits(implementation, dtype, span, d):
    x, info = normal((2, 5, 3, d), dtype), jnp.finfo(dtype)
    outside = slice(16, None) if span == "front" else slice(0, d - 16)
    x[..., outside][..., :6] = [-0.0, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal]

    def op(x):
        return apply_rope(x, rope=Rope(16, span=span), scale=3.0, implementation=implementation)

    with allowing(dtype):
        y, (dx,) = run(implementation, with_vjp(op), x, x, kernels=2)
    assert_same_bits((y[..., outside], dx[..., outside]), (x[..., outside],) * 2)


def test_a_nan_spoils_only_its_own_pair(implementation):
    x = normal((2, 5, 3, 32), "bfloat16")
    x[1, 2, 1, 3] = np.nan
    y = run(implementation, lambda x: apply_rope(x, implementation=implementation), x)
    assert np.argwhere(np.isnan(oracle.f64(y))).tolist() == [[1, 2, 1, 3], [1, 2, 1, 19]]


@pytest.mark.parametrize("donate", [(), 0], ids=["held", "donated"])
@pytest.mark.parametrize("name", ["apply_rope", "norm", "tables"])
def test_one_array_as_both_q_and_k_in_place(implementation, name, donate):
    values, positions, rope = normal((2, 3, 2, 16)), integers((2, 3)), Rope(8, span="front")
    x, cos_sin = jnp.asarray(values.copy()), rope.cos_sin(positions)
    weight = normal((16,)) if name == "norm" else None
    options = {"inplace": True, "implementation": implementation}

    def loss(x):
        if name == "tables":
            ys = apply_rope_tables((x, x), *cos_sin, per="pair", span="front", **options)
        else:
            ys = apply_rope(
                (x, x), positions, rope, norm=(None, RMSNorm(weight) if name == "norm" else None), **options
            )
        return ys[0].sum() + ys[1].sum(), ys

    gradient, ys = run(implementation, jax.grad(loss, has_aux=True), x, donate_argnums=donate)
    rotate = partial(oracle.rotate, positions=positions, dim=8, span="front")
    turned = rotate(np.ones_like(values), transpose=True)
    if name == "norm":
        k, dk = oracle.rms_norm(values, weight), oracle.rms_norm_vjp(values, turned, weight)[0]
    else:
        k, dk = values, turned
    assert_all_close((ys, gradient), ((rotate(values), rotate(k)), turned + dk))
    if donate == ():
        assert_same_bits(x, values)


def test_an_eager_call_in_place_leaves_its_input_alone(implementation):
    values = normal((2, 3, 2, 16))
    x = jnp.asarray(values.copy())
    assert_all_close(apply_rope((x, x), inplace=True, implementation=implementation), [oracle.rotate(values)] * 2)
    assert_same_bits(x, values)


@pytest.mark.parametrize("as_given", [list, tuple, np.array])
def test_static_options_as_any_sequence(implementation, as_given):
    x, positions, axes = normal((1, 2, 1, 8)), integers((3, 1, 2), 0, 4), [0, 0, 1, 2]
    ropes = (Rope.multimodal(8, as_given([2, 1, 1])), Rope(8, axes=as_given(axes)))
    for rope in ropes:
        y = apply_rope(x, positions, rope, implementation=implementation)
        assert_close(y, oracle.rotate(x, positions, axes=axes))
    table, options = normal((3, 4, 4)), {"per": "pair", "positions": positions}
    y = apply_rope_tables(x, table, table, axes=as_given(axes), implementation=implementation, **options)
    assert_close(y, oracle.rotate_tables(x, table, table, axes=axes, **options))
