"""Checks `q_multiplier`, and gives it to q's slice."""

import dataclasses
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rope._base.checks import as_floats, as_positions, static_number
from jax_rope._canonical.angles import RopeArguments
from jax_rope._canonical.layout import Tokens
from jax_rope._jax import mesh
from jax_rope._ops.plan import HeadSlice, pytree, static
from jax_rope._specs import QueryScale, Tables


@pytree
class Multiplier:
    array: Array | QueryScale | None = None
    constant: float = static(default=1.0)

    def uses_default_positions(self, angles: RopeArguments) -> bool:
        """Whether it rests on the default positions, 0 to S - 1."""
        return isinstance(self.array, QueryScale) and self.array.positions is None and angles.positions is None

    def applied_to(self, slice_: HeadSlice, tokens: Tokens, angles: RopeArguments) -> HeadSlice:
        array = self.array
        if isinstance(array, QueryScale):
            array = array.at(_positions(array, tokens, angles))
        elif array is not None:
            array = tokens.per_token(array, "q_multiplier") if array.ndim else tokens.layout.place(array, "")
        array = None if array is None else _constant(array)
        return dataclasses.replace(slice_, multiplier=array, constant_multiplier=self.constant)


def _positions(scale: QueryScale, tokens: Tokens, angles: RopeArguments) -> Array:
    """The call's own positions plus its offset, or the scale's if the call has neither."""
    positions, offset = angles.positions, angles.offset
    if positions is None and offset is None:
        if scale.positions is not None:
            return tokens.per_token(as_positions(scale.positions, "positions"), "q_multiplier's positions")
        if isinstance(angles.rope, Tables):
            raise ValueError("q_multiplier follows the position, which Tables do not tell. Give it positions=.")
    placed = tokens.per_token(jnp.arange(tokens.length) if positions is None else positions, "positions")
    if offset is None:
        return placed
    moves = tokens.per_sequence(offset, "offset")
    moves = mesh.reshard(moves, [None] * moves.ndim, mesh.mesh_of(moves))  # It may be split unlike the positions.
    return placed.astype(jnp.float32) + moves.astype(jnp.float32)


def checked_multiplier(value: object) -> Multiplier:
    if value is None:
        return Multiplier()
    if isinstance(value, QueryScale):
        return Multiplier(array=value)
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
