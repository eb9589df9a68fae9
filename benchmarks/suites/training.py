"""A training step of attention layers under `scan`, with float32 master weights and each usual kind of remat."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp

import jax_rope

from .. import baselines
from ..attention import LAYERS, Layer, causal, stacked
from ..inputs import Noise
from ..jobs import Job
from ..results import TRAINING
from ..shapes import Size
from ..timing import Arrays, Function

Block = Callable[[jax.Array, Arrays], tuple[jax.Array, None]]
_checkpoint = functools.partial(jax.checkpoint, prevent_cse=False)  # `scan` prevents it already.
_REMATS: dict[str, tuple[str, Callable[[Block], Block]]] = {
    "none": ("no remat", lambda block: block),
    "full": ("full remat", _checkpoint),
    "dots": ("`dots_saveable`", functools.partial(_checkpoint, policy=jax.checkpoint_policies.dots_saveable)),
}
_MATRICES, _NORMS = ("q", "k", "v", "out"), ("input_weight", "q_weight", "k_weight")


def _einsum(layer: Layer, inputs: Arrays) -> tuple[jax.Array, ...]:
    products = [jnp.einsum("bse,en->bsn", inputs["x"], inputs[name]) for name in layer.widths]
    return jax_rope.apply_rope_qkv(products, **layer.options(inputs))


def _gradients(remat: Callable[[Block], Block], step: Function, inputs: Arrays) -> tuple[jax.Array, ...]:
    """The loss, and the gradients of x and of every weight."""

    def block(x: jax.Array, master: Arrays) -> tuple[jax.Array, None]:
        own = {**master, **{name: master[name].astype(x.dtype) for name in _MATRICES}}
        attended = causal(*step({**inputs, **own, "x": baselines.rms_norm(x, own["input_weight"])}))
        return x + attended.reshape(*x.shape[:2], -1) @ own["out"], None

    def loss(x: jax.Array, weights: Arrays) -> jax.Array:
        return jnp.mean(jax.lax.scan(remat(block), x, weights)[0].astype(jnp.float32) ** 2)

    weights = {name: inputs[name] for name in (*_MATRICES, *_NORMS)}
    return tuple(jax.tree.leaves(jax.value_and_grad(loss, (0, 1))(inputs["x"], weights)))


def jobs(size: Size) -> Iterator[Job]:
    for hidden in size.hidden_widths(1024, 4096):
        layer = Layer.with_qk_norm(hidden, size)
        weights = layer.weights() | {"out": layer.matrix(4, layer.widths["q"], hidden)}
        weights["input_weight"] = Noise((hidden,), "float32", 5)
        master = stacked({name: replace(array, dtype="float32") for name, array in weights.items()}, LAYERS)
        steps = layer.default_and_unfused() | {"einsum": functools.partial(_einsum, layer)}
        by_hand = layer.by_hand() | layer.by_hand(apart=True)
        steps |= {name: step for name, step in by_hand.items() if "rotate_half" in name}
        for name, (about, remat) in _REMATS.items():
            contenders = {key: functools.partial(_gradients, remat, step) for key, step in steps.items()}
            job = layer.job(f"{hidden}/{name}", f"hidden {hidden}, {about}", contenders, master)
            first = ("unfused", "einsum") if name == "none" else ()
            # The power limit moves the clock from call to call, so it takes more rounds.
            yield replace(job, phases=(TRAINING,), rounds=6, repeats=LAYERS, compiled_first=first)
