"""All of the fused projection that needs no GPU: when it is chosen, what it is sent, and how that is planned."""

import dataclasses
import functools
import itertools
import re

import jax
import numpy as np
import pytest
from checks import named
from export_programs import FUSED_PROGRAMS, fused_path_of
from ffi_calls import Section
from gpu_plans import launches, launches_of_check, plan_from
from helpers import (
    assert_all_close,
    assert_refused,
    compile_for,
    normal,
    spec,
)
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from pretend_hopper import built_for_hopper
from projection_cases import CASES, FEATURES, RAGGED, SMALL, STEP, STEPS, TRANSFORMS, for_kernel, inputs, layer
from projection_checks import FUSED, check_projection, check_projection_and_cache, one_device
from sharding_cases import collectives, make_mesh

from jax_rope import RMSNorm, Rope, Tables, export_checks
from jax_rope._native import availability
from jax_rope._ops.plan import SliceNorm
from jax_rope._ops.projection import accepted, costs
from jax_rope._ops.projection.fused import Project


@pytest.fixture(autouse=True)
def as_if_built_for_hopper():
    with built_for_hopper():
        yield


def fused_calls(function, *args):
    """The shapes of the operands and of the results of each call in an export for CUDA."""
    text = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=export_checks())(
        *args
    ).mlir_module()
    types = re.findall(rf"custom_call @{FUSED}\(.* : \((.*?)\) -> (.*)", text)
    return [tuple(re.findall(r"tensor<([\dx]+)x[a-z]", side) for side in call) for call in types]


def plans(function, *args):
    jax.clear_caches()
    return launches(lambda: jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)))


def test_an_export_needs_hopper_only_if_asked():
    args = inputs(length=2048)
    assert len(fused_calls(layer, *args)) == 1
    for fuse_matmul in None, False:
        assert not fused_calls(functools.partial(layer, fuse_matmul=fuse_matmul), *args)


def test_it_saves_only_what_the_norms_need():
    def saved(*args, **options):
        def to_train(x, *rest):
            return jax.vjp(lambda x: layer(x, *rest, **options), x)

        [(_, results)] = fused_calls(to_train, *args)
        return [shape for shape in results if shape.count("x") == 2]

    args = inputs(length=8, hidden=8192)  # Too wide to be joined.
    assert saved(*args) == ["2x8x256", "2x8x128"]
    assert saved(*args, q_norm=None) == ["2x8x128"]
    assert saved(*args, q_norm=None, k_norm=None) == []
    with one_device():
        assert saved(*inputs(length=300)) == ["2x300x512"]


def test_mapped_tokens_take_one_launch():
    x, weights, weight, positions = inputs()
    mapped = jax.vmap(functools.partial(layer, layout="shd"), (0, None, None, 0))
    [(operands, results)] = fused_calls(mapped, x, weights, weight, positions)
    assert (operands[0], results) == ("2x40x64", ["2x40x4x64", "2x40x2x64", "2x40x2x64"])
    assert [plan["tokens"] for plan in plans(mapped, x, weights, weight, positions)] == [80]


def test_so_do_mapped_batches_with_an_offset_for_each_sequence():
    x, weights, weight, _ = inputs()
    mapped = jax.vmap(lambda x: layer(x, weights, weight, offset=np.int32([3, 9])))
    assert [plan["tokens"] for plan in plans(mapped, np.stack([x] * 3))] == [240]


def test_a_layer_that_borrows_k_and_v_is_fused():
    x, (wq, _, _), weight, _ = inputs()
    [plan] = plans(functools.partial(layer, k_norm=None), x, (wq, None, None), weight)
    assert [each["width"] for each in plan["projections"]] == [256]


def test_mapped_weights_take_a_launch_each():
    x, weights, weight, _ = inputs()
    mapped = jax.vmap(lambda weights: layer(x, weights, weight))
    assert [plan["tokens"] for plan in plans(mapped, [np.stack([each] * 3) for each in weights])] == [80] * 3


def placed(mode, args, weight_spec=P("data", "heads")):  # noqa: B008
    specs = P("data", "seq"), (weight_spec,) * 3, P(), P()
    return jax.device_put(args, jax.tree.map(lambda spec: NamedSharding(make_mesh(mode), spec), specs))


