"""What a job is, and the programs that time it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

import jax_rope

from . import baselines
from .inputs import Input, Noise, constant, nbytes, rope_inputs, rope_of
from .shapes import Case
from .targets import BACKWARD, FORWARD, Target
from .timing import Arrays, Function, Program

_COTANGENT_SEED = 100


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
    targets: tuple[Target, ...] = ()
    rounds: int = 5
    case: Case | None = None
    not_donating: tuple[str, ...] = ()  # contenders that donation would only cost a copy
    rivals: Mapping[str, Program] = field(default_factory=dict)  # forward programs with inputs of their own

    def programs(self) -> dict[tuple[str, str], Program]:
        """By phase and contender."""
        inputs = tuple(self.inputs.items())
        cotangents = self._cotangents() if self.differentiated else {}
        programs = {(FORWARD, name): program for name, program in self.rivals.items()}
        for name, function in self.contenders.items():
            donated = () if name in self.not_donating else self.donated
            programs[FORWARD, name] = Program(function, inputs, donated)
            if self.differentiated:
                backward = functools.partial(_pullback, function, self.differentiated, tuple(cotangents))
                donated = tuple(cotangents) if donated else ()
                programs[BACKWARD, name] = Program(backward, (*inputs, *cotangents.items()), donated)
        for phase, moved in self.moved_bytes.items():
            if phase == FORWARD or self.differentiated:
                programs |= {(phase, name): program for name, program in _copies(moved).items()}
        return programs

    def _cotangents(self) -> dict[str, Input]:
        shapes = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in self.inputs.items()}
        return {
            f"cotangent_{index}": Noise(output.shape, output.dtype.name, _COTANGENT_SEED + index)
            for index, output in enumerate(jax.eval_shape(self.contenders["ours"], shapes))
        }


def _pullback(
    function: Function, differentiated: tuple[str, ...], cotangents: tuple[str, ...], inputs: Arrays
) -> tuple[jax.Array, ...]:
    """Gradients alone. Nothing uses the forward outputs, so the compiler drops the work that made them."""

    def of_differentiated(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return function({**inputs, **dict(zip(differentiated, arrays, strict=True))})

    _, pullback = jax.vjp(of_differentiated, *(inputs[name] for name in differentiated))
    return pullback(tuple(inputs[name] for name in cotangents))


def _negate(inputs: Arrays) -> tuple[jax.Array, ...]:
    return (-inputs["source"],)


def _memcpy(inputs: Arrays) -> tuple[jax.Array, ...]:
    return (jnp.copy(inputs["source"]),)


def _copies(moved_bytes: int) -> dict[str, Program]:
    """Ways to read half of these bytes and write the other half."""
    words, halves = (
        (("source", Noise((moved_bytes // 2 // width,), dtype, 0)),)
        for dtype, width in (("float32", 4), ("bfloat16", 2))
    )
    return {
        "copy/memcpy": Program(_memcpy, words),
        "copy/negate_float32": Program(_negate, words),
        "copy/negate_bfloat16": Program(_negate, halves),
    }


def ours(case: Case, inputs: Arrays) -> tuple[jax.Array, ...]:
    """A case in jax_rope. "native" makes a missing kernel an error, where the default would time XLA."""
    model, positions, rope = case.model, inputs["positions"], rope_of(case.model)
    q_norm, k_norm = (jax_rope.RMSNorm(inputs[f"{x}_weight"]) if case.norm else None for x in "qk")
    if not case.packed:
        return jax_rope.apply_rope(
            (inputs["q"], inputs["k"]),
            positions,
            rope,
            layout=case.layout,
            norm=(q_norm, k_norm) if case.norm else None,
            inplace=case.inplace,
            implementation="native",
        )
    options = {
        "num_heads": model.heads,
        "num_kv_heads": model.kv_heads,
        "q_norm": q_norm,
        "k_norm": k_norm,
        "implementation": "native",
    }
    if not case.cache_rows:
        return jax_rope.apply_rope_qkv(inputs["qkv"], positions, rope, **options)
    caches = inputs["k_cache"], inputs["v_cache"]
    return jax_rope.apply_rope_and_cache(
        inputs["qkv"], *caches, positions, rope, cache_index=inputs["cache_index"], **options
    )


def case_job(
    name: str, about: str, case: Case, *targets: Target, backward: bool = True, few_spellings: bool = False
) -> Job:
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
        arrays["cache_index"] = constant(np.arange(case.batch) * 13 % case.cache_rows, "int32")
    spellings = baselines.spellings(case, few=few_spellings)
    return Job(
        name,
        about,
        arrays | rope_inputs(model, case.token_shape, case.dtype),
        {"ours": functools.partial(ours, case), **spellings},
        differentiated,
        donated,
        {FORWARD: moved, BACKWARD: moved + read_again},
        targets,
        case=case,
        not_donating=tuple(key for key in spellings if case.inplace and not key.endswith("+set")),
    )
