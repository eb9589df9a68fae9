"""`jax.export` round-trips, and artifacts that an earlier release stored still run."""

import dataclasses
import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from export_programs import (
    ALL_FUSED_PROGRAMS,
    PROGRAMS,
    STORED_FUSED,
    VARIANTS,
    allowing_dtypes_of,
    fused_path_of,
    path_of,
    results_path,
    shardings_for,
)
from helpers import assert_all_close, assert_close, compile_for, integers, kernel_calls, normal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from paths import FIXTURES, ROOT
from projection_checks import UNTUNED
from sharding_cases import AXES, Sharded, expected_of, make_mesh

import jax_rope
from jax_rope import (
    LayerNorm,
    RMSNorm,
    Rope,
    Tables,
    apply_rope,
    apply_rope_and_cache,
    apply_rope_qkv,
    packed_positions,
    scaling,
)
from jax_rope._specs import serialization
from jax_rope.compat import apex, boostr, llmc

LIB = ROOT / "lib"


def round_trip(function, *args, vjp_order=0, **options):
    export = jax.export.export(jax.jit(function), disabled_checks=jax_rope.export_checks(), **options)
    return jax.export.deserialize(export(*args).serialize(vjp_order))


def targets(exported):
    return set(re.findall(r"@(jax_rope_\w+_v\d+)\b", exported.mlir_module()))


def stored(program, platform, device_count):
    return jax.export.deserialize(bytearray(path_of(program, platform, device_count).read_bytes()))


def stored_fused(program, version):
    return jax.export.deserialize(bytearray(fused_path_of(program, version).read_bytes()))


def test_the_custom_calls_must_be_allowed():
    with pytest.raises(ValueError, match=r"jax_rope_rotate_v\d"):
        jax.export.export(jax.jit(apply_rope))(normal((2, 5, 3, 8)))


def test_the_xla_implementation_needs_no_allowance():
    x = normal((2, 5, 3, 8))
    exported = jax.export.export(jax.jit(functools.partial(apply_rope, implementation="xla")))(x)
    assert_close(exported.call(x), oracle.rotate(x))


def test_one_artifact_serves_platforms_with_and_without_kernels():
    pytest.importorskip("jax_rope._cuda")
    x = normal((2, 5, 3, 8))
    assert not targets(round_trip(apply_rope, x, platforms=["tpu"]))
    exported = round_trip(apply_rope, x, platforms=["tpu", "cuda", "cpu"])
    compiled = compile_for(exported.call, x)
    assert kernel_calls(compiled)
    assert_close(compiled(x), oracle.rotate(x))


HEADS = {"num_heads": 2, "num_kv_heads": 1}
SYMBOLIC = {
    "rope": (lambda q, k, **kw: apply_rope((q, k), offset=9, **kw), ["b,s,3,8", "b,s,1,8"]),
    "inv_freq": (lambda x, f, **kw: apply_rope(x, inv_freq=f, **kw), ["b,s,3,8", "4"]),
    "qkv": (lambda x, w, **kw: apply_rope_qkv(x, **HEADS, q_norm=RMSNorm(w), **kw), ["b,s,32", "8"]),
    "apex": (apex.fused_apply_rotary_pos_emb, ["s,b,3,8", "s,1,1,4"]),
    "llmc": (llmc.rope_forward, ["b,s,3,8", "16,8"]),
    "boostr": (boostr.apply_rope, ["b,3,s,8", "16,4", "16,4"]),
}


def symbolic(shapes, dtype=np.float32):
    scope = jax.export.SymbolicScope()
    return [jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), dtype) for shape in shapes]


