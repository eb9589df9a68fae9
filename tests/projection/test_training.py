"""`project_qkv` as training programs call it: with their weights' layouts, their shardings and remat."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import projection_cases
import pytest
from checks import named
from helpers import assert_all_close, assert_refused, integers, kernel_calls, normal, with_vjp
from jax.interpreters import partial_eval
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads
from projection_cases import three_matmuls
from sharding_cases import QUICK, collectives, make_mesh

from jax_rope import RMSNorm
from jax_rope._canonical.project_qkv import Projector
from jax_rope._ops.projection import costs

X, GAIN, POSITIONS = normal((4, 16, 24)), normal((8,)), integers((4, 16))
WEIGHTS = tuple(normal((24, heads * 8), seed=seed) / 4 for seed, heads in enumerate((4, 2, 2)))
OUT = P("data", "seq", "heads")


@pytest.fixture(autouse=True)
def exact_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


layer = functools.partial(projection_cases.layer, fuse_matmul=None)


def to_train(function):
    def step(x, weights, gain, positions):
        of_floats = functools.partial(function, positions=positions)
        return with_vjp(of_floats)(jax.tree.map(jnp.sin, of_floats(x, weights, gain)), x, weights, gain)

    return step


STORED = {
    "hed": lambda w: w.reshape(24, -1, 8).transpose(1, 0, 2),
    "hde": lambda w: w.reshape(24, -1, 8).transpose(1, 2, 0),
    "hde, flat": lambda w: w.T,
    "ehd": lambda w: w.reshape(24, -1, 8),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", STORED)
def test_weight_layouts(form, packed):
    def stored(x, weights, gain, positions):
        weights = jax.tree.map(STORED[form], jnp.concatenate(weights, 1) if packed else weights)
        return layer(x, weights, gain, positions, weight_layout=form[:3], num_heads=4, num_kv_heads=2)

    ours, plain = (jax.jit(to_train(each))(X, WEIGHTS, GAIN, POSITIONS) for each in (stored, three_matmuls))
    assert_all_close(ours, plain, tolerance=2e-5)


PLANS = {  # The specs of x, of each weight and of q.
    "data": (P("data"), P(), P("data")),
    "context and heads": (P("data", "seq"), P(None, "heads"), OUT),
    "fsdp": (P(("data", "seq")), P(("data", "seq"), None), P(("data", "seq"))),
    "fsdp and heads": (P("data"), P("data", "heads"), P("data", None, "heads")),
}


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("plan", PLANS)
def test_out_sharding_adds_no_collective_to_three_matmuls(plan, mode):
    mesh, (x_spec, weight_spec, q_spec) = make_mesh(mode), PLANS[plan]
    shardings = jax.tree.map(lambda each: NamedSharding(mesh, each), (x_spec, (weight_spec,) * 3, P(), x_spec))
    args = jax.device_put((X, WEIGHTS, GAIN, POSITIONS), shardings)
    with jax.set_mesh(mesh):
        ours, plain = (
            jax.jit(to_train(function)).lower(*args).compile(QUICK)
            for function in (functools.partial(layer, out_sharding=q_spec), three_matmuls)
        )
        results = ours(*args)
        assert_all_close(results, plain(*args), tolerance=2e-5)
    assert kernel_calls(ours)
    assert jax.tree.leaves(results)[0].sharding.is_equivalent_to(NamedSharding(mesh, q_spec), 4)
    moved, allowed = ([size for _, size in collectives(each)] for each in (ours, plain))
    assert len(moved) <= len(allowed) and sum(moved) <= sum(allowed), (moved, allowed)


def in_a_scan(function):
    def scanned(x, *rest, **options):
        results = jax.lax.scan(lambda _, x: (None, jax.checkpoint(function)(x, *rest, **options)), None, x[None])[1]
        return [each[0] for each in results]

    return scanned


def one_kv_head(function):
    return lambda x, weights, *rest, **options: function(
        x, (weights[0], *(w[:, :8] for w in weights[1:])), *rest, **options
    )


def packed(function):
    heads = dict(num_heads=4, num_kv_heads=2)
    return lambda x, weights, *rest, **options: function(x, jnp.concatenate(weights, 1), *rest, **heads, **options)


def mapped(function):
    return lambda x, *rest, **options: jax.vmap(lambda x: function(x, *rest, **options))(jnp.stack([x, 2 * x]))


def given(**settings):
    return lambda function: functools.partial(function, **settings)


CALLS = {
    "default positions": (
        lambda function: lambda *args, positions: function(*args, offset=np.int32([0, 3, 5, 9])),
        OUT,
    ),
    "a norm over all heads": (given(q_norm=RMSNorm(over="all_heads")), OUT),
    "biases and a multiplier": (given(bias=(normal((32,)), None, normal((16,))), q_multiplier=normal((16,))), OUT),
    "heads first": (given(layout="bhsd"), P("data", "heads", "seq")),
    "xla": (given(implementation="xla"), OUT),
    "one kv head": (one_kv_head, OUT),
    "packed": (packed, OUT),
    "scan and remat": (in_a_scan, OUT),
    "vmap": (mapped, OUT),
}


@pytest.mark.parametrize(("name", "mode"), [(name, "auto") for name in CALLS] + [("one kv head", "mixed")])
def test_out_sharding_keeps_one_devices_values(name, mode):
    wrap, spec = CALLS[name]
    mesh, args = make_mesh(mode), (X, WEIGHTS, GAIN, POSITIONS)
    expected = jax.jit(to_train(wrap(layer)))(*args)
    with jax.set_mesh(mesh):
        step = jax.jit(to_train(wrap(functools.partial(layer, out_sharding=NamedSharding(mesh, spec)))))
        placed = jax.device_put(args, P())
        assert_all_close(step.lower(*placed).compile(QUICK)(*placed), expected, tolerance=2e-5)


def test_out_sharding_takes_the_mesh_from_x_in_an_eager_call():
    sharding = NamedSharding(make_mesh("auto"), OUT)
    results = layer(jax.device_put(X, NamedSharding(sharding.mesh, P())), WEIGHTS, GAIN, out_sharding=sharding)
    assert all(each.sharding.is_equivalent_to(sharding, 4) for each in results)
    assert_all_close(results, layer(X, WEIGHTS, GAIN), tolerance=2e-5)


MISTAKES = {
    "a split head": (dict(out_sharding=P("data", None, None, "heads")), "whole heads", "'data', None, None, None"),
    "an unknown axis": (dict(out_sharding=P("model")), "model", "'data', 'seq', 'heads'"),
    "too many entries": (dict(out_sharding=P(*[None] * 5)), "B, S, H, D"),
    "an uneven batch": (dict(out_sharding=P(("data", "seq", "heads"))), r"\(4, 16, 4, 8\)", "evenly"),
    "a tuple": (dict(out_sharding=("data",)), "PartitionSpec", "tuple"),
    "an unknown order": (dict(weight_layout="edh"), "weight_layout", "hed"),
    "the wrong order": (dict(weight_layout="hde"), "wq", "would fit weight_layout='ehd'"),
    "flat, with E in the middle": (dict(weight_layout="hed"), r"\[heads, E, D\]"),
}


@pytest.mark.parametrize(**named(MISTAKES))
def test_mistakes_are_named(case):
    options, *words = case
    with jax.set_mesh(make_mesh("auto")):
        assert_refused(lambda: jax.eval_shape(functools.partial(layer, **options), X, WEIGHTS, GAIN), *words)


def test_out_sharding_needs_a_mesh():
    assert_refused(lambda: layer(X, WEIGHTS, GAIN, out_sharding=OUT), "out_sharding", "set_mesh")


policies = jax.checkpoint_policies
BY_NAME = policies.save_only_these_names("jax_rope_qkv")
POLICIES = {  # Each, and whether the fused kernel stays.
    "dots": (policies.dots_saveable, False),
    "dots with no batch": (policies.dots_with_no_batch_dims_saveable, False),
    "offloaded dots": (policies.offload_dot_with_no_batch_dims("device", "pinned_host"), False),
    "nothing": (policies.nothing_saveable, True),
    "everything": (policies.everything_saveable, True),
}


@pytest.fixture
def fusing_by_default(monkeypatch):
    """The default traces the fused operation, as on Hopper. On the CPU, that compiles to XLA's matmuls."""
    monkeypatch.setattr(Projector, "may_fuse", lambda *_: True)
    jax.clear_caches()
    with jax.set_mesh(make_mesh("auto", (1, 1, 1))):
        yield
    jax.clear_caches()


