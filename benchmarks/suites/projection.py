"""`project_qkv` with three weights, matmuls included: against the bare matmul, in a stack of layers, and at each size.

Every matmul is cuBLAS's.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax

import jax_rope

from .. import baselines
from ..clocks import Sample, summarise
from ..inputs import Input, Noise, rope_inputs, rope_of
from ..results import Row
from ..runner import Options, tabulate
from ..shapes import Model
from ..targets import Cost
from ..timing import Arrays, Contest, Function, Program, compile_all, current_device, time_all
from . import layers
from .layers import INFERENCE, LAYERS, TRAINING

Array = jax.Array
ALONE, BACK_TO_BACK = "alone", "back to back"
# Long enough for the power limit to set the clock, at about a millisecond a call for the largest.
_FLOPS_BACK_TO_BACK = 5e13


@dataclass(frozen=True)
class Layer:
    model: Model
    hidden: int
    batch: int = 4
    length: int = 4096
    norm: bool = True

    @property
    def widths(self) -> dict[str, int]:
        heads = {"q": self.model.heads, "k": self.model.kv_heads, "v": self.model.kv_heads}
        return {name: count * self.model.head_dim for name, count in heads.items()}

    def noise(self, seed: int, *shape: int) -> Noise:
        return Noise((self.batch, self.length, *shape), "bfloat16", seed)

    def matrix(self, seed: int, rows: int, columns: int) -> Noise:
        return Noise((rows, columns), "bfloat16", seed, rows**-0.5)

    def parameters(self, seed: int = 1) -> dict[str, Input]:
        arrays: dict[str, Input] = {
            name: self.matrix(seed + i, self.hidden, width) for i, (name, width) in enumerate(self.widths.items())
        }
        return arrays | {f"{name}_norm": Noise((self.model.head_dim,), "float32", seed) for name in "qk" * self.norm}

    def angles(self) -> dict[str, Input]:
        arrays = rope_inputs(self.model, (self.batch, self.length), "bfloat16")
        return {name: arrays[name] for name in ("positions", "inv_freq")}

    def __str__(self) -> str:
        return f"hidden {self.hidden}, {self.model.heads} + {self.model.kv_heads} + {self.model.kv_heads} heads"


Step = Callable[[Layer, Arrays], tuple[Array, ...]]


def _ours(fuse_matmul: bool | None, layer: Layer, inputs: Arrays) -> tuple[Array, ...]:
    norms = {name: jax_rope.RMSNorm(inputs[name]) for name in ("q_norm", "k_norm") if layer.norm}
    options: dict[str, Any] = {"head_dim": layer.model.head_dim, "fuse_matmul": fuse_matmul, **norms}
    weights = [inputs[name] for name in layer.widths]
    return jax_rope.project_qkv(inputs["x"], weights, inputs["positions"], rope_of(layer.model), **options)


def _neither(apart: bool, layer: Layer, inputs: Arrays) -> tuple[Array, ...]:
    xs = jax.lax.optimization_barrier([inputs["x"]] * 3) if apart else [inputs["x"]] * 3
    products = (x @ inputs[name] for x, name in zip(xs, layer.widths, strict=True))
    return tuple(y.reshape(*y.shape[:2], -1, layer.model.head_dim) for y in products)


def _jnp(apart: bool, layer: Layer, inputs: Arrays) -> tuple[Array, ...]:
    q, k, v = _neither(apart, layer, inputs)
    if layer.norm:
        q, k = baselines.rms_norm(q, inputs["q_norm"]), baselines.rms_norm(k, inputs["k_norm"])
    cos, sin = (table[:, :, None] for table in baselines.cos_sin(layer.model, inputs["positions"], inputs["inv_freq"]))
    return baselines.split(q, cos, sin), baselines.split(k, cos, sin), v


def _matmul(_: Layer, inputs: Arrays) -> tuple[Array, ...]:
    return (inputs["x"] @ inputs["packed"],)


def _rivals() -> dict[str, Step]:
    on_hopper = getattr(current_device(), "compute_capability", None) == "9.0"
    steps: dict[str, Step] = {"fused": functools.partial(_ours, True)} if on_hopper else {}
    steps["unfused"] = functools.partial(_ours, False)
    return steps | {"jnp/merged": functools.partial(_jnp, False), "jnp/apart": functools.partial(_jnp, True)}


_OURS = functools.partial(_ours, None)


@dataclass(frozen=True)
class Trial:
    name: str
    about: str
    programs: dict[tuple[str, str], Program]
    targets: list[Cost]
    calls: int = 1  # in each program, and so what its time is divided by
    by_wall: bool = False

    def per_call(self, samples: list[Sample]) -> dict[str, Any]:
        timing = summarise(samples)
        return timing | {"us": round(timing["us"] / self.calls, 2)}


def _repeated(function: Function, count: int, inputs: Arrays) -> tuple[Array, ...]:
    def again(_: Array, outputs: tuple[Array, ...]) -> tuple[Array, ...]:
        x, _ = jax.lax.optimization_barrier((inputs["x"], outputs))  # or the call would be hoisted out of the loop
        return function({**inputs, "x": x})

    return jax.lax.fori_loop(1, count, again, function(inputs))


def _against_matmul(layer: Layer, target: float, smoke: bool) -> Iterator[Trial]:
    width = sum(layer.widths.values())
    arrays = {"x": layer.noise(0, layer.hidden), "packed": layer.matrix(9, layer.hidden, width)}
    inputs = tuple((arrays | layer.parameters() | layer.angles()).items())
    steps = {"ours": _OURS, "matmul": _matmul} | {name: step for name, step in _rivals().items() if name != "fused"}
    functions = {name: functools.partial(step, layer) for name, step in steps.items()}
    programs = {(ALONE, name): Program(function, inputs) for name, function in functions.items()}
    yield Trial(f"matmul/{layer.hidden}", str(layer), programs, [Cost("matmul", target, (ALONE,))])
    calls = 2 if smoke else round(_FLOPS_BACK_TO_BACK / (2 * layer.batch * layer.length * layer.hidden * width))
    programs = {
        (BACK_TO_BACK, name): Program(functools.partial(_repeated, functions[name], calls), inputs)
        for name in ("ours", "matmul")
    }
    targets = [Cost("matmul", target, (BACK_TO_BACK,))]
    yield Trial(f"matmul/{layer.hidden}/repeated", str(layer), programs, targets, calls, by_wall=True)


def _to_train(function: Function, trained: tuple[str, ...], inputs: Arrays) -> tuple[Array, ...]:
    outputs, pullback = jax.vjp(lambda some: function({**inputs, **some}), {name: inputs[name] for name in trained})
    cotangents = tuple(inputs[f"cotangent_{i}"] for i in range(len(outputs)))
    return *outputs, *pullback(cotangents)[0].values()


def _both_phases(
    functions: Mapping[str, Function], layer: Layer, trained: Mapping[str, Input], cotangents: list[Noise]
) -> dict[tuple[str, str], Program]:
    inputs = (*trained.items(), *layer.angles().items())
    to_train = (*inputs, *((f"cotangent_{i}", array) for i, array in enumerate(cotangents)))
    return {(INFERENCE, name): Program(function, inputs) for name, function in functions.items()} | {
        (TRAINING, name): Program(functools.partial(_to_train, function, tuple(trained)), to_train)
        for name, function in functions.items()
    }


def _attend(step: Step, layer: Layer, inputs: Arrays) -> tuple[Array, ...]:
    x = inputs["x"]
    for number in range(LAYERS):
        own = {name.partition("/")[2]: array for name, array in inputs.items() if name.startswith(f"{number}/")}
        x = layers.attention(*step(layer, {**inputs, **own, "x": x})).reshape(*x.shape[:2], -1) @ own["out"]
    return (x,)


def _in_a_stack(layer: Layer, training_target: float) -> Trial:
    trained: dict[str, Input] = {"x": layer.noise(0, layer.hidden)}
    for number in range(LAYERS):
        own = layer.parameters(4 * number + 1) | {"out": layer.matrix(4 * number + 4, layer.widths["q"], layer.hidden)}
        trained |= {f"{number}/{name}": array for name, array in own.items()}
    steps = {"ours": _OURS, "neither": functools.partial(_neither, False)}
    steps["neither kept apart"] = functools.partial(_neither, True)
    functions = {name: functools.partial(_attend, step, layer) for name, step in steps.items()}
    programs = _both_phases(functions, layer, trained, [layer.noise(100, layer.hidden)])
    targets = [Cost("neither", 1.0, (INFERENCE,)), Cost("neither", training_target, (TRAINING,))]
    return Trial(f"stack/{layer.hidden}", f"one of {LAYERS} attention layers, {layer}", programs, targets, LAYERS)


def _at_one_size(layer: Layer) -> Trial:
    steps = {"ours": _OURS} | _rivals()
    functions = {name: functools.partial(step, layer) for name, step in steps.items()}
    head_dim, tokens = layer.model.head_dim, layer.batch * layer.length
    cotangents = [layer.noise(100 + i, width // head_dim, head_dim) for i, width in enumerate(layer.widths.values())]
    programs = _both_phases(functions, layer, {"x": layer.noise(0, layer.hidden)} | layer.parameters(), cotangents)
    rivals = dict.fromkeys(name.partition("/")[0] for name in _rivals())
    targets = [Cost(rival, 1.03, (phase,)) for rival in rivals for phase in (INFERENCE, TRAINING)]
    name = f"size/{layer.hidden}/{tokens}" + "/norm" * layer.norm
    return Trial(name, f"hidden {layer.hidden}, {tokens} tokens" + ", QK-norm" * layer.norm, programs, targets)


def _trials(smoke: bool) -> Iterator[Trial]:
    if smoke:
        tiny = Layer(Model(2, 1, 64), 64, 1, 8)
        yield from (*_against_matmul(tiny, 1.05, smoke), _in_a_stack(tiny, 1.02), _at_one_size(tiny))
        return
    large, medium, small = (Layer(Model(heads, 8, 128, 1e6), e) for heads, e in ((32, 4096), (16, 2048), (16, 1024)))
    for layer, target in ((large, 1.05), (medium, 1.09), (small, 1.14)):
        yield from _against_matmul(layer, target, smoke)
    yield from (_in_a_stack(large, 1.02), _in_a_stack(small, 1.05))
    for (i, layer), (j, tokens) in itertools.product(enumerate((large, small)), enumerate((1, 256, 4096, 65536))):
        yield _at_one_size(replace(layer, batch=1, length=tokens, norm=i % 2 == j % 2))


def run(options: Options) -> Iterator[Row]:
    trials = [trial for trial in _trials(options.smoke) if options.wants(trial.name)]
    executables = compile_all((each for trial in trials for each in trial.programs.values()), layers.LIBRARY_MATMULS)
    for by_wall in (False, True):
        chosen = [trial for trial in trials if trial.by_wall == by_wall]
        contests = [Contest(list(trial.programs.values()), rounds=3) for trial in chosen]
        for trial, outcomes in zip(chosen, time_all(contests, executables, by_wall=by_wall), strict=True):
            times = tabulate(trial.programs, outcomes, executables, trial.per_call)
            checks = [target.check(times) for target in trial.targets]
            yield {"job": trial.name, "about": trial.about, "times": times, "checks": checks}
