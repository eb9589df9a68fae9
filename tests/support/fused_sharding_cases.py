"""The fused kernels under `out_sharding`, compiled from shapes alone, so that the devices need not exist."""

import contextlib
import functools

import jax
import jax.numpy as jnp
from helpers import kernel_calls, with_vjp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from pretend_hopper import as_if_on_hopper
from projection_cases import layer, three_matmuls
from projection_checks import FUSED
from sharding_cases import QUICK, collectives, make_mesh

from jax_rope import RMSNorm, _cpu, project_qkv_and_cache

B, S, E, D, HEADS = 8, 64, 256, 64, (8, 4, 4)
ALL = ("data", "seq", "heads")


def check_training(x_spec, weight_spec, q_spec, array):
    """Forward and backward, the kernel runs, and no more moves than for three plain matmuls."""
    weights = tuple(array((E, heads * D), weight_spec) for heads in HEADS)
    cotangents = tuple(array((B, S, heads, D), q_spec) for heads in HEADS)
    floats, positions = (array((B, S, E), x_spec), weights, array((D,), P(), "float32")), array((B, S), x_spec, "int32")

    def compiled(function):
        def step(cotangents, floats, positions):
            return with_vjp(functools.partial(function, positions=positions))(cotangents, *floats)

        shardings = jax.tree.map(lambda each: each.sharding, (cotangents, floats))
        return jax.jit(step, out_shardings=shardings).lower(cotangents, floats, positions).compile(QUICK)

    ours, plain = compiled(functools.partial(layer, fuse_matmul=None, out_sharding=q_spec)), compiled(three_matmuls)
    assert kernel_calls(ours).count(FUSED) == 1, kernel_calls(ours)
    moved, allowed = collectives(ours), collectives(plain)
    sizes = [sum(size for _, size in each) for each in (moved, allowed)]
    assert len(moved) <= len(allowed) and sizes[0] <= sizes[1], f"{moved} is more than {allowed}"


def check_decoding(batch, heads, array):
    """One kernel does it all, nothing moves, and the caches stay where they are."""
    by_head = P(batch, None, heads)
    weights = tuple(array((E, count * D), P(None, heads)) for count in HEADS)
    caches = [array((B, S, HEADS[1], D), by_head)] * 2
    gains = array((E,), P(), "float32"), array((D,), P(), "float32")

    def step(x, weights, caches, lengths, gains):
        options = dict(input_norm=RMSNorm(gains[0]), q_norm=RMSNorm(gains[1]), k_norm=RMSNorm(gains[1]), head_dim=D)
        return project_qkv_and_cache(
            x, weights, *caches, lengths[:, None], cache_index=lengths, out_sharding=by_head, **options
        )

    arguments = array((B, 1, E), P(batch)), weights, caches, array((B,), P(batch), "int32"), gains
    compiled = jax.jit(step, donate_argnames="caches").lower(*arguments).compile(QUICK)
    assert kernel_calls(compiled) == [FUSED], kernel_calls(compiled)
    assert not collectives(compiled), collectives(compiled)
    assert all(each.is_equivalent_to(caches[0].sharding, 4) for each in compiled.output_shardings)


CASES = {
    "train_fsdp": functools.partial(check_training, P(ALL), P(ALL), P(ALL)),
    "train_tensor": functools.partial(check_training, P(), P(None, ALL[1:]), P(None, None, ALL[1:])),
    "train_context": functools.partial(check_training, P(None, ALL), P(), P(None, ALL)),
    "train_all_three": functools.partial(check_training, P("data", "seq"), P("data", "heads"), P(*ALL)),
    "decode_heads": functools.partial(check_decoding, None, ALL[1:]),
    "decode_batch": functools.partial(check_decoding, ALL, None),
    "decode_both": functools.partial(check_decoding, "data", "heads"),
}


@functools.cache
def _let_the_cpu_compile_the_call():
    """Any handler will do, as nothing runs. It stays registered, so this is for a process of its own."""
    jax.ffi.register_ffi_target(FUSED, _cpu.handlers["rotate", 2], platform="cpu")


def check(name, mode, platform):
    mesh = make_mesh(mode, platform=platform)

    def array(shape, spec, dtype="bfloat16"):
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=NamedSharding(mesh, spec))

    if platform == "cpu":
        _let_the_cpu_compile_the_call()
    pretence = as_if_on_hopper() if platform == "cpu" else contextlib.nullcontext()
    with pretence, jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        CASES[name](array)
    return mesh
