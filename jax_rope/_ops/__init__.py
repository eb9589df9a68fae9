"""The operations on canonical arrays: their result types, `jax.numpy` references, kernel calls and derivatives.

Start with `plan.py`, which defines the words used here.
"""

from jax_rope._ops.rotation import derivatives  # noqa: F401  Importing it gives `Rotate` its rules.
