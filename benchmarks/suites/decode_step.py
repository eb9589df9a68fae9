"""A decode step on cold weights, beside its bare matmul and every other way to it."""

import functools
import math
from collections.abc import Iterator

import jax
import numpy as np

from ..attention import of_layer
from ..decoder import CACHES, Decoder
from ..inputs import Input, Noise, constant, nbytes, rope_inputs
from ..jobs import Job
from ..results import INFERENCE
from ..shapes import Size
from ..timing import Arrays, Function

_COLD_BYTES = 2**27  # of the weights that one call reads: over twice an H200's L2 cache
_ROWS = 64


def _each_layer(layers: int, step: Function, inputs: Arrays) -> tuple[jax.Array, ...]:
    results = [step(of_layer(number, inputs)) for number in range(layers)]
    return *(q for q, *_ in results), *(cache for _, *caches in results for cache in caches)


def cold_job(decoder: Decoder, smoke: bool) -> Job:
    """The layers share no argument, or XLA would merge their matmuls and fuse their rotations."""
    case = decoder.case
    layers = 2 if smoke else math.ceil(_COLD_BYTES / nbytes(decoder.weights()["qkv"]))
    alike = decoder.caches() | rope_inputs(case.model, case.token_shape, case.dtype)
    alike["cache_index"] = constant(np.array(case.cache_rows - case.seq), "int32")
    inputs: dict[str, Input] = {}
    for number in range(layers):
        own = {"x": Noise((case.batch, case.seq, decoder.hidden), case.dtype, number)}
        own |= decoder.weights(4 * number + 1) | alike
        inputs |= {f"{number}/{name}": array for name, array in own.items()}
    steps = {name: step for name, step in decoder.steps().items() if name != "neither"}
    return Job(
        f"{decoder.hidden}/{case.tokens}",
        f"hidden {decoder.hidden}, {case.tokens:,} token{'s' * (case.tokens > 1)}",
        inputs,
        {name: functools.partial(_each_layer, layers, step) for name, step in steps.items()},
        donated=tuple(f"{number}/{name}" for number in range(layers) for name in CACHES),
        rounds=3,
        phases=(INFERENCE,),
        compiled_first=("matmul", "jnp/merged", "jnp/apart"),
        repeats=layers,
    )


def jobs(size: Size) -> Iterator[Job]:
    shapes = [(hidden, batch) for hidden in (1024, 4096) for batch in (1, 8, 32, 128)]
    shapes += [(5120, 8), (5120, 128), (8192, 8)]
    for hidden, batch in [(64, size.decode_batch)] if size.smoke else shapes:
        yield cold_job(Decoder.of(hidden, batch, 1, _ROWS, size.dtype), size.smoke)
