"""The parts of JAX's extension interface that differ between the supported releases."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import partial_eval

DceRule = Callable[[Sequence[bool], JaxprEqn], tuple[list[bool], JaxprEqn | None]]


def register_dce_rule(primitive: Primitive, rule: DceRule) -> None:
    def adapted(used_outputs: Sequence[bool], *rest: Any) -> Any:  # JAX 0.12 passes one more argument.
        return rule(used_outputs, next(arg for arg in rest if isinstance(arg, JaxprEqn)))

    partial_eval.dce_rules[primitive] = adapted


def flatten_tree(tree: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose annotation of the structure some releases hide from type checkers."""
    return jax.tree.flatten(tree)
