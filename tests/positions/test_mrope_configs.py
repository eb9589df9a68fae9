"""`mrope_positions(config=...)`, against each model's get_rope_index (tools/record_prompts.py)."""

import json
import re

import jax
import numpy as np
import pytest
from paths import ROOT
from recorded import FIXTURES, by_family

from jax_rope import mrope_positions

pytestmark = pytest.mark.filterwarnings("error")

CASES = by_family("prompts.jsonl")
for case in CASES["qwen3_omni_moe_talker"]:  # transformers gives a model_type only to its text_config.
    case["config"] |= {"model_type": "", "text_config": {"model_type": "qwen3_omni_moe_talker_text"}}


def tokens_of(case):
    letters = np.array([list(prompt) for prompt in case["prompts"]])
    return np.select([letters == letter for letter in "iva"], [1, 2, 3]), letters != "_"


def assert_as_recorded(case, config):
    types, mask = tokens_of(case)
    positions, deltas = mrope_positions(types, config=config, mask=mask, **case["arguments"])
    assert positions.dtype == deltas.dtype == (np.float32 if isinstance(case["deltas"][0], float) else np.int32)
    np.testing.assert_allclose(positions[:, mask], case["positions"], rtol=2e-7, atol=1e-6)
    np.testing.assert_allclose(deltas, case["deltas"], rtol=0, atol=2e-5)
    assert not positions[:, ~mask].any()


@pytest.mark.parametrize("name", sorted(CASES))
def test_each_model_places_a_prompt_as_in_transformers(name):
    for case in CASES[name]:
        assert_as_recorded(case, case["config"])


@pytest.mark.parametrize(
    ("name", "other"), [("qwen2_5_omni", "qwen3_omni_moe"), ("qwen2_5_vl", "qwen2_5_omni_thinker")]
)
def test_the_records_tell_one_models_rule_from_anothers(name, other):
    with pytest.raises(AssertionError):
        assert_as_recorded(next(case for case in CASES[name] if len(case["config"]) == 1), {"model_type": other})


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen2_5_omni", "qwen3_omni_moe"])
def test_packed_samples_are_placed_as_if_each_were_alone(name):
    for case in CASES[name]:
        types, mask = tokens_of(case)
        # Neighbours differ, but an id may come again, and those of padding count for nothing.
        segments = np.where(mask, np.arange(len(types))[:, None] % 2, 7).reshape(1, -1)
        positions, deltas = mrope_positions(
            types.reshape(1, -1),
            config=case["config"],
            mask=mask.reshape(1, -1),
            segment_ids=segments,
            **case["arguments"],
        )
        np.testing.assert_allclose(positions[:, 0, mask.ravel()], case["positions"], rtol=2e-7, atol=1e-6)
        np.testing.assert_allclose(deltas, case["deltas"][-1:], rtol=0, atol=2e-5)


def test_samples_may_be_packed_without_a_config():
    positions, deltas = mrope_positions(
        [[1, 1, 1, 1, 0], [0, 0, 0, 0, 0]],
        image_grids=[[1, 2, 4], [1, 4, 2]],
        segment_ids=[[3, 3, 1, 1, 1], [1, 2, 2, 1, 1]],
    )
    assert positions[:, 0].tolist() == [[0, 0, 0, 0, 2], [0, 0, 0, 1, 2], [0, 1, 0, 0, 2]]
    assert positions[0, 1].tolist() == [0, 0, 1, 0, 1]
    assert deltas.tolist() == [0, 0]


def test_a_model_is_accepted_only_if_it_is_recorded_and_listed():
    page = (ROOT / "docs" / "diffusion.md").read_text()
    table = page.partition("| `model_type` |")[2].partition("\n\n")[0]
    listed = re.findall(r"`(\w+)`", " ".join(line.split("|")[1] for line in table.splitlines()[1:]))
    assert set(listed) - {"talker_config"} == set(CASES) - {"qwen3_omni_moe_talker"}
    parents = json.loads((FIXTURES / "parents.json").read_text())
    for name in {case["config"]["model_type"] for case in parents} - set(CASES):
        with pytest.raises(ValueError, match=f"'{name}' have not been checked"):
            mrope_positions([[0]], config={"model_type": name})


