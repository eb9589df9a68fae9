"""Builds one layer's `Rope`. `overrides` are the fields of `Rope` that the caller has stated."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_rope._base import limits
from jax_rope._base.checks import static_bit, static_integer, static_positive
from jax_rope._base.pairs import DEFAULT_THETA
from jax_rope._config import schedules
from jax_rope._config.families.axes import read_sections
from jax_rope._config.family import LayerConfig
from jax_rope._config.keys import Json, hashable
from jax_rope._specs.rope import Rope


def build_rope(layer: LayerConfig, overrides: Mapping[str, Any]) -> Rope:
    family = layer.family
    if "theta" in overrides:
        theta = static_positive(overrides["theta"], "theta")
    else:
        stated = layer.read("rope_theta", static_positive, None)
        theta = stated or (family.theta(layer.config) if callable(family.theta) else family.theta)
    schedule = None if "scaling" in overrides else schedules.read_schedule(layer)

    if "dim" in overrides:
        head_dim, dim = None, static_integer(overrides["dim"], "dim", minimum=2, maximum=limits.MAX_WIDTH)
    else:
        head_dim, width = layer.head_dim(), _rotary_width(layer)
        dim = width + width % 2
        if not 0 < dim <= head_dim:
            raise ValueError(
                f"the config rotates {width:.6g} channels of a head of {head_dim}, which cannot be paired; check "
                "head_dim, hidden_size, num_attention_heads and partial_rotary_factor, or pass dim="
            )
        if dim != width:  # transformers turns one more channel, and keeps the odd width in the exponent.
            if schedule and schedule._needs_theta:
                raise ValueError(f"the config's rope_type needs an even rotary width, got {width}; pass dim=")
            theta **= dim / width

    rope = _arranged(layer, overrides, dim, theta)
    fields: dict[str, Any] = {
        "theta": DEFAULT_THETA if "frequencies" in overrides else rope.theta,
        "pairing": _pairing(layer, overrides),
        "span": None if rope.dim == head_dim and not family.latent else family.span,
        "scaling": schedule,
    }
    return dataclasses.replace(rope, **fields | {name: value for name, value in overrides.items() if name != "theta"})


def _pairing(layer: LayerConfig, overrides: Json) -> str:
    config, family = layer.config, layer.family
    # MLX's key. It cannot ask for half pairing, since MLX does not read it in most interleaved families.
    if hashable(config.peek("rope_traditional")) == 1 and config.require("rope_traditional", static_bit):
        return "interleaved"
    key, default = family.interleave_key, family.pairing == "interleaved"
    if key and default and config.is_null(key) and "pairing" not in overrides:
        raise ValueError(f"the config's {key} is null, which transformers takes for false; write true or false")
    return "interleaved" if config.read(key or (), static_bit, default) else "half"


def _rotary_width(layer: LayerConfig) -> int:
    family, reader = layer.family, schedules.reader_of(layer, layer.rope_type())
    if family.latent or reader is schedules.proportional:
        return layer.head_dim()
    fraction = layer.read("rotary_fraction", static_positive, None)
    if fraction is None and (family.partial or family.rotary_dim or reader is not schedules.unscaled):
        fraction = layer.read("partial_rotary_factor", static_positive, None)
    if fraction is None and "rotary_dim" in family.keys:
        width = layer.config.read(family.keys["rotary_dim"], static_integer, family.rotary_dim)
        if width is not None:
            return width
    return int(layer.head_dim() * (fraction or family.partial or 1))


def _arranged(layer: LayerConfig, overrides: Json, dim: int, theta: float) -> Rope:
    family, parameters = layer.family, layer.parameters
    if family.arrange and not (family.sections and "axes" in overrides):
        return family.arrange(layer, dim, theta)
    if "axes" in overrides or not ("mrope_section" in parameters or layer.rope_type() == "mrope"):
        return Rope(dim, theta)
    # M-RoPE in a family that has none, as in a Llama that drafts tokens for a Qwen3-VL.
    if "mrope_interleaved" not in parameters:
        raise ValueError(
            "the config has M-RoPE, but this model_type is not known to, and the order of the axes cannot be guessed. "
            'Beside its mrope_section add "mrope_interleaved": false for the order of Qwen2-VL, or true for that of '
            "Qwen3-VL. For any other, as in Ernie-VL, pass axes=, the position axis of each pair"
        )
    interleaved = parameters.require("mrope_interleaved", static_bit)
    return Rope.multimodal(
        dim, read_sections(layer, dim), order="interleaved" if interleaved else "chunked", theta=theta
    )
