"""Every op on 8 CPU devices: kernels run on the shards, nothing moves, and the values are one device's."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import LAYOUTS, assert_all_close, assert_close, compile_for, integers, kernel_calls, normal, with_vjp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharding_cases import (
    AXES,
    CASES,
    EVERYTHING,
    MODES,
    Case,
    Sharded,
    collectives,
    expected_of,
    in_layout,
    make_mesh,
    on_one_device,
)

from jax_rope import RMSNorm, Rope, Tables, apply_rope, apply_rope_qkv, apply_rope_tables


def check(sharded):
    sharded.assert_costs_nothing(sharded.check_values())


def put(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def test_the_search_for_collectives_finds_them():
    mesh = make_mesh("auto")
    x = put(mesh, normal((8, 6)), "data")
    replicated = NamedSharding(mesh, P())
    assert collectives(compile_for(lambda x: x.sum(0), x)) == [("all-reduce", 6)]
    assert collectives(compile_for(jnp.negative, x, out_shardings=replicated)) == [("all-gather", 48)]
    assert collectives(compile_for(jnp.negative, x)) == []


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("name", CASES)
def test_every_op(name, mode):
    check(Sharded.named(name, mode))


@pytest.mark.parametrize("mode", ["mixed", "manual_and_auto", "manual_and_explicit"])
@pytest.mark.parametrize(
    "name", ["default_positions", "inv_freq", "norm", "tables", "qkv_grouped", "cache", "vmap", "apex_thd"]
)
def test_meshes_with_axes_of_several_kinds(name, mode):
    check(Sharded.named(name, mode))


@functools.cache
def with_table_gradients(name):
    return dataclasses.replace(CASES[name], parameters=CASES[name].tables, tables="")


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("tables", mode) for mode in ["auto", "explicit", "manual"]),
        ("tables_by_token", "manual_and_auto"),
        ("wall_x", "auto"),
        ("wall_x_angles", "manual"),
        ("apex", "mixed"),
        ("apex_thd", "explicit"),
        ("apex_2d", "explicit"),
        ("llmc", "manual"),
        ("boostr", "explicit"),
    ],
)
def test_table_gradients_take_only_all_reduces(name, mode):
    compiled = dataclasses.replace(Sharded.named(name, mode), case=with_table_gradients(name)).check_values()
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("apex_cached", "auto"),
        ("llmc", "explicit"),
        ("wall_x_angles", "explicit"),
        ("tables", "mixed"),
        ("tables_by_token", "manual_and_explicit"),
    ],
)
def test_table_gradients_that_xla_assembles_from_the_shards(name, mode):
    dataclasses.replace(Sharded.named(name, mode), case=with_table_gradients(name)).check_values()


def test_a_table_whose_axes_and_rows_are_both_sharded(implementation):
    def function(x, positions, table):
        options = {"per": "pair", "axes": (3, 1, 0, 2), "implementation": implementation}
        return apply_rope_tables(x, table, table, positions=positions[..., :4], **options)

    x, positions, table = normal((1, 4, 8, 8)), integers((4, 1, 8), high=12), normal((4, 12, 4))
    specs = P(None, "data"), P("data", None, "heads"), P("heads", "data")
    shardings = [NamedSharding(make_mesh("auto", (2, 1, 4)), spec) for spec in specs]
    expected = oracle.rotate_tables(x, table, table, per="pair", positions=positions[..., :4], axes=(3, 1, 0, 2))
    assert_close(jax.jit(function, in_shardings=shardings)(x, positions, table), expected)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_every_layout(layout, mode):
    check(Sharded(in_layout(layout), mode, make_mesh(mode), EVERYTHING))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        ((8, 1, 1), {"b": "data"}),
        ((1, 8, 1), {"s": "seq"}),
        ((1, 1, 8), {"h": "heads", "k": "heads"}),
        ((2, 3, 1), {"b": "data", "s": "seq"}),
        ((2, 2, 2), {"s": ("heads", "data"), "h": "seq", "k": "seq"}),
        ((2, 2, 2), {}),
    ],
    ids=["batch", "sequence", "heads", "six_devices", "two_axes_on_one", "replicated"],
)
def test_each_way_to_cut_the_arrays(shape, plan, mode):
    for name in "default_positions", "norm":
        check(Sharded(CASES[name], mode, make_mesh(mode, shape), plan))


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_replicated_k_heads_beside_sharded_q_heads(mode):
    """What a model does when it has fewer k heads than the mesh axis has devices."""
    case = Case(CASES["norm"].function, "bshd bstd", "d d", CASES["norm"].data)
    check(Sharded(case, mode, make_mesh(mode, (2, 1, 4)), {"b": "data", "h": "heads"}))


@pytest.mark.parametrize("mode", ["explicit", "manual"])
@pytest.mark.parametrize("name", ["rope", "qkv_without_norm", "wall_x"])
def test_q_and_k_share_a_launch_where_the_shards_are_known(name, mode):
    assert len(kernel_calls(Sharded.named(name, mode).compile())) == 2  # forward, backward


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("norm", {"d": "heads"}),
        ("inv_freq", {"d": "heads", "f": "heads"}),
        ("tables", {"r": "seq", "s": "seq"}),
        ("apex_cached", {"r": "seq", "s": "seq"}),
        ("llmc", {"r": "seq", "d": "heads"}),
        ("qkv_concat", {"c": "heads"}),
        ("cache", {"r": "seq", "t": "seq"}),
        ("paged_cache", {"b": "data", "r": "seq"}),
    ],
    ids=[
        "head_width",
        "frequencies",
        "table_rows",
        "apex_rows",
        "llmc_table",
        "concat_heads",
        "cache_rows",
        "pages",
    ],
)
def test_a_cut_that_needs_communication_is_still_right(name, plan, mode):
    sharded = Sharded(CASES[name], mode, make_mesh(mode), plan)
    assert kernel_calls(sharded.check_values())


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        ((3, 5, 3), P(*AXES)),
        ((2, 5, 2), P(None, AXES)),
        ((2, 11, 2), P(None, AXES)),
        ((1, 4, 3), P("data", None, ("seq", "heads"))),
    ],
    ids=["every_axis", "fewer_tokens_than_devices", "more_tokens_than_devices", "size_one_axis"],
)
@pytest.mark.parametrize("op", ["norm", "inv_freq", "tables", "table_rows", "qkv"])
def test_sizes_that_the_mesh_does_not_divide(op, shape, spec):
    """The padding must reach neither the results nor the sums that make the parameters' gradients."""
    grouped = {"num_heads": shape[2], "packing": "grouped"}
    rows = integers(shape[:2], high=11)
    function, width, parameter = {
        "norm": (lambda x, w: apply_rope(x, offset=3, norm=RMSNorm(w)), 8, (8,)),
        "inv_freq": (lambda x, f: apply_rope(x, offset=3, inv_freq=f), 8, (4,)),
        "tables": (lambda x, t: apply_rope_tables(x, t, t * t, per="pair"), 8, (11, 4)),
        "table_rows": (lambda x, t: apply_rope_tables(x, t, t * t, per="pair", positions=rows), 8, (11, 4)),
        "qkv": (
            lambda x, w: sum(apply_rope_qkv(x.reshape(*shape[:2], -1), k_norm=RMSNorm(w), **grouped)[1:], 0.0),
            24,
            (8,),
        ),
    }[op]

    def both(x, parameter, cotangent, place=lambda x: x):
        # Dividing after the cut turns the zeros that XLA pads the last shards with into infinities.
        y, pullback = jax.vjp(function, 1 / place(x), parameter)
        return y, pullback(1 / place(cotangent))

    mesh = make_mesh("auto")
    args = 1 / normal((*shape, width)), normal(parameter), 1 / normal((*shape, 8), seed=1)
    unevenly = functools.partial(jax.lax.with_sharding_constraint, shardings=NamedSharding(mesh, spec))
    placed = [put(mesh, x) for x in args]
    compiled = compile_for(functools.partial(both, place=unevenly), *placed)
    assert kernel_calls(compiled)
    assert_all_close(compiled(*placed), on_one_device(both, *args))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_operands_sharded_unlike_each_other(mode):
    mesh = make_mesh(mode)
    q, k, positions = normal((4, 6, 4, 8)), normal((4, 6, 2, 8)), integers((4, 6))
    args = put(mesh, q, "data", "seq"), put(mesh, k, "seq", None, "heads"), put(mesh, positions, None, "data")
    with jax.set_mesh(mesh):
        results = jax.jit(lambda q, k, p: apply_rope((q, k), p))(*args)
    assert_all_close(results, [oracle.rotate(x, positions) for x in (q, k)])


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_eagerly_with_no_mesh_in_context(mode, implementation):
    x = normal((4, 6, 2, 8))
    sharded = put(make_mesh(mode), x, *AXES)
    y = apply_rope(sharded, implementation=implementation)
    assert y.sharding.is_equivalent_to(sharded.sharding, 4)
    assert_close(y, oracle.rotate(x))


