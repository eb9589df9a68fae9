"""Each kind of norm, gate, table and cache at real models' sizes, by which the CUDA kernels choose their path.

Every program runs three times, and must give the same bits. The cases with few tokens run anywhere.
"""

import pytest
from checks import Norm, Scaled, Table, check_cache, check_latent, check_qkv, check_rope, named
from kernel_cases import INTERLEAVED, STEPS, sized
from sampling import FLOAT8

gpu = pytest.mark.gpu
TOKENS = {
    "3 tokens": (1, 3),
    "1 token": pytest.param((1, 1), marks=gpu),
    "64 tokens": pytest.param((64, 1), marks=gpu),
    "many tokens": pytest.param(None, marks=gpu),
}


@pytest.fixture(params=TOKENS.values(), ids=list(TOKENS))
def tokens(request):
    return request.param


@pytest.mark.parametrize(**named(STEPS))
def test_a_models_step(case, tokens):
    check_qkv("native", **sized(case, tokens))


@pytest.mark.parametrize("table", [None, Table("channel", "1s")], ids=["rope", "tables"])
def test_text_and_image_joined(table, tokens):
    case = sized(dict(INTERLEAVED, heads=(24, 24), d=128, norm=[Norm("bfloat16")] * 2, table=table), tokens)
    check_qkv("native", **case | dict(s=(case["s"] // 8 + 1, case["s"])))


CACHES = {
    "bhsd": dict(cache_layout="bhsd", cache_index=2),
    "shbd, int8": dict(cache_layout="shbd", cache_index=1, cache_dtype="int8", k_scale=0.05, v_scale=0.03),
    "lbshd, scaled": dict(cache_layout="lbshd", cache_index=3, layer=1, cache_dtype=Scaled()),
    "bl2shd": dict(cache_layout="bl2shd", cache_index=0, layer=2),
    "ps(h2)d, scaled float8": dict(cache_layout="ps(h2)d", cache_dtype=Scaled(FLOAT8, "bfloat16", keepdims=True)),
    "psh2d, gated": dict(STEPS["Qwen3.5"], cache_layout="psh2d"),
    "hpsd, all heads, scaled": dict(STEPS["OLMo-2 32B"], cache_layout="hpsd", cache_dtype=Scaled()),
    "p2hsd, norm on v, scaled": dict(STEPS["Gemma-4"], cache_layout="p2hsd", cache_dtype=Scaled()),
    "80 wide, scaled": dict(d=80, dim=32, span="front", cache_dtype=Scaled()),
}


@pytest.mark.parametrize(**named(CACHES))
def test_a_servers_cache(case, tokens):
    check_cache("native", **sized({"heads": (32, 8), "d": 128, "norm": Norm(), **case}, tokens))


@pytest.mark.parametrize(
    "cache_dtype",
    [None, ("bfloat16",) * 2, Scaled(), (Scaled(FLOAT8), "bfloat16")],
    ids=["one", "pair", "scaled", "mixed"],
)
def test_deepseeks_latent_cache(cache_dtype, tokens):
    b, s = tokens or (2, 157)
    sizes = dict(b=b, s=s, heads=128, d=192, c=512, dim=64, dtype="bfloat16")
    check_latent("native", **sizes, **INTERLEAVED, norm=Norm("bfloat16"), cache_dtype=cache_dtype, repeats=2)


# Warps of q and of k exchange their sums side by side in shared memory, and these kinds have unequally many sums.
KINDS = {
    f"{'layer' if centered else 'RMS'} over {over}": Norm(centered=centered, over=over)
    for centered in (False, True)
    for over in ("head", "all_heads")
}
UNLIKE = {f"{q}, {k}": (KINDS[q], KINDS[k]) for q in KINDS for k in KINDS if q != k}


@gpu
@pytest.mark.parametrize(("heads", "d"), [((32, 8), 128), ((12, 12), 64), ((4, 2), 1024)])
@pytest.mark.parametrize(**named(UNLIKE))
def test_unlike_norms_side_by_side(case, heads, d):
    check_rope("native", b=1, s=1024 if d < 1024 else 256, heads=heads, d=d, dtype="bfloat16", norm=case, repeats=2)


@gpu
@pytest.mark.parametrize(**named(UNLIKE))
def test_unlike_norms_beside_a_cache_that_finds_its_scales(case):
    check_cache("native", b=1, s=256, d=1024, dtype="bfloat16", norm=case, cache_dtype=Scaled(), repeats=2)
