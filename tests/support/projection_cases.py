"""Calls that the fused projection takes: options for the checks of projection_checks.py, and plain layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from checks import Norm, Scaled, Table
from helpers import integers, normal
from projection_checks import exact_inputs, exactly_normed

from jax_rope import RMSNorm, apply_rope_qkv, project_qkv, project_qkv_and_cache


def layer(x, weights, weight, positions=None, *, fuse_matmul=True, **options):
    options = dict(head_dim=weight.shape[-1], q_norm=RMSNorm(weight), k_norm=RMSNorm(weight)) | options
    return project_qkv(x, weights, positions, fuse_matmul=fuse_matmul, **options)


def step(x, weights, weight, caches, lengths, *, fuse_matmul=True, **options):
    """`layer` with an input norm, for tokens that follow those in the caches."""
    norm = RMSNorm(weight)
    settings = dict(head_dim=weight.shape[-1], q_norm=norm, k_norm=norm, input_norm=RMSNorm(), offset=lengths)
    settings |= options if "slots" in options else dict(cache_index=lengths) | options
    return project_qkv_and_cache(x, weights, *caches, None, fuse_matmul=fuse_matmul, **settings)


def three_matmuls(x, weights, weight, positions=None):
    """`layer`, with the matmuls written out."""
    products, norm = [x @ each for each in weights], RMSNorm(weight)
    return apply_rope_qkv(products, positions, head_dim=weight.shape[-1], q_norm=norm, k_norm=norm)


def inputs(batch=2, length=40, hidden=64, heads=(4, 2), width=64, dtype="bfloat16"):
    counts = *heads, heads[1]
    weights = tuple(exact_inputs((hidden, count * width), dtype, seed, 16) for seed, count in enumerate(counts, 1))
    return exact_inputs((batch, length, hidden), dtype, 0), weights, normal((width,)), integers((batch, length))


def step_inputs(batch=2, length=3, hidden=64, heads=(4, 2), width=64, dtype="bfloat16"):
    _, weights, weight, _ = inputs(batch, length, hidden, heads, width, dtype)
    x, _ = exactly_normed((batch, length, hidden), dtype, Norm())
    caches = tuple(normal((batch, length + 8, heads[1], width), dtype, seed) for seed in range(2))
    return x, weights, weight, caches, integers((batch,), 0, 8)


def stacked_inputs(weight_layout, hidden, rows, layers=3):
    """Those of `layers_in_a_scan`."""
    x, norm = exactly_normed((2, 1, hidden), "bfloat16", Norm())
    place = {"ehd": 1, "hed": 2, "hde": 3}[weight_layout]
    weights = (exact_inputs((layers, hidden, heads, 128), "bfloat16", i, 16) for i, heads in enumerate((4, 2, 2)))
    weights = [np.ascontiguousarray(np.moveaxis(each, 1, place)) for each in weights]
    caches = [normal((layers, 2, rows, 2, 128), "bfloat16", seed) for seed in range(2)]
    gains = np.stack([np.roll(norm.weight, layer) for layer in range(layers)]), normal((layers, 128))
    return caches, x, weights, gains, np.int32([5, rows - 1])


def layers_in_a_scan(caches, x, weights, gains, lengths, **options):
    def body(caches, each):
        number, weights, (input_gain, gain) = each
        places = dict(cache_layout="lbshd", layer=number)
        q, *caches = step(x, weights, gain, caches, lengths, input_norm=RMSNorm(input_gain), **places, **options)
        return caches, q

    return jax.lax.scan(body, caches, (jnp.arange(len(weights[0])), weights, gains))


SMALL = dict(fuse_matmul=True, dtype="bfloat16", d=128, e=128, s=151, norm=Norm())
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
    "any position": dict(positions=integers((2, 151), -(2**31), 2**31), inv_freq=7 * normal((64,))),
}

LAYER_NORM = Norm(centered=True, bias="float32")
# The steps and the forms of operand that both kernels take. `for_kernel` gives each its number of tokens.
FEATURES = {
    "hed": dict(weight_layout="hed", bias="qv", e=392),
    "hed, with a gate": dict(weight_layout="hed", gate=True, d=64, heads=(3, 1), bias="q", dtype="float16", e=72),
    "hed, packed": dict(weight_layout="hed", packing="concat", d=256, heads=(2, 1), bias="qkv"),
    "hed, grouped": dict(weight_layout="hed", packing="grouped", d=64, heads=(6, 2), e=72),
    "hde": dict(weight_layout="hde", flat=False, d=256, heads=(2, 1), e=72, dtype="float16"),
    "hde, flat": dict(weight_layout="hde", d=64, heads=(3, 1), bias="k", e=392),
    "hde, packed with a gate": dict(weight_layout="hde", packing="concat", gate=True, bias="qkv", e=200),
    "hde, grouped": dict(weight_layout="hde", packing="grouped", flat=False, d=64, heads=(9, 3)),
    "ehd, with heads and a gate": dict(flat=False, gate=True, bias="qk", e=72),
    "bhsd": dict(layout="bhsd", offset=np.int32([5, -9, 0]), e=392),
    "bhsd, grouped": dict(layout="bhsd", packing="grouped", d=64, heads=(6, 2), dtype="float16", positions=None),
    "bhsd, hed and a gate": dict(layout="bhsd", weight_layout="hed", gate=True, d=256, heads=(2, 1), bias="qkv"),
    "hsd": dict(layout="hsd", packing="concat", d=64, heads=(3, 1), bias="qkv"),
    "a layer norm": dict(norm=LAYER_NORM, v_norm=Norm(None, centered=True), bias="qkv", d=64),
    "a layer norm for each head": dict(
        norm=(Norm("float16", centered=True, bias="float16", shape="hd"), Norm(None, centered=True, bias="float32")),
        dtype="float16",
        d=256,
    ),
    "a bias for each head": dict(norm=Norm(centered=True, bias="bfloat16", bias_shape="hd"), packing="grouped"),
    "norms after the rotation": dict(norm=Norm(after_rope=True), dim=48, span="back", scale=1.3, q_multiplier=0.3),
    "a norm on each side": dict(norm=(Norm(), Norm(centered=True, bias="float32", after_rope=True)), d=256),
    "float positions": dict(positions="fractions", d=64, axes=(0, 1, 2, 1) * 8),
    "a float offset": dict(offset=np.float32([0.25, -7.5, 1e5]), pairing="interleaved"),
    "float positions, an integer offset": dict(positions="fractions", offset=np.int32(2**24 + 1), d=256),
    "tables by pair": dict(table=Table(rows=500), offset=np.int32([0, 7, 3])),
    "tables by channel": dict(table=Table("channel", dtype="bfloat16"), dim=96, span="back", scale=0.7),
    "tables at default positions": dict(table=Table(rows=500), positions=None, layout="sbhd", d=256, blocks=2),
    "tables by token": dict(table=Table("channel", "bs"), pairing="interleaved", layout="bhsd"),
    "tables by token, shared": dict(
        table=Table("pair", "1s", "float16"), pairing="interleaved", dtype="float16", d=64, dim=20, span="front"
    ),
    "tables by channel, in a quarter": dict(table=Table("channel", "bs1"), d=256, dim=64, span="front"),
    "tables by channel, in x's dtype": dict(table=Table("channel", "1s", "bfloat16"), scale=0.7),
    "tables by pair, interleaved": dict(table=Table("pair", "1s"), pairing="interleaved", d=64),
    "16-bit tables by pair": dict(table=Table("pair", "bs", "float16"), dtype="float16", d=64),
    "16-bit tables, interleaved": dict(table=Table("channel", "bs", "bfloat16"), pairing="interleaved", d=256),
    "tables before a norm": dict(table=Table("channel", "1s"), norm=Norm(after_rope=True), scale=1.3),
    "rows outside the tables": dict(table=Table(), positions="outside", dim=64, span="front"),
    "rows outside, with an offset": dict(table=Table("channel"), positions="outside", offset=np.int32([0, 2, -1])),
}
# Those whose backward pass reads what the kernel saves in a form of its own.
DIFFERENTIATED = {
    "hed": dict(weight_layout="hed", bias="qv"),
    "hed, with a gate": dict(weight_layout="hed", gate=True, d=64),
    "hde, with a gate, in bhsd": dict(weight_layout="hde", flat=False, gate=True, layout="bhsd", norm=LAYER_NORM),
    "learned tables": dict(table=Table("channel", "1s"), learned=True, norm=None, packing="concat"),
    "an input norm": dict(input_norm=Norm(), norm=Norm(after_rope=True), bias="k"),
}
INPUT_NORMS = {
    "float32": dict(input_norm=Norm(), e=392, bias="qkv", norm=None),
    "with an offset": dict(input_norm=Norm("bfloat16", weight_offset=1.0), weight_layout="hed", d=256, e=72),
    "a large eps": dict(input_norm=Norm("float16", eps=3), dtype="float16", weight_layout="hde", d=64, e=1024),
    "no weight": dict(input_norm=Norm(weight=None), packing="grouped", layout="bhsd", bias="qkv"),
}
KERNELS = {"split-K": 37, "large": 131}
"""A sequence length for each, for three sequences. Neither is a multiple of 16."""
LONG_HIDDEN = 2048
"""With this much more hidden width, the planner splits it for the first."""


def for_kernel(kernel, case):
    case = SMALL | dict(b=3, s=KERNELS[kernel], gradients=False) | case
    case["e"] += LONG_HIDDEN * (kernel == "split-K")
    if "b" not in case.get("layout", "b"):
        case |= dict(b=1, s=3 * case["s"])
    shape = (*([3] if "axes" in case else []), case["b"], case["s"])
    made = {"fractions": 300 * normal(shape), "outside": integers(shape, -2, Table().rows + 2)}
    return case | {"positions": made[case["positions"]]} if isinstance(case.get("positions"), str) else case


RAGGED = {
    "split-K": dict(s=5, dim=96, span="back", e=4488),
    "split-K, in two slabs": dict(s=101, e=2120, heads=(2, 1), d=64, input_norm=Norm(), gradients=False),
    "ping-pong": dict(s=305, dim=96, span="back"),
    "cooperative": dict(s=331, d=256),
    "heads first": dict(b=2, s=151, d=64, heads=(3, 1), layout="bhsd", weight_layout="hde"),
    "ping-pong, from the queue": dict(s=7001, d=64, e=72, gradients=False),
    "cooperative, from the queue": dict(s=6001, d=256, e=72, gradients=False),
}
"""Small enough for racecheck. Each has partial tiles, and goes round its ring of stages."""
RAGGED = {name: SMALL | dict(b=1, e=392, heads=(1, 1), bias="k") | case for name, case in RAGGED.items()}

FLOAT8 = "float8_e4m3fn"
STEP = dict(fuse_matmul=True, dtype="bfloat16", d=128, e=128, b=3, s=1, norm=Norm(), input_norm=Norm())
STEPS = {
    "one token": dict(b=1, cache_index=np.int32(2), e=1024, heads=(16, 8), repeats=3),
    "draft tokens": dict(s=5, cache_index=np.int32([0, 3, 2]), positions=None, offset=np.int32([0, 3, 2]), e=392),
    "padding sequences": dict(b=4, s=3, cache_index=np.int32([-1, 5, 1, 9]), cache_layout="bhsd", layout="bhsd"),
    "padding tokens": dict(b=2, s=3, cache_index=np.int32([[4, -1, 0], [6, 2, 5]]), layout="sbhd", d=64),
    "paged": dict(b=9, s=2, pages=(7, 4), input_norm=None, weight_layout="hed", dtype="float16", bias="qkv"),
    "paged, with padding": dict(layout="shd", s=4, slots=np.int32([5, -1, 12, 0]), pages=(3, 4), cache_layout="hpsd"),
    "flat slots": dict(b=32, cache_layout="shd", weight_layout="hde", d=256, heads=(2, 1), e=72),
    "stacked": dict(b=8, cache_index=np.int32(1), cache_layout="lbshd", layer=np.int32(2), gate=True, bias="q"),
    "a layer out of range": dict(cache_layout="lpshd", layer=np.int32(3), packing="concat"),
    "k and v in one": dict(s=2, cache_layout="p2shd", v_norm=Norm(weight=None), flat=False),
    "k and v alternating": dict(cache_layout="ps(h2)d", packing="grouped", heads=(6, 3), d=64, cache_dtype="float32"),
    "k's heads first": dict(cache_layout="b(2h)sd", cache_index=np.int32([3, 0, 1]), packing="concat", gate=True),
    "float16 for bfloat16": dict(cache_dtype=("float16", "float32"), table=Table("channel"), dim=64, span="back"),
    "float64": dict(cache_dtype="float64", norm=LAYER_NORM),
    "float8": dict(cache_dtype=FLOAT8, v_scale=np.float32(0.004), dtype="float16", pairing="interleaved"),
    "int8": dict(cache_dtype="int8", k_scale=np.float32([0.01, 0.05]), v_scale=np.float32(0.02), b=17, d=256),
    "quantized": dict(cache_dtype=(Scaled(), Scaled(FLOAT8, "bfloat16", True)), b=5, s=4, norm=Norm(after_rope=True)),
    "quantized in one": dict(cache_dtype=Scaled(scales="float16"), cache_layout="2lhpsd", layer=np.int32(1), d=64),
    "unsigned slots": dict(slots=np.uint32([[7], [2**31 + 1], [0]]), identity=True),
    "a shard's heads": dict(b=8, heads=(8, 1), e=8192, repeats=3),
    "the most tokens": dict(b=32, s=4, cache_index=integers((32,), 0, 4), e=392, repeats=3),
    "more than the most": dict(b=3, s=131, cache_index=np.int32([0, 3, -1]), d=64, cache_dtype=Scaled()),
}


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


def _twice(tree):
    return jax.tree.map(lambda array: jnp.stack([array, -array]), tree)


STEP_TRANSFORMS = {
    "vmap of sequences": lambda f: jax.vmap(functools.partial(f, layout="shd"), (0, None, None, 0, 0)),
    "vmap of batches": lambda f: lambda x, w, g, c, n: jax.vmap(lambda x, c: f(x, w, g, c, n))(*_twice((x, c))),
    "vmap of weights": lambda f: lambda x, w, *rest: jax.vmap(lambda w: f(x, w, *rest))(_twice(w)),
    "vmap of the input norm": lambda f: (
        lambda *args: jax.vmap(lambda w: f(*args, input_norm=RMSNorm(w)))(_twice(jnp.ones(64)))
    ),
    "only the caches": lambda f: lambda *args: f(*args)[1:],
}