@pytest.mark.parametrize("mode", ["explicit", "manual"])
@pytest.mark.parametrize("op", [apply_rope, apply_rope_qkv])
def test_the_xla_implementation_shards_too(op, mode):
    def function(x, weight, positions):
        options = {"norm": RMSNorm(weight)}
        if op is apply_rope_qkv:
            options = {"q_norm": RMSNorm(weight), "num_heads": x.shape[2] // 48 * 2}
            options |= {"num_kv_heads": x.shape[2] // 48, "packing": "grouped"}
        return op(x, positions, **options, implementation="xla")

    arrays = ("bshd", None) if op is apply_rope else ("bsg", "bshd bskd bskd")
    case = Case(function, arrays[0], "d", CASES["rope"].data, outputs=arrays[1])
    compiled = Sharded(case, mode, make_mesh(mode), EVERYTHING).check_values()
    assert not kernel_calls(compiled)
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}


@pytest.mark.parametrize("mode", MODES)
def test_forward_mode_and_second_derivatives(mode):
    def tangent(x, weight, positions):
        return jax.jvp(lambda x: apply_rope(x, positions, norm=RMSNorm(weight)), (x,), (x * x,))

    case = Case(tangent, "bshd", "d", CASES["rope"].data, outputs="bshd bshd")
    sharded = Sharded(case, mode, make_mesh(mode), EVERYTHING)
    compiled = sharded.check_values()
    assert kernel_calls(compiled)
    assert sharded.always_gathers or {kind for kind, _ in collectives(compiled)} == {"all-reduce"}


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_scan_and_checkpoint(mode):
    """A carry must keep its type, which under shard_map includes the axes that it varies over."""

    def layers(x, weight, positions):
        layer = jax.checkpoint(lambda x, _: (apply_rope(x, positions, norm=RMSNorm(weight)), None))
        return jax.lax.scan(layer, x, length=2)[0]

    check(Sharded(Case(layers, "bshd", "d", CASES["rope"].data), mode, make_mesh(mode), EVERYTHING))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_a_heads_axis_that_cuts_through_the_groups(mode):
    """Two groups over four devices: k and v cannot stay put, but their values must be right."""
    qkv, mesh = normal((2, 4, 8, 8)), make_mesh(mode, (2, 1, 4))
    split = functools.partial(apply_rope_qkv, num_heads=4, num_kv_heads=2, packing="grouped")
    q, k, v = oracle.split_qkv(qkv, 4, 2, "grouped")
    for packed in qkv, qkv.reshape(2, 4, 64):
        assert_all_close(jax.jit(split)(put(mesh, packed, *AXES)), (oracle.rotate(q), oracle.rotate(k), v))


def test_vmap_with_an_spmd_axis_name():
    mapped = jax.vmap(functools.partial(apply_rope, layout="shd"), spmd_axis_name="data")
    check(Sharded(Case(mapped, "bshd", data=CASES["rope"].data), "auto", make_mesh("auto"), EVERYTHING))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    "name", ["norm", "tables", "qkv_grouped", "wall_x_angles", "apex_thd", "apex_2d", "llmc", "boostr"]
)
def test_eagerly_with_gradients(name, mode):
    sharded = Sharded.named(name, mode)
    with jax.set_mesh(sharded.mesh):
        arguments = jax.device_put(sharded.case.arguments(), sharded.argument_shardings)
        actual = sharded.case.forward_and_backward()(*arguments)
    assert_all_close(actual, expected_of(sharded.case))


