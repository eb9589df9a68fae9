"""Four libraries' RoPE kernels under their own names, so that code ports by changing an import.

Each function is a thin wrapper: it may prepare a small table in `jax.numpy`, and every pass over q or k is
one call of `jax_rope.apply_rope_tables`. Unlike its original, each of them:

- computes in float32 and rounds once, so 16-bit results agree to a tolerance, not bit for bit;
- has derivatives of any order, for its tables too, and works under `jit`, `vmap` and sharding;
- runs on CUDA, on the CPU, and through `jax.numpy` elsewhere;
- takes empty arrays, and arrays of more than 2**31 elements;
- raises `ValueError` for a wrong shape or a short table.
"""

from jax_rope.compat import apex, boostr, llmc, wall_x

__all__ = ["apex", "boostr", "llmc", "wall_x"]
