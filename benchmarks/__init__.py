"""Benchmarks for jax_rope: `python -m benchmarks --help`. docs/benchmarks.md explains the method."""
