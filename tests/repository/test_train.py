"""A short run of examples/train.py."""

import importlib.util

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import compile_for, kernel_calls
from paths import ROOT

pytestmark = pytest.mark.standard_promotion

spec = importlib.util.spec_from_file_location("train", ROOT / "examples/train.py")
train = importlib.util.module_from_spec(spec)
spec.loader.exec_module(train)

CONFIG = train.Config(layers=1, length=16)


def test_the_loss_falls_and_follows_the_xla_run():
    mesh = train.make_mesh(CONFIG)
    assert mesh.size == jax.device_count()
    with jax.default_matmul_precision("highest"):
        native, xla = (train.train(CONFIG, mesh, 12, implementation) for implementation in ("native", "xla"))
    assert native[-1] < 0.75 * native[0]
    np.testing.assert_allclose(native, xla, atol=1e-4)


def test_the_model_uses_the_implementation_it_is_given(implementation):
    with jax.set_mesh(train.make_mesh(CONFIG)):
        layer = train.Attention(CONFIG, implementation, nnx.Rngs(0))
        x = np.ones((CONFIG.batch, CONFIG.length, CONFIG.width), np.float32)
        assert bool(kernel_calls(compile_for(lambda x: layer(x), x))) == (implementation == "native")
