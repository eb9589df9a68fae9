"""Seven models' steps from projection to attention, beside a copy of the same bytes and jax.numpy."""

import functools
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

import jax_rope

from .. import baselines
from ..inputs import Input, Noise, nbytes, rope_inputs, rope_of
from ..jobs import Job
from ..results import BACKWARD, FORWARD
from ..shapes import LLAMA, LLAMA_INTERLEAVED, MODELS, Model, Size
from ..timing import Arrays


@dataclass(frozen=True)
class Step:
    """What a model does to a packed projection. q and k always have a norm with a weight."""

    about: str
    model: Model
    over: str = "head"
    centered: bool = False  # a LayerNorm with a weight for each head
    after_rope: bool = False
    v_norm: bool = False
    gate: bool = False
    text: bool = False  # a second input, an eighth as long, goes first
    video: bool = False  # the whole batch is one sequence
    tables: bool = False  # float32, with a column for each channel, as diffusers holds them

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("text", "qkv") if self.text else ("qkv",)

    def weight_shape(self, heads: int) -> tuple[int, ...]:
        d = self.model.head_dim
        return (heads * d,) if self.over == "all_heads" else (heads, d) if self.centered else (d,)


_WAN = Model(40, 40, 128, pairing="interleaved", axial=(44, 42, 42))
STEPS = {
    "olmo-2": Step("OLMo-2 32B: norm over all heads", Model(40, 8, 128), over="all_heads"),
    "wan": Step("Wan 14B: norm over all heads, 3 axes", _WAN, over="all_heads", video=True),
    "cohere": Step("Cohere: LayerNorm, weights by head", LLAMA_INTERLEAVED, centered=True),
    "hunyuan": Step("HunYuan: norm after the rotation", LLAMA, after_rope=True),
    "gemma-4": Step("Gemma-4: norm on v too", Model(16, 8, 256), v_norm=True),
    "qwen3.5": Step("Qwen3.5: a gate beside each q head", Model(16, 2, 256, span="front", span_dim=64), gate=True),
    "flux": Step("Flux: text and image joined", MODELS["flux"], text=True),
}
STEPS |= {
    f"{name}-tables": replace(STEPS[name], about=f"{STEPS[name].about}, tables", tables=True)
    for name in ("wan", "flux")
}


def _ours(step: Step, inputs: Arrays) -> tuple[jax.Array, ...]:
    model, kind = step.model, jax_rope.LayerNorm if step.centered else jax_rope.RMSNorm
    norm = functools.partial(kind, eps=1e-6, over=step.over, after_rope=step.after_rope)
    q_norms, k_norms = ([norm(inputs[f"{name}/{x}_weight"]) for name in step.inputs] for x in "qk")
    angles = inputs["positions"], rope_of(model)
    if step.tables:
        angles = None, jax_rope.Tables(inputs["wide_cos"], inputs["wide_sin"], per="channel", pairing=model.pairing)
    options = model.head_counts | {"gate": step.gate, "implementation": "native"}
    if step.text:
        qkvs = [inputs[name] for name in step.inputs]
        return jax_rope.apply_rope_joint(qkvs, *angles, q_norm=q_norms, k_norm=k_norms, **options)
    v_norm = jax_rope.RMSNorm() if step.v_norm else None
    return jax_rope.apply_rope_qkv(
        inputs["qkv"], *angles, q_norm=q_norms[0], k_norm=k_norms[0], v_norm=v_norm, **options
    )


def _norm(step: Step, x: jax.Array, weight: jax.Array) -> jax.Array:
    if step.over == "all_heads":
        return baselines.rms_norm(x.reshape(*x.shape[:2], -1), weight).reshape(x.shape)
    if step.centered:
        wide = x.astype(jnp.float32)
        return baselines.rms_norm(wide - wide.mean(-1, keepdims=True), weight).astype(x.dtype)
    return baselines.rms_norm(x, weight)


def _by_hand(step: Step, spelling: baselines.Spelling, tables: str, inputs: Arrays) -> tuple[jax.Array, ...]:
    model, pieces = step.model, []
    for name in step.inputs:
        q, k, v = baselines.split_qkv(replace(model, heads=model.heads * (1 + step.gate)), inputs[name])
        q, *gate = jnp.split(q.reshape(*q.shape[:2], model.heads, -1), 1 + step.gate, -1)
        if not step.after_rope:
            q, k = _norm(step, q, inputs[f"{name}/q_weight"]), _norm(step, k, inputs[f"{name}/k_weight"])
        pieces.append((q, k, baselines.rms_norm(v, 1.0) if step.v_norm else v, *gate))
    q, k, *rest = (jnp.concatenate(arrays, 1) for arrays in zip(*pieces, strict=True))
    turn = baselines.within(model.turned(model.head_dim), spelling)
    q, k = (turn(x, inputs[f"{tables}cos"][:, :, None], inputs[f"{tables}sin"][:, :, None]) for x in (q, k))
    if step.after_rope:
        q, k = _norm(step, q, inputs["qkv/q_weight"]), _norm(step, k, inputs["qkv/k_weight"])
    return q, k, *rest


def step_job(name: str, step: Step, batch: int, seq: int, dtype: str) -> Job:
    model = step.model
    batch, seq = (1, batch * seq) if step.video else (batch, seq)
    lengths = (seq // 8, seq) if step.text else (seq,)
    heads = model.heads * (1 + step.gate) + 2 * model.kv_heads
    arrays: dict[str, Input] = {}
    for key, length in zip(step.inputs, lengths, strict=True):
        arrays[key] = Noise((batch, length, heads * model.head_dim), dtype, len(arrays))
        for x, count in (("q", model.heads), ("k", model.kv_heads)):
            arrays[f"{key}/{x}_weight"] = Noise(step.weight_shape(count), "float32", len(arrays))
    angles = rope_inputs(model, (1, sum(lengths)), "float32" if step.tables else dtype)
    projections = nbytes(*(arrays[key] for key in step.inputs))
    moved = 2 * projections + (nbytes(angles["wide_cos"], angles["wide_sin"]) if step.tables else 0)
    read_again = projections * (model.heads + model.kv_heads * (1 + step.v_norm)) // heads
    contenders = {"ours": functools.partial(_ours, step)}
    for spelling, tables in baselines.choices(model.pairing, few=True):
        contenders[f"jnp/{spelling.__name__}"] = functools.partial(_by_hand, step, spelling, tables)
    moved_bytes = {FORWARD: moved, BACKWARD: moved + read_again}
    return Job(name, step.about, arrays | angles, contenders, tuple(arrays), moved_bytes=moved_bytes)


def jobs(size: Size) -> list[Job]:
    return [step_job(name, step, size.batch, size.seq, size.dtype) for name, step in STEPS.items()]
