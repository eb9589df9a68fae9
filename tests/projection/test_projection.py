"""`project_qkv` with XLA's matmul, on every platform."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import projection_cases
import pytest
from checks import Norm, Table, named
from helpers import assert_all_close, assert_refused, compile_for, integers, kernel_calls, normal, spec, with_vjp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from projection_cases import three_matmuls
from projection_checks import check_projection, one_device
from sharding_cases import QUICK, collectives, make_mesh

from jax_rope import RMSNorm, Rope, export_checks, project_qkv

CASES = {
    "three weights": dict(norm=Norm(), dtype="bfloat16"),
    "with heads, some biases": dict(flat=False, bias="qv", bias_dtype="float32", dtype="float16", layout="bhsd"),
    "packed": dict(packing="concat", bias="qkv", norm=Norm(shape="hd"), layout="sbhd", offset=np.int32([3, -7])),
    "grouped, with a gate": dict(packing="grouped", gate=True, norm=Norm(), layout="shd", dim=8, span="front"),
    "a gate and other norms": dict(
        gate=True, bias="q", norm=Norm(centered=True, bias="float32", over="all_heads"), v_norm=Norm(weight=None)
    ),
    "tables": dict(table=Table("channel"), learned=True, q_multiplier="batched"),
    "learned frequencies": dict(inv_freq=normal((8,)), learned=True, dtype="float64"),
    "a width each": dict(flat=False, d=(16, 12, 6), dim=8, span="back", layout="bhsd", bias="k"),
    "an input norm": dict(input_norm=Norm(weight_offset=1.0), weight_layout="hed", gate=True, bias="q"),
    "no tokens": dict(s=0, norm=Norm()),
}


@pytest.mark.parametrize(**named(CASES))
def test_results_and_gradients(case, implementation):
    check_projection(implementation, **case)


@pytest.mark.parametrize("name", ["three weights", "with heads, some biases", "a gate and other norms", "tables"])
def test_joined_weights_give_the_same(name):
    # Over this many tokens, the CPU's own bfloat16 matmul is off by a few percent.
    dtype = {"dtype": "float32"} if name == "three weights" else {}
    with one_device():
        check_projection(**CASES[name] | dtype, e=8, s=100)


layer = functools.partial(projection_cases.layer, fuse_matmul=None)


def inputs(batch=2, length=4, hidden=16, dtype="float32"):
    weights = tuple(normal((hidden, heads * 8), dtype, seed) for seed, heads in enumerate((4, 2, 2)))
    return normal((batch, length, hidden), dtype), weights, normal((8,), dtype)


def to_train(function):
    return lambda *args: with_vjp(function)(function(*args), *args)


def matmuls_for_cuda(function, *args):
    """The result shape of each matmul in the program, and whether a barrier keeps them apart."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"dot_general.*-> tensor<([\dx]+)x\w+>", text), "optimization_barrier" in text


def test_the_weights_are_joined_where_that_pays():
    pytest.importorskip("jax_rope._cuda")

    def gradients(*args):
        return jax.grad(lambda *args: sum((y * y).sum() for y in layer(*args)), (0, 1))(*args)

    def backward(*args):
        results, pull = jax.vjp(lambda x, weights: project_qkv(x, weights, head_dim=8), *args[:2])
        return pull(jax.tree.map(jnp.ones_like, results))

    def plan(function, tokens, kv_width=1024):
        weights = spec(4096, 4096), spec(4096, kv_width), spec(4096, kv_width)
        with one_device():
            shapes, apart = matmuls_for_cuda(function, spec(1, tokens, 4096), weights, spec(8))
        return len(shapes), apart

    assert plan(layer, 64) == plan(layer, 16384) == plan(layer, 64, kv_width=128) == (3, True)
    assert plan(layer, 16384, kv_width=128) == (1, False)
    assert plan(gradients, 64) == (9, True)
    # The weights' gradients share x too.
    assert plan(backward, 64) == (6, True)
    assert plan(gradients, 16384) == (3, False)


@pytest.mark.parametrize("length", [2, 64])
def test_x_and_the_weights_are_saved_once(length):
    x, weights, weight = args = inputs(length=length)
    with one_device():
        saved = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(layer, *args)[1], *args))
    products = 2 * length * 64
    assert sum(each.size for each in saved) <= x.size + sum(each.size for each in weights) + products + 3 * weight.size


