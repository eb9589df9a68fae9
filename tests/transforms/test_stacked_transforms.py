"""Seeded stacks of `vmap`, `jvp`, `vjp`, `remat` and `scan`, each over a random subset of the operands.

The native op must give what the XLA one gives. A new op joins by adding a row to `OPS`.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import DTYPES, allowing, run
from sampling import Draw

import jax_rope
from jax_rope import LayerNorm, RMSNorm, Rope


@dataclasses.dataclass(frozen=True)
class Operand:
    """`kind` is "x" (the dtype under test), "parameter" (that or float32), "angle", "constant" or "index"."""

    kind: str
    shape: tuple


def _operands(kind):
    return lambda *shape: Operand(kind, shape)


x, parameter, angle, constant, index = map(_operands, ["x", "parameter", "angle", "constant", "index"])


@dataclasses.dataclass(frozen=True)
class Op:
    """`call(*operands, implementation=...)`. An index holds distinct integers below its size."""

    call: Callable
    operands: tuple
    differentiable: bool = True


OPS = {}


def op(*operands, differentiable=True):
    def add(call):
        OPS[call.__name__] = Op(call, operands, differentiable)

    return add


Q, K, POSITIONS, WEIGHT = x(2, 3, 2, 8), x(2, 3, 1, 8), index(2, 3), parameter(8)
QKV, HEADS = x(2, 3, 32), dict(num_heads=2, num_kv_heads=1)


@op(Q, K, angle(2, 3), angle(2))
def rope(q, k, positions, inv_freq, **options):
    return jax_rope.apply_rope((q, k), positions, Rope(4, span="back"), inv_freq=inv_freq, scale=1.5, **options)


@op(Q, K, WEIGHT, WEIGHT, POSITIONS)
def norm(q, k, q_weight, k_weight, positions, **options):
    return jax_rope.apply_rope((q, k), positions, norm=(RMSNorm(q_weight), RMSNorm(k_weight, 0.1, 1.0)), **options)


@op(Q, K, parameter(6, 8), parameter(6, 8), POSITIONS)
def tables(q, k, cos, sin, positions, **options):
    return jax_rope.apply_rope_tables((q, k), cos, sin, per="channel", positions=positions, **options)


@op(QKV, WEIGHT, angle(4))
def packed(qkv, weight, inv_freq, **options):
    return jax_rope.apply_rope_qkv(
        qkv, q_norm=RMSNorm(weight), inv_freq=inv_freq, packing="grouped", **HEADS, **options
    )


@op(QKV, parameter(16), WEIGHT, POSITIONS)
def all_heads(qkv, q_weight, k_weight, positions, **options):
    q_norm, k_norm = (RMSNorm(weight, over="all_heads") for weight in (q_weight, k_weight))
    return jax_rope.apply_rope_qkv(qkv, positions, q_norm=q_norm, k_norm=k_norm, **HEADS, **options)


@op(Q, K, parameter(2, 8), parameter(2, 8), WEIGHT)
def layer_norm(q, k, weight, q_bias, k_bias, **options):
    norms = LayerNorm(weight, q_bias), LayerNorm(bias=k_bias, over="all_heads")
    return jax_rope.apply_rope((q, k), norm=norms, offset=2, **options)


@op(Q, K, x(2, 3, 1, 6), WEIGHT, parameter(6), angle(4))
def after_rope_and_v_norm(q, k, v, weight, v_weight, inv_freq, **options):
    norms = dict(q_norm=RMSNorm(weight, after_rope=True), k_norm=LayerNorm(after_rope=True), v_norm=RMSNorm(v_weight))
    return jax_rope.apply_rope_qkv((q, k, v), inv_freq=inv_freq, **norms, **options)


@op(x(2, 3, 6, 8), WEIGHT, constant(2, 3))
def gate_and_multiplier(qkv, weight, multiplier, **options):
    return jax_rope.apply_rope_qkv(qkv, q_norm=RMSNorm(weight), gate=True, q_multiplier=multiplier, **HEADS, **options)


@op(x(2, 3, 3, 2, 8), parameter(1, 3, 2, 4), parameter(1, 3, 2, 4), WEIGHT)
def tables_by_head(qkv, cos, sin, weight, **options):
    return jax_rope.apply_rope_qkv(qkv, None, jax_rope.Tables(cos, sin, per="pair"), k_norm=RMSNorm(weight), **options)


@op(x(2, 1, 32), x(2, 2, 32), WEIGHT, WEIGHT, parameter(3, 4))
def joint(text, image, text_weight, shared_weight, table, **options):
    norms = dict(q_norm=[RMSNorm(text_weight), None], k_norm=RMSNorm(shared_weight))
    tables = jax_rope.Tables(table, table[::-1], per="pair")
    return jax_rope.apply_rope_joint([text, image], None, tables, **norms, **HEADS, **options)


@op(x(2, 3, 4), x(4, 16), x(4, 1, 8), x(4, 8), x(16), WEIGHT, angle(4))
def projection(hidden, wq, wk, wv, bias, weight, inv_freq, **options):
    options |= dict(bias=(bias, None, None), k_norm=RMSNorm(weight), inv_freq=inv_freq, fuse_matmul=False)
    with jax.default_matmul_precision("highest"):
        return jax_rope.project_qkv(hidden, (wq, wk, wv), **HEADS, **options)


@op(QKV, x(2, 2, 3, 2, 1, 8), WEIGHT, POSITIONS, index(2), differentiable=False)
def stacked_cache(qkv, cache, weight, slots, layer, **options):
    options |= dict(cache_layout="l2pshd", slots=slots, layer=layer[0] + 1, k_norm=RMSNorm(weight))
    return jax_rope.apply_rope_and_cache(qkv, cache, None, slots, **HEADS, **options)


@op(Q, x(2, 3, 12), x(2, 4, 12), WEIGHT, index(2), differentiable=False)
def latent_cache(q, latent, cache, weight, rows, **options):
    options |= dict(norm=RMSNorm(weight), cache_index=rows, offset=rows)
    return jax_rope.apply_rope_and_cache_latent(q, latent, cache, None, Rope(4, span="back"), **options)


class Stack:
    """A function of `(implementation, *args)` that returns a list, with arguments for it. Each method wraps it.

    The first result stays the op's own, so that a kernel must run. Any other may be dropped.
    """

    def __init__(self, name, dtype, mapped, seed):
        seed = zlib.crc32(f"{name} {dtype} {mapped} {seed}".encode())
        self._draw, self._generator = Draw(seed), np.random.default_rng(seed)
        wide = "float64" if dtype == "float64" else "float32"
        dtypes = {"x": dtype, "parameter": self._draw.one(dtype, dtype, dtype, wide), "angle": wide, "constant": wide}
        op = OPS[name]
        self.args = [self._random(each.shape, dtypes.get(each.kind, "int32")) for each in op.operands]
        self._learned = [op.differentiable and each.kind not in ("constant", "index") for each in op.operands]
        self.function = lambda implementation, *args: jax.tree.leaves(op.call(*args, implementation=implementation))
        self.story = []
        # Rules meet where a derivative is mapped, so `mapped` lies under a vmap. One or two more go anywhere.
        derivatives = [self.jvp, self.vjp] * op.differentiable
        transforms = [getattr(self, mapped), self.vmap]
        for _ in range(self._draw.one(1, 1, 1, 2)):
            other = self._draw.one(self.vmap, self.scan, self.remat, *derivatives)
            transforms.insert(self._draw.one(*range(len(transforms) + 1)), other)
        for transform in transforms:
            transform()

    def _random(self, shape, dtype):
        if dtype == "int32":
            return self._generator.permutation(np.prod(shape)).reshape(shape).astype(dtype)
        return self._generator.standard_normal(shape).astype(jnp.dtype(dtype))

    def _subset(self, name, allowed):
        candidates = [i for i, ok in enumerate(allowed) if ok]
        chosen = [i for i in candidates if self._draw.chance(0.6)] or [self._draw.one(*candidates)]
        self.story.append(f"{name}{chosen}")
        return chosen

    def _stack(self, i, axis):
        old = self.args[i]
        other = (old + 1) % (old.max() + 1) if old.dtype == np.int32 else self._random(old.shape, old.dtype)
        self.args[i] = np.stack([old, other], axis)

    def _add_arguments(self, likes):
        self.args += [self._random(like.shape, like.dtype) for like in likes]
        self._learned += [True] * len(likes)

    def _of(self, chosen):
        """`(implementation, args) -> function of the chosen arguments`."""
        inner, count = self.function, len(self.args)

        def partial(implementation, args):
            def function(*values):
                given = dict(zip(chosen, values, strict=True))
                return inner(implementation, *(given.get(i, args[i]) for i in range(count)))

            return function, [args[i] for i in chosen], list(args[count:])

        return partial

    def vmap(self):
        chosen = self._subset("vmap", [True] * len(self.args))
        partial, axes = self._of(chosen), [self._draw.one(0, self.args[i].ndim) for i in chosen]
        for i, axis in zip(chosen, axes, strict=True):
            self._stack(i, axis)

        def mapped(implementation, *args):
            function, values, _ = partial(implementation, args)
            return jax.vmap(function, axes)(*values)

        self.function = mapped

    def scan(self):
        chosen = self._subset("scan", [True] * len(self.args))
        partial = self._of(chosen)
        for i in chosen:
            self._stack(i, 0)

        def scanned(implementation, *args):
            function, values, _ = partial(implementation, args)
            return jax.lax.scan(lambda carry, values: (carry, function(*values)), None, values)[1]

        self.function = scanned

    def remat(self):
        self.story.append("remat")
        self.function = jax.checkpoint(self.function, static_argnums=0)

    def jvp(self):
        chosen = self._subset("jvp", self._learned)
        partial = self._of(chosen)
        self._add_arguments([self.args[i] for i in chosen])

        def pushed(implementation, *args):
            function, primals, tangents = partial(implementation, args)
            results, tangents = jax.jvp(function, primals, tangents)
            return results[:1] + tangents

        self.function = pushed

    def vjp(self):
        shapes = jax.eval_shape(lambda *args: self.function("xla", *args), *self.args)
        chosen, used = self._subset("vjp", self._learned), self._subset(" of ", [True] * len(shapes))
        partial = self._of(chosen)
        self._add_arguments([shapes[i] for i in used])

        def pulled(implementation, *args):
            function, primals, cotangents = partial(implementation, args)

            def selected(*primals):
                # Arithmetic on the way in fails if a cotangent comes back in another dtype.
                results = function(*(primal * 0.5 for primal in primals))
                return [results[i] for i in used], results[0]

            _, pullback, first = jax.vjp(selected, *primals, has_aux=True)
            return [first, *pullback(cotangents)]

        self.function = pulled


def results(stack, implementation, args):
    return run(implementation, functools.partial(stack.function, implementation), *args)


def assert_agree(actual, expected, dtype):
    # Between two transforms JAX rounds to the dtype under test, and the two sides round different partial sums.
    tolerance = {"float64": 1e-11, "float32": 2e-5}.get(dtype) or 3 * float(jnp.finfo(jnp.dtype(dtype)).eps)
    for got, wanted in zip(map(oracle.f64, actual), map(oracle.f64, expected), strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def mapped_transform(name, dtype):
    """Each op meets each derivative in one 16-bit dtype and one wider dtype. The ops take turns at which."""
    turn = list(OPS).index(name) + DTYPES.index(dtype) // 2
    return ["jvp", "vjp"][turn % 2] if OPS[name].differentiable else "scan"


@pytest.mark.parametrize(
    ("name", "mapped", "dtype"), [(name, mapped_transform(name, dtype), dtype) for name in OPS for dtype in DTYPES]
)
def test_native_equals_xla(name, mapped, dtype, seed=0):
    with allowing(dtype):
        stack = Stack(name, dtype, mapped, seed)
        print("innermost first:", *stack.story)
        native, xla = (results(stack, implementation, stack.args) for implementation in ("native", "xla"))
    assert [(y.shape, y.dtype) for y in native] == [(y.shape, y.dtype) for y in xla]
    assert_agree(native, xla, dtype)
    if dtype == "float32":  # The two share their float32 sines. float64 works them out another way.
        with allowing("float64"):
            wide = [oracle.f64(arg) if arg.dtype == np.float32 else arg for arg in stack.args]
            assert_agree(xla, results(stack, "xla", wide), dtype)
