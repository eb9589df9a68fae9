"""`apply_rope_and_cache_latent`."""

import jax
import numpy as np
import oracle
import pytest
from checks import Norm, Scaled, Table, check_latent, named
from helpers import DTYPES, assert_all_close, normal, run
from sampling import FLOAT8, latent_case, seeds

import jax_rope
from jax_rope import RMSNorm, Rope

PAIR = dict(cache_dtype=("float32", "float32"))
OUTSIDE = np.int32([[-1, 16, 0, 2**31 - 1, 15], [-(2**31), -16, 17, 6, -1]])
CASES = {
    "paged, slots outside": dict(slots=OUTSIDE, norm=Norm()),
    "contiguous, past the end": dict(cache_index=np.int32([6, -1]), pairing="interleaved", scale=1.5),
    "a pair": dict(PAIR, norm=Norm(weight_offset=1.0), cache_index=1),
    "a pair, C equal to R": dict(PAIR, c=8, norm=Norm(centered=True, bias="float32")),
    "q turns in front, the latent still behind": dict(span="front", norm=Norm()),
    "q is all span": dict(d=8, span=None, norm=Norm(over="all_heads")),
    "stacked": dict(cache_layout="lsbd", cache_index=2, layer=2),
    "stacked, layer outside": dict(PAIR, cache_layout="lpsd", layer=np.int32(3)),
    "flat slots, no batch": dict(cache_layout="sd", layout="shd"),
    "rows, no batch": dict(layout="shd", cache_index=1),
    "heads first": dict(layout="bhsd", heads=5, q_multiplier="batched"),
    "sequence first": dict(layout="sbhd", q_multiplier=0.1, inv_freq=normal((4,)), offset=np.int32([1, 7])),
    "tables": dict(table=Table("channel")),
    "float8": dict(cache_dtype=FLOAT8, cache_scale=0.01, norm=Norm()),
    "a pair of int8": dict(cache_dtype=("int8", "int8"), cache_scale=0.02),
    "one scale covers both parts": dict(cache_dtype=Scaled(), norm=Norm(), slots=OUTSIDE),
    "a scaled latent beside a plain rotary part": dict(cache_dtype=(Scaled(FLOAT8, keepdims=True), "bfloat16")),
    "no tokens": dict(s=0, norm=Norm()),
}


@pytest.mark.parametrize(**named(CASES))
def test_options(implementation, case):
    check_latent(implementation, **case)


@pytest.mark.parametrize("dtype", DTYPES)
def test_deepseeks_widths_in_each_dtype(implementation, dtype):
    check_latent(implementation, d=192, c=512, dim=64, pairing="interleaved", dtype=dtype, norm=Norm(dtype))


@pytest.mark.parametrize(**seeds(native=16, xla=4))
def test_random_combinations(implementation, seed):
    check_latent(implementation, **latent_case(seed))


def step(implementation, q, latent, cache):
    options = dict(norm=RMSNorm(), cache_index=0, implementation=implementation)
    return jax_rope.apply_rope_and_cache_latent(q, latent, cache, None, Rope(8, span="back"), **options)


def expected(q, latent):
    turned = oracle.rotate(latent[..., 32:], layout="bsd")
    return oracle.rotate(q, dim=8, span="back"), np.concatenate([oracle.rms_norm(latent[..., :32]), turned], axis=-1)


def test_a_nan_in_one_part_of_the_latent_spares_the_other(implementation):
    q, latent = normal((1, 3, 2, 16)), normal((1, 3, 40))
    latent[0, 0, 3] = latent[0, 1, 35] = np.nan
    found = run(implementation, lambda *args: step(implementation, *args), q, latent, np.zeros_like(latent))
    assert np.isnan(found[1]).sum(axis=-1).tolist() == [[32, 2, 0]]
    assert_all_close(found, expected(q, latent))


@pytest.mark.parametrize("in_axes", [(0, 0, 0), (0, None, None), (None, 0, None), (None, None, 0)])
def test_vmap(implementation, in_axes):
    stacks = normal((3, 1, 4, 2, 16)), normal((3, 1, 4, 40)), normal((3, 1, 4, 40), seed=1)
    args = [x[0] if axis is None else x for x, axis in zip(stacks, in_axes, strict=True)]
    found = run(implementation, jax.vmap(lambda *args: step(implementation, *args), in_axes), *args)
    for i in range(3):
        q, latent, _ = (x[0 if axis is None else i] for x, axis in zip(stacks, in_axes, strict=True))
        assert_all_close([x[i] for x in found], expected(q, latent))
