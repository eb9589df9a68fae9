"""The CPU kernels are built once for each instruction set, and the other tests reach only this machine's best."""

import jax
import pytest
from checks import Norm, check_cache, check_latent, check_qkv, check_rope
from sampling import cache_case, latent_case, qkv_case, rope_case

from jax_rope import _cpu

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
