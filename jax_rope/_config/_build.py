"""From one layer's settings to the fields of its `Rope`."""

from typing import Any

from jax_rope._base import limits
from jax_rope._base.checks import (
    shown,
    static_bit,
    static_integer,
    static_positive,
    static_tuple,
)
from jax_rope._base.pairs import DEFAULT_THETA
from jax_rope._config._family import Family
from jax_rope._config._schedules import read_schedule, rope_type
from jax_rope._config._source import Config, read


def build(config: Config, family: Family, parameters: Config, overrides: Config) -> dict[str, Any]:
    """`parameters` are the layer's rope_parameters, with the top-level keys and defaults merged in."""
    fields: dict[str, Any] = {"pairing": family.pairing, "span": family.span}
    if family.reads_rope_interleave and not read(config, "rope_interleave", static_bit, True):
        fields["pairing"] = "half"
    if "scaling" not in overrides:
        fields["scaling"] = read_schedule(config, family, parameters)
    if "theta" in overrides:
        theta = static_positive(overrides["theta"], "theta")
    else:
        theta = read(parameters, "rope_theta", static_positive, family.theta)

    if "dim" in overrides:
        dim = static_integer(overrides["dim"], "dim", minimum=2, maximum=limits.MAX_WIDTH)
    else:
        head_dim = static_integer(_head_dim(config, family), "the config's head_dim", maximum=limits.MAX_WIDTH)
        width = _rotary_width(config, family, parameters, head_dim)
        dim = width + width % 2
        if not 0 < dim <= head_dim:
            raise ValueError(
                f"the config rotates {shown(width)} channels of a head of {head_dim}, which cannot be paired; check "
                "head_dim, hidden_size, num_attention_heads and partial_rotary_factor, or pass dim="
            )
        if dim != width:  # transformers turns one more channel, and keeps the odd width in the exponent.
            if fields.get("scaling") and fields["scaling"]._needs_theta:
                raise ValueError(f"the config's rope_type needs an even rotary width, got {width}; pass dim=")
            theta **= dim / width
        if dim == head_dim and not family.latent:
            fields["span"] = None

    fields |= {"dim": dim, "theta": theta}
    if family.arrange and not (family.sections and "axes" in overrides):
        fields |= family.arrange(dim, theta, _sections(family, parameters))
    elif "axes" not in overrides and ("mrope_section" in parameters or parameters.get("rope_type") == "mrope"):
        raise ValueError(
            "the config has an mrope_section, but this model_type is not known to use one, and the order of "
            "the axes cannot be guessed; pass axes=Rope.multimodal(...).axes"
        )
    if "frequencies" in overrides:
        fields["theta"] = DEFAULT_THETA
    return fields | {name: value for name, value in overrides.items() if name != "theta"}


def _head_dim(config: Config, family: Family) -> int:
    keys = family.spellings("head_dim")
    stated = read(config, keys, static_integer, None, minimum=1) if keys else None
    default = None if family.null_head_dim_splits and "head_dim" in config else family.head_dim
    if head_dim := stated or (default(config) if callable(default) else default):
        return head_dim
    hidden_size = read(config, family.spellings("hidden_size"), static_integer, minimum=1)
    return hidden_size // read(config, family.spellings("num_attention_heads"), static_integer, minimum=1)


def _rotary_width(config: Config, family: Family, parameters: Config, head_dim: int) -> int:
    kind = rope_type(family, parameters)
    if (
        family.latent
        or kind == "proportional"
        or (family.partial is None and not family.rotary_dim and kind == "default")
    ):
        return head_dim
    fraction = read(parameters, "partial_rotary_factor", static_positive, None)
    if fraction is None and "rotary_dim" in family.keys:
        width = read(config, family.keys["rotary_dim"], static_integer, family.rotary_dim)
        if width is not None:
            return width
    return int(head_dim * (fraction or family.partial or 1))


def _sections(family: Family, parameters: Config) -> tuple[int, ...]:
    if not family.sections:
        return ()
    sections = read(parameters, "mrope_section", static_tuple, family.sections, item=static_integer)
    if len(sections) != len(family.sections):
        raise ValueError(f"the config's mrope_section must have {len(family.sections)} entries, got {shown(sections)}")
    return sections
