"""What keeps `implementation="xla"` as fast as hand-written `jax.numpy`, read from its programs."""

import math
import re

import jax
import oracle
import pytest
from helpers import PAIRINGS, assert_close, compile_for, nbytes, normal, spec, with_vjp

from jax_rope import RMSNorm, Rope, apply_rope, apply_rope_and_cache
from jax_rope._ops.plan import HeadSlice, Rotation
from jax_rope._ops.rotation import reference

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
    text = lowered_for(platform, rotation(pairing, RMSNorm()))
    assert largest(re.findall(r"stablehlo.reverse.*tensor<([\dx]+)x\w+>$", text, re.MULTILINE)) == X.size
    assert largest(re.findall(r"stablehlo.(?:concatenate|pad).*tensor<([\dx]+)x\w+>$", text, re.MULTILINE)) < X.size


@pytest.mark.parametrize(("platform", "norm"), [("tpu", RMSNorm()), ("cpu", RMSNorm()), ("cuda", None)])
def test_other_calls_with_half_pairing_take_the_halves(platform, norm):
    assert "stablehlo.reverse" not in lowered_for(platform, rotation("half", norm))


def test_a_gpu_may_fuse_the_angles_of_a_small_call():
    assert "optimization_barrier" not in lowered_for("cuda", rotation("half"))


@pytest.mark.parametrize("norm", [None, RMSNorm()], ids=["plain", "normed"])
def test_the_backward_pass_saves_no_more_than_the_input(norm):
    saved = jax.eval_shape(lambda x, at: jax.vjp(lambda x: rotation("half", norm)(x, at), x)[1], X, POSITIONS)
    assert nbytes(saved) < nbytes(X) * (bool(norm) + 0.1)


@pytest.mark.parametrize(("index", "unique"), [((), True), ((2,), True), ((2, 64), False)])
def test_only_consecutive_rows_are_promised_to_differ(index, unique):
    def write(x, cache, index):
        return apply_rope_and_cache((x, x, x), cache, cache, None, offset=1, cache_index=index, implementation="xla")

    text = jax.jit(write).lower(X, spec(2, 128, 12, 32), spec(*index, dtype="int32")).as_text()
    assert set(re.findall(r"unique_indices = (\w+)", text)) == {str(unique).lower()}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("per", ["pair", "channel"])
@pytest.mark.parametrize(("distance", "fields"), [(4, {}), (2, {"blocks": 2}), (1, {"pairing": "interleaved"})])
def test_the_spellings_of_other_platforms_are_right(platform, per, distance, fields, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, default, **by: by.get(platform, default)(*args))
    x, tables = normal((1, 5, 3, 12)), tuple(normal((2, 1, 5, 1, 4 if per == "pair" else 8)))
    for transposed in (False, True):
        options = {"per_channel": per == "channel", "transposed": transposed, "sequence_axis": -3, "head_axis": -2}
        rotation = Rotation(dim=8, pair_distance=distance, **options)
        found = jax.jit(reference._rotate)(rotation, HeadSlice(span="back"), x, tables)
        assert_close(found, oracle.rotate_tables(x, *tables, per=per, span="back", transpose=transposed, **fields))
