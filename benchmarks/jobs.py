"""What a job is, and the programs that time it."""

import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_rope

from . import baselines
from .clocks import Sample, summarise
from .inputs import Input, Noise, constant, nbytes, rope_inputs, rope_of
from .results import BACKWARD, FORWARD, TRAINING
from .shapes import Case
from .timing import Arrays, Function, Program, Surroundings

_COTANGENT_SEED = 100
_COPIES: dict[str, Function] = {
    "copy/memcpy": lambda inputs: (jnp.copy(inputs["source"]),),
    "copy/negate_float32": lambda inputs: (-inputs["source"],),
}


@dataclass(frozen=True)
class Job:
    """One computation, as jax_rope ("ours") and its rivals spell it."""

    name: str
    about: str
    inputs: Mapping[str, Input]
    contenders: Mapping[str, Function]
    differentiated: tuple[str, ...] = ()  # none: there is no backward pass
    donated: tuple[str, ...] = ()
    moved_bytes: Mapping[str, int] = field(default_factory=dict)  # read plus written, at the least
    rounds: int = 5
    case: Case | None = None
    not_donating: tuple[str, ...] = ()  # contenders that donation would only cost a copy
    rivals: Mapping[str, "Job"] = field(default_factory=dict)  # each one's "ours" contends, on inputs of its own
    phases: tuple[str, ...] = (FORWARD, BACKWARD)  # unlike BACKWARD, TRAINING includes the forward pass
    cublas_matmuls: bool = False
    compiled_first: tuple[str, ...] = ()  # contenders whose matmuls the others have too
    repeats: int = 1  # the layers or steps in a call; times are those of one
    around: Surroundings = nullcontext
    by_wall: bool = False
    summary: Callable[[list[Sample]], dict[str, Any]] = summarise

    def programs(self) -> dict[tuple[str, str], Program]:
        """By phase and contender."""
        inputs = tuple(self.inputs.items())
        cotangents = self._cotangents() if self.differentiated else {}
        programs = {}
        for name, function in self.contenders.items():
            donated = () if name in self.not_donating else self.donated
            programs[self.phases[0], name] = Program(function, inputs, donated, self.cublas_matmuls)
            if self.differentiated:
                backward = functools.partial(self._pull_back, function, tuple(cotangents))
                donated = tuple(cotangents) if donated else ()
                both = (*inputs, *cotangents.items())
                programs[self.phases[1], name] = Program(backward, both, donated, self.cublas_matmuls)
        for name, job in self.rivals.items():
            programs |= {(phase, name): program for (phase, key), program in job.programs().items() if key == "ours"}
        for phase, moved in self.moved_bytes.items():
            if phase == FORWARD or self.differentiated:
                # Equal programs are compiled once, so jobs that move as many bytes share their copies.
                source = (("source", Noise((moved // 8,), "float32", 0)),)
                programs |= {(phase, name): Program(copy, source) for name, copy in _COPIES.items()}
        return programs

    def _cotangents(self) -> dict[str, Input]:
        shapes = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in self.inputs.items()}
        return {
            f"cotangent_{index}": Noise(output.shape, output.dtype.name, _COTANGENT_SEED + index)
            for index, output in enumerate(jax.eval_shape(self.contenders["ours"], shapes))
        }

    def _pull_back(self, function: Function, cotangents: tuple[str, ...], inputs: Arrays) -> tuple[jax.Array, ...]:
        """Where nothing uses the forward outputs, the compiler drops the work that made them."""

        def of_differentiated(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            return function({**inputs, **dict(zip(self.differentiated, arrays, strict=True))})

        outputs, pullback = jax.vjp(of_differentiated, *(inputs[name] for name in self.differentiated))
        gradients = pullback(tuple(inputs[name] for name in cotangents))
        return (*outputs, *gradients) if TRAINING in self.phases else gradients


def ours(case: Case, inputs: Arrays, implementation: str = "native") -> tuple[jax.Array, ...]:
    """A case in jax_rope. "native" makes a missing kernel an error, where the default would time XLA."""
    model, positions, rope = case.model, inputs["positions"], rope_of(case.model)
    norms = tuple(jax_rope.RMSNorm(inputs[f"{x}_weight"]) if case.norm else None for x in "qk")
    if not case.packed:
        options = {"layout": case.layout, "norm": norms, "inplace": case.inplace, "implementation": implementation}
        return jax_rope.apply_rope((inputs["q"], inputs["k"]), positions, rope, **options)
    options = model.head_counts | {"implementation": implementation}
    options |= {"q_norm": norms[0], "k_norm": norms[1]}
    if not case.cache_rows:
        return jax_rope.apply_rope_qkv(inputs["qkv"], positions, rope, **options)
    caches = inputs["k_cache"], inputs["v_cache"]
    return jax_rope.apply_rope_and_cache(
        inputs["qkv"], *caches, positions, rope, cache_index=inputs["cache_index"], **options
    )


def case_job(name: str, about: str, case: Case, *, backward: bool = True, few_spellings: bool = False) -> Job:
    model = case.model
    arrays: dict[str, Input] = {
        key: Noise(shape, case.dtype, seed) for seed, (key, shape) in enumerate(case.activations.items())
    }
    donated = tuple(arrays) if case.inplace else ()
    itemsize = jnp.dtype(case.dtype).itemsize
    qk_heads = case.tokens * (model.heads + model.kv_heads)
    # In place, only the span is touched. A norm's backward pass must read q and k again.
    moved = 2 * (qk_heads * model.rotary_dim * itemsize if case.inplace else nbytes(*arrays.values()))
    read_again = qk_heads * model.head_dim * itemsize if case.norm else 0
    if case.norm:
        arrays |= {f"{x}_weight": Noise((model.head_dim,), "float32", 2 + i) for i, x in enumerate("qk")}
    differentiated = tuple(arrays) if backward else ()
    if case.cache_rows:
        donated = ("k_cache", "v_cache")
        arrays |= {key: Noise(case.cache_shape, case.dtype, 4 + i) for i, key in enumerate(donated)}
        rows = np.arange(case.batch) * 13 % case.cache_rows if case.seq == 1 else np.array(0)
        arrays["cache_index"] = constant(rows, "int32")
    spellings = baselines.spellings(case, few=few_spellings)
    return Job(
        name,
        about,
        arrays | rope_inputs(model, case.token_shape, case.dtype),
        {"ours": functools.partial(ours, case), **spellings},
        differentiated,
        donated,
        {FORWARD: moved, BACKWARD: moved + read_again},
        case=case,
        not_donating=tuple(key for key in spellings if case.inplace and not key.endswith("+set")),
    )