def test_the_config_may_be_a_folder(tmp_path):
    case = CASES["ernie4_5_vl_moe"][0]
    (tmp_path / "config.json").write_text(json.dumps(case["config"]))
    assert_as_recorded(case, tmp_path)


QWEN3 = {"token_types": [[0]], "config": {"model_type": "qwen3_vl"}}
TIMED = {"token_types": [[2, 2]], "video_grids": [[2, 2, 2]], "config": {"model_type": "qwen2_5_vl"}}
OMNI = TIMED | {"config": {"model_type": "qwen3_omni_moe"}, "seconds_per_grid": [1.0]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (QWEN3 | {"merge_size": 2}, "config settles merge_size"),
        (QWEN3 | {"split_frames": False}, "config settles split_frames"),
        (TIMED | {"time_steps": [1]}, "config settles time_steps"),
        (TIMED, "seconds_per_grid needs one entry for each of the 1 videos, got 0"),
        (TIMED | {"seconds_per_grid": [1, 1]}, "1 videos, got 2"),
        (TIMED | {"seconds_per_grid": [-1]}, "seconds_per_grid.*at least 0"),
        (TIMED | {"seconds_per_grid": [np.nan]}, "seconds_per_grid.*finite"),
        (TIMED | {"seconds_per_grid": [1e300]}, "int32.*seconds_per_grid"),
        (OMNI | {"seconds_per_grid": [1e6]}, "float32.*seconds_per_grid"),
        (TIMED | {"config": None, "seconds_per_grid": [1]}, "seconds_per_grid needs config"),
        (TIMED | QWEN3 | {"seconds_per_grid": [1]}, "qwen3_vl.*leave out seconds_per_grid"),
        (QWEN3 | {"token_types": [[3]]}, "audio needs the config of a model that has it"),
        (TIMED | {"config": {"model_type": "glm_image"}}, r"1 \(image\), got \[2\]"),
        (OMNI | {"token_types": [[4, 2, 2]]}, r"3 \(audio\), got"),
        (OMNI | {"token_types": [[2, 3, 2, 2]]}, r"video_grids\[0\] makes 2 x 1 x 1 tokens.*run of 3"),
        (TIMED | {"config": {"model_type": "ernie4_5_vl_moe"}, "video_grids": [[3, 2, 2]]}, "multiple of 2 frames"),
        (TIMED | {"config": {"model_type": "hy_v4_vl"}}, "video_grids has 1 more"),
        (TIMED | {"config": QWEN3["config"], "video_grids": [[2 * 10**9, 2, 2]]}, "2000000000 frames"),
        (QWEN3 | {"segment_ids": [1]}, "segment_ids must have the shape"),
        (QWEN3 | {"token_types": [[1, 1]], "image_grids": [[1, 2, 4]], "segment_ids": [[1, 2]]}, "run of 1"),
        (QWEN3 | {"config": {"model_type": "qwen3_vl", "vision_config": {"spatial_merge_size": 0}}}, "spatial_merge"),
        (QWEN3 | {"config": {"model_type": "qwen3_vl_text"}}, "qwen3_vl_text.*whole config"),
        (QWEN3 | {"config": {"model_type": "llama"}}, "'llama' have not been checked"),
        (QWEN3 | {"config": {"model_type": "hunyuan_vl"}}, "hunyuan_vl"),
        # These hold a language model that has M-RoPE, and place their images otherwise.
        (QWEN3 | {"config": {"model_type": "minicpmv4_7", "text_config": {}}}, "'minicpmv4_7' have not been checked"),
        (QWEN3 | {"config": {"model_type": "llava", "text_config": {"model_type": "qwen3_vl_text"}}}, "'llava' have"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        mrope_positions(**arguments)


def test_traced_seconds_are_refused():
    with pytest.raises(TypeError, match=r"seconds_per_grid is traced.*outside jit"):
        jax.jit(lambda seconds: mrope_positions(**TIMED, seconds_per_grid=seconds))(np.ones(1))
