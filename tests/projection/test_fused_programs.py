"""Where the default puts the fused kernel in a program, and what else the program then holds. None is run."""

import functools
import math
import re

import gpu_plans  # It also gives the CPU a handler for the fused kernel, so that its programs compile.
import jax
import jax.numpy as jnp
import numpy as np
import projection_cases
import pytest
from checks import named
from helpers import assert_refused, instructions_of_size, kernel_calls, normal, spec, with_vjp
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from pretend_hopper import as_if_on_hopper, built_for_hopper
from projection_cases import STEP_TRANSFORMS, inputs, layers_in_a_scan, stacked_inputs, step_inputs, three_matmuls
from projection_checks import FUSED, ROTATE
from sharding_cases import QUICK, collectives, make_mesh

from jax_rope import RMSNorm, export_checks

layer = functools.partial(projection_cases.layer, fuse_matmul=None)
step = functools.partial(projection_cases.step, fuse_matmul=None)


@pytest.fixture
def hopper():
    with as_if_on_hopper(), jax.default_device(jax.devices("cpu")[0]):
        yield


def kernels(function, *args, **options):
    return re.findall(r"@(jax_rope_\w+_v\d)", jax.jit(function).trace(*args).lower(**options).as_text())


def placed(args, mesh, specs):
    return jax.device_put(args, jax.tree.map(lambda each: NamedSharding(mesh, each), specs))


def test_the_default_goes_by_the_number_of_tokens(hopper):
    assert kernels(step, *step_inputs(32, 8)) == [FUSED]
    assert kernels(step, *step_inputs(3, 86)) == [FUSED, ROTATE]
    *others, caches, lengths = step_inputs(3, 86)
    assert kernels(step, *others, [np.float32(each) for each in caches], lengths) == [ROTATE]
    assert kernels(functools.partial(step, fuse_matmul=True), *step_inputs(3, 86)) == [FUSED]
    by_sequence = jax.vmap(functools.partial(step, layout="shd"), (0, None, None, 0, 0))
    assert [kernels(by_sequence, *step_inputs(batch, 4)) for batch in (64, 65)] == [[FUSED], [ROTATE]]
    assert kernels(STEP_TRANSFORMS["vmap of batches"](step), *step_inputs()) == [ROTATE]


@pytest.mark.parametrize(
    ("heads", "width", "most"),
    [((16, 8), 128, 256), ((28, 4), 128, 128), ((16, 8), 256, 128), ((64, 8), 128, 64), ((40, 40), 128, 64)],
)
def test_a_step_is_one_kernel_only_while_the_gpu_holds_all_of_its_blocks(hopper, heads, width, most):
    def steps(tokens):
        return step_inputs(tokens, 1, heads=heads, width=width)

    [plan] = gpu_plans.launches(lambda: jax.jit(step).lower(*steps(most)))
    grid = plan["split_k"]
    blocks_that_fit = 132 * (2 if grid["rows"] <= 64 and width <= 128 else 1)
    assert grid["splits"] * grid["column_tiles"] * grid["token_tiles"] <= blocks_that_fit
    assert kernels(step, *steps(most + 1)) == [FUSED, ROTATE]


def test_a_few_tokens_of_very_many_heads_are_left_to_xla(hopper):
    assert kernels(step, *step_inputs(8, 1, heads=(64, 64), width=128)) == [ROTATE]


def test_the_input_norm_joins_the_kernel_only_to_infer_on_few_tokens(hopper):
    def is_in_kernel(function, length):
        text = jax.jit(function).lower(*inputs(1, length)).as_text()
        assert FUSED in text
        return "input_norm" in re.search(rf"@{FUSED}.*", text)[0]

    normed = functools.partial(layer, input_norm=RMSNorm())
    assert (is_in_kernel(normed, 256), is_in_kernel(normed, 257)) == (True, False)
    assert not is_in_kernel(lambda x, *rest: jax.vjp(lambda x: normed(x, *rest), x), 128)


@pytest.mark.parametrize("weight_layout", ["ehd", "hed", "hde"])
def test_a_scan_hands_it_slices_of_the_weights_and_the_whole_cache(weight_layout, hopper):
    """XLA's GPU compiler reads such a slice in place."""
    caches, _, weights, *_ = args = stacked_inputs(weight_layout, hidden=72, rows=10)
    function = functools.partial(layers_in_a_scan, weight_layout=weight_layout)
    compiled = jax.jit(function, donate_argnums=0).lower(*args).compile(QUICK)
    free = {"parameter", "get-tuple-element", "bitcast"}
    assert instructions_of_size(caches[0].size, compiled) <= free
    # The CPU slices bfloat16 as float32.
    assert instructions_of_size(weights[0][0].size, compiled) - {"convert"} - free == {"dynamic-slice", "fusion"}


def test_q_k_and_v_leave_it_through_barriers_and_products_and_caches_do_not(hopper):
    """JAX 0.11's GPU compiler repeats a call for a bare result that `scan` both stacks and uses."""

    def behind_barriers(function, *args):
        text = jax.jit(function).lower(*args).as_text()
        return re.findall(r"optimization_barrier %\d+#\d : tensor<([\dx]+)xbf16>", text)

    to_train = behind_barriers(lambda x, *rest: jax.vjp(lambda x: layer(x, *rest), x), *inputs())
    assert to_train == ["2x40x4x64", "2x40x2x64", "2x40x2x64"]
    assert behind_barriers(step, *step_inputs()) == ["2x3x4x64"]


