"""The public descriptions that operations take: ropes, tables, norms and quantized caches."""

from jax_rope._specs import serialization  # noqa: F401  # It registers the types below with `jax.export`.
from jax_rope._specs.norms import AnyNorm, LayerNorm, RMSNorm
from jax_rope._specs.quantized import Quantized
from jax_rope._specs.query_scale import QueryScale
from jax_rope._specs.rope import Rope
from jax_rope._specs.tables import Tables

__all__ = ["AnyNorm", "LayerNorm", "Quantized", "QueryScale", "RMSNorm", "Rope", "Tables"]
