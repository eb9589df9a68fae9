"""Checks `q_multiplier`, and gives it to q's slice."""

import dataclasses
from typing import NoReturn

import jax
import numpy as np
from jax import Array

from jax_rope._base.checks import as_floats, static_number
from jax_rope._canonical.layout import Tokens
from jax_rope._ops.plan import HeadSlice, pytree, static


@pytree
class Multiplier:
    array: Array | None = None
    constant: float = static(default=1.0)

    def applied_to(self, piece: HeadSlice, tokens: Tokens) -> HeadSlice:
        array = self.array
        if array is not None:
            array = _constant(tokens.per_token(array, "q_multiplier") if array.ndim else tokens.layout.place(array, ""))
        return dataclasses.replace(piece, multiplier=array, constant_multiplier=self.constant)


def checked_multiplier(value: object) -> Multiplier:
    if value is None:
        return Multiplier()
    if isinstance(value, int | float | np.generic):
        return Multiplier(constant=static_number(value, "q_multiplier"))
    return Multiplier(array=as_floats(value, "q_multiplier"))


@jax.custom_jvp
def _constant(array: Array) -> Array:
    return array


@_constant.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError(
        "q_multiplier has no derivative. To hold it constant, wrap it in jax.lax.stop_gradient; to learn it, multiply "
        "q after this call."
    )
