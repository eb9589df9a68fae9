"""Where a norm, a joined sequence or a cache layout meets a mesh axis that it cannot ignore.

test_sharding.py runs the same cases under the plans that need no communication.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_all_close, compile_for, kernel_calls, normal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharding_cases import (
    AXES,
    CASES,
    EVERYTHING,
    ROWS,
    SIZES,
    Case,
    Sharded,
    collectives,
    expected_of,
    in_cache_layout,
    indices,
    make_mesh,
    on_one_device,
)

from jax_rope import LayerNorm, RMSNorm, apply_rope, apply_rope_and_cache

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


@pytest.mark.parametrize("mode", ["auto", "explicit", "mixed"])
def test_joining_sharded_sequences_is_still_right(mode):
    plan = EVERYTHING | {"r": "seq", "j": "seq"}
    assert kernel_calls(Sharded(CASES["joint"], mode, make_mesh(mode), plan).check_values())


@pytest.mark.parametrize("mode", ["mixed", "manual_and_auto", "manual_and_explicit"])
@pytest.mark.parametrize("name", ["norms_by_head", "joint", "cache_quantized", "latent_cache"])
def test_meshes_with_axes_of_several_kinds(name, mode):
    sharded = Sharded.named(name, mode)
    sharded.assert_costs_nothing(sharded.check_values())


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(
    ("case", "plan"),
    [
        (in_cache_layout("bs(2h)d", "brhd"), EVERYTHING),
        (CASES["cache_bl2shd"], {"b": "data", "2": "heads"}),
        (in_cache_layout("lbshd", "2brkd"), {"2": "data", "k": "heads"}),
        (CASES["cache_quantized"], {"r": "seq", "d": "heads"}),
        (CASES["paged_hpsd"], EVERYTHING),
        (CASES["latent_cache"], {"r": "seq", "L": "heads"}),
    ],
    ids=["k heads first", "k and v apart", "layers", "rows and width", "batch beside pages", "latent rows and width"],
)
def test_a_cut_of_a_cache_that_needs_communication_is_still_right(case, plan, mode):
    assert kernel_calls(Sharded(case, mode, make_mesh(mode), plan).check_values())


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("name", ["cache_bl2shd", "cache_alternating"])
def test_a_donated_sharded_cache_is_updated_in_place(name, mode):
    sharded = Sharded.named(name, mode)
    inputs, _ = jax.device_put(sharded.case.arguments(), sharded.argument_shardings)
    step = sharded.shard_map(lambda *inputs: jax.tree.leaves(sharded.case.function(*inputs)))
    compiled = compile_for(step, *inputs, donate_argnums=1)
    shard = 4 * math.prod(inputs[1].sharding.shard_shape(inputs[1].shape))
    assert kernel_calls(compiled)
    assert compiled.memory_analysis().alias_size_in_bytes == shard
    assert compiled.memory_analysis().temp_size_in_bytes < shard
    assert_all_close(compiled(*inputs), expected_of(sharded.case))


@pytest.mark.parametrize(
    ("layout", "cache_spec", "kv_spec"),
    [
        ("bs(2h)d", P(None, None, "data"), P(None, None, "heads")),
        ("bshd", P(None, None, "data"), P(None, None, ("data", "heads"))),
        ("bshd", P(None, None, None, "data"), P(None, None, None, ("data", "heads"))),
    ],
    ids=["k heads first", "heads", "width"],
)
def test_k_and_v_split_more_finely_than_their_cache(layout, cache_spec, kv_spec, implementation):
    """XLA's partitioner ends the process if a scatter's window shows that."""
    mesh, combined = make_mesh("auto"), "2" in layout
    q, k, v = (normal((2, 8, 4, 32), seed=seed) for seed in range(3))

    def step(k, v, cache):
        options = {"cache_index": 0, "cache_layout": layout, "implementation": implementation}
        return apply_rope_and_cache((q, k, v), cache, None if combined else cache, None, **options)

    args = k, v, normal((2, 12, 8 if combined else 4, 32))
    shardings = [NamedSharding(mesh, spec) for spec in (kv_spec, kv_spec, cache_spec)]
    assert_all_close(jax.jit(step, in_shardings=shardings)(*args), on_one_device(step, *args))


def test_a_cache_made_in_the_program_is_split_as_k_is(implementation):
    sharding = NamedSharding(make_mesh("auto"), P("data", None, "heads"))

    def prefill(x):
        cache = jnp.zeros((2, 12, 4, 32))
        return apply_rope_and_cache((x, x, x), cache, cache, None, cache_index=0, implementation=implementation)

    compiled = compile_for(prefill, jax.device_put(normal((2, 8, 4, 32)), sharding))
    assert not collectives(compiled)
    assert all(each.is_equivalent_to(sharding, 4) for each in compiled.output_shardings)


def test_one_token_beside_rows_that_are_split_inside_the_program(implementation):
    """The shard that does not hold the token's row must keep its own first row."""
    mesh, x = make_mesh("auto"), normal((1, 1, 1, 8))

    def step(cache, index, place=lambda cache: cache):
        options = {"cache_index": index, "implementation": implementation}
        return apply_rope_and_cache((x, x, x), place(cache), place(cache), index[None], **options)

    def by_rows(*args):
        return step(*args, lambda cache: jax.lax.with_sharding_constraint(cache, NamedSharding(mesh, P(None, "seq"))))

    args = normal((1, 12, 1, 8)), jnp.int32(1)
    assert_all_close(jax.jit(by_rows)(*jax.device_put(args, NamedSharding(mesh, P()))), on_one_device(step, *args))


@pytest.mark.parametrize("mode", ["auto", "mixed"])
def test_a_step_of_one_token_needs_no_communication(mode):
    case = dataclasses.replace(
        CASES["cache"], activations="b1g brkd brkd", data=(indices("b1"), ROWS), outputs="b1hd brkd brkd"
    )
    sharded = Sharded(case, mode, make_mesh(mode), EVERYTHING)
    sharded.assert_costs_nothing(sharded.check_values())