def test_a_replicated_array_varies_wherever_its_positions_do():
    case = Case(apply_rope, "", "1shd", (("bs", integers((8, 24))),), outputs="bshd")
    mesh = make_mesh("manual", (8, 1, 1))
    (x, positions), (cotangent,) = case.arguments()
    y, (gradient,) = Sharded(case, "manual", mesh, {"b": "data"}).compile()(
        [put(mesh, x), put(mesh, positions, "data")], [put(mesh, cotangent, "data")]
    )
    assert_all_close(y, oracle.rotate(np.broadcast_to(x, cotangent.shape), positions))
    assert_close(gradient, oracle.rotate(cotangent, positions, transpose=True).sum(0, keepdims=True))


@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
def test_context_parallelism(order):
    x, chunks = normal((2, 48, 2, 8)), np.arange(48).reshape(16, 3)
    tokens = (chunks if order == "contiguous" else np.hstack([chunks[:8], chunks[:7:-1]])).ravel()
    mesh = make_mesh("manual", (1, 8, 1))

    @jax.shard_map(mesh=mesh, in_specs=P(None, "seq"), out_specs=P(None, "seq"))
    def rotate(x):
        shard = jax.lax.axis_index("seq")
        if order == "contiguous":
            return apply_rope(x, offset=6 * shard)
        return apply_rope(x, jnp.concatenate([3 * chunk + jnp.arange(3) for chunk in (shard, 15 - shard)]))

    sharded = put(mesh, x[:, tokens], None, "seq")
    compiled = compile_for(rotate, sharded)
    assert kernel_calls(compiled) and not collectives(compiled)
    assert_close(compiled(sharded), oracle.rotate(x)[:, tokens])


