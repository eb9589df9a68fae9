"""Absurd sizes and numbers are refused at once, in a short message that names the argument."""

import functools
import itertools
import sys

import numpy as np
import pytest

from jax_rope import RMSNorm, Rope, mrope_positions, pack_qkv
from jax_rope._api.describe import describe
from jax_rope.scaling import NTK, Dynamic, Linear, Llama3, LongRope, Proportional, YaRN

LLAMA = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 4}
LONG_TEXT = "x" * 10**7
DEEP_LIST = functools.reduce(lambda inner, _: [inner], range(1200), [])


def config(**changes):
    return Rope.from_config(LLAMA | changes)


def nested(depth):
    return functools.reduce(lambda inner, _: {"text_config": inner}, range(depth), LLAMA)


def assert_refused(name, make, error=ValueError):
    with pytest.raises(error, match=name) as raised:
        make()
    assert len(str(raised.value)) < 400


SIZES = {
    "dim": lambda n: Rope(n),
    "multimodal: dim": lambda n: Rope.multimodal(n, (n // 2,)),
    "dims": lambda n: Rope.axial((2, n)),
    "axes": lambda n: Rope(4, axes=(0, n)),
    "frequencies": lambda n: Rope(4, frequencies=range(n)),
    "^dim": lambda n: Rope.from_config(LLAMA | {"model_type": "nanochat"}, dim=n),
    "head_dim": lambda n: config(model_type="nanochat", head_dim=n),
    "hidden_size|head_dim": lambda n: config(model_type="pixtral", hidden_size=n),
    "num_hidden_layers": lambda n: config(model_type="smollm3", num_hidden_layers=n),
    "'s num_hidden_layers": lambda n: config(model_type="llama4_text", num_hidden_layers=n),
    "s num_hidden_layers": lambda n: config(num_hidden_layers=n),
    "mrope_section": lambda n: config(model_type="qwen2_vl", rope_scaling={"mrope_section": [n, 1, 1]}),
}


@pytest.mark.parametrize("size", [10**10, 10**400, 10**5000], ids=["1e10", "1e400", "1e5000"])
@pytest.mark.parametrize("name", SIZES)
def test_sizes(name, size):
    assert_refused(name, lambda: SIZES[name](size))


NUMBERS = {
    "theta": lambda x: Rope(128, x),
    "axial: theta": lambda x: Rope.axial((64, 64), theta=x),
    "rope_theta": lambda x: config(model_type="glm4_moe", head_dim=42, rope_theta=x),
    "partial_rotary_factor": lambda x: config(model_type="phi", partial_rotary_factor=x),
    "Linear: factor": Linear,
    "alpha": NTK,
    "Dynamic: factor": lambda x: Dynamic(x, 8),
    "original_length": lambda x: Dynamic(2, x),
    "high_freq_factor": lambda x: Llama3(8, 1, x),
    "beta_slow": lambda x: YaRN(4, 64, beta_slow=x),
    "beta_fast": lambda x: YaRN(4, 64, beta_fast=x),
    "long_factor": lambda x: LongRope([1], [x], 8),
    "Proportional: factor": lambda x: Proportional(0.5, factor=x),
}


@pytest.mark.parametrize("number", [5e-324, 1e308, 10**400], ids=["5e-324", "1e308", "1e400"])
@pytest.mark.parametrize("name", NUMBERS)
def test_numbers(name, number):
    assert_refused(name, lambda: NUMBERS[name](number))


def test_numbers_of_the_ops():
    assert_refused("eps", lambda: RMSNorm(eps=10**400))
    assert_refused("num_heads", lambda: pack_qkv(*np.ones((3, 2, 8)), num_heads=10**5000))


@pytest.mark.parametrize("value", [LONG_TEXT, DEEP_LIST, [LONG_TEXT] * 10**4], ids=["text", "deep", "wide"])
@pytest.mark.parametrize("key", ["model_type", "head_dim", "rope_scaling", "layer_types", "text_config"])
def test_large_values_in_a_config(key, value):
    assert_refused(key, lambda: config(**{"model_type": "llava" if key == "text_config" else "llama", key: value}))


@pytest.mark.parametrize("value", [LONG_TEXT, DEEP_LIST], ids=["text", "deep"])
@pytest.mark.parametrize("field", ["theta", "pairing", "scaling", "axes"])
def test_large_values_in_a_field(field, value):
    assert_refused(field, lambda: Rope(2, **{field: value}), (TypeError, ValueError))


def test_an_error_about_large_keys_is_short():
    with pytest.raises(ValueError, match="and 993 more") as raised:
        config(**{f"rope_{number}": DEEP_LIST for number in range(1000)}, **{"rope" + LONG_TEXT: LONG_TEXT})
    assert len(str(raised.value)) < 1000


def test_a_deep_object_in_a_block_is_no_recursion_error():
    with pytest.raises(ValueError, match="text_config"):
        config(rope_scaling={"note": nested(1200)})


def longrope(n):
    factors = {"short_factor": [1] * 8 * n, "long_factor": [2] * 8 * n, "original_max_position_embeddings": 8}
    return {"head_dim": 16 * n, "rope_scaling": {"type": "longrope", "factor": 2} | factors}


# Each has n layers, and something else that grows with n.
GROWING = {
    "lfm2": lambda n: {"model_type": "lfm2", "full_attn_idxs": list(range(n))},
    "bamba": lambda n: {"model_type": "bamba", "attn_layer_indices": list(range(n))},
    "mllama": lambda n: {"model_type": "mllama_text_model", "cross_attention_layers": list(range(1, n))},
    "molmo2": lambda n: {"model_type": "molmo2_text", "rope_scaling_layers": list(range(n))},
    "recurrent_gemma": lambda n: {"model_type": "recurrent_gemma", "block_types": ["attention"] * n},
    "an array for a list": lambda n: {"model_type": "smollm3", "no_rope_layers": np.ones(n, int)},
    "gemma4": lambda n: {"model_type": "gemma4_text", "layer_types": ["full_attention"] * n},
    "LongRoPE": lambda n: longrope(n) | {"layer_types": ["full_attention"] * n},
    "LongRoPE, many types": lambda n: longrope(n) | {"layer_types": [f"type_{number}" for number in range(n)]},
    "unread keys": lambda n: {"model_type": "smollm3"} | {f"rope_{number}": 1 for number in range(n)},
    "per_layer_config": lambda n: {"per_layer_config": {str(number): {"head_dim": 32} for number in range(n)}},
}


def calls_made(read, config):
    """How many functions are called, which unlike the time is the same in every run."""
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        read(config)
    except ValueError as refusal:
        assert "are not read" in str(refusal)
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.parametrize("read", [Rope.from_config, describe])
@pytest.mark.parametrize("name", GROWING)
def test_work_grows_no_faster_than_the_config(name, read):
    _, small, large = (
        calls_made(read, LLAMA | {"num_attention_heads": 8, "num_hidden_layers": n} | GROWING[name](n))
        for n in (2, 32, 128)
    )
    assert large < 4.4 * small


def test_too_many_different_ropes():
    thetas = {"model_type": "granite_swa", "layer_rope_theta": list(range(2, 4098))}
    assert_refused("256 different", lambda: config(**thetas))
    assert_refused("262144 channels", lambda: config(**thetas, head_dim=65_536))
    assert Rope.from_config(LLAMA | thetas, layer=4095) == Rope(64, 4097)
    by_type = {f"type_{number}": {"rope_theta": 7} for number in range(17)}
    assert_refused("16 layer types", lambda: config(rope_parameters=by_type))


def test_large_arguments_of_from_config():
    assert_refused("text_config", lambda: Rope.from_config(nested(1200)))
    assert_refused("parsed JSON", lambda: Rope.from_config(LONG_TEXT), FileNotFoundError)
    assert_refused("layer_type", lambda: Rope.from_config(LLAMA, layer_type=LONG_TEXT))
    assert_refused("layer", lambda: Rope.from_config(LLAMA, layer=10**5000))


@pytest.mark.parametrize("split_frames", [False, True])
@pytest.mark.parametrize("grid", [[10**10, 2, 2], [2 * 10**9, 2, 2], [2**30, 2**18, 2**18], [1e300, 2, 2]])
def test_video_grids(grid, split_frames):
    assert_refused("video_grids", lambda: mrope_positions([[2, 2]], video_grids=[grid], split_frames=split_frames))


def test_the_limits_themselves_are_accepted():
    assert Rope(65_536, 1e100).inv_freq().shape == (32_768,)
    assert Rope(2, axes=(1023,)).axes == (1023,)
    assert Rope.from_config(nested(16)) == Rope(64)
    assert Rope.from_config(LLAMA | {"model_type": "smollm3", "num_hidden_layers": 4096}, layer=4095) == Rope.identity()
