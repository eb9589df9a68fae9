"""From one layer's settings to the fields of its `Rope`."""

from jax_rope._base import limits
from jax_rope._base.checks import shown, static_bit, static_integer, static_positive, static_tuple
from jax_rope._base.pairs import DEFAULT_THETA
from jax_rope._config._family import Fields
from jax_rope._config._keys import same
from jax_rope._config._schedules import read_schedule, reader_name
from jax_rope._config._settings import Settings
from jax_rope._config._source import Json


def build(settings: Settings, overrides: Json) -> Fields:
    config, family = settings.config, settings.family
    if "theta" in overrides:
        theta = static_positive(overrides["theta"], "theta")
    else:
        stated = settings.read("rope_theta", static_positive, None)
        theta = stated or (family.theta(config) if callable(family.theta) else family.theta)
    schedule = None if "scaling" in overrides else read_schedule(settings)
    fields: Fields = {"theta": theta, "pairing": _pairing(settings), "span": family.span, "scaling": schedule}

    if family.axial:
        fields |= family.axial(config, theta)
    elif "dim" in overrides:
        dim = static_integer(overrides["dim"], "dim", minimum=2, maximum=limits.MAX_WIDTH)
        fields |= {"dim": dim} | _arrangement(settings, overrides, dim, theta)
    else:
        head_dim = settings.head_dim()
        width = _rotary_width(settings, head_dim)
        dim = width + width % 2
        if not 0 < dim <= head_dim:
            raise ValueError(
                f"the config rotates {shown(width)} channels of a head of {head_dim}, which cannot be paired; check "
                "head_dim, hidden_size, num_attention_heads and partial_rotary_factor, or pass dim="
            )
        if dim != width:  # transformers turns one more channel, and keeps the odd width in the exponent.
            if schedule and schedule._needs_theta:
                raise ValueError(f"the config's rope_type needs an even rotary width, got {width}; pass dim=")
            theta **= dim / width
        if dim == head_dim and not family.latent:
            fields["span"] = None
        fields |= {"dim": dim, "theta": theta} | _arrangement(settings, overrides, dim, theta)

    if "frequencies" in overrides:
        fields["theta"] = DEFAULT_THETA
    return fields | {name: value for name, value in overrides.items() if name != "theta"}


def _pairing(settings: Settings) -> str:
    config, family = settings.config, settings.family
    # MLX's key. It cannot ask for half pairing, since MLX does not read it in most interleaved families.
    if same(config.peek("rope_traditional"), True) and config.require("rope_traditional", static_bit):
        return "interleaved"
    if family.interleave_key and family.interleave_key in config:
        return "interleaved" if config.require(family.interleave_key, static_bit) else "half"
    return family.pairing


def _rotary_width(settings: Settings, head_dim: int) -> int:
    family, kind = settings.family, reader_name(settings)
    if family.latent or kind == "proportional":
        return head_dim
    fraction = settings.read("rotary_fraction", static_positive, None)
    if fraction is None and (family.partial or family.rotary_dim or kind != "default"):
        fraction = settings.read("partial_rotary_factor", static_positive, None)
    if fraction is None and "rotary_dim" in family.keys:
        width = settings.config.read(family.keys["rotary_dim"], static_integer, family.rotary_dim)
        if width is not None:
            return width
    return int(head_dim * (fraction or family.partial or 1))


def _arrangement(settings: Settings, overrides: Json, dim: int, theta: float) -> Fields:
    family = settings.family
    if family.sections and family.arrange and "axes" not in overrides:
        sections = settings.read("mrope_section", static_tuple, family.sections, item=static_integer)
        if len(sections) != len(family.sections):
            raise ValueError(
                f"the config's mrope_section must have {len(family.sections)} entries, got {shown(sections)}"
            )
        return family.arrange(dim, theta, sections)
    if family.arrange and not family.sections:
        return family.arrange(dim, theta, ())
    if "axes" not in overrides and (settings.states("mrope_section") or settings.rope_type() == "mrope"):
        raise ValueError(
            "the config has an mrope_section, but this model_type is not known to use one, and the order of "
            "the axes cannot be guessed; pass axes=Rope.multimodal(...).axes"
        )
    return {}
