"""The parts of JAX's extension interface that differ between the supported releases."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval

DceRule = Callable[[Sequence[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]


def register_dce_rule(primitive: Primitive, rule: DceRule) -> None:
    def adapted(used_outputs: Sequence[bool], *rest: object) -> tuple[list[bool], JaxprEqn | None]:
        # JAX 0.12 passes one more argument.
        return rule(used_outputs, next(arg for arg in rest if isinstance(arg, JaxprEqn)))

    partial_eval.dce_rules[primitive] = adapted


class MappedAxis(Protocol):
    """What a batching rule is told of its `vmap`. JAX does not export the class."""

    size: int
    explicit_mesh_axis: object


class TreeDef(Protocol):
    """A `PyTreeDef`, whose annotations some releases hide from type checkers."""

    def unflatten(self, leaves: Iterable[object]) -> Any: ...

    def flatten_up_to(self, tree: object) -> list[Any]: ...


def flatten_tree(tree: object) -> tuple[list[Any], TreeDef]:
    return jax.tree.flatten(tree)
