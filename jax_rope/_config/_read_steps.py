"""From the layers that were asked for to the rope and the step of each."""

import re
import warnings

from jax_rope._base.checks import shown, static_number
from jax_rope._config._family import Layer
from jax_rope._config._keys import count
from jax_rope._config._layers import TYPES_WITHOUT_ATTENTION, Rope, Stack
from jax_rope._config._model import Model
from jax_rope._config._settings import Settings
from jax_rope._config._step import Norm, Step, unstated
from jax_rope._config._steps import DEFAULT_KV_HEADS, STEPS, UNSTATED


def read_steps(stack: Stack[Rope], kind: str | None, number: int | None) -> dict[Layer, tuple[Rope, Step]]:
    """Layers without attention are left out, and at least one must remain."""
    row, layers = _row(stack.model), stack.layers(kind, number)
    attending = [stack.settings(layer) for layer in layers if layer.type not in TYPES_WITHOUT_ATTENTION]
    if not attending:
        raise ValueError(f"a {layers[0].type} layer has no attention step; pass the layer= of one that has attention")
    return {each.layer: (stack.rope(each), _read_step(stack.model, row, each)) for each in attending}


def warn_of_contradictions(model: Model, step: Step) -> None:
    """Of unread keys that ask for another step than the family's, as those of a model with its own code may."""
    done = {r"(^|_)qk_?(layer_?)?norms?$": step.norm is not None, "^attn_output_gate$": step.gate, "^clip_qkv$": False}
    keys = [
        f"{key[-80:]}={shown(value)}"
        for key, value in model.config.values.items()
        for pattern, expected in done.items()
        if isinstance(value, int | float) and re.search(pattern, str(key)) and bool(value) != expected
        if not model.config.log.has(key, value) and key not in model.family.inert
    ]
    if keys:
        warnings.warn(
            f"{model.name} models ignore {', '.join(keys[:8])}, and so do these options. If this model's own code "
            "reads it, change the options by hand; otherwise remove the key",
            stacklevel=3,
        )


def _row(model: Model) -> Step:
    if model.name in STEPS:
        return STEPS[model.name]
    if model.family.latent:
        raise unstated(
            "this model has latent attention, whose q and k come from low-rank projections",
            "Use apply_rope_and_cache_latent, or project them yourself",
        )
    if model.name in UNSTATED:
        raise unstated(f"{model.name} {UNSTATED[model.name]}, which no option states")
    raise unstated(
        f"the attention step of {shown(model.name)} has not been checked", "Look up its norms in the model's code"
    )


def _read_step(model: Model, row: Step, settings: Settings) -> Step:
    config = settings.config

    def with_eps(norm: Norm | None) -> Norm | None:
        if norm is None or norm.eps_key is None:
            return norm
        return norm.but(eps=config.read(norm.eps_key, static_number, norm.eps, minimum=0))

    heads = settings.num_heads()
    default = heads if config.is_null("num_key_value_heads") else DEFAULT_KV_HEADS.get(model.name or "", heads)
    step = row.but(
        norm=with_eps(row.norm),
        v_norm=with_eps(row.v_norm),
        num_heads=heads,
        num_kv_heads=config.read(settings.family.spellings("num_key_value_heads"), count, default),
        head_dim=settings.head_dim(),
    )
    for rule in row.rules:
        step = rule(settings, step)
    if step.num_heads % step.num_kv_heads:
        raise ValueError(
            f"the config's {step.num_heads} heads do not split into groups for {step.num_kv_heads} key/value heads; "
            "check or add num_key_value_heads"
        )
    return step