MAPPED = {
    "a norm's weight": (lambda weight: dict(q_norm=RMSNorm(weight), k_norm=RMSNorm(weight)), normal((5, 64))),
    "a bias": (lambda bias: dict(bias=(bias, bias[:128], bias[:128])), normal((5, 256))),
    "an offset": (lambda offset: dict(offset=offset), np.arange(5, dtype=np.int32)),
}


@pytest.mark.parametrize(**named(MAPPED))
def test_vmap_over_what_follows_the_matmul_does_not_repeat_it(case, hopper):
    options, values = case
    mapped = jax.jit(jax.vmap(lambda args, value: layer(*args, **options(value)), (None, 0)))
    text = mapped.lower(inputs(), values).as_text()
    products = re.findall(r"dot_general.*-> tensor<([\dx]+)xbf16>", text)
    products += re.findall(r"<([\dx]+)xbf16>", "".join(re.findall(rf"@{FUSED}.*->(.*)", text)))
    assert sum(math.prod(map(int, each.split("x"))) for each in products) == 2 * 40 * 512


@pytest.mark.parametrize(("mode", "shape"), [("auto", (1, 1, 1)), ("explicit", (2, 1, 1)), ("mixed", (2, 1, 1))])
def test_an_axis_of_size_1_does_not_stop_it(mode, shape, hopper):
    mesh = make_mesh(mode, shape)
    x_spec, weight_specs = P("data", "seq", "heads"), (P("heads", "seq"),) * 3
    with jax.set_mesh(mesh):
        args = placed(inputs(), mesh, (x_spec, weight_specs, P(), P()))
        assert kernels(lambda x, *rest: jax.vjp(lambda x: layer(x, *rest), x), *args) == [FUSED]
        args = placed(step_inputs(), mesh, (x_spec, weight_specs, P(), (P("data", "heads"),) * 2, P()))
        assert kernels(step, *args) == [FUSED]


PLANS = {  # The specs of x and of each weight.
    "fsdp": (P(("data", "seq")), P(("data", "seq"))),
    "tensor and context": (P(None, "seq"), P(None, "heads")),
    "all three": (P("data", "seq"), P("data", "heads")),
}


@pytest.mark.parametrize(**named(PLANS))
def test_on_explicit_axes_it_adds_no_collective_to_three_matmuls(case, hopper):
    mesh, (x_spec, weight_spec) = make_mesh("explicit"), case
    *floats, positions = placed(inputs(4, 8), mesh, (x_spec, (weight_spec,) * 3, P(), x_spec))

    def compiled(function):
        def to_train(floats, positions):
            of_floats = functools.partial(function, positions=positions)
            return with_vjp(of_floats)(jax.tree.map(jnp.zeros_like, jax.eval_shape(of_floats, *floats)), *floats)

        return jax.jit(to_train).lower(floats, positions).compile(QUICK)

    with jax.set_mesh(mesh):
        ours, plain = compiled(layer), compiled(three_matmuls)
    assert kernel_calls(ours).count(FUSED) == 1
    moved, allowed = ([size for _, size in collectives(each)] for each in (ours, plain))
    assert len(moved) <= len(allowed) and sum(moved) <= sum(allowed), (moved, allowed)


@pytest.mark.parametrize(("kind", "fuses"), [("NVIDIA H100 80GB HBM3", True), ("NVIDIA A100-SXM4-80GB", False)])
def test_a_program_for_gpus_that_are_not_here_fuses_as_it_would_on_them(kind, fuses):
    device = AbstractDevice(device_kind=kind, num_cores=None, platform="gpu")
    mesh = AbstractMesh((2,), ("data",), (AxisType.Auto,), abstract_device=device)
    function = functools.partial(layer, out_sharding=P("data"))
    x = jax.ShapeDtypeStruct((2, 40, 64), jnp.bfloat16, sharding=NamedSharding(mesh, P("data")))
    args = x, (spec(64, 256), spec(64, 128), spec(64, 128)), spec(64)
    with built_for_hopper(), jax.sharding.use_abstract_mesh(mesh):
        assert (FUSED in kernels(function, *args, lowering_platforms=("cuda",))) == fuses
        export = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=export_checks())
        assert FUSED not in export(*args).mlir_module()


def test_true_names_a_steps_obstacles_before_the_platform():
    def refuses(args, *words, **options):
        assert_refused(lambda: jax.jit(functools.partial(step, fuse_matmul=True, **options)).lower(*args), *words)

    with jax.default_device(jax.devices("cpu")[0]):
        refuses(step_inputs(), "Hopper", "cpu")
        refuses(step_inputs(width=96), "96")
    by_batch, slots = (P("data"), (P(),) * 3, P(), (P(),) * 2, P()), np.arange(6, dtype=np.int32).reshape(2, 3)
    refuses(placed(step_inputs(), make_mesh("auto"), by_batch), "Auto", "out_sharding")
    refuses(placed(step_inputs(), make_mesh("auto"), by_batch), "paged", slots=slots, out_sharding=P("data"))
    refuses(placed(step_inputs(), make_mesh("explicit"), by_batch), "paged", slots=slots)