def test_a_head_width_cut_by_shard_map_is_refused():
    mesh, spec = make_mesh("manual"), P(None, None, None, "heads")
    rotate = jax.shard_map(lambda x: apply_rope(x, None, Rope(8)), mesh=mesh, in_specs=spec, out_specs=spec)
    with pytest.raises(ValueError, match="8"):
        rotate(put(mesh, normal((2, 4, 2, 8)), *spec))


@pytest.mark.parametrize("name", ["rope", "norm", "tables", "qkv_grouped", "cache"])
def test_pmap(name):
    case = CASES[name]
    inputs, cotangents = case.arguments()

    def stacked(arrays, letters):
        return [x[:, None] if "b" in axes else np.stack([x] * 8) for x, axes in zip(arrays, letters, strict=True)]

    def joined(arrays, letters):
        arrays = jax.device_get(arrays)
        return [x[:, 0] if "b" in axes else x.sum(0) for x, axes in zip(arrays, letters, strict=False)]

    args = stacked(inputs, case.inputs), stacked(cotangents, case.results)
    mapped = jax.pmap(case.forward_and_backward(), devices=jax.devices("cpu"))
    compiled = mapped.lower(*args).compile()
    assert kernel_calls(compiled) and not collectives(compiled)
    results, gradients = mapped(*args)
    assert_all_close((joined(results, case.results), joined(gradients, case.floats)), expected_of(case))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize("kind", ["rope", "table_rows", "table_by_token"])
def test_position_axes_split_over_an_axis_that_x_does_not_use(kind, count, mode):
    mesh, axes = make_mesh(mode, (2, 4, 1)), tuple(range(count)) * (16 // count)
    x, cotangent, positions = normal((2, 8, 4, 32)), normal((2, 8, 4, 32), seed=1), integers((count, 2, 8), high=12)
    table = normal((count, 12, 16) if kind == "table_rows" else (count, 2, 8, 16))

    def both(x, cotangent, positions, table):
        rope = Rope(32, axes=axes) if kind == "rope" else Tables(table, table * table, per="pair", axes=axes)
        return with_vjp(lambda x: apply_rope(x, None if kind == "table_by_token" else positions, rope))(cotangent, x)

    args = *(put(mesh, each, None, "seq") for each in (x, cotangent)), put(mesh, positions, "data")
    compiled = compile_for(both, *args, put(mesh, table, "data"))
    assert len(kernel_calls(compiled)) == 2
    assert_all_close(compiled(*args, put(mesh, table, "data")), on_one_device(both, x, cotangent, positions, table))


def test_three_position_axes_under_a_constraint():
    mesh, rope = make_mesh("auto", (2, 4, 1)), Rope.multimodal(32, (4, 6, 6))
    x, positions = normal((2, 8, 4, 32)), integers((3, 2, 8))

    def function(x, positions):
        return apply_rope(x, jax.lax.with_sharding_constraint(positions, NamedSharding(mesh, P("data"))), rope)

    assert_close(jax.jit(function)(put(mesh, x, None, "seq"), positions), oracle.rotate(x, positions, axes=rope.axes))


def test_the_head_width_and_the_positions_on_one_explicit_axis(implementation):
    mesh, x, positions = make_mesh("explicit"), normal((2, 8, 4, 32)), integers((2, 8))
    sharded = put(mesh, x, None, None, None, "data")
    y = apply_rope(sharded, put(mesh, positions, "data"), implementation=implementation)
    assert y.sharding.is_equivalent_to(sharded.sharding, 4)
    assert_close(y, oracle.rotate(x, positions))


@pytest.mark.parametrize("mode", ["auto", "explicit", "mixed"])
def test_joining_sharded_sequences_is_still_right(mode):
    plan = EVERYTHING | {"r": "seq", "j": "seq"}
    assert kernel_calls(Sharded(CASES["joint"], mode, make_mesh(mode), plan).check_values())


@pytest.mark.parametrize("mode", ["mixed", "manual_and_auto", "manual_and_explicit"])
@pytest.mark.parametrize("name", ["norms_by_head", "joint", "cache_quantized", "latent_cache"])
def test_layers_on_meshes_with_axes_of_several_kinds(name, mode):
    sharded = Sharded.named(name, mode)
    sharded.assert_costs_nothing(sharded.check_values())
