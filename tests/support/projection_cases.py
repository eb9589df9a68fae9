"""Calls that the fused projection takes: options for `check_projection`, and a plain layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from checks import Norm
from helpers import integers, normal
from projection_checks import exact_inputs

from jax_rope import RMSNorm, apply_rope_qkv, project_qkv


def layer(x, weights, weight, positions=None, *, fuse_matmul=True, **options):
    options = dict(head_dim=weight.shape[-1], q_norm=RMSNorm(weight), k_norm=RMSNorm(weight)) | options
    return project_qkv(x, weights, positions, fuse_matmul=fuse_matmul, **options)


def three_matmuls(x, weights, weight, positions=None):
    """`layer`, with the matmuls written out."""
    products, norm = [x @ each for each in weights], RMSNorm(weight)
    return apply_rope_qkv(products, positions, head_dim=weight.shape[-1], q_norm=norm, k_norm=norm)


def inputs(batch=2, length=40, hidden=64, heads=(4, 2), width=64, dtype="bfloat16"):
    counts = *heads, heads[1]
    weights = tuple(exact_inputs((hidden, count * width), dtype, seed, 16) for seed, count in enumerate(counts, 1))
    return exact_inputs((batch, length, hidden), dtype, 0), weights, normal((width,)), integers((batch, length))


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
