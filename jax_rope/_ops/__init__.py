"""The operations on canonical arrays: their result types, `jax.numpy` forms, kernel calls and derivatives."""

from jax_rope._ops.rotation import derivatives  # noqa: F401  Importing it gives `Rotate` its rules.
