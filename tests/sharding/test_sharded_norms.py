"""A norm over all heads when a mesh splits them. Under `shard_map` and `pmap`, `axis_name` says what does."""

import dataclasses
import functools

import jax
import numpy as np
import oracle
import pytest
from helpers import assert_all_close, assert_close, assert_refused, compile_for, kernel_calls, normal, with_vjp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharding_cases import (
    AXES,
    CASES,
    EVERYTHING,
    HEADS,
    POSITIONS,
    QKV,
    ROWS,
    SIZES,
    Case,
    Sharded,
    collectives,
    expected_of,
    indices,
    make_mesh,
    on_one_device,
    packed_options,
)

from jax_rope import (
    LayerNorm,
    RMSNorm,
    Rope,
    apply_rope,
    apply_rope_and_cache,
    apply_rope_and_cache_latent,
    apply_rope_joint,
    apply_rope_qkv,
    project_qkv,
)
from jax_rope._jax import lowering

ALL_HEADS = {
    "packed": CASES["all_heads"],
    "heads first, no weights": Case(
        lambda q, k: apply_rope((q, k), layout="bhsd", norm=(RMSNorm(over="all_heads", axis_name=()),) * 2), "bhsd bksd"
    ),
    "cache": dataclasses.replace(
        CASES["cache"],
        function=lambda qkv, k_cache, v_cache, weight, positions, index: apply_rope_and_cache(
            qkv,
            k_cache,
            v_cache,
            positions,
            cache_index=index,
            k_norm=LayerNorm(weight, over="all_heads", axis_name=()),
            num_heads=SIZES["h"],
            num_kv_heads=SIZES["k"],
            packing="grouped",
        ),
    ),
}


@pytest.mark.parametrize("mode", ["auto", "explicit", "mixed", "manual_and_auto"])
@pytest.mark.parametrize("name", ALL_HEADS)
def test_a_norm_over_sharded_heads_all_reduces_its_sums_and_gathers_nothing(name, mode):
    sharded = Sharded(ALL_HEADS[name], mode, make_mesh(mode), EVERYTHING)
    compiled = sharded.check_values()
    moved = collectives(compiled)
    assert {kind for kind, _ in moved} == {"all-reduce"}
    # Two numbers for each of a shard's tokens, which is also the size of its largest weight.
    assert max(size for _, size in moved) <= 2 * SIZES["b"] * SIZES["s"] // 4
    results = sharded.case.results
    for letters, got, wanted in zip(results, compiled.output_shardings[0], sharded.shardings(results), strict=True):
        assert got.is_equivalent_to(wanted, len(letters))


@pytest.mark.parametrize("over", ["head", "all_heads"])
def test_heads_that_the_mesh_does_not_divide(over):
    """The padding must reach neither a mean nor the gradient of a weight or a bias."""
    mesh = make_mesh("auto")

    def both(x, norm, cotangent, place=lambda x: x):
        # Dividing after the cut turns the zeros that XLA pads the last shards with into infinities.
        y, pullback = jax.vjp(lambda x, norm: apply_rope(x, norm=norm), 1 / place(x), norm)
        return y, pullback(1 / place(cotangent))

    def unevenly(*args):
        return both(*args, place=lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*AXES))))

    shape = (3, 5, 3, 8)
    args = 1 / normal(shape), LayerNorm(normal((3, 8)), normal((8,)), over=over), 1 / normal(shape, seed=1)
    assert_all_close(jax.jit(unevenly)(*jax.device_put(args, NamedSharding(mesh, P()))), on_one_device(both, *args))


rms = functools.partial(RMSNorm, over="all_heads")
centered = functools.partial(LayerNorm, over="all_heads")


def rope(axis, implementation, q, k, q_weight, k_weight, k_bias, positions):
    norms = rms(q_weight, axis_name=axis), centered(k_weight, k_bias, after_rope=True, axis_name=axis)
    return apply_rope((q, k), positions, norm=norms, implementation=implementation)


def packed(axis, implementation, qkv, q_weight, k_weight, multiplier, positions):
    norms = {"q_norm": centered(q_weight, axis_name=axis), "k_norm": RMSNorm(k_weight, axis_name=axis)}
    options = packed_options(qkv, "grouped") | {"v_norm": rms(axis_name=axis), "q_multiplier": multiplier}
    return apply_rope_qkv(qkv, positions, **norms, **options, implementation=implementation)