def under_remat(function, policy):
    """The sine makes the backward pass need q, k and v, as attention does."""
    return jax.checkpoint(lambda *args, **options: [jnp.sin(y) for y in function(*args, **options)], policy=policy)


def live_program(function, *args):
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    return str(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


@pytest.mark.parametrize("fuse_matmul", [None, False])
@pytest.mark.parametrize("concatenated", [False, True])
@pytest.mark.parametrize(**named(POLICIES))
def test_remat_costs_no_more_than_with_three_matmuls(case, concatenated, fuse_matmul, fusing_by_default, monkeypatch):
    monkeypatch.setattr(costs, "concatenating_pays", lambda _, training: training and concatenated)
    (policy, stays_fused), args = case, (X, WEIGHTS, GAIN, None)

    def cost(function):
        function = under_remat(function, policy)
        saved = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], *args))
        text = jax.jit(to_train(function)).lower(*args).as_text()
        shapes = re.findall(
            r"dot_general.* : \(tensor<([\dx]+)xf32>, tensor<([\dx]+)xf32>\) -> tensor<([\dx]+)xf32>", text
        )
        work = sum(math.isqrt(math.prod(map(int, "x".join(each).split("x")))) for each in shapes)
        return work, sum(each.size for each in saved)

    ours = functools.partial(layer, fuse_matmul=fuse_matmul)
    (work, saved), (plain_work, plain_saved) = cost(ours), cost(three_matmuls)
    forward = live_program(lambda *args: jax.vjp(under_remat(ours, policy), *args)[0], *args)
    # With no remat, a concatenated product is saved whole, v's part too.
    v_product = 4 * 16 * 16 * (concatenated and policy is policies.everything_saveable)
    assert 0 < work <= plain_work and saved <= plain_saved + v_product
    assert ("jax_rope_project" in forward) == (stays_fused and fuse_matmul is None)