def concrete(shapes, **sizes):
    shapes = [[sizes.get(size) or int(size) for size in shape.split(",")] for shape in shapes]
    return [normal(shape, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", SYMBOLIC)
def test_symbolic_batch_and_sequence_with_gradients(name, implementation):
    function, shapes = SYMBOLIC[name]
    function = functools.partial(function, implementation=implementation)
    exported = round_trip(function, *symbolic(shapes), vjp_order=1)
    assert bool(targets(exported)) == bool(targets(exported.vjp())) == (implementation == "native")

    def both(function, *args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(jax.tree.map(lambda y: y * y, results))

    for b, s in (1, 7), (3, 1):
        args = concrete(shapes, b=b, s=s)
        actual, expected = jax.jit(lambda *args: (both(exported.call, *args), both(function, *args)))(*args)
        assert_all_close(actual, expected)


def test_symbolic_cache_write(implementation):
    def step(qkv, k_cache, v_cache):
        options = {"cache_index": 2, "offset": 2, "implementation": implementation}
        return apply_rope_and_cache(qkv, k_cache, v_cache, None, **HEADS, **options)

    shapes = ["b,s,32", "b,rows,1,8", "b,rows,1,8"]
    args = concrete(shapes, b=2, s=3, rows=6)
    assert_all_close(round_trip(step, *symbolic(shapes)).call(*args), jax.jit(step)(*args))


def test_symbolic_numbers_of_sequences_and_tokens(implementation):
    def positions(cu_seqlens, tokens):
        return packed_positions(cu_seqlens, tokens.shape[0], implementation=implementation)

    exported = round_trip(positions, *symbolic(["n + 1", "t"], np.int32))
    assert exported.call(np.int32([0, 2, 5]), integers((6,))).tolist() == [0, 1, 0, 1, 2, 0]


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
def test_a_sharded_program_stays_free_of_collectives(mode):
    sharded = Sharded.named("qkv_grouped", mode)
    args = jax.device_put(sharded.case.arguments(), sharded.argument_shardings)
    with jax.set_mesh(sharded.mesh):
        exported = round_trip(sharded.case.forward_and_backward(sharded.shard_map), *args, platforms=["cpu"])
        compiled = compile_for(exported.call, *args)
    sharded.assert_costs_nothing(compiled)
    assert_all_close(compiled(*args), expected_of(sharded.case))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_symbolic_shapes_on_several_devices(mode):
    sharding = NamedSharding(make_mesh(mode), P(*AXES))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*b, 2*s, 4, 8"), np.float32, sharding=sharding)
    x = normal((2, 6, 4, 8))
    y = round_trip(apply_rope, shape, platforms=["cpu"]).call(jax.device_put(x, sharding))
    assert_close(y, oracle.rotate(x))


@pytest.mark.parametrize(
    ("platform", "device_count"), [("cpu", 1), ("cpu", 8), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_stored_artifact_still_gives_its_stored_results(program, platform, device_count):
    with allowing_dtypes_of(program):
        args = PROGRAMS[program]
        args = jax.device_put(args, shardings_for(args, jax.devices(platform)[:device_count]))
        compiled = compile_for(stored(program, platform, device_count).call, *args)
        assert kernel_calls(compiled)
        assert_stored_results(program, compiled(*args))


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_stored_program_traced_afresh_gives_its_stored_results(program, implementation):
    with allowing_dtypes_of(program):
        assert_stored_results(program, jax.jit(functools.partial(program, implementation))(*PROGRAMS[program]))


@pytest.mark.hopper
@pytest.mark.parametrize(("program", "version"), STORED_FUSED)
def test_a_stored_fused_projection_still_gives_its_stored_results(program, version):
    args = ALL_FUSED_PROGRAMS[program]
    compiled = compile_for(stored_fused(program, version).call, *args, compiler_options=UNTUNED)
    assert f"jax_rope_project_v{version}" in kernel_calls(compiled)
    assert_stored_results(program, compiled(*args))


@pytest.mark.parametrize("fuse_matmul", [False, pytest.param(True, marks=pytest.mark.hopper)])
@pytest.mark.parametrize("program", ALL_FUSED_PROGRAMS)
def test_a_stored_projection_traced_afresh_gives_its_stored_results(program, fuse_matmul):
    args = ALL_FUSED_PROGRAMS[program]
    compiled = compile_for(functools.partial(program, fuse_matmul), *args, compiler_options=UNTUNED)
    assert_stored_results(program, compiled(*args))
    types = [(each.shape, each.dtype) for each in stored_fused(program, 2).in_avals]
    assert types == [(each.shape, each.dtype) for each in jax.tree.leaves(args)]


# Some of their bfloat16 results lie within the angles' error of a tie, so a GPU may round them the other way.
NEAR_TIES = {"fused_paged_step", "fused_q_alone"}


def assert_stored_results(program, results):
    tolerance = 2**-8 if program.__name__ in NEAR_TIES else 1e-5
    with np.load(results_path(program)) as file:
        for got, wanted in zip(jax.tree.leaves(results), file.values(), strict=True):
            if jnp.issubdtype(got.dtype, np.integer):
                np.testing.assert_array_equal(got, wanted)
            else:
                assert_close(got, wanted, tolerance=1e-12 if got.dtype == np.float64 else tolerance)


def names_read_by(reader):
    source = (LIB / "ffi" / reader).read_text()
    readers = "optional|required|operand|section|read_list|read_option|pair|count"
    return set(re.findall(rf'\b(?:{readers})(?:<\S+>)?[({{](?:from, |inner, |k\w+, )?"(\w+)"', source))


def names_in_table():
    return set(re.findall(r'X\(.*"\w+", +"(\w+)"', (LIB / "plan/fields.h").read_text()))


def names_set_by(calls):
    """A zero would not show whether its attribute is still read."""
    return set(re.findall(r"(\w+) = (?!0 :|0\.0+e)", "\n".join(calls)))


def stored_fused_calls(version=1):
    programs = (stored_fused(program, version).mlir_module() for program, own in STORED_FUSED if own == version)
    return re.findall(rf"@jax_rope_project_v{version}.*", "\n".join(programs))


def test_the_stored_artifacts_cover_every_attribute_of_the_rotation():
    """A name that a target reads is part of the stored format from its first release on."""
    read = names_read_by("spec_reader.cc") | names_in_table()
    programs = (stored(program, "cpu", devices).mlir_module() for program in PROGRAMS for devices in (1, 8))
    assert len(read) > 50
    assert (
        read - names_set_by(re.findall(r"@jax_rope_rotate\w*_v2.*", "\n".join(programs)) + stored_fused_calls(2))
        == set()
    )


def test_the_stored_artifacts_cover_every_attribute_of_the_fused_projection():
    read = names_read_by("project_v1.cc") | {"q", "k", "v", "gate"}
    assert len(read) > 25
    assert read - names_set_by(stored_fused_calls()) == set()


def test_the_stored_fused_projections_cover_each_width_and_dtype_and_leave_out_each_option():
    calls = stored_fused_calls()
    assert {re.search(r"head_dim = (\d+)", call)[1] for call in calls} == {"64", "128", "256"}
    assert {re.search(r": \(tensor<[\dx]+(\w+)>", call)[1] for call in calls} == {"bf16", "f16"}
    for name in "rotation", "gate", "saved", "bias", "norm":
        assert any(f"{name} = " not in call for call in calls), name
    for name in "positions", "offset", "axes":
        assert any("rotation = " in call and not re.search(rf"\b{name} = ", call) for call in calls), name


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_stored_artifacts_cover_every_target(platform):
    variants = [variant for variant in VARIANTS if variant[0] == platform]
    covered = {name for program in PROGRAMS for v in variants for name in targets(stored(program, *v))}
    fused = (stored_fused(*each) for each in STORED_FUSED)
    covered |= {name for exported in fused for name in targets(exported) if "project" in name}
    assert covered == {check.is_custom_call() for check in jax_rope.export_checks()}


X, WEIGHT, TABLE = normal((2, 5, 3, 8)), normal((8,)), normal((2, 7, 2))
# tests/fixtures/arguments_v1.bin takes these. Never rewrite that file: every release must open it.
ARGUMENTS = (
    RMSNorm(WEIGHT, 0.1, 1.0, over="all_heads", axis_name=("data", "model")),
    LayerNorm(None, WEIGHT, after_rope=True, axis_name="model"),
    Tables(TABLE, TABLE, per="pair", pairing="interleaved", span="back", axes=(1, 0)),
    Rope.identity(),
    Rope.multimodal(8, (2, 1, 1), blocks=2, scaling=scaling.YaRN(4.0, 64)),
    Rope(4, frequencies=(0.1, -1 / 3), span="front", scaling=scaling.LongRope([1, 2], [3, 4], 8)),
)


def serialized(function, *args):
    return jax.export.export(jax.jit(function), disabled_checks=jax_rope.export_checks())(*args).serialize(1)


@pytest.mark.parametrize("rope", [ARGUMENTS[2], Rope(4, span="back", axes=(1, 0), scaling=scaling.Linear(3.0))])
def test_norms_tables_and_ropes_as_arguments(rope):
    def step(norms, rope):
        return apply_rope((X, X), integers((2, 1, 5), high=7), rope, norm=norms), norms[0]

    def both(function, *args):
        results, pullback = jax.vjp(function, *args)
        return results, pullback(results)

    args = (RMSNorm(WEIGHT, weight_offset=1.0), LayerNorm(bias=WEIGHT, over="all_heads")), rope
    loaded = jax.export.deserialize(serialized(step, *args))
    assert_all_close(both(loaded.call, *args), both(jax.jit(step), *args))
    with pytest.raises(ValueError, match="pytree structure"):
        loaded.call((dataclasses.replace(args[0][0], eps=0.5), args[0][1]), rope)


def test_a_stored_artifacts_arguments_still_open():
    stored = bytearray((FIXTURES / "arguments_v1.bin").read_bytes())
    assert jax.export.deserialize(stored).in_tree == jax.tree.structure((ARGUMENTS, {}))


def test_arguments_from_a_later_release_are_refused(monkeypatch):
    stored = serialized(lambda *_: 0.0, *ARGUMENTS)
    for name, unknown in ("after_rope", "after_norm"), ("YaRN", "WOOL"):
        with pytest.raises(ValueError, match="Upgrade"):
            jax.export.deserialize(stored.replace(json.dumps(name).encode(), json.dumps(unknown).encode()))
    monkeypatch.setattr(serialization, "_VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        jax.export.deserialize(stored)