def joint(axis, implementation, text, image, weight, positions):
    options = packed_options(text, "grouped") | {"q_norm": [rms(weight, after_rope=True, axis_name=axis), None]}
    return apply_rope_joint([text, image], positions, **options, implementation=implementation)


def projected(axis, implementation, x, wq, wk, wv, weight, positions):
    norms = {"q_norm": rms(weight, axis_name=axis), "k_norm": rms(axis_name=axis)}
    return project_qkv(x, (wq, wk, wv), positions, **norms, implementation=implementation)


def cached(axis, implementation, qkv, k_cache, v_cache, weight, positions, index):
    options = {"q_norm": rms(axis_name=axis), "k_norm": centered(weight, axis_name=axis), "cache_index": index}
    options |= packed_options(qkv, "grouped")
    return apply_rope_and_cache(qkv, k_cache, v_cache, positions, **options, implementation=implementation)


def latent(axis, implementation, q, down, cache, weight, positions, index):
    options = {"norm": rms(weight, axis_name=axis), "cache_index": index, "implementation": implementation}
    return apply_rope_and_cache_latent(q, down, cache, positions, Rope(6, span="back"), **options)


def tangents(axis, implementation, x, weight, positions):
    def function(x, weight):
        return apply_rope(x, positions, norm=centered(weight, axis_name=axis), implementation=implementation)

    return jax.jvp(function, (x, weight), (x * x, weight * weight))


def mapped(axis, implementation, x, weight, positions):
    options = {"layout": "shd", "norm": rms(weight, axis_name=axis), "implementation": implementation}
    return jax.vmap(functools.partial(apply_rope, **options))(x, positions)


STEP = indices("bt"), ROWS
CALLS = {
    "rope": Case(rope, "bshd bskd", "w kd d", (POSITIONS,)),
    "packed": Case(packed, "bsg", "hd d", (POSITIONS,), outputs=QKV, tables="bs"),
    "joint": Case(joint, "bsg brg", "w", (indices("bj"),), outputs="bjhd bjkd bjkd"),
    "projected": Case(projected, "bsf", "fhd fkd fkd w", (POSITIONS,), outputs=QKV),
    "cached": dataclasses.replace(CASES["cache"], function=cached, parameters="kd"),
    "latent": Case(latent, "bthd btL brL", "d", STEP, outputs="bthd brL", differentiable=False),
    "tangents": Case(tangents, "bshd", "hd", (POSITIONS,), outputs="bshd bshd"),
    "mapped": Case(mapped, "bshd", "w", (POSITIONS,)),
}


@functools.cache
def case_of(name, axis=None, implementation="native"):
    return dataclasses.replace(CALLS[name], function=functools.partial(CALLS[name].function, axis, implementation))


def check(name, mode="manual", axis="heads", implementation="native", plan=None, **options):
    plan = plan or {"b": "data"} | dict.fromkeys(HEADS, axis)
    sharded = Sharded(case_of(name, axis, implementation), mode, make_mesh(mode), plan, **options)
    compiled = sharded.compile()
    arguments = jax.device_put(sharded.case.arguments(), sharded.argument_shardings)
    assert_all_close(compiled(*arguments), expected_of(case_of(name)), tolerance=1e-5)
    return compiled


@pytest.mark.parametrize("name", CALLS)
def test_every_op_gives_one_devices_values_and_gradients(name, implementation):
    compiled = check(name, implementation=implementation)
    assert bool(kernel_calls(compiled)) == (implementation == "native")
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}


@pytest.mark.parametrize("name", ["rope", "tangents"])
def test_without_check_vma(name, implementation):
    check(name, implementation=implementation, check_vma=False)


def test_k_heads_that_every_shard_holds(implementation):
    check("rope", implementation=implementation, plan={"h": "heads", "w": "heads"})


def test_a_tuple_of_axes():
    check("packed", axis=("seq", "heads"))


@pytest.mark.parametrize("axes", ["data", ("data", "heads")], ids=["mapped", "mapped and not"])
@pytest.mark.parametrize("mode", ["manual_and_auto", "manual_and_explicit"])
@pytest.mark.parametrize("name", ["rope", "cached"])
def test_a_shard_map_over_only_some_axes(name, mode, axes):
    check(name, mode, "data", plan={"b": "seq"} | dict.fromkeys(HEADS, axes))


