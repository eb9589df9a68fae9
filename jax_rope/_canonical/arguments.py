"""`Arguments`: what the operations on q, k and v all take, checked in one place."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rope._base.checks import as_floats, as_positions, known_implementation, static_number
from jax_rope._canonical.angles import RopeArguments
from jax_rope._canonical.layout import Tokens
from jax_rope._canonical.norms import checked_norm
from jax_rope._jax import mesh
from jax_rope._ops.plan import HeadSlice, pytree, static
from jax_rope._specs import AnyNorm, QueryScale, Rope, Tables


@pytree
class Arguments:
    """What is to be done to the heads, once the checks that need concrete values have run."""

    angles: RopeArguments
    norms: Mapping[str, Sequence[AnyNorm | None]]
    """By the argument's name: one norm for all the inputs, or one for each."""
    multiplier: Array | QueryScale | None
    constant_multiplier: float = static()
    implementation: str | None = static()

    @classmethod
    def checked(
        cls, angles: RopeArguments, q_multiplier: object, implementation: object, inputs: int = 0, **norms: object
    ) -> Self:
        """A joined sequence gives its number of `inputs`, and each norm may then be a list with one for each."""
        constant = 1.0
        if isinstance(q_multiplier, int | float | np.generic):
            q_multiplier, constant = None, static_number(q_multiplier, "q_multiplier")
        elif not isinstance(q_multiplier, QueryScale | None):
            q_multiplier = as_floats(q_multiplier, "q_multiplier")
        return cls(
            angles=angles,
            norms={name: _checked_norms(norm, name, inputs) for name, norm in norms.items()},
            multiplier=q_multiplier,
            constant_multiplier=constant,
            implementation=known_implementation(implementation),
        )

    def doing_nothing(self) -> Self:
        """Those that leave the heads as they are, by the same implementation."""
        angles = RopeArguments(rope=Rope.identity(), positions=None, offset=None, scale=1.0)
        return self.checked(angles, None, self.implementation, 0, **dict.fromkeys(self.norms))

    def uses_default_positions(self, length: int) -> bool:
        scales_by_position = isinstance(self.multiplier, QueryScale) and self.multiplier.positions is None
        return self.angles.uses_default_positions(length) or (scales_by_position and self.angles.positions is None)

    def with_multiplier(self, q_slice: HeadSlice, tokens: Tokens) -> HeadSlice:
        array = self.multiplier
        if isinstance(array, QueryScale):
            array = array.at(_positions(array, tokens, self.angles))
        elif array is not None:
            array = tokens.per_token(array, "q_multiplier") if array.ndim else tokens.layout.to_canonical(array, "")
        array = None if array is None else _without_derivative(array)
        return dataclasses.replace(q_slice, multiplier=array, constant_multiplier=self.constant_multiplier)


def _checked_norms(norm: object, name: str, inputs: int) -> list[AnyNorm | None]:
    if not (inputs and isinstance(norm, tuple | list)):
        return [checked_norm(norm, name)]
    if len(norm) != inputs:
        raise ValueError(f"{name} holds {len(norm)} norms, but qkvs {inputs} inputs. Pass one norm, or one for each.")
    return [checked_norm(each, f"{name}[{i}]") for i, each in enumerate(norm)]


def _positions(scale: QueryScale, tokens: Tokens, angles: RopeArguments) -> Array:
    """The call's own positions plus its offset, or the scale's if the call has neither."""
    positions, offset = angles.positions, angles.offset
    if positions is None and offset is None:
        if scale.positions is not None:
            return tokens.per_token(as_positions(scale.positions, "positions"), "q_multiplier's positions")
        if isinstance(angles.rope, Tables):
            raise ValueError("q_multiplier follows the position, which Tables do not tell. Give it positions=.")
    by_token = tokens.per_token(jnp.arange(tokens.length) if positions is None else positions, "positions")
    if offset is None:
        return by_token
    offsets = tokens.per_sequence(offset, "offset")
    offsets = mesh.reshard(offsets, [None] * offsets.ndim, mesh.mesh_of(offsets))  # Positions may be sharded otherwise.
    return by_token.astype(jnp.float32) + offsets.astype(jnp.float32)


@jax.custom_jvp
def _without_derivative(array: Array) -> Array:
    return array


@_without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise TypeError(
        "q_multiplier has no derivative. To hold it constant, wrap it in jax.lax.stop_gradient; to learn it, multiply "
        "q after this call."
    )
