"""Reading a `Rope` from a Hugging Face config.

`_source` loads the file, `_model` finds the family in `_families` or through `_parents`, `_layers` picks
the layers, and `_build` and `_schedules` turn one layer's settings into a `Rope`.
"""

from jax_rope._config._layers import Stack
from jax_rope._config._source import ConfigSource

__all__ = ["ConfigSource", "Stack"]
