"""Rotary position embeddings for JAX, as fused CUDA and CPU kernels."""

from jax_rope import scaling
from jax_rope._api.apply import apply_rope, apply_rope_tables
from jax_rope._api.attention import with_rope
from jax_rope._api.cache import apply_rope_and_cache
from jax_rope._api.diffusion import diffusion_positions
from jax_rope._api.latent import apply_rope_and_cache_latent
from jax_rope._api.mrope import mrope_positions
from jax_rope._api.options import qkv_options
from jax_rope._api.packing import pack_qkv, unpack_qkv
from jax_rope._api.positions import grid_positions, packed_positions
from jax_rope._api.project import project_qkv, project_qkv_and_cache
from jax_rope._api.qkv import apply_rope_joint, apply_rope_qkv
from jax_rope._native import export_checks
from jax_rope._specs import LayerNorm, Quantized, QueryScale, RMSNorm, Rope, Tables

from jax_rope import compat  # isort: skip  # It is built on the names above.

__version__ = "0.3.0"

__all__ = [
    "LayerNorm",
    "Quantized",
    "QueryScale",
    "RMSNorm",
    "Rope",
    "Tables",
    "apply_rope",
    "apply_rope_and_cache",
    "apply_rope_and_cache_latent",
    "apply_rope_joint",
    "apply_rope_qkv",
    "apply_rope_tables",
    "compat",
    "diffusion_positions",
    "export_checks",
    "grid_positions",
    "mrope_positions",
    "pack_qkv",
    "packed_positions",
    "project_qkv",
    "project_qkv_and_cache",
    "qkv_options",
    "scaling",
    "unpack_qkv",
    "with_rope",
]