@pytest.mark.parametrize("wrap", [given(), given(out_sharding=OUT)], ids=["plain", "out_sharding"])
@pytest.mark.parametrize("fuse_matmul", [None, False])
def test_a_policy_that_goes_by_name_repeats_no_matmul(fuse_matmul, wrap, fusing_by_default):
    def multiplies(policy):
        function = under_remat(functools.partial(wrap(layer), fuse_matmul=fuse_matmul), policy)
        text = live_program(lambda *args: with_vjp(function)(function(*args), *args), X[:, :1], WEIGHTS, GAIN)
        return text.count("jax_rope_project["), text.count("dot_general[")

    offloading = policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["jax_rope_qkv"],
        offload_src="device",
        offload_dst="pinned_host",
    )
    assert multiplies(BY_NAME) == multiplies(offloading) == multiplies(policies.everything_saveable) < multiplies(None)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_out_sharding_saves_no_gathered_weights(implementation):
    mesh = make_mesh("explicit")
    weights = jax.device_put(WEIGHTS, NamedSharding(mesh, P("data")))
    function = functools.partial(layer, weight=GAIN, out_sharding=P("data"), implementation=implementation)
    with jax.set_mesh(mesh):
        saved = jax.tree.leaves(jax.eval_shape(lambda x, weights: jax.vjp(function, x, weights)[1], X, weights))
    assert {each.sharding.spec[0] for each in saved if each.shape in ((24, 32), (24, 16))} == {"data"}
    assert any(each.shape == (4, 16, 32) for each in saved)


@pytest.mark.parametrize(
    ("mode", "spec", "concatenated"), [("explicit", P(), True), ("explicit", P("data"), False), ("auto", P(), False)]
)
def test_out_sharding_concatenates_only_weights_that_came_replicated(mode, spec, concatenated, monkeypatch):
    monkeypatch.setattr(costs, "concatenating_pays", lambda _, training: training)
    jax.clear_caches()
    mesh, function = make_mesh(mode), functools.partial(layer, weight=GAIN, out_sharding=P("data"))
    weights = jax.device_put(WEIGHTS, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        text = live_program(lambda *args: with_vjp(function)(function(*args), *args), X, weights)
    jax.clear_caches()
    assert ("f32[24,64]" in text) == concatenated


def test_without_remat_the_alternative_is_not_compiled(fusing_by_default):
    def matmuls(function):
        step = jax.jit(lambda *args: with_vjp(function)(function(*args), *args))
        return step.lower(X[:, :1], WEIGHTS, GAIN).as_text().count("stablehlo.dot_general")

    assert matmuls(layer) == matmuls(functools.partial(layer, fuse_matmul=False))


def test_derivatives_of_second_order_by_default(fusing_by_default, x64):
    args = jax.tree.map(np.float64, (X[:1, :2], WEIGHTS, GAIN))
    check_grads(jax.jit(under_remat(layer, POLICIES["dots"][0])), args, order=2)
    check_grads(jax.jit(layer), args, order=2)


@pytest.mark.parametrize("wrap", [mapped, given(out_sharding=OUT), given()], ids=["vmap", "out_sharding", "plain"])
def test_a_policy_changes_no_gradient_in_a_scan(wrap, fusing_by_default):
    def scanned(policy):
        def function(x, *rest, positions):
            body = under_remat(wrap(layer), policy)
            return jax.lax.scan(lambda _, x: (None, body(x, *rest, positions=positions)), None, x[None])[1]

        return to_train(function)

    args = X, WEIGHTS, GAIN, POSITIONS
    saving, repeating = scanned(POLICIES["dots"][0]), scanned(None)
    assert_all_close(jax.jit(saving)(*args), jax.jit(repeating)(*args), tolerance=2e-5)
    gradients = [live_program(lambda *args, step=step: step(*args)[1], *args) for step in (saving, repeating)]
    # One is the call that makes the cotangent.
    assert [each.count("jax_rope_project[") > 1 for each in gradients] == [False, True]
