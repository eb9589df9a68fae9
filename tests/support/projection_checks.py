"""The check of `project_qkv` against the oracle, for XLA's matmul and the fused kernel alike."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from checks import Projection
from helpers import allowing, assert_close, assert_same_bits, compile_for, integers, kernel_calls, with_vjp
from jax.sharding import AxisType, Mesh

from jax_rope import project_qkv

FUSED = "jax_rope_project_v2"
# Tuning its matmuls would take XLA most of each test's time on a GPU. cuBLAS needs none, but trips up sanitizers.
UNTUNED = {"xla_gpu_enable_triton_gemm": "AVOID_CUBLAS" in os.environ, "xla_gpu_autotune_level": 0}


def one_device():
    """A context in which weights are known to be whole, and so may be joined."""
    return jax.set_mesh(Mesh(np.array(jax.devices()[:1]), ("only",), axis_types=(AxisType.Auto,)))


def exact_inputs(shape, dtype, seed, denominator=1):
    """Small multiples of 1 / denominator. Their products are exact in bfloat16, so no way to multiply rounds them."""
    return (integers(shape, -1, 2, seed=seed) / denominator).astype(jnp.dtype(dtype))


def check_projection(
    implementation="native",
    *,
    fuse_matmul=False,
    e=24,
    flat=True,
    packing=None,
    bias=(),
    bias_dtype=None,
    gradients=True,
    repeats=0,
    **options,
):
    """The options are `Projection`'s. `bias` lists which of q, k and v have one."""
    given = Projection(packing=packing, flat=flat, **options)
    layout, dtype, rotation = given.layout, given.dtype, given.rotation
    shapes = {name: options[name] for name in ("heads", "d", "gate") if name in options}
    pack = Projection(s=e, layout="shd", packing=packing, flat=flat, **shapes).pack
    x = exact_inputs((given.b, given.s, 1, e), dtype, 0)
    columns = [part.shape[2:] for part in given.parts]
    weights = [exact_inputs((1, e, *shape), dtype, seed, 16) for seed, shape in enumerate(columns, 1)]
    biases = [
        exact_inputs((1, 1, *shape), bias_dtype or dtype, seed, 2) * (letter in bias)
        for seed, (shape, letter) in enumerate(zip(columns, "qkvq", strict=False), 9)
    ]
    given.parts = [
        np.tensordot(oracle.f64(x[:, :, 0]), oracle.f64(weight[0]), 1) + oracle.f64(shift)
        for weight, shift in zip(weights, biases, strict=True)
    ]

    def as_x(array):
        return oracle.from_bshd(array, layout.replace("h", ""))

    def as_bias(parts):
        packed = jax.tree.map(lambda array: array[0], pack(parts))
        if packing is None:
            return tuple(array if letter in bias else None for array, letter in zip(packed, "qkv", strict=True))
        return packed if bias else None

    def program(cotangents, floats, traced):
        def op(x, weights, bias, norms, angles):
            settings = dict(bias=bias, fuse_matmul=fuse_matmul, implementation=implementation)
            return project_qkv(x, weights, **settings, **given.options(norms, angles, traced))

        return with_vjp(op)(cotangents, *floats) if gradients else (op(*floats), None)

    cotangents = given.draw(100)
    floats = as_x(x), pack(weights), as_bias(biases), given.norms, rotation.angles
    args = tuple(oracle.from_bshd(array, layout) for array in cotangents), floats, given.traced
    with allowing(dtype, *rotation.dtypes), jax.default_matmul_precision("highest" if dtype == "float32" else None):
        compiled = compile_for(program, *args, compiler_options=UNTUNED)
        results, found = everything = jax.device_get(compiled(*args))
        for _ in range(repeats):
            assert_same_bits(compiled(*args), everything)
    calls = kernel_calls(compiled)
    if x.size:
        assert calls.count(FUSED) == bool(fuse_matmul)
        assert len(calls) >= 1 + gradients if implementation == "native" else not calls
    for got, wanted in zip(results, given.forward(), strict=True):
        assert_close(got, oracle.from_bshd(wanted, layout), dtype)
    if not gradients:
        return compiled

    expected = given.backward(cotangents)
    pulled = [each.x for each in expected]
    wanted = (
        as_x(
            sum(np.tensordot(g, oracle.f64(w[0]), [(2, 3), (1, 2)]) for g, w in zip(pulled, weights, strict=True))[
                :, :, None
            ]
        ),
        pack([np.tensordot(oracle.f64(x[:, :, 0]), g, [(0, 1), (0, 1)])[None] for g in pulled]),
        as_bias([g.sum((0, 1), keepdims=True) for g in pulled]),
        [each.norm for each in expected[:3]],
    )
    # The products' gradients are rounded to the dtype before they are multiplied.
    tolerance = {"float64": 1e-11, "float32": 2e-5}.get(dtype) or 2 * float(jnp.finfo(jnp.dtype(dtype)).eps)
    for got, value, like in zip(*map(jax.tree.leaves, (found[:4], wanted, floats[:4])), strict=True):
        assert_close(got, value, like.dtype, tolerance=tolerance)
    rotation.assert_gradients(found[4], expected, [dtype])
    return compiled
