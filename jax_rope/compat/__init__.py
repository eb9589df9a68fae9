"""Four libraries' RoPE kernels under their own names, so that code ports by changing an import.

Each function is a thin wrapper: it may prepare a small table in `jax.numpy`, and every pass over q or k is
one call of `jax_rope.apply_rope_tables`.
"""

from jax_rope.compat import apex, boostr, llmc, wall_x

__all__ = ["apex", "boostr", "llmc", "wall_x"]
