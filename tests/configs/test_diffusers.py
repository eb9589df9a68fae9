"""Every accepted diffusers class against what its own attention layer did (tools/record_diffusers.py)."""

import json

import numpy as np
import oracle
import pytest
from recorded import by_family, digest

from jax_rope import Rope, qkv_options
from jax_rope._config.families.diffusers import FAMILIES

pytestmark = pytest.mark.filterwarnings("error")

CASES = by_family("diffusers.jsonl", "_class_name")
FLUX = {"_class_name": "FluxTransformer2DModel", "attention_head_dim": 128, "num_attention_heads": 24}


def assert_turns_as_recorded(case, rope):
    assert rope.dim == case["head"] or rope.span == "front"
    x = np.broadcast_to(1.5 + np.cos(np.arange(case["head"]) ** 2 + 0.5), (1, 4, 1, case["head"]))
    positions = np.array(case["positions"])
    fields = {name: getattr(rope, name) for name in ("dim", "pairing", "span", "blocks", "axes")}
    at = positions[:, None] if rope.axes else positions
    y = oracle.rotate(x, at, inv_freq=rope.inv_freq(positions.max() + 1), scale=rope.attention_factor, **fields)
    # diffusers forms most angles in float32, so its own error grows with the position.
    tolerance = 5e-6 + 1e-7 * positions.max()
    if case["config"]["_class_name"] == "Kandinsky5Transformer3DModel":  # It rounds the result to bfloat16.
        tolerance = 1e-2
    np.testing.assert_allclose(digest(y[0, :, 0]).ravel(), case["digest"], rtol=0, atol=tolerance)


def test_every_accepted_class_has_records():
    assert {name: len(cases) for name, cases in CASES.items()} == dict.fromkeys(FAMILIES, 2)


@pytest.mark.parametrize("name", sorted(CASES))
def test_each_class_turns_as_in_diffusers(name):
    for case in CASES[name]:
        assert_turns_as_recorded(case, Rope.from_config(case["config"]))


@pytest.mark.parametrize("name", ["FluxTransformer2DModel", "WanTransformer3DModel"])
@pytest.mark.parametrize("wrong", [{"pairing": "half"}, {"theta": 10_100.0}])
def test_the_records_tell_a_wrong_rope_from_the_right_one(name, wrong):
    with pytest.raises(AssertionError):
        assert_turns_as_recorded(CASES[name][0], Rope.from_config(CASES[name][0]["config"], **wrong))


def test_a_pipelines_folder_gives_its_transformers_rope(tmp_path):
    (tmp_path / "transformer").mkdir()
    (tmp_path / "transformer" / "config.json").write_text(json.dumps(FLUX))
    assert Rope.from_config(tmp_path) == Rope.axial((16, 56, 56), pairing="interleaved")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"_class_name": "CogVideoXTransformer3DModel"}, "does not use RoPE.*use_rotary_positional_embeddings"),
        ({"_class_name": "LTXVideoTransformer3DModel"}, "each head.*Tables"),
        ({"_class_name": "ErnieImageTransformer2DModel"}, 'per="channel"'),
        ({"_class_name": "NewDiT", "axes_dims_rope": [8, 8]}, "_class_name 'NewDiT' is not known.*axes_dims_rope"),
        (FLUX | {"axes_dims_rope": [15, 57, 56]}, "axes_dims_rope.*even"),
        (FLUX | {"axes_dims_rope": [10**10, 2]}, "axes_dims_rope.*at most 65536"),
        (FLUX | {"axes_dims_rope": 128}, "axes_dims_rope must be a sequence"),
        ({"_class_name": "CosmosTransformer3DModel", "rope_scale": [1, 2]}, "rope_scale must have 3"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(ValueError, match=message):
        Rope.from_config(config)


def test_a_theta_that_the_class_does_not_take_is_not_dropped_in_silence():
    with pytest.raises(ValueError, match="rope_theta=2000"):
        Rope.from_config(FLUX | {"rope_theta": 2000})
    assert Rope.from_config(FLUX | {"rope_theta": 2000}, ignore=["rope_theta"]).theta == 1e4


def test_an_unlisted_class_needs_its_axes():
    config = {"_class_name": "NewDiT", "hidden_size": 256, "num_heads": 4, "rope_theta": 100}
    for unlisted in (config, config | {"model_type": "t2v"}, config | {"_class_name": None, "patch_size": 14}):
        with pytest.raises(ValueError, match=r"axes=None for one.*Rope\.axial.*axes= and frequencies="):
            Rope.from_config(unlisted, pairing="half")
    assert Rope.from_config(config, pairing="half", axes=None) == Rope(64, 100)
    grid = Rope.axial((16, 24, 24), theta=100)
    stated = Rope.from_config(config, pairing="half", axes=grid.axes, frequencies=grid.frequencies)
    assert stated == Rope(64, axes=grid.axes, frequencies=grid.frequencies)


@pytest.mark.parametrize(
    ("name", "message"),
    [("Flux3Transformer2DModel", "has not been checked.*project_qkv"), ("SanaVideoTransformer3DModel", "ReLU")],
)
def test_steps_are_not_guessed(name, message):
    with pytest.raises(ValueError, match=message):
        qkv_options({"_class_name": name, "num_attention_heads": 24})
