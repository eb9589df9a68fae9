"""Whole layers in a decode loop by the wall clock, which counts the gaps between kernels too."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from .. import baselines
from ..attention import of_layer, stacked
from ..decoder import CACHES, Decoder
from ..inputs import Input, Noise, frequencies
from ..jobs import Job
from ..results import INFERENCE
from ..shapes import Size
from ..timing import Arrays, Function, current_device

State = tuple[jax.Array, ...]  # x, and then the caches
_CONTENDERS = ("ours", "neither", "jnp/merged", "jnp/apart", "jnp packed", "packed, then cache")


@dataclass(frozen=True)
class Loop:
    """With `scan`, weights and caches are stacked over the layers. Without, each layer has arrays of its own."""

    decoder: Decoder
    scan: bool
    layers: int
    tokens: int

    def _weights(self, seed: int = 1) -> dict[str, Input]:
        decoder, hidden = self.decoder, self.decoder.hidden
        shapes = {"out": (decoder.widths["q"], hidden), "up": (hidden, 6 * hidden), "down": (3 * hidden, hidden)}
        rest = {name: decoder.matrix(seed + 4 + i, *shape) for i, (name, shape) in enumerate(shapes.items())}
        return decoder.weights(seed) | rest

    @property
    def _caches(self) -> tuple[str, ...]:
        return CACHES if self.scan else tuple(f"{number}/{name}" for number in range(self.layers) for name in CACHES)

    def _block(self, step: Function, state: State, inputs: Arrays) -> State:
        x = state[0]
        q, *caches = step({**inputs, **dict(zip(("x", *CACHES), state, strict=True))})
        k, v = (cache[inputs["layer"]] if self.scan else cache for cache in caches)
        attention = "cudnn" if current_device().platform == "gpu" and x.dtype != jnp.float32 else "xla"
        lengths = inputs["positions"][:, 0] + 1
        y = jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, implementation=attention)
        x += y.reshape(len(x), 1, -1) @ inputs["out"]
        gate, up = jnp.split(baselines.rms_norm(x, 1.0) @ inputs["up"], 2, -1)
        return x + (jax.nn.silu(gate) * up) @ inputs["down"], *caches

    def _generate(self, step: Function, inputs: Arrays) -> State:
        case, block = self.decoder.case, jax.jit(functools.partial(self._block, step))

        def one_token(token: jax.Array, state: State) -> State:
            now = {"cache_index": token, "positions": jnp.full((case.batch, 1), token), "inv_freq": inputs["inv_freq"]}
            now |= baselines.tables_of(case.model, now, case.dtype)
            if self.scan:
                layers = {name: inputs[name] for name in self._weights()} | {"layer": jnp.arange(self.layers)}
                (x, *caches), _ = jax.lax.scan(lambda state, own: (block(state, now | own), None), state, layers)
            else:
                x, *caches = state
                for number in range(self.layers):
                    own = slice(2 * number, 2 * number + 2)
                    x, *caches[own] = block((x, *caches[own]), now | of_layer(number, weights))
            return baselines.rms_norm(x, 1.0), *caches

        weights = {name: array for name, array in inputs.items() if name not in self._caches}
        return jax.lax.fori_loop(0, self.tokens, one_token, tuple(inputs[name] for name in ("x", *self._caches)))

    def job(self) -> Job:
        decoder, case = self.decoder, self.decoder.case
        inputs = {"x": Noise((case.batch, 1, decoder.hidden), case.dtype, 0), "inv_freq": frequencies(case.model)}
        if self.scan:
            inputs |= stacked(self._weights() | decoder.caches(), self.layers)
        else:
            for number in range(self.layers):
                own = self._weights(7 * number + 1) | decoder.caches()
                inputs |= {f"{number}/{name}": array for name, array in own.items()}
        steps, form = decoder.steps(), "scan" if self.scan else "unrolled"
        return Job(
            f"{decoder.hidden}/{case.batch}/{form}",
            f"hidden {decoder.hidden}, batch {case.batch}, {form}",
            inputs,
            {name: functools.partial(self._generate, steps[name]) for name in _CONTENDERS},
            donated=self._caches,
            rounds=3,
            phases=(INFERENCE,),
            compiled_first=("neither",),
            repeats=self.layers * self.tokens,
            by_wall=True,
        )


def jobs(size: Size) -> Iterator[Job]:
    layers, tokens, rows = (2, 3, 64) if size.smoke else (8, 32, 512)
    for hidden, batch in [(64, 2)] if size.smoke else [(1024, 1), (4096, 8)]:
        for scan in (False, True):
            yield Loop(Decoder.of(hidden, batch, 1, rows, size.dtype), scan, layers, tokens).job()
