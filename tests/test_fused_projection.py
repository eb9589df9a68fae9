"""The kernel that multiplies too. What needs no Hopper GPU looks at programs that were lowered for one."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor, wait

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checks import Norm, named
from helpers import (
    assert_close,
    assert_refused,
    assert_same_bits,
    compile_for,
    integers,
    kernel_calls,
    normal,
    with_vjp,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from projection_checks import FUSED, UNTUNED, check_projection, exact_inputs, one_device
from sampling import Draw
from sharding_cases import make_mesh

from jax_rope import LayerNorm, RMSNorm, Rope, Tables, export_checks, project_qkv

if ("project", 1) not in pytest.importorskip("jax_rope._cuda").handlers:
    pytest.skip("this build has no code for Hopper", allow_module_level=True)


def layer(x, weights, weight, positions=None, *, fuse_matmul=True, **options):
    options = dict(head_dim=weight.shape[-1], q_norm=RMSNorm(weight), k_norm=RMSNorm(weight)) | options
    return project_qkv(x, weights, positions, fuse_matmul=fuse_matmul, **options)


def inputs(batch=2, length=40, hidden=64, heads=(4, 2), width=64, dtype="bfloat16"):
    counts = *heads, heads[1]
    weights = tuple(exact_inputs((hidden, count * width), dtype, seed, 16) for seed, count in enumerate(counts, 1))
    return exact_inputs((batch, length, hidden), dtype, 0), weights, normal((width,)), integers((batch, length))


def fused_calls(function, *args):
    """The shapes of the operands and of the results of each call in an export for CUDA."""
    text = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=export_checks())(
        *args
    ).mlir_module()
    types = re.findall(rf"custom_call @{FUSED}\(.* : \((.*?)\) -> (.*)", text)
    return [tuple(re.findall(r"tensor<([\dx]+)x[a-z]", side) for side in call) for call in types]


# Where it runs, and where it does not.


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
        return results[:-3]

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
    assert (operands[0], sorted(results)) == ("2x40x64", ["2x40x128", "2x40x128", "2x40x256"])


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
    assert operands[:4] == ["1x20x64", "64x128", "64x64", "64x64"]
    assert sorted(results[-3:]) == ["1x20x128", "1x20x64", "1x20x64"]


X, WEIGHTS, WEIGHT, POSITIONS = inputs()
OBSTACLES = {
    "float32": (inputs(dtype="float32"), {}, "float32"),
    "heads of 96": (inputs(width=96), {}, "96"),
    "an odd hidden width": (inputs(hidden=60), {}, "multiples of 8"),
    "xla": (inputs(), dict(implementation="xla"), "xla"),
    "a layer norm": (inputs(), dict(k_norm=LayerNorm()), "k_norm"),
    "a norm over all heads": (inputs(), dict(q_norm=RMSNorm(over="all_heads")), "q_norm"),
    "a norm after the rotation": (inputs(), dict(q_norm=RMSNorm(after_rope=True)), "q_norm"),
    "tables": (inputs(), dict(rope=Tables(normal((1000, 32)), normal((1000, 32)), per="pair")), "Tables"),
    "float positions": ((X, WEIGHTS, WEIGHT, np.float32(POSITIONS)), {}, "positions", "float32"),
    "frequencies by head": (inputs(heads=(2, 2)), dict(inv_freq=normal((2, 32))), "inv_freq"),
    "a multiplier by token": (inputs(), dict(q_multiplier=normal((40,))), "q_multiplier"),
    "odd halves": (inputs(), dict(rope=Rope(6, span="front")), "multiple of 4"),
    "five axes": ((X, WEIGHTS, WEIGHT), dict(rope=Rope.multimodal(64, (8, 8, 8, 4, 4))), "axes"),
    "heads first": (inputs(), dict(layout="bhsd"), "bhsd"),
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


# On Hopper.

SMALL = dict(fuse_matmul=True, dtype="bfloat16", d=128, e=128, s=75, norm=Norm())
CASES = {
    "three weights, apart": dict(s=9, e=4096, repeats=3),
    "three weights, joined": dict(s=300, bias="qv", repeats=3),
    "one token": dict(b=1, s=1, e=64, heads=(1, 1), d=64, dtype="float16", positions=None, offset=np.int32(2**31 - 1)),
    "no norm": dict(norm=None, s=300, scale=1.3, flat=False, bias="k", bias_dtype="float32"),
    "packed": dict(
        packing="concat", bias="qkv", norm=Norm("bfloat16", weight_offset=1.0), layout="sbhd", positions=None
    ),
    "grouped": dict(packing="grouped", heads=(9, 3), d=64, bias="qkv", norm=Norm(shape="hd"), layout="shd"),
    "a gate": dict(gate=True, d=256, dim=64, span="front", axes=(0, 1, 2, 0) * 8, bias="q", s=200, e=2048),
    "packed, with a gate": dict(gate=True, packing="concat", heads=(3, 1), d=64, q_multiplier=0.3, dtype="float16"),
    "interleaved, at the back": dict(pairing="interleaved", dim=20, span="back", scale=0.7, offset=np.int32([5, -9])),
    "interleaved axes": dict(pairing="interleaved", axes=(0,) * 8 + (1,) * 28 + (3,) * 28, v_norm=Norm(weight=None)),
    "three quarters": dict(dim=96, span="front", scale=1.2, norm=(Norm(weight=None), None), e=72),
    "blocks": dict(blocks=2, d=256, dtype="float16", norm=Norm("float16", shape="hd")),
    "no rotation": dict(identity=True, q_multiplier=2.5),
    "learned frequencies": dict(inv_freq=normal((64,)), learned=True, norm=None, positions=None),
    "any position": dict(positions=integers((2, 75), -(2**31), 2**31), inv_freq=7 * normal((64,))),
}


@pytest.mark.hopper
@pytest.mark.parametrize(**named(CASES))
def test_results_and_gradients(case):
    with one_device():
        check_projection(**SMALL | case)


@pytest.mark.hopper
@pytest.mark.parametrize("case", [dict(s=5, dim=96, span="back"), dict(s=131, d=256)], ids=["ping-pong", "cooperative"])
def test_ragged_tiles_on_a_ring_that_wraps(case):
    check_projection(**SMALL | dict(b=1, e=392, heads=(1, 1), bias="k") | case)


SPANS = {
    "whole": {},
    "interleaved": dict(pairing="interleaved", dim=48, span="back", scale=0.7),
    "a quarter, by axes": dict(dim=16, span="front", axes=(0, 1, 2, 1) * 2, scale=1.3),
}


@pytest.mark.hopper
@pytest.mark.parametrize("width", [64, 256])
@pytest.mark.parametrize(**named(SPANS))
def test_a_position_that_its_offset_takes_out_of_int32(case, width):
    offset = np.int32([2**31 - 500, -(2**31) + 500, 7])  # Positions are within 1000 of zero.
    check_projection(**SMALL | dict(b=3, d=width, offset=offset, repeats=2) | case)


def seeded_case(seed):
    draw = Draw(seed)
    d, kv_heads = draw.one(64, 128, 256), draw.one(1, 2, 3)
    dim = draw.one(d, d, d // 2, d // 4, 48, 12)
    return SMALL | dict(
        b=draw.one(1, 3),
        s=draw.one(1, 63, 130, 449, 1100),
        e=draw.one(64, 320, 1024, 2048),
        heads=(kv_heads * draw.one(1, 2, 5), kv_heads),
        d=d,
        dim=dim,
        span=draw.one("front", "back"),
        pairing=draw.one("half", "half", "interleaved"),
        axes=draw.one(None, None, (0, 2) * (dim // 4)),
        dtype=draw.one("bfloat16", "float16"),
        packing=draw.one(None, None, "concat", "grouped"),
        bias=draw.one("", "qkv"),
        norm=draw.one(None, Norm(), Norm(shape="hd")),
        gradients=False,
    )


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(32))
def test_seeded_shapes(seed):
    check_projection(**seeded_case(seed))


@pytest.mark.hopper
def test_the_product_is_not_rounded_before_the_norm():
    x, weights = normal((1, 70, 512), "bfloat16"), [normal((512, 2, 128), "bfloat16", seed) for seed in range(3)]
    q, _, v = layer(x, weights, np.ones(128, np.float32))
    exact_q, _, exact_v = (np.tensordot(oracle.f64(x), oracle.f64(weight), 1) for weight in weights)
    assert_close(q, oracle.rotate(oracle.rms_norm(exact_q)))
    assert_close(v, exact_v)


@pytest.mark.hopper
@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("frequency", [np.nan, np.inf, 2.0**41, 2.0**60])
def test_an_angle_out_of_range_spoils_its_own_pair_alone(frequency, pairing):
    options = dict(inv_freq=np.float32([1] * 31 + [frequency]), rope=Rope(64, pairing=pairing))
    fused, unfused = (oracle.f64(layer(*inputs(), fuse_matmul=flag, **options)[0]) for flag in (True, False))
    assert 0 < np.isnan(fused).mean() <= 1 / 32
    assert_close(fused, unfused, tolerance=2**-7)


def agree_with_xla(transform, *args, launches=1):
    programs = (transform(functools.partial(layer, fuse_matmul=flag)) for flag in (True, False))
    fused, unfused = (compile_for(program, *args, compiler_options=UNTUNED) for program in programs)
    assert kernel_calls(fused).count(FUSED) >= launches
    for got, wanted in zip(*map(jax.tree.leaves, (fused(*args), unfused(*args))), strict=True):
        assert_close(got, wanted, tolerance=2**-7)


def gradient_in_a_scan(function):
    def loss(x, weights, weight, positions):
        results = jax.lax.scan(lambda _, x: (None, function(x, weights, weight, positions)), None, x[None])[1]
        return sum((y.astype(np.float32) ** 3).sum() for y in results)

    return jax.grad(loss, 2)


TRANSFORMS = {
    "vmap of tokens": lambda f: jax.vmap(functools.partial(f, layout="shd"), (0, None, None, 0)),
    "vmap of positions": lambda f: lambda *args: jax.vmap(lambda i: f(*args, offset=i))(jnp.arange(3)),
    "vmap of weights": lambda f: lambda x, w, g, p: jax.vmap(lambda w: f(x, w, g, p))([jnp.stack([a, -a]) for a in w]),
    "jvp": lambda f: lambda *args: jax.jvp(lambda *floats: f(*floats, args[3]), args[:3], args[:3]),
    "remat": lambda f: gradient_in_a_scan(jax.checkpoint(f)),
    "second order through a scan": lambda f: jax.value_and_grad(lambda *args: gradient_in_a_scan(f)(*args).sum(), 2),
}


@pytest.mark.hopper
@pytest.mark.parametrize(**named(TRANSFORMS))
def test_transforms(case):
    agree_with_xla(case, *inputs())


@pytest.mark.hopper
def test_none_picks_it_and_the_backward_pass_is_one_kernel_and_two_matmuls():
    *floats, positions = inputs(4, 1024, 1024, (16, 8), 128)
    function = functools.partial(layer, positions=positions, fuse_matmul=None)
    with one_device():
        lowered = jax.jit(with_vjp(function)).lower(jax.eval_shape(function, *floats), *floats)
    assert re.findall(r"@(jax_rope_\w+_v\d)", lowered.as_text()) == [FUSED, "jax_rope_rotate_v2"]
    assert lowered.as_text().count("dot_general") == 2


@pytest.mark.hopper
def test_none_leaves_a_long_narrow_matmul_of_few_tokens_to_cublas():
    def is_fused(length):
        lowered = jax.jit(functools.partial(layer, fuse_matmul=None)).lower(*inputs(1, length, 8192, (8, 1), 128))
        return FUSED in lowered.as_text()

    assert (is_fused(1), is_fused(1024)) == (False, True)


@pytest.mark.hopper
def test_a_cuda_graph_replays_it_on_new_inputs():
    args = inputs()
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL"}
    captured = compile_for(layer, *args, compiler_options=options)
    for shift in range(4):
        moved = (np.roll(args[0], shift, 1), *args[1:3], args[3] + shift)
        assert_same_bits(captured(*moved), layer(*moved))


@pytest.mark.hopper
@pytest.mark.threads
@pytest.mark.parametrize("first_seed", [0, 8, 16])
def test_thousands_of_launches_beside_other_work_give_the_same_bits(first_seed):
    def launch_often(seed):
        draw = Draw(seed)
        length = integers((), 1, draw.one(200, 3000, 9000), seed=seed)
        hidden = 64 * integers((), 1, draw.one(8, 80), seed=seed + 1)
        args = inputs(1, int(length), int(hidden), (draw.one(3, 16), 1), draw.one(64, 128, 256))
        trains = draw.one(False, True)

        def call(x, weights, weight, positions):
            results, pullback = jax.vjp(lambda weight: layer(x, weights, weight, positions), weight)
            return (*results, *pullback(results)) if trains else results

        @functools.partial(jax.jit, compiler_options=UNTUNED)
        def count_changes(x, *rest):
            def again(_, count):
                results = call(jax.lax.optimization_barrier((x, count))[0], *rest)
                return count + sum((a != b).sum() for a, b in zip(results, first, strict=True))

            first = call(x, *rest)
            return jax.lax.fori_loop(0, 400, again, 0)

        return int(count_changes(*args))

    square = jnp.asarray(normal((2048, 2048), "bfloat16"))
    multiply = compile_for(jnp.matmul, square, square, compiler_options=UNTUNED)
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(launch_often, first_seed + i) for i in range(8)]
        while wait(jobs, timeout=0.002).not_done:
            multiply(square, square).block_until_ready()
    assert [job.result() for job in jobs] == [0] * 8


RAW = dict(weight=np.int64(1), first=np.int64(0), run=np.int64(64), stride=np.int64(64), result=np.int64(0))
BAD_CALLS = {
    "an unknown attribute": (dict(q=RAW | dict(clip=True)), "does not know the attribute 'clip'"),
    "columns past the weight": (dict(q=RAW | dict(first=np.int64(64))), "reaches column"),
    "a missing operand": (dict(q=RAW | dict(bias=np.int64(5))), "operand 5"),
    "no rotation": (dict(q=RAW | dict(rotates=True)), "needs the attribute 'rotation'"),
}


@pytest.mark.hopper
@pytest.mark.parametrize(**named(BAD_CALLS))
def test_the_handler_checks_again(case):
    attributes, message = case
    call = jax.ffi.ffi_call(FUSED, jax.ShapeDtypeStruct((2, 40, 256), X.dtype))
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(call(X, WEIGHTS[0], head_dim=np.int64(64), **attributes))
