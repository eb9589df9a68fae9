"""From a config to the layout of its model's tokens."""

from jax_rope._base.checks import shown, static_number
from jax_rope._config.families import ALIASES, FAMILIES
from jax_rope._config.families.composite import COMPOSITES
from jax_rope._config.identify import identify
from jax_rope._config.keys import Config, ConfigSource, load, text, width
from jax_rope._config.layouts import GridLayout, PromptLayout


def read_grid_layout(source: ConfigSource) -> tuple[str | None, GridLayout, Config]:
    name, family, _, config, _ = identify(load(source))
    if not isinstance(family.positions, GridLayout):
        raise ValueError(
            f"the positions of {shown(name)} have not been checked. For a diffusion model, transpose its pipeline's "
            "ids to [A, 1, S], or pass its cos and sin as Tables; for a prompt, use mrope_positions"
        )
    if family.switched_off and (why := family.switched_off(config)):
        raise ValueError(f"this {name} model does not use RoPE: {why}")
    return name, family.positions.adapt(config, family.positions), config


def read_prompt_layout(source: ConfigSource) -> tuple[str, PromptLayout]:
    """The whole model decides, since models that share a language model place their images in different ways."""
    config = Config(load(source))
    name = config.read("model_type", text, "")
    if name.endswith("_text"):
        raise ValueError(f"{name!r} is only a language model; pass the whole config, which says how it places images")
    # Qwen3-Omni's talker is known only by its language model.
    row = COMPOSITES.get(ALIASES.get(name, name)) or FAMILIES.get(config.read("text_config.model_type", text, name))
    if row is None or not isinstance(layout := row.positions, PromptLayout):
        raise ValueError(
            f"the positions of {name!r} have not been checked. Leave out config, and if they can state what its "
            "get_rope_index does, pass merge_size, time_steps or split_frames"
        )
    config = config.block("thinker_config") or config
    stated = {field: key for field, key in layout.keys.items() if key in config}
    return name, layout.but(
        **{field: config.require(key, _rate if field == "rate" else width) for field, key in stated.items()}
    )


def _rate(value: object, name: str) -> float:
    return static_number(value, name, minimum=1e-6, maximum=1e6)
