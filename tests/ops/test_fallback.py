"""What keeps `implementation="xla"` as fast as hand-written `jax.numpy`, read from its programs."""

import math
import re
from unittest import mock

import jax
import oracle
import pytest
from helpers import PAIRINGS, assert_all_close, compile_for, integers, nbytes, normal, spec, with_vjp

from jax_rope import RMSNorm, Rope, apply_rope, apply_rope_tables

X, POSITIONS = spec(2, 64, 12, 32), spec(2, 64, dtype="int32")


def rotation(pairing, norm=None):
    return lambda x, positions: apply_rope(x, positions, Rope(32, pairing=pairing), norm=norm, implementation="xla")


def both_directions(function):
    return lambda x, positions: with_vjp(lambda x: function(x, positions))(x, x)


def lowered_for(platform, function):
    return jax.jit(both_directions(function)).trace(X, POSITIONS).lower(lowering_platforms=(platform,)).as_text()


def largest(shapes):
    return max((math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes), default=0)


@pytest.mark.parametrize("pairing", PAIRINGS)
def test_no_loop_over_heads_works_out_an_angle(pairing):
    text = compile_for(both_directions(rotation(pairing)), X, POSITIONS).as_text()
    loops = [body for body in text.split("\n\n") if re.search(r" (co)?sine\(", body) and "ENTRY" not in body]
    assert loops
    assert max(largest(re.findall(r"= \w+(\[[\d,]*\])", body)) for body in loops) <= X.size // 12


@pytest.mark.parametrize(("platform", "pairing"), [("tpu", "interleaved"), ("cuda", "interleaved"), ("cuda", "half")])
def test_partners_are_flipped_and_not_stacked(platform, pairing):
    text = lowered_for(platform, rotation(pairing))
    assert largest(re.findall(r"stablehlo.reverse.*tensor<([\dx]+)x\w+>$", text, re.MULTILINE)) == X.size
    assert largest(re.findall(r"stablehlo.(?:concatenate|pad).*tensor<([\dx]+)x\w+>$", text, re.MULTILINE)) < X.size


def test_a_gpu_may_fuse_the_angles_of_a_small_call():
    assert "optimization_barrier" not in lowered_for("cuda", rotation("half"))


@pytest.mark.parametrize("norm", [None, RMSNorm()], ids=["plain", "normed"])
def test_the_backward_pass_saves_no_more_than_the_input(norm):
    saved = jax.eval_shape(lambda x, at: jax.vjp(lambda x: rotation("half", norm)(x, at), x)[1], X, POSITIONS)
    assert nbytes(saved) < nbytes(X) * (bool(norm) + 0.1)


@pytest.mark.parametrize("per", ["pair", "channel"])
def test_the_gpus_spelling_of_half_pairing_is_right(per):
    x, positions = normal((2, 5, 3, 8)), integers((2, 5), high=7)
    cos, sin = normal((2, 7, 4 if per == "pair" else 8))

    def function(x, positions):
        return apply_rope_tables(x, cos, sin, per=per, positions=positions, implementation="xla")

    with mock.patch("jax.lax.platform_dependent", lambda *args, cuda, **_: cuda(*args)):
        jax.clear_caches()
        assert "= rev[" in str(jax.make_jaxpr(function)(x, positions))
        found = jax.jit(both_directions(function))(x, positions)
    jax.clear_caches()
    expected = [oracle.rotate_tables(x, cos, sin, per=per, positions=positions, transpose=t) for t in (False, True)]
    assert_all_close(found, expected)
