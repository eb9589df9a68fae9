"""Reading a model's config: its ropes, and the rest of each layer's step.

- `_source` loads the file, and `_keys` reads it and logs what was read.
- `_model` finds the family in `_families`, `_remote` or `_diffusers`, or through `_parents`.
- `_layers` picks the layers, by `_patterns` where the file does not list them, and `_settings` gives one's view.
- `_build` and `_schedules` turn that into a rope's fields, and `_read_steps` into a row of `_steps` with its sizes.
- `_unread` then looks for keys that none of them read.
"""

from jax_rope._config._family import Layer
from jax_rope._config._layers import Stack
from jax_rope._config._read_steps import read_steps, warn_of_contradictions
from jax_rope._config._source import ConfigSource
from jax_rope._config._step import Norm, QueryScale, Step

__all__ = [
    "ConfigSource",
    "Layer",
    "Norm",
    "QueryScale",
    "Stack",
    "Step",
    "read_steps",
    "warn_of_contradictions",
]
