"""`diffusion_positions` and `qkv_options`, against what diffusers handed to attention (tools/record_pipelines.py)."""

import dataclasses
import re

import jax
import numpy as np
import oracle
import pytest
from paths import ROOT
from recorded import by_family

from jax_rope import LayerNorm, Rope, diffusion_positions, qkv_options

pytestmark = pytest.mark.filterwarnings("error")

CASES = by_family("pipelines.jsonl", "_class_name")
WITHOUT_OPTIONS = ("SanaVideoTransformer3DModel", "SanaWMTransformer3DModel")  # They are recorded with no norm.


# These two repeat tools/record_pipelines.py.
def fixed(name, size):
    return np.random.default_rng(list(name.encode())).uniform(0.5, 1.5, size)


def digest(x):
    rows, rng = x.reshape(len(x), -1), np.random.default_rng(0)
    tokens, channels = (rng.choice([-1, 1], (4, size)) for size in rows.shape)
    size = np.linalg.norm(rows[0])
    return size, ((tokens @ rows) * channels).sum(1) / size


def normed(x, norm):
    """`x` is one token's `[heads, D]`."""
    axes = -1 if norm.over == "head" else None
    x = x - x.mean(axes, keepdims=True) if isinstance(norm, LayerNorm) else x
    x = x / np.sqrt((x**2).mean(axes, keepdims=True) + norm.eps)
    if norm.weight is not None:
        x = x * (norm.weight_offset + oracle.f64(norm.weight).reshape(-1, x.shape[-1]))
    return x + oracle.f64(norm.bias) if getattr(norm, "bias", None) is not None else x


def options_of(case):
    config = case["config"]
    if config["_class_name"] in WITHOUT_OPTIONS:
        _, heads, width = case["k"]["shape"]
        return {"rope": Rope.from_config(config), "num_heads": heads, "num_kv_heads": heads, "head_dim": width}
    return qkv_options(config, **{name: fixed(name, shape).astype(np.float32) for name, shape in case["norms"].items()})


def assert_as_recorded(case, positions, options):
    rope = options["rope"]
    assert positions.shape == (max(rope.axes) + 1, 1, case["k"]["shape"][0])
    fields = {name: getattr(rope, name) for name in ("dim", "pairing", "span", "blocks", "axes")}
    for name in case.keys() & set("qkv"):
        tokens, heads, _ = case[name]["shape"]
        x = 2e-3 * fixed(name, (options["num_heads" if name == "q" else "num_kv_heads"], options["head_dim"]))
        x = normed(x, norm) if (norm := options.get(f"{name}_norm")) else x
        x = np.broadcast_to(x, (1, positions.shape[-1], *x.shape))
        x = x if name == "v" else oracle.rotate(x, positions, inv_freq=rope.inv_freq(), **fields)
        if name == "k" and "HiDream" in case["config"]["_class_name"]:  # It masks its padding by zeroing the keys.
            x[0, np.prod(case["arguments"]["grids"]) : -case["arguments"]["text_tokens"]] = 0
        # In two classes only the patches have queries. Some repeat k and v for each head of a group.
        x = x[0, :tokens] if "Nucleus" in case["config"]["_class_name"] else x[0, -tokens:]
        size, sums = digest(x.repeat(heads // x.shape[1], axis=1))
        np.testing.assert_allclose(size, case[name]["digest"][0], rtol=1e-5, err_msg=name)
        # diffusers forms most angles in float32, so its own error grows with the position.
        tolerance = 2e-6 * tokens + 1e-7 * np.abs(positions).max() * tokens**0.5
        np.testing.assert_allclose(sums, case[name]["digest"][1:], rtol=0, atol=tolerance, err_msg=name)


def positions_of(case):
    return diffusion_positions(case["config"], **case["arguments"])


@pytest.mark.parametrize("name", sorted(CASES))
def test_each_class_hands_attention_what_it_does_in_diffusers(name):
    for case in CASES[name]:
        try:
            assert_as_recorded(case, positions_of(case), options_of(case))
        except AssertionError as error:
            error.add_note(f"{case['config']} {case['arguments']}")
            raise


def largest(name):
    return max(CASES[name], key=lambda case: case["k"]["shape"])


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("name", ["WanTransformer3DModel", "QwenImageTransformer2DModel"])
def test_the_records_tell_one_misplaced_token(name, axis):
    case = largest(name)
    positions = positions_of(case)
    positions[axis, 0, 100] += 1
    with pytest.raises(AssertionError):
        assert_as_recorded(case, positions, options_of(case))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("FluxTransformer2DModel", {"eps": 1e-5}),
        ("CogVideoXTransformer3DModel", {"eps": 1e-5}),
        ("Krea2Transformer2DModel", {"weight_offset": 0.0}),
        ("WanTransformer3DModel", {"over": "head"}),
    ],
)
def test_the_records_tell_a_wrong_norm(name, wrong):
    case = CASES[name][0]
    options = options_of(case)
    with pytest.raises(AssertionError):
        assert_as_recorded(
            case, positions_of(case), options | {"k_norm": dataclasses.replace(options["k_norm"], **wrong)}
        )