@pytest.mark.parametrize("length", [2, 70])
def test_derivatives_of_second_order_in_both_modes(length, x64):
    with one_device():
        check_grads(jax.jit(layer), inputs(1, length, 8, "float64"), order=2)


@pytest.mark.parametrize(
    "options", [{}, dict(gate=True, layout="bhsd", q_multiplier=0.5), dict(num_heads=4, num_kv_heads=2, head_dim=None)]
)
def test_a_layer_that_borrows_k_and_v_gives_the_same_q(options, implementation):
    x, (wq, wk, wv), weight = inputs()

    def step(others):
        def function(x, wq, weight, bias):
            settings = dict(head_dim=8, q_norm=RMSNorm(weight), implementation=implementation) | options
            q, k, v, *gate = project_qkv(x, (wq, *others), bias=(bias, None, None), offset=7, **settings)
            assert (k is None, v is None) == (others[0] is None,) * 2
            return q, *gate

        return jax.jit(to_train(function))(x, wq, weight, normal((32,)))

    with jax.default_matmul_precision("highest"):
        assert_all_close(step((None, None)), step((wk, wv)), tolerance=2e-5)


def test_it_can_be_transposed():
    x, weights, _ = inputs()
    function = functools.partial(project_qkv, weights=weights, head_dim=8)
    cotangents = function(x)
    assert_all_close(jax.linear_transpose(function, x)(cotangents), jax.vjp(function, x)[1](cotangents))


PLANS = {  # The specs of x and of each weight.
    "data": (P("data", "seq"), P()),
    "heads": (P("data", "seq"), P(None, "heads")),
    "fsdp": (P(("data", "seq")), P(("data", "seq"), None)),
    "fsdp and heads": (P("data"), P("data", "heads")),
    "sequence and heads on one axis": (P("data", "heads"), P(None, "heads")),
}


@pytest.mark.parametrize(
    ("plan", "mode"),
    [(plan, mode) for plan in PLANS for mode in ("auto", "explicit") if (plan, mode) != (list(PLANS)[-1], "explicit")],
)
def test_sharding_adds_no_collective_to_three_matmuls(plan, mode):
    mesh, args = make_mesh(mode), (*inputs(4, 32), integers((4, 32)))
    x_spec, weight_spec = PLANS[plan]
    shardings = jax.tree.map(lambda each: NamedSharding(mesh, each), (x_spec, (weight_spec,) * 3, P(), P(*x_spec[:2])))

    def step(function):
        return lambda *args: to_train(lambda *floats: function(*floats, args[-1]))(*args[:-1])

    # Under Auto axes, shardings that are given to `jit` alone are invisible while tracing.
    placed = args if mode == "auto" else jax.device_put(args, shardings)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if mode == "explicit" else jax.default_device(None):
        ours, plain = (
            jax.jit(step(function), in_shardings=shardings).lower(*placed).compile(QUICK)
            for function in (layer, three_matmuls)
        )
    assert kernel_calls(ours)
    for kind in {kind for kind, _ in collectives(ours)}:
        moved, allowed = ([size for other, size in collectives(each) if other == kind] for each in (ours, plain))
        assert len(moved) <= len(allowed), (kind, moved, allowed)
        assert sum(moved) <= sum(allowed), (kind, moved, allowed)
    placed = jax.device_put(args, shardings)
    assert_all_close(ours(*placed), plain(*placed), tolerance=2e-5)


def test_a_lone_default_device_does_not_vouch_for_another_backend(monkeypatch):
    count = jax.device_count
    monkeypatch.setattr(jax, "device_count", lambda backend=None: count(backend) if backend else 1)
    assert str(jax.make_jaxpr(layer)(*inputs(3, 50))).count("dot_general") == 3


