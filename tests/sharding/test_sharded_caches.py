"""A cache that a mesh splits is written in place, and is right even where that needs communication."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_all_close, compile_for, kernel_calls, normal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sharding_cases import (
    CASES,
    EVERYTHING,
    ROWS,
    Sharded,
    collectives,
    expected_of,
    in_cache_layout,
    indices,
    make_mesh,
    on_one_device,
)

from jax_rope import apply_rope_and_cache


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_donated_caches_are_updated_in_place(mode):
    sharded = Sharded.named("cache", mode)
    inputs, _ = jax.device_put(sharded.case.arguments(), sharded.argument_shardings)
    step = sharded.shard_map(lambda *inputs: list(sharded.case.function(*inputs)))
    compiled = compile_for(step, *inputs, donate_argnums=(1, 2))
    shard = inputs[1].addressable_shards[0].data
    assert compiled.memory_analysis().alias_size_in_bytes == 2 * shard.nbytes
    assert compiled.memory_analysis().temp_size_in_bytes < shard.nbytes
    assert_all_close(compiled(*inputs), expected_of(sharded.case))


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
