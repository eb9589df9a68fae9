"""`mrope_positions`, against transformers' get_rope_index (tools/record_families.py) and worked cases."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paths import FIXTURES

from jax_rope import mrope_positions

RECORDED = json.loads((FIXTURES / "mrope.json").read_text())


@pytest.mark.parametrize("convert", [lambda value: value, np.array, jnp.array], ids=["list", "numpy", "jax"])
@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["model_type"])
def test_matches_transformers(case, convert):
    arguments = {
        name: convert(value) if isinstance(value, list) else value for name, value in case["arguments"].items()
    }
    positions, deltas = mrope_positions(**arguments)
    np.testing.assert_array_equal(positions, np.int32(case["positions"]), strict=True)
    np.testing.assert_array_equal(deltas, np.int32(case["deltas"]), strict=True)


def test_fractional_time_steps_round_down():
    positions, _ = mrope_positions([[2] * 4], video_grids=[[4, 2, 2]], time_steps=[0.5])
    assert positions[0, 0].tolist() == [0, 0, 1, 1]


def test_images_may_touch():
    positions, deltas = mrope_positions([[1, 1, 1, 1, 0]], image_grids=[[1, 1, 2], [1, 2, 1]], merge_size=1)
    assert positions[:, 0].tolist() == [[0, 0, 2, 2, 4], [0, 0, 2, 3, 4], [0, 1, 2, 2, 4]]
    assert deltas.tolist() == [0]


def test_the_delta_gives_the_next_tokens_position():
    types, grids = [[0, 0, 1, 1, 1, 1, 0]], [[1, 4, 4]]
    longer, _ = mrope_positions(types, image_grids=grids, mask=[[0, 1, 1, 1, 1, 1, 1]])
    mask = np.array([[False, True, True, True, True, True, False]])
    _, deltas = mrope_positions(types, image_grids=grids, mask=mask)
    np.testing.assert_array_equal(longer[:, 0, -1], np.repeat(mask.sum(-1) + deltas, 3))


@pytest.mark.parametrize("shape", [(0, 4), (2, 0), (2, 3)])
def test_no_tokens(shape):
    positions, deltas = mrope_positions(np.full(shape, -100), mask=np.zeros(shape, bool), image_grids=[])
    np.testing.assert_array_equal(positions, np.zeros((3, *shape), np.int32), strict=True)
    np.testing.assert_array_equal(deltas, np.zeros(shape[0], np.int32), strict=True)


VIDEO = {"token_types": [[2, 2]], "video_grids": [[2, 2, 2]]}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"token_types": [0, 0]}, ValueError, r"\[batch, sequence\]"),
        ({"token_types": [[0, 0], [0]]}, ValueError, "pad"),
        ({"token_types": [[0, 3]]}, ValueError, r"2 \(video\)"),
        ({"token_types": [[0.5]]}, TypeError, "integers"),
        ({"token_types": [[0, 0]], "mask": [[1]]}, ValueError, "mask"),
        ({"token_types": [[0, 0]], "mask": [[1, 2]]}, ValueError, "mask"),
        ({"token_types": [[0, 1]]}, ValueError, "image_grids has no entry left"),
        ({"token_types": [[0]], "image_grids": [[1, 2, 2]]}, ValueError, "1 more"),
        ({"token_types": [[1, 1]], "image_grids": [[1, 4, 4]]}, ValueError, "1 x 2 x 2 tokens.*run of 2"),
        ({"token_types": [[1]], "image_grids": [[1, 3, 2]]}, ValueError, "merge_size=2"),
        ({"token_types": [[1]], "image_grids": [[0, 2, 2]]}, ValueError, "positive"),
        ({"token_types": [[1]], "image_grids": [1, 2, 2]}, ValueError, r"\[count, 3\]"),
        (VIDEO | {"merge_size": 0}, ValueError, "merge_size"),
        (VIDEO | {"time_steps": [1, 2]}, ValueError, "1 videos, got 2"),
        (VIDEO | {"time_steps": [-1]}, ValueError, "time_steps"),
        (VIDEO | {"time_steps": [1e30]}, ValueError, "int32"),
        (VIDEO | {"time_steps": [1], "split_frames": True}, ValueError, "split_frames"),
    ],
)
def test_bad_input_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        mrope_positions(**arguments)


def test_traced_input_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(mrope_positions)(np.zeros((1, 2), np.int32))