def test_on_a_platform_without_kernels(monkeypatch):
    monkeypatch.setattr(lowering, "_use_kernel", lambda *_: False)
    assert not kernel_calls(check("rope", implementation=None))


def test_only_a_number_or_two_for_each_token_moves():
    compiled = Sharded(case_of("cached", "heads"), "manual", make_mesh("manual"), {"b": "data"} | HEADS).compile()
    assert len(kernel_calls(compiled)) == 1
    assert {size for _, size in collectives(compiled)} == {SIZES["b"] * SIZES["t"] // 2}


X, WEIGHT = normal((2, 4, 8, 8)), normal((8, 8))
EXPECTED = oracle.rotate(oracle.rms_norm(X, WEIGHT, over="all_heads"))


def test_pmap(implementation):
    def function(x, weight):
        return apply_rope(x, norm=rms(weight, axis_name="i"), implementation=implementation)

    def by_head(array, axis=2):  # One head on each device.
        return np.stack(np.split(array, 8, axis))

    cotangent = normal(X.shape, seed=1)
    both = jax.pmap(with_vjp(function), "i", devices=jax.devices("cpu"))
    gradients = oracle.rms_norm_vjp(X, oracle.rotate(cotangent, transpose=True), WEIGHT, over="all_heads")
    expected = by_head(EXPECTED), (by_head(gradients[0]), by_head(gradients[1], 0))
    assert_all_close(both(by_head(cotangent), by_head(X), by_head(WEIGHT, 0)), expected)


def shard_mapped(norm, x_spec, weight_spec=(), **options):
    specs = {"in_specs": (P(*x_spec), P(*weight_spec)), "out_specs": P(*x_spec)}
    return jax.shard_map(lambda x, w: apply_rope(x, norm=norm(w)), mesh=make_mesh("manual"), **specs, **options)


def test_eagerly():
    function = shard_mapped(functools.partial(rms, axis_name="heads"), (None, None, "heads"), ("heads",))
    assert_close(function(X, WEIGHT), EXPECTED)


WHOLE = {
    "said so": lambda: shard_mapped(functools.partial(rms, axis_name=()), ("data",), check_vma=False),
    "the input does not vary": lambda: shard_mapped(rms, ()),
    "the weight lists the heads": lambda: shard_mapped(rms, ("data",)),
    "the weight lists the heads, flat": lambda: shard_mapped(lambda w: rms(w.ravel()), ("data",)),
    "a named vmap": lambda: jax.vmap(lambda x, w: apply_rope(x, layout="shd", norm=rms(w)), (0, None), axis_name="i"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_whole_heads_need_no_collective(name):
    compiled = compile_for(WHOLE[name](), X, WEIGHT)
    assert kernel_calls(compiled) and not collectives(compiled)
    assert_close(compiled(X, WEIGHT), EXPECTED)


@pytest.mark.parametrize("name", CALLS)
def test_every_op_refuses_heads_that_may_be_split(name, implementation):
    sharded = Sharded(case_of(name, None, implementation), "manual", make_mesh("manual"), {"b": "data"} | HEADS)
    assert_refused(sharded.compile, "axis_name", "heads")


UNPROVEN = {
    "no weight": lambda: shard_mapped(lambda w: rms(), ("data",))(X, WEIGHT),
    "a shared weight": lambda: shard_mapped(lambda w: rms(w[0]), (None, None, "heads"))(X, WEIGHT),
    "check_vma=False": lambda: shard_mapped(rms, (None, None, "heads"), ("heads",), check_vma=False)(X, WEIGHT),
    "pmap": lambda: jax.pmap(functools.partial(apply_rope, norm=rms(WEIGHT)), devices=jax.devices("cpu")[:1])(X[None]),
    "another axis": lambda: shard_mapped(functools.partial(rms, axis_name="model"), ("data",))(X, WEIGHT),
    "nothing is mapped": lambda: apply_rope(X, norm=rms(axis_name="heads")),
    "not a name": lambda: RMSNorm(axis_name=0),
    "a name twice": lambda: LayerNorm(axis_name=("heads", "heads")),
}


@pytest.mark.parametrize("name", UNPROVEN)
def test_refusals(name):
    assert_refused(UNPROVEN[name], "axis_name")
