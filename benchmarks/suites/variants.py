"""`project_qkv` as other models and codebases call it, over the plain call."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax

import jax_rope

from ..attention import Layer
from ..inputs import Input, Noise, rope_inputs
from ..jobs import Job
from ..shapes import Size
from ..timing import Arrays


@dataclass(frozen=True)
class Variant:
    """What differs from the plain call, which has a `Rope` with half pairing and an `RMSNorm` before it."""

    about: str
    weight_layout: str = "ehd"
    layout: str = "bshd"
    norm: Callable[[jax.Array, jax.Array], object] = lambda weight, _: jax_rope.RMSNorm(weight)  # of weight and bias
    pairing: str = "half"
    tables: str | None = None  # "float32", or "x" for its dtype
    positions: str = "int32"


VARIANTS = {
    "hed": Variant("weights in `hed`", weight_layout="hed"),
    "hde": Variant("weights in `hde`", weight_layout="hde"),
    "flux-tables": Variant("`Tables`: float32, interleaved", pairing="interleaved", tables="float32"),
    "tables": Variant("`Tables`: bfloat16, half pairing", tables="x"),
    "bhsd": Variant("results in `bhsd`", layout="bhsd"),
    "layer-norm": Variant("`LayerNorm` with a bias", norm=lambda weight, bias: jax_rope.LayerNorm(weight, bias=bias)),
    "after-rope": Variant("`after_rope`", norm=lambda weight, _: jax_rope.RMSNorm(weight, after_rope=True)),
    "float-positions": Variant("float positions", positions="float32"),
}


def _project(layer: Layer, variant: Variant, fuse_matmul: bool | None, inputs: Arrays) -> tuple[jax.Array, ...]:
    changes: dict[str, Any] = {"weight_layout": variant.weight_layout, "layout": variant.layout}
    changes |= {f"{x}_norm": variant.norm(inputs[f"{x}_weight"], inputs["bias"]) for x in "qk"}
    if variant.tables:
        tables = jax_rope.Tables(inputs["wide_cos"], inputs["wide_sin"], per="channel", pairing=variant.pairing)
        changes |= {"positions": None, "rope": tables}
    return layer.project(fuse_matmul, inputs, **changes)


def _job(name: str, layer: Layer, variant: Variant) -> Job:
    case, model = layer.case, replace(layer.case.model, pairing=variant.pairing)
    weights: dict[str, Input] = layer.weights() | {"bias": Noise((model.head_dim,), "float32", 9)}
    for x, width in layer.widths.items():
        sizes = {"e": layer.hidden, "h": width // model.head_dim, "d": model.head_dim}
        weights[x] = replace(weights[x], shape=tuple(sizes[letter] for letter in variant.weight_layout))
    steps = {
        key: functools.partial(_project, layer, variant, fuse) for key, fuse in (("ours", None), ("unfused", False))
    }
    job = layer.job(f"{layer.hidden}/{name}", f"hidden {layer.hidden}, {variant.about}", steps, weights)
    angles = rope_inputs(model, case.token_shape, "float32" if variant.tables == "float32" else case.dtype)
    angles["positions"] = replace(angles["positions"], dtype=variant.positions)
    return replace(job, inputs={**job.inputs, **angles}, rounds=8)


def jobs(size: Size) -> Iterator[Job]:
    for hidden in size.hidden_widths(1024, 4096):
        layer = Layer.with_qk_norm(hidden, size)
        layer = Layer(replace(layer.case, batch=1, seq=layer.case.tokens), hidden)  # No two tokens share their angles.
        plain = _job("plain", layer, Variant("the plain call"))
        yield replace(plain, compiled_first=("unfused",))
        yield from (replace(_job(name, layer, each), rivals={"plain": plain}) for name, each in VARIANTS.items())
