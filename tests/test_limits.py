"""Absurd sizes and numbers are refused at once, in a short message that names the argument."""

import functools

import numpy as np
import pytest

from jax_rope import RMSNorm, Rope, mrope_positions, pack_qkv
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


def test_a_warning_about_large_keys_is_short():
    with pytest.warns(UserWarning, match="and 993 more") as caught:
        config(**{f"rope_{number}": DEEP_LIST for number in range(1000)}, **{"rope" + LONG_TEXT: LONG_TEXT})
    assert len(str(caught[0].message)) < 1000


def test_a_deep_object_in_a_block_is_no_recursion_error():
    with pytest.warns(UserWarning, match="text_config"):
        config(rope_scaling={"note": nested(1200)})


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
