"""The CPU kernels are built once for each instruction set, and the other tests reach only this machine's best."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import Norm, check_cache, check_latent, check_qkv, check_rope
from helpers import run
from sampling import cache_case, latent_case, qkv_case, rope_case

from jax_rope import _cpu, apply_rope_tables

KINDS = [(check_rope, rope_case), (check_qkv, qkv_case), (check_cache, cache_case), (check_latent, latent_case)]
# Whole vectors of every width and then a part of one, in the span and outside it.
RAGGED = dict(heads=(5, 2), d=110, dim=74, span="back", s=3)

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU kernels")


@pytest.fixture(params=["baseline", "AVX2", "AVX-512"], autouse=True)
def instruction_set(request):
    best = _cpu.variant()
    if not _cpu.use_variant(request.param):
        pytest.skip(f"this machine lacks {request.param}")
    assert _cpu.variant() == request.param
    yield
    _cpu.use_variant(best)


@pytest.mark.parametrize("seed", range(500, 512))
def test_random_combinations(seed):
    check, draw = KINDS[seed % len(KINDS)]
    check("native", **draw(seed))


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_rows_that_end_inside_a_vector(dtype, pairing):
    check_qkv("native", **RAGGED, dtype=dtype, pairing=pairing, norm=(Norm(centered=True, bias=dtype), None))
    check_qkv("native", **RAGGED, dtype=dtype, pairing=pairing, norm=Norm())


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
def test_bfloat16_results_round_to_nearest_even_and_keep_nan(pairing):
    """Ones turned by a sine of zero give the cosines: each upper half, with lower halves on both sides of a tie."""
    lower = np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    cos = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lower).view(np.float32).reshape(-1, 64)
    x = np.ones((1, len(cos), 1, 64), jnp.bfloat16)
    y = run(
        "native", lambda *arrays: apply_rope_tables(*arrays, per="channel", pairing=pairing), x, cos, np.zeros_like(cos)
    )
    with np.errstate(invalid="ignore"):
        is_subnormal = abs(cos) < np.finfo(np.float32).tiny  # XLA's threads flush these to zero.
        expected = np.float32(cos.astype(jnp.bfloat16))
    np.testing.assert_array_equal(np.float32(y[0, :, 0])[~is_subnormal], expected[~is_subnormal])
