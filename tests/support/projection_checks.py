"""Checks of `project_qkv` and `project_qkv_and_cache` against the oracle, with or without the fused kernels."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from checks import KvCaches, Projection, take_options
from helpers import allowing, assert_close, assert_same_bits, compile_for, integers, kernel_calls, with_vjp
from jax.sharding import AxisType, Mesh

from jax_rope import RMSNorm, project_qkv, project_qkv_and_cache

FUSED, ROTATE = "jax_rope_project_v2", "jax_rope_rotate_v2"
# Tuning its matmuls would take XLA most of each test's time on a GPU. cuBLAS needs none, but trips up sanitizers.
UNTUNED = {"xla_gpu_enable_triton_gemm": "AVOID_CUBLAS" in os.environ, "xla_gpu_autotune_level": 0}


def one_device():
    """A context in which weights are known to be whole, and so may be joined."""
    return jax.set_mesh(Mesh(np.array(jax.devices()[:1]), ("only",), axis_types=(AxisType.Auto,)))


def exact_inputs(shape, dtype, seed, denominator=1):
    """Small multiples of 1 / denominator. Their products are exact in bfloat16, so no way to multiply rounds them."""
    return (integers(shape, -1, 2, seed=seed) / denominator).astype(jnp.dtype(dtype))


def exactly_normed(shape, dtype, norm):
    """x and an input norm, from a `Norm`, whose results are small integers over 1 or 2. Its `eps` is tiny, or 3."""
    generator = np.random.default_rng(shape)
    unit = generator.permuted(np.resize([2, 1, 1, 1, 1, 0, 0, 0], shape), axis=-1)  # Its mean square is 1.
    size = 1 if norm.eps == 3 else 2 ** generator.integers(0, 4, (*shape[:-1], 1))
    x = (unit * size * generator.choice([-1, 1], shape)).astype(jnp.dtype(dtype))
    weight = norm.weight and (integers(shape[-1:], -1, 3) - norm.weight_offset).astype(jnp.dtype(norm.weight))
    return x, RMSNorm(weight, norm.eps, norm.weight_offset)


class Layer:
    """x, weights and biases whose products are exact, and the `Projection` of those, which takes the other options.

    `bias` lists which of q, k and v have one. `input_norm` is a `Norm`.
    """

    def __init__(
        self,
        *,
        e=24,
        flat=True,
        packing=None,
        bias=(),
        bias_dtype=None,
        weight_layout="ehd",
        input_norm=None,
        **options,
    ):
        flat = flat and weight_layout != "hed"
        self.given = given = Projection(packing=packing, flat=flat, **options)
        shapes = {name: options[name] for name in ("heads", "d", "gate") if name in options}
        self._pack = Projection(s=e, layout="shd", packing=packing, flat=flat, **shapes).pack
        self._packed, self._bias, self.weight_layout, dtype = packing is not None, bias, weight_layout, given.dtype
        self.x, self._norm = exact_inputs((given.b, given.s, 1, e), dtype, 0), None
        self._normed = oracle.f64(self.x)
        if input_norm:
            self.x, self._norm = exactly_normed(self.x.shape, dtype, input_norm)
            self._normed = oracle.rms_norm(self.x, self._norm.weight, input_norm.eps, input_norm.weight_offset)
        columns = [part.shape[2:] for part in given.parts]
        self._weights = [exact_inputs((1, e, *shape), dtype, seed, 16) for seed, shape in enumerate(columns, 1)]
        biases = [
            exact_inputs((1, 1, *shape), bias_dtype or dtype, seed, 2) * (letter in bias)
            for seed, (shape, letter) in enumerate(zip(columns, "qkvq", strict=False), 9)
        ]
        given.parts = [
            np.tensordot(self._normed[:, :, 0], oracle.f64(weight[0]), 1) + oracle.f64(shift)
            for weight, shift in zip(self._weights, biases, strict=True)
        ]
        self.arrays = self._as_x(self.x), self._as_weights(self._weights), self._as_bias(biases), self._norm

    def _as_x(self, array):
        return oracle.from_bshd(array, self.given.layout.replace("h", ""))

    def _as_weights(self, parts):
        place = {"ehd": 0, "hed": 1, "hde": -1}[self.weight_layout]
        return jax.tree.map(lambda weight: np.ascontiguousarray(np.moveaxis(weight, 0, place)), self._pack(parts))

    def _as_bias(self, parts):
        packed = jax.tree.map(lambda array: array[0], self._pack(parts))
        if self._packed:
            return packed if self._bias else None
        return tuple(array if letter in self._bias else None for array, letter in zip(packed, "qkv", strict=True))

    def gradients(self, pulled):
        """Those of `arrays`, from those of the products."""
        pairs, norm = zip(pulled, self._weights, strict=True), self._norm
        dx, dnorm = sum(np.tensordot(g, oracle.f64(w[0]), [(2, 3), (1, 2)]) for g, w in pairs)[:, :, None], None
        if norm:
            dx, dnorm = oracle.rms_norm_vjp(self.x, dx, norm.weight, norm.eps, norm.weight_offset)
        return (
            self._as_x(dx),
            self._as_weights([np.tensordot(self._normed[:, :, 0], g, [(0, 1), (0, 1)])[None] for g in pulled]),
            self._as_bias([g.sum((0, 1), keepdims=True) for g in pulled]),
            None if norm is None or norm.weight is None else dnorm,
        )


def _run(program, args, dtypes, repeats):
    with allowing(*dtypes), jax.default_matmul_precision("highest" if dtypes[0] == "float32" else None):
        compiled = compile_for(program, *args, compiler_options=UNTUNED)
        results = jax.device_get(compiled(*args))
        for _ in range(repeats):
            assert_same_bits(compiled(*args), results)
    return results, kernel_calls(compiled)


def check_projection(implementation="native", *, fuse_matmul=False, fused=None, gradients=True, repeats=0, **options):
    """The options are `Layer`'s. `fused` says whether the default must take the fused kernel."""
    layer = Layer(**options)
    given = layer.given
    layout, dtype, rotation = given.layout, given.dtype, given.rotation

    def program(cotangents, floats, traced):
        def op(x, weights, bias, input_norm, norms, angles):
            settings = dict(bias=bias, input_norm=input_norm, weight_layout=layer.weight_layout)
            settings |= dict(fuse_matmul=fuse_matmul, implementation=implementation)
            return project_qkv(x, weights, **settings, **given.options(norms, angles, traced))

        return with_vjp(op)(cotangents, *floats) if gradients else (op(*floats), None)

    cotangents = given.draw(100)
    floats = *layer.arrays, given.norms, rotation.angles
    args = tuple(oracle.from_bshd(array, layout) for array in cotangents), floats, given.traced
    (results, found), calls = _run(program, args, (dtype, *rotation.dtypes), repeats)
    if layer.x.size:
        assert calls.count(FUSED) == bool(fuse_matmul or fused)
        assert len(calls) >= 1 + gradients if implementation == "native" else not calls
    for got, wanted in zip(results, given.forward(), strict=True):
        assert_close(got, oracle.from_bshd(wanted, layout), dtype)
    if not gradients:
        return

    expected = given.backward(cotangents)
    wanted = *layer.gradients([each.x for each in expected]), [each.norm for each in expected[:3]]
    # The products' gradients are rounded to the dtype before they are multiplied.
    tolerance = {"float64": 1e-11, "float32": 2e-5}.get(dtype) or 2 * float(jnp.finfo(jnp.dtype(dtype)).eps)
    for got, value, like in zip(*map(jax.tree.leaves, (found[:5], wanted, floats[:5])), strict=True):
        assert_close(got, value, like.dtype, tolerance=tolerance)
    rotation.assert_gradients(found[5], expected, [dtype])


def check_projection_and_cache(implementation="native", *, fuse_matmul=False, kernels=None, repeats=0, **options):
    """The options are those of `Layer` and `KvCaches`. `kernels` lists those that the default must take."""
    places = take_options(options, KvCaches.OPTIONS)
    layer = Layer(**options)
    given, stored = layer.given, KvCaches(layer.given, **places)

    def program(x, weights, bias, input_norm, caches, *rest):
        settings = dict(bias=bias, input_norm=input_norm, weight_layout=layer.weight_layout)
        settings |= dict(fuse_matmul=fuse_matmul, implementation=implementation)
        return project_qkv_and_cache(x, weights, *caches, **settings, **stored.options(*rest))

    args = *layer.arrays, stored.caches, given.norms, given.rotation.angles, stored.traced
    results, calls = _run(program, args, stored.dtypes, repeats)
    if layer.x.size:
        assert calls == (kernels or [FUSED if fuse_matmul else ROTATE] * (implementation == "native"))
    stored.assert_results(*results[:3])
    for got, wanted in zip(results[3:], given.parts[3:], strict=True):
        assert_close(got, oracle.from_bshd(wanted, given.layout), given.dtype)