def test_biases_follow_their_weights_under_explicit_axes():
    def biased(x, weights, weight, bias):
        return layer(x, weights, weight, bias=(bias, None, None))

    mesh, args = make_mesh("explicit"), (*inputs(), normal((32,)))
    specs = P("data", "seq"), (P(None, "heads"),) * 3, P(), P()
    with jax.default_device(jax.devices("cpu")[0]):
        wanted = jax.jit(to_train(biased))(*args)
    with jax.set_mesh(mesh):
        assert_all_close(jax.jit(to_train(biased))(*jax.device_put(args, specs)), wanted, tolerance=2e-5)


def test_explicit_axes_gather_a_sequence_that_shares_the_heads_axis():
    mesh, args = make_mesh("explicit"), inputs()
    specs = P("data", "heads"), (P(None, "heads"),) * 3, P()
    placed = jax.device_put(args, jax.tree.map(lambda each: NamedSharding(mesh, each), specs))
    compiled = compile_for(layer, *placed)
    assert [kind for kind, _ in collectives(compiled)] == ["all-gather"]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_all_close(compiled(*placed), three_matmuls(*args))


@pytest.mark.parametrize("length", [2, 40])
def test_inside_shard_map(length):
    args = inputs(length=length)
    specs = P("data"), (P(None, "heads"),) * 3, P()
    sharded = jax.shard_map(layer, mesh=make_mesh("manual"), in_specs=specs, out_specs=P("data", None, "heads"))
    with jax.default_device(jax.devices("cpu")[0]):
        assert_all_close(jax.jit(to_train(sharded))(*args), jax.jit(to_train(three_matmuls))(*args), tolerance=2e-5)


@pytest.mark.standard_promotion
def test_export_with_symbolic_tokens_and_gradients():
    x, weights, weight = args = inputs()
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, s, 16"), x.dtype)
    exported = jax.export.export(jax.jit(layer), disabled_checks=export_checks())(shape, weights, weight)
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    with jax.default_matmul_precision(None):
        got, wanted = (jax.jit(to_train(function))(*args) for function in (restored.call, three_matmuls))
    assert_all_close(got, wanted, tolerance=2e-5 if jax.default_backend() == "cpu" else 5e-3)


X, (WQ, WK, WV), _ = inputs()
THREE = dict(x=X, weights=(WQ, WK, WV), head_dim=8)
MISTAKES = {
    "no batch": (THREE | dict(x=X[0]), "x", "layout='shd'"),
    "k but no v": (THREE | dict(weights=(WQ, WK, None)), "wv"),
    "a norm for a borrowed k": (THREE | dict(weights=(WQ, None, None), k_norm=RMSNorm()), "k_norm", "Leave"),
    "a bias for a borrowed v": (THREE | dict(weights=(WQ, None, None), bias=(None, None, WV[0])), "bias", "bq"),
    "two weights": (THREE | dict(weights=(WQ, WK)), "weights", "2"),
    "a transposed weight": (THREE | dict(weights=(WQ.T, WK, WV)), "wq", r"\(32, 16\)", "fit weight_layout='hde'"),
    "mixed dtypes": (THREE | dict(x=X.astype(jnp.bfloat16)), "bfloat16", "float32", "astype"),
    "integer weights": (THREE | dict(weights=(WQ, WK, WV.astype(np.int8))), "wv", "int8"),
    "no head width": (THREE | dict(head_dim=None), "weights", "head_dim"),
    "a wrong head count": (THREE | dict(num_heads=2), "weights", "head_dim"),
    "unequal k and v": (THREE | dict(weights=(WQ, WK, WQ.reshape(16, 4, 8))), "wk", "wv"),
    "packed, with no count": (dict(x=X, weights=WQ), "num_heads"),
    "one bias for three": (THREE | dict(bias=WQ[0]), "bias", "three"),
    "three biases for one": (dict(x=X, weights=WQ, num_heads=2, bias=(None,) * 3), "bias", "pack_qkv"),
    "a wrong bias": (THREE | dict(bias=(None, WQ[0], None)), "bias", "wk", r"\(16,\)"),
    "a rope of another width": (THREE | dict(rope=Rope(4)), "rope", "span"),
    "a word for a flag": (THREE | dict(fuse_matmul="yes"), "fuse_matmul"),
}


@pytest.mark.parametrize(**named(MISTAKES))
def test_mistakes_are_named(case):
    arguments, *words = case
    assert_refused(lambda: project_qkv(**arguments), *words)
