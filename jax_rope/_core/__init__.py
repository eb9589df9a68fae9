"""Primitives, their rules and their lowering. Everything here works on validated, canonical arrays."""

from jax_rope._core import derivatives  # noqa: F401  Importing it gives `Rotate` its rules.
