"""Every accepted family against what transformers' own attention layers did (tools/record_families.py)."""

import json

import numpy as np
import oracle
import pytest
from helpers import run
from paths import ROOT
from recorded import FIXTURES, by_family, digest

from jax_rope import Rope, apply_rope, grid_positions
from jax_rope._api.describe import describe
from jax_rope._config.families import ALIASES, REFUSED, composite, diffusers, own_code, transformers
from jax_rope._config.families.composite import COMPOSITES
from jax_rope._config.families.transformers import FAMILIES
from jax_rope._config.model import Model

CASES, PATTERNS = by_family("families.jsonl"), by_family("patterns.jsonl")
PARENTS = json.loads((FIXTURES / "parents.json").read_text())

# These repeat tools/transformers_probe.py.
POSITIONS = np.array([[1, 37, 610, 5003], [5, 2, 4001, 77], [3, 900, 11, 2500]])
SEQ_LEN = 5004
GRID, GRID_TOKENS = (4, 6), [1, 8, 15, 22]


# Some records hold a key to show whether transformers reads it. Where it does not, the key must be refused.
PROBES = {
    "both_dicts": ["rope_theta"],
    "both_names": ["type"],
    "current_stated": ["partial_rotary_factor"],
    "flag_is_ignored": ["mrope_interleaved"],
    "not_interleaved": ["rope_interleave"],
    "top_level": ["rope_theta", "partial_rotary_factor"],
    "yarn_outer_length": ["original_max_position_embeddings"],
}


def ignored(case):
    """The probing keys that a refusal names."""
    try:
        Rope.from_config(case["config"], layer=0, layer_type=case["layers"][0][0])
    except ValueError as refusal:
        return [key for key in PROBES.get(case["variant"].removesuffix("_saved"), ()) if f"'{key}'" in str(refusal)]
    return []


def positions_for(config, rope):
    name = config["model_type"]
    if "axial" not in FAMILIES[name].rope_types:
        return POSITIONS[: max(rope.axes) + 1, None] if rope.axes else POSITIONS[0]
    rows, columns = (6, 6) if name == "llama4_vision_model" else GRID
    merge = 2 if name.startswith(("qwen", "glm", "ernie")) else 1
    grid = np.asarray(grid_positions(np.array([[1, rows, columns]]), merge))[:, None, GRID_TOKENS]
    if name == "dinov3_vit":  # Patch centres in [-1, 1].
        return ((2 * grid + 1) / np.reshape(GRID, (2, 1, 1)) - 1).astype(np.float32)
    return grid + 1 if name == "llama4_vision_model" else grid


def by_oracle(x, positions, rope):
    fields = {name: getattr(rope, name) for name in ("dim", "pairing", "span", "blocks", "axes")}
    return oracle.rotate(x, positions, inv_freq=rope.inv_freq(SEQ_LEN), scale=rope.attention_factor, **fields)


def assert_turns_as_recorded(config, rope, seen, turn=by_oracle):
    if seen is None:
        assert rope == Rope.identity()
        return
    part, channels = slice(seen["start"], seen["start"] + seen["width"]), np.arange(seen["width"])
    x = np.ones((1, 4, 1, seen["head"]), np.float32)
    x[..., part] = np.cos(channels**2 + 0.5)
    positions = positions_for(config, rope)
    y = np.array(turn(x, positions, rope))[0, :, 0]
    error = np.abs(digest(y[:, part]) - np.reshape(seen["digest"], (4, 2)))
    # transformers forms its angles in float32, so its own error grows with the position.
    reach = np.abs(positions).reshape(-1, 4).max(axis=0)
    np.testing.assert_array_less(error.max(axis=1), 5e-6 + 1e-7 * reach)
    y[:, part] = 1
    np.testing.assert_array_equal(y, 1)
    assert rope.softmax_scale_factor == pytest.approx(seen.get("softmax", 1), abs=1e-6)


def check(case):
    config, ignore = case["config"], ignored(case)
    ropes = []
    for number, (kind, index) in enumerate(case["layers"]):
        rope = Rope.from_config(config, layer_type=kind, layer=number, ignore=ignore)
        if (rope, index) not in ropes:
            assert_turns_as_recorded(config, rope, None if index is None else case["rotations"][index])
        ropes.append((rope, index))
        assert Rope.from_config(config, layer=number, ignore=ignore) == rope
    return [rope for rope, _ in ropes]


def test_every_accepted_family_has_records():
    assert set(CASES) == set(FAMILIES)
    accepted = {name for name, row in COMPOSITES.items() if row.text in FAMILIES}
    assert {case["config"]["model_type"] for case in PARENTS} == accepted


@pytest.mark.parametrize("family", sorted(CASES))
def test_each_layer_turns_as_in_transformers(family):
    for case in CASES[family]:
        try:
            ropes = check(case)
        except (AssertionError, ValueError) as error:
            error.add_note(f"{case['variant']}: {case['config']}")
            raise
        turning = set(ropes) - {Rope.identity()}
        if len(turning) == 1 and not any(fields.keys() - {"step"} for fields in FAMILIES[family].layers.values()):
            assert {Rope.from_config(case["config"], ignore=ignored(case))} == turning
        if case["variant"] == "sparse_saved":
            namespace = {}
            exec(describe(case["config"]), namespace)
            assert turning <= {value for value in namespace.values() if isinstance(value, Rope)}


@pytest.mark.parametrize("family", sorted(PATTERNS))
def test_a_file_without_layer_types_has_those_that_transformers_works_out(family):
    for case in PATTERNS[family]:
        bare, types = case["config"], case["layer_types"]
        if FAMILIES[family].pattern:
            assert [layer.type for layer in Model(bare, {}).layers()] == types
        for number in range(len(types)):
            assert Rope.from_config(bare, layer=number) == Rope.from_config(bare | {"layer_types": types}, layer=number)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_vision", "glm4v_text", "nanochat", "pixtral"])
def test_the_ops_turn_as_in_transformers(family, implementation):
    def turn(x, positions, rope):
        return run(implementation, lambda x, at: apply_rope(x, at, rope, implementation=implementation), x, positions)

    case = next(case for case in CASES[family] if case["variant"] == "sparse")
    assert_turns_as_recorded(case["config"], Rope.from_config(case["config"]), case["rotations"][0], turn)


@pytest.mark.parametrize("wrong", [{"pairing": "half"}, {"theta": 10_001.0}, {"span": "front"}])
def test_the_records_tell_a_wrong_rope_from_the_right_one(wrong):
    case = next(case for case in CASES["deepseek_v3"] if case["variant"] == "sparse")
    with pytest.raises(AssertionError):
        assert_turns_as_recorded(case["config"], Rope.from_config(case["config"], **wrong), case["rotations"][0])


@pytest.mark.parametrize("case", PARENTS, ids=lambda case: case["config"]["model_type"])
def test_a_composite_config_gives_its_text_models_rope(case):
    for kind in set(case["text"].get("layer_types") or [None]):
        assert Rope.from_config(case["config"], layer_type=kind) == Rope.from_config(case["text"], layer_type=kind)


def test_no_family_has_two_rows():
    modules = diffusers, own_code, transformers, composite
    names = [*REFUSED, *ALIASES, *(name for module in modules for key in module._ROWS for name in key.split())]
    assert len(names) == len(set(names))


def test_the_docs_list_every_family():
    page = "".join((ROOT / "docs" / name).read_text() for name in ("families.md", "diffusion.md"))
    assert not [
        name for name in (*FAMILIES, *REFUSED, *own_code.FAMILIES, *diffusers.FAMILIES) if f"`{name}`" not in page
    ]
