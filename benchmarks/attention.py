"""An attention layer from its hidden state on, matmuls included, and a stack of them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

import jax_rope

from . import baselines
from .inputs import Input, Noise, rope_inputs, rope_of
from .jobs import Job, ours
from .results import INFERENCE, TRAINING
from .shapes import BY_HIDDEN, Case, Size
from .timing import Arrays, Function, current_device

LAYERS = 4
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def causal(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    has_cudnn = current_device().platform != "cpu" and q.dtype.itemsize == 2  # It takes no float32.
    implementation = "cudnn" if has_cudnn else "xla"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)


def of_layer(number: int, inputs: Arrays) -> dict[str, jax.Array]:
    """The inputs named like `3/q`, without their number."""
    return {key.partition("/")[2]: array for key, array in inputs.items() if key.startswith(f"{number}/")}


def stacked(arrays: Mapping[str, Input], layers: int) -> dict[str, Input]:
    return {name: replace(array, shape=(layers, *array.shape)) for name, array in arrays.items()}


def back_to_back(job: Job, calls: int) -> Job:
    """Each contender runs `calls` times in a loop, by the wall clock."""

    def repeated(step: Function, inputs: Arrays) -> tuple[jax.Array, ...]:
        def again(_: jax.Array, outputs: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            x, _ = jax.lax.optimization_barrier((inputs["x"], outputs))  # or the call would be hoisted out of the loop
            return step({**inputs, "x": x})

        return jax.lax.fori_loop(1, calls, again, step(inputs))

    steps = {name: functools.partial(repeated, step) for name, step in job.contenders.items()}
    return replace(job, contenders=steps, by_wall=True, repeats=calls)


@dataclass(frozen=True)
class Layer:
    """A step is a `Function` from `x`, the weights and the angles to q, k and v."""

    case: Case
    hidden: int

    @classmethod
    def with_qk_norm(cls, hidden: int, size: Size) -> "Layer":
        return cls(Case(BY_HIDDEN[hidden], size.batch, size.seq, size.dtype, norm=True), hidden)

    @property
    def title(self) -> str:
        model = self.case.model
        return f"hidden {self.hidden}, {model.heads} + {model.kv_heads} + {model.kv_heads} heads"

    @property
    def widths(self) -> dict[str, int]:
        model = self.case.model
        q, kv = model.heads * model.head_dim, model.kv_heads * model.head_dim
        return {"qkv": q + 2 * kv} if self.case.packed else {"q": q, "k": kv, "v": kv}

    def matrix(self, seed: int, rows: int, columns: int) -> Noise:
        return Noise((rows, columns), self.case.dtype, seed, rows**-0.5)

    def weights(self, seed: int = 1) -> dict[str, Input]:
        arrays = {x: self.matrix(seed + i, self.hidden, width) for i, (x, width) in enumerate(self.widths.items())}
        norm = Noise((self.case.model.head_dim,), "float32", seed)
        return arrays | ({"q_weight": norm, "k_weight": norm} if self.case.norm else {})

    def options(self, inputs: Arrays) -> dict[str, Any]:
        """The arguments that every function of jax_rope takes for this layer."""
        model = self.case.model
        options = {"positions": inputs["positions"], "rope": rope_of(model), "head_dim": model.head_dim}
        options |= {f"{x}_norm": jax_rope.RMSNorm(inputs[f"{x}_weight"]) for x in "qk" if self.case.norm}
        return options | {"implementation": "native"}

    def project(self, fuse_matmul: bool | None, inputs: Arrays, **changes: Any) -> tuple[jax.Array, ...]:
        weights = [inputs[name] for name in self.widths]
        return jax_rope.project_qkv(inputs["x"], weights, fuse_matmul=fuse_matmul, **self.options(inputs) | changes)

    def default_and_unfused(self) -> dict[str, Function]:
        return {"ours": functools.partial(self.project, None), "unfused": functools.partial(self.project, False)}

    def multiply(self, rotate: Function | None, inputs: Arrays, *, apart: bool = False) -> tuple[jax.Array, ...]:
        """XLA's matmuls, and then `rotate`. XLA merges three matmuls into one unless a barrier keeps them `apart`."""
        model, xs = self.case.model, [inputs["x"]] * len(self.widths)
        xs = jax.lax.optimization_barrier(xs) if apart else xs
        products = [x @ inputs[name] for x, name in zip(xs, self.widths, strict=True)]
        if self.case.packed:
            return rotate({**inputs, "qkv": products[0]}) if rotate else tuple(baselines.split_qkv(model, *products))
        q, k, v = (y.reshape(*y.shape[:2], -1, model.head_dim) for y in products)
        return (*rotate({**inputs, "q": q, "k": k}), v) if rotate else (q, k, v)

    def by_hand(self, *, apart: bool = False) -> dict[str, Function]:
        spellings = baselines.spellings(self.case)
        return {
            name + "+apart" * apart: functools.partial(self.multiply, spellings[name], apart=apart)
            for name in ("jnp/split", "jnp/rotate_half")
        }

    def after_matmuls(self) -> dict[str, Function]:
        """`apply_rope_qkv` for a packed weight and `apply_rope` for three, beside jax.numpy."""
        return {"ours": functools.partial(self.multiply, functools.partial(ours, self.case)), **self.by_hand()}

    def job(self, name: str, about: str, steps: Mapping[str, Function], weights: Mapping[str, Input]) -> Job:
        """To infer, with XLA's default flags."""
        case = self.case
        inputs = {"x": Noise((case.batch, case.seq, self.hidden), case.dtype, 0), **weights}
        inputs |= rope_inputs(case.model, case.token_shape, case.dtype)
        return Job(name, about, inputs, steps, rounds=3, phases=(INFERENCE,))

    def stack(
        self, name: str, about: str, steps: Mapping[str, Function], layers: int = LAYERS, attend: Attend = causal
    ) -> Job:
        def run(step: Function, inputs: Arrays) -> tuple[jax.Array, ...]:
            x = inputs["x"]
            for number in range(layers):
                own = of_layer(number, inputs)
                x = attend(*step({**inputs, **own, "x": x})).reshape(*x.shape[:2], -1) @ own["out"]
            return (x,)

        model, weights = self.case.model, {}
        for number in range(layers):
            out = self.matrix(4 * number + 4, model.heads * model.head_dim, self.hidden)
            weights |= {f"{number}/{x}": array for x, array in (self.weights(4 * number + 1) | {"out": out}).items()}
        job = self.job(name, about, {key: functools.partial(run, step) for key, step in steps.items()}, weights)
        return replace(job, differentiated=("x", *weights), phases=(INFERENCE, TRAINING), cublas_matmuls=True)

    def plain_stack(self) -> Job:
        """The yardstick of a stack: neither a norm nor RoPE."""
        plain = Layer(replace(self.case, norm=False), self.hidden)
        return plain.stack("", "", {"ours": functools.partial(plain.multiply, None)})