def test_a_class_is_accepted_only_if_it_is_recorded_and_listed():
    section = (ROOT / "docs" / "diffusion.md").read_text().partition("## Diffusion")[2]
    table = "".join(line for line in section.partition("\n## ")[0].splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(\w+Model)`", table)) == set(CASES)
    for name, (case, _) in by_family("diffusers.jsonl", "_class_name").items():
        if name not in CASES:
            with pytest.raises(ValueError, match=f"'{name}' have not been checked"):
                diffusion_positions(case["config"], [(1, 2, 2)])
            with pytest.raises(ValueError, match=f"'{name}' has not been checked"):
                qkv_options(case["config"])


def named(name, **keys):
    return {"_class_name": name + ("Transformer2DModel" if "Flux" in name else "Transformer3DModel"), **keys}


FLUX, WAN, COSMOS = named("Flux"), named("Wan"), named("Cosmos")
COGVIDEO = named("CogVideoX", use_rotary_positional_embeddings=True)
Z_IMAGE = {"_class_name": "ZImageTransformer2DModel", "axes_lens": [64, 32, 32]}
HIDREAM = {"_class_name": "HiDreamImageTransformer2DModel", "max_resolution": [4, 4]}


@pytest.mark.parametrize(
    ("config", "fps", "dtype"),
    [
        (FLUX, None, np.int32),
        (COSMOS, None, np.int32),
        (COSMOS, 24, np.float32),
        (COGVIDEO, None, np.float32),
        (COGVIDEO | {"patch_size_t": 2}, None, np.int32),
    ],
)
def test_only_positions_that_may_have_fractions_are_floats(config, fps, dtype):
    assert diffusion_positions(config, np.array([[1, 2, 3]]), fps=fps).dtype == dtype


@pytest.mark.parametrize(
    ("config", "grids", "arguments", "message"),
    [
        (FLUX, (1, 2, 2), {}, r"grids must be \[count, 3\]"),
        (FLUX, [(2, 2)], {}, r"grids must be \[count, 3\]"),
        (FLUX, [], {}, "grids has 0 entries"),
        (FLUX, [(1, 2, 2), (1, 0, 2)], {}, r"grids\[1\] must be positive"),
        (FLUX, [(1, 2, 2), (3, 2, 2)], {}, r"grids\[1\] has 3 frames"),
        (FLUX, [(1, 2, 2)] * 3, {}, "at most 1 more for references"),
        (named("Flux2"), [(1, 1, 1)] * 2000, {}, "at most 1024"),
        (WAN, [(1, 2, 2)] * 2, {}, "no references"),
        (WAN, [(1, 2, 2)], {"text_tokens": 3}, "cross-attention.*leave out text_tokens"),
        (WAN, [(1, 2, 2)], {"fps": 16}, "do not depend on fps"),
        (COSMOS, [(10**5, 1, 1)], {"fps": 1e-3}, "beyond int32"),
        (COSMOS, [(1, 2, 2)], {"fps": 0}, "fps must be at least"),
        (FLUX, [(1, 2, 2)], {"text_tokens": -1}, "text_tokens must be at least 0"),
        (FLUX, [(1, 2, 2)], {"text_tokens": 10**12}, "limit is 16777216"),
        (WAN, [(2**30, 2**30, 2**30)], {}, "limit is 16777216"),
        (WAN, [(1, 1, 10**10)], {}, "grids reaches.*int32"),
        (WAN | {"rope_max_seq_len": 32}, [(1, 2, 33)], {}, "32 on the column axis.*rope_max_seq_len allows 32"),
        (COSMOS | {"max_size": [8, 20, 20]}, [(11, 2, 2)], {}, "max_size allows 10"),
        (Z_IMAGE, [(1, 2, 2)], {"text_tokens": 33}, "65 on the first axis.*axes_lens allows 64"),
        (Z_IMAGE | {"axes_lens": [64]}, [(1, 2, 2)], {}, "axes_lens must have 3"),
        (Z_IMAGE | {"siglip_feat_dim": 1152}, [(1, 2, 2)], {}, "Z-Image Omni"),
        (HIDREAM, [(1, 2, 3)], {}, "max_resolution it may have 4 patches"),
        (named("ChronoEdit", rope_temporal_skip_len=2**40), [(2, 1, 1)], {}, "rope_temporal_skip_len must be at most"),
        (named("CogVideoX"), [(1, 2, 2)], {}, "does not use RoPE"),
        ({"_class_name": "NewDiT"}, [(1, 2, 2)], {}, "'NewDiT' have not been checked"),
        ({"model_type": "qwen3_vl"}, [(1, 2, 2)], {}, "use mrope_positions"),
    ],
)
def test_bad_input_is_refused(config, grids, arguments, message):
    with pytest.raises(ValueError, match=message):
        diffusion_positions(config, grids, **arguments)


def test_the_ends_of_a_models_tables_are_accepted():
    assert diffusion_positions(WAN | {"rope_max_seq_len": 32}, [(1, 2, 32)]).max() == 31
    assert diffusion_positions(COSMOS | {"max_size": [8, 20, 20]}, [(10, 2, 2)], fps=12).max() == 18


def test_sizes_must_be_whole_and_known():
    with pytest.raises(TypeError, match="grids must hold integers"):
        diffusion_positions(FLUX, [(1, 2.5, 2)])
    with pytest.raises(TypeError, match="grids is traced"):
        jax.jit(lambda grids: diffusion_positions(FLUX, grids))(np.ones((1, 3), np.int32))