@pytest.mark.parametrize("mode", ["explicit", "manual"])
def test_each_shard_runs_it_on_its_own_tokens_and_heads(mode):
    def function(x, weights, weight, _):
        if mode == "explicit":
            return layer(x, weights, weight)
        specs = P("data", "seq"), (P(None, "heads"),) * 3, P()
        sharded = jax.shard_map(layer, mesh=make_mesh(mode), in_specs=specs, out_specs=P("data", "seq", "heads"))
        return sharded(x, weights, weight)

    def to_train(*args):
        results, pullback = jax.vjp(lambda *floats: function(*floats, args[-1]), *args[:-1])
        return pullback(results)

    [(operands, results)] = fused_calls(to_train, *placed(mode, inputs()))
    assert [shape for shape in operands if "64x" in shape or shape == "1x20x64"] == [
        "1x20x64",
        "64x128",
        "64x64",
        "64x64",
    ]
    assert [shape for shape in results if shape.count("x") == 3] == ["1x20x2x64", "1x20x1x64", "1x20x1x64"]


def test_out_sharding_lets_it_run_over_auto_axes():
    def to_train(x, weights, weight, positions):
        sharded = functools.partial(layer, positions=positions, out_sharding=P("data", "seq", "heads"))
        results, pullback = jax.vjp(sharded, x, weights, weight)
        return pullback(results)

    [(_, results)] = fused_calls(to_train, *placed("auto", inputs()))
    assert [shape for shape in results if shape.count("x") == 3] == ["1x20x2x64", "1x20x1x64", "1x20x1x64"]


def test_true_names_the_mesh_before_the_platform():
    assert_refused(lambda: layer(*placed("auto", inputs())), "fuse_matmul", "Auto", "out_sharding")


def tables(*shape, dtype="float32", **options):
    return dict(rope=Tables(normal((*shape, 32), dtype), normal((*shape, 32), dtype), per="pair", **options))


X, WEIGHTS, WEIGHT, POSITIONS = inputs()
OBSTACLES = {
    "float32": (inputs(dtype="float32"), {}, "float32"),
    "heads of 96": (inputs(width=96), {}, "96"),
    "an odd hidden width": (inputs(hidden=60), {}, "multiples of 8"),
    "xla": (inputs(), dict(implementation="xla"), "xla"),
    "a norm over all heads": (inputs(), dict(q_norm=RMSNorm(over="all_heads")), "q_norm"),
    "tables by head": (inputs(heads=(2, 2))[:3], tables(1, 40, 2), "Tables", "heads"),
    "tables with axes": (inputs()[:3], tables(2, 40, axes=(0, 1) * 16), "Tables", "axes"),
    "tables of a third dtype": (inputs(), tables(1000, dtype="float16"), "Tables", "bfloat16"),
    "unsigned positions": ((X, WEIGHTS, WEIGHT, np.uint32(POSITIONS)), {}, "positions", "uint32"),
    "frequencies by head": (inputs(heads=(2, 2)), dict(inv_freq=normal((2, 32))), "inv_freq"),
    "a multiplier by token": (inputs(), dict(q_multiplier=normal((40,))), "q_multiplier"),
    "odd halves": (inputs(), dict(rope=Rope(6, span="front")), "multiple of 4"),
    "five axes": ((X, WEIGHTS, WEIGHT), dict(rope=Rope.multimodal(64, (8, 8, 8, 4, 4))), "axes"),
}


@pytest.mark.parametrize(**named(OBSTACLES))
def test_true_says_what_it_cannot_take(case):
    args, options, *words = case
    assert_refused(lambda: jax.eval_shape(functools.partial(layer, **options), *args), "fuse_matmul", *words)


def test_true_says_where_it_cannot_run():
    with jax.default_device(jax.devices("cpu")[0]):
        assert_refused(lambda: layer(*inputs()), "fuse_matmul", "Hopper", "cpu")
    assert_refused(lambda: fused_calls(layer, *placed("auto", inputs())), "fuse_matmul", "Auto", "shard_map")
    one_kv_head = placed("explicit", inputs(heads=(4, 1)))
    assert_refused(lambda: fused_calls(layer, *one_kv_head), "fuse_matmul", "inside a head")


# The reader and the planner.


def plans_of(**case):
    with one_device():
        found = launches_of_check("projection_checks.compile_for", lambda: check_projection(**SMALL | case), "cuda")
    return [plan for plan in found if "projections" in plan]


def assert_tiles_cover_once(plan):
    if split := plan.get("split_k"):
        assert 0 <= split["rows"] * split["token_tiles"] - plan["tokens"] < split["rows"]
        assert 2 <= split["splits"] <= 8
        assert split["shared_bytes"] <= 227 * 1024
        return
    tile_width, cell = 128 if plan["persistent"]["ping_pong"] else 256, 64
    counts = [np.zeros((-(-plan["tokens"] // cell), each["width"] // cell), int) for each in plan["projections"]]
    for projection, token, tokens, column in plan["persistent"]["tiles"]:
        counts[projection][
            token // cell : (token + tokens) // cell, column // cell : (column + tile_width) // cell
        ] += 1
    assert all((each == 1).all() for each in counts)


@pytest.mark.parametrize(**named(CASES))
def test_the_planner_takes_each_call_that_python_sends(case):
    [plan] = plans_of(**case)
    sizes = {"b": 2, "heads": (4, 2)} | SMALL | case
    (heads, kv_heads), batch = sizes["heads"], sizes["b"] if "b" in case.get("layout", "b") else 1
    counts = [heads, kv_heads, kv_heads] + [heads] * case.get("gate", False)
    assert sorted(each["width"] for each in plan["projections"]) == sorted(count * sizes["d"] for count in counts)
    assert plan["tokens"] == batch * sizes["s"]
    assert_tiles_cover_once(plan)


@pytest.mark.parametrize(**named(FEATURES))
@pytest.mark.parametrize(("kernel", "planned"), [("split-K", "split_k"), ("large", "persistent")])
def test_each_kernel_takes_each_step_and_form_of_operand(case, kernel, planned):
    [plan] = plans_of(**for_kernel(kernel, case))
    assert planned in plan
    assert plan["k_major"] == (case.get("weight_layout") == "hde")
    assert_tiles_cover_once(plan)


@pytest.mark.parametrize(**named(STEPS))
def test_a_decode_step_is_one_launch(case):
    check = functools.partial(check_projection_and_cache, **STEP | case)
    [plan] = launches_of_check("projection_checks.compile_for", check, "cuda")
    assert "split_k" in plan
    assert_tiles_cover_once(plan)


@pytest.mark.parametrize(**named(RAGGED))
def test_the_ragged_cases_reach_what_they_are_named_for(case, request):
    [plan], name = plans_of(**case), request.node.callspec.id
    if name.startswith("split-K"):
        split = plan["split_k"]
        assert (split["rows"] > 64) == ("two slabs" in name)
        assert case["e"] > 64 * split["splits"] * split["stages"] or case["input_norm"]
    else:
        assert plan["persistent"]["ping_pong"] == name.startswith("ping-pong")
        assert (len(plan["persistent"]["tiles"]) > 132) == name.endswith("queue")


@pytest.mark.parametrize(("hidden", "heads"), [(512, 8), (1024, 16), (2048, 16), (4096, 32), (8192, 8), (8192, 64)])
def test_a_real_layer_gets_split_k_to_decode_and_never_for_many_tokens(hidden, heads):
    weights = [spec(hidden, count * 128) for count in (heads, 8, 8)]
    for tokens in (1, 8, 512, 1024, 4096, 16_384, 131_072):
        [plan] = plans(layer, spec(1, tokens, hidden), weights, spec(128))
        assert ("split_k" in plan) == (tokens <= 8), tokens


def test_each_build_is_reached_and_its_tiles_cover_the_results_once():
    reached = set()
    for width, tokens, hidden in itertools.product((64, 128, 256), (1, 100, 449, 4100, 16_384), (64, 4096)):
        weights = [spec(hidden, heads * width) for heads in (13, 3, 3)]
        [plan] = plans(layer, spec(1, tokens, hidden), weights, spec(width))
        assert_tiles_cover_once(plan)
        if split := plan.get("split_k"):
            reached.add((width, "two slabs" if split["rows"] > 64 else "one slab"))
        else:
            reached.add((width, "ping-pong" if plan["persistent"]["ping_pong"] else "cooperative"))
    every = set(itertools.product((64, 128, 256), ("ping-pong", "cooperative", "one slab", "two slabs")))
    assert reached == every - {(256, "ping-pong"), (256, "two slabs")}


@pytest.mark.parametrize("program", FUSED_PROGRAMS)
def test_a_stored_call_is_planned_as_a_fresh_one(program):
    args = FUSED_PROGRAMS[program]
    stored = jax.export.deserialize(bytearray(fused_path_of(program, 1).read_bytes()))
    [old] = plan_from(lambda: jax.jit(dataclasses.replace(stored, platforms=("cpu",)).call)(*args))
    fresh = [plan for plan in plans(functools.partial(program, True), *args) if "projections" in plan]

    def described(plan):
        return plan["tokens"], plan["head_dim"], sorted(sorted(each.items()) for each in plan["projections"])

    assert described(old) in list(map(described, fresh))


def test_a_field_that_the_kernel_would_ignore_is_refused_on_both_sides(monkeypatch):
    over_all = functools.partial(layer, k_norm=RMSNorm(over="all_heads"))
    assert_refused(lambda: plans(over_all, *inputs()), "fuse_matmul", "k_norm")
    monkeypatch.setitem(accepted._FIELDS, SliceNorm, accepted._FIELDS[SliceNorm] | {"all_heads"})
    with pytest.raises(Exception, match=r"does not take norm\.all_heads"):
        plans(over_all, *inputs())
    jax.clear_caches()


RAW = dict(weight=np.int64(1), first=np.int64(0), run=np.int64(64), stride=np.int64(64), result=np.int64(0))
BAD_CALLS = {
    "an unknown attribute": (dict(q=RAW | dict(clip=True)), "does not know the attribute 'clip'"),
    "columns past the weight": (dict(q=RAW | dict(first=np.int64(64))), "does not have 4 heads from head 1"),
    "a missing operand": (dict(q=RAW | dict(bias=np.int64(5))), "operand 5"),
    "no rotation": (dict(q=RAW | dict(rotates=True)), "needs the attribute 'rotation'"),
}


@pytest.mark.parametrize(**named(BAD_CALLS))
def test_the_first_version_checks_again(case):
    attributes, message = case
    call = jax.ffi.ffi_call("jax_rope_project_v1", jax.ShapeDtypeStruct((2, 40, 256), X.dtype))
    with pytest.raises(Exception, match=message), jax.default_device(jax.devices("cpu")[0]):
        jax.block_until_ready(call(X, WEIGHTS[0], head_dim=np.int64(64), q=Section(attributes["q"])))


# On a machine with Hopper GPUs, the default traces the fused operation. A program for other devices leaves its matmuls
# to XLA, so the CPU can check all but the kernel: the operands' forms, the saved products and the transforms.


@pytest.fixture
def hopper_host(monkeypatch):
    """Fails a test in which the fused operation was not lowered."""
    lowered, lowering = [], Project.lowering
    monkeypatch.setattr(
        availability, "why_no_projection", lambda platforms, _: None if "cuda" in platforms else "no GPU"
    )
    monkeypatch.setattr(costs, "fusing_pays", lambda *_, **__: True)
    monkeypatch.setattr(Project, "lowering", lambda *args: lowered.append(1) or lowering(*args))
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        yield
    jax.clear_caches()
    assert lowered


@pytest.mark.parametrize(**named(CASES))
def test_the_default_is_right_where_the_kernel_turns_out_not_to_run(case, hopper_host):
    with jax.set_mesh(Mesh(np.array(jax.devices("cpu")[:1]), ("only",), axis_types=(AxisType.Auto,))):
        # Over many tokens, the CPU's own bfloat16 matmul is off by a few percent.
        check_projection(**SMALL | case | dict(fuse_matmul=None, dtype="float16", e=64))


@pytest.mark.parametrize(**named(TRANSFORMS))
def test_so_are_its_transforms(case, hopper_host):
    args = inputs(dtype="float16", length=5)
    got, wanted = (jax.jit(case(functools.partial(layer, fuse_matmul=flag)))(*args) for flag in (None, False))
    assert_all_close(got, wanted, tolerance=2**-9)


@pytest.mark.parametrize("mode", ["explicit", "auto"])
def test_it_then_needs_no_more_collectives(mode, hopper_host):
    args = inputs(dtype="float16")
    shardings = jax.tree.map(lambda array: array.sharding, placed(mode, args))

    def compiled(fuse_matmul):
        def to_train(*args):
            function = functools.partial(layer, positions=args[-1], fuse_matmul=fuse_matmul)
            results, pullback = jax.vjp(function, *args[:-1])
            return results, pullback(results)

        # Shardings that are given to `jit` alone are invisible while tracing.
        return compile_for(to_train, *placed(mode, args) if mode == "explicit" else args, in_shardings=shardings)

    ours, plain = compiled(None), compiled(False)
    assert sum(size for _, size in collectives(ours)) <= sum(size for _, size in collectives(plain))
    assert_all_close(ours(*placed(mode, args)), plain(*placed(mode, args)), tolerance=2**-9)
