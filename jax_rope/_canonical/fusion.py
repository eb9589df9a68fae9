"""Whether the kernel that also multiplies can take a call of `project_qkv`, and that call in the kernel's terms."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_rope._canonical.angles import plan_rotation
from jax_rope._canonical.layout import Heads, Layout
from jax_rope._canonical.norms import plan_norm
from jax_rope._canonical.packing import HeadOptions, Packing
from jax_rope._canonical.projection import QKV
from jax_rope._canonical.qkv import QkvArguments
from jax_rope._canonical.weights import read_heads
from jax_rope._jax import mesh
from jax_rope._ops.fused_projection import Angles, Layer, Output, PerToken, project
from jax_rope._ops.plan import Norm
from jax_rope._ops.products import Linear, shards
from jax_rope._specs.norms import LayerNorm
from jax_rope._specs.tables import Tables

_HEAD_DIMS = (64, 128, 256)
_MAX_AXES = 4


@dataclasses.dataclass(frozen=True)
class Fusion:
    linear: Linear
    arguments: QkvArguments
    options: HeadOptions
    layout: Layout

    def obstacle(self) -> str | None:
        """Return the first reason that the kernel cannot take this call."""
        return next(itertools.chain(self._shape_obstacles(), self._option_obstacles(), self._mesh_obstacles()), None)

    def _shape_obstacles(self) -> Iterator[str]:
        x, widths = self.linear.x, read_heads(self.linear, self.options, self.layout).widths
        if x.dtype not in (jnp.bfloat16, jnp.float16):
            yield f"it takes bfloat16 and float16, and x is {x.dtype}"
        if any(jax.export.is_symbolic_dim(size) for weight in self.linear.weights for size in weight.shape):
            yield "the weights have symbolic shapes"
        if len(set(widths)) > 1 or widths[0] not in _HEAD_DIMS:
            yield f"it takes heads of one width, 64, 128 or 256, and those of q, k and v are {list(widths)}"
        if x.shape[-1] % 8 or 0 in (size for weight in self.linear.weights for size in weight.shape):
            yield f"it takes hidden widths that are multiples of 8, and weights that are not empty; x is {x.shape}"
        if not self.layout.letters.endswith("hd"):
            yield f"it writes layouts that end in 'hd', not {self.layout.letters!r}"
        if self.options.gate and self.options.grouped:
            yield "it takes no gate with packing='grouped'"

    def _option_obstacles(self) -> Iterator[str]:
        angles = self.arguments.angles
        for letter, (norm,) in self.arguments.norms.items():
            if norm and (isinstance(norm, LayerNorm) or norm.over != "head" or (norm.after_rope and letter != "v")):
                yield f"it takes an RMSNorm over each head, before the rotation, and {letter}_norm is another kind"
        if self.arguments.multiplier.array is not None:
            yield "it takes a q_multiplier only as a Python float"
        if isinstance(angles.rope, Tables):
            yield "it takes a Rope, not Tables"
        elif angles.rope is None or angles.rope.dim:
            for name, array in (("positions", angles.positions), ("offset", angles.offset)):
                if array is not None and array.dtype != np.int32:
                    yield f"it takes {name} as int32, not {array.dtype}"
            if angles.inv_freq is not None and (angles.inv_freq.ndim > 1 or angles.inv_freq.dtype != np.float32):
                yield "it takes an inv_freq only in float32, and shared by the heads"
            if angles.rope and max(angles.rope.axes or [0]) >= _MAX_AXES:
                yield f"it takes at most {_MAX_AXES} position axes"
            if angles.rope and angles.rope.pairing == "half" and angles.rope.dim % (4 * angles.rope.blocks):
                yield "with half pairing it takes spans, or blocks of them, whose width is a multiple of 4"

    def _mesh_obstacles(self) -> Iterator[str]:
        weights, counts = self.linear.weights, read_heads(self.linear, self.options, self.layout).counts
        if mesh.spec_of(self.linear.x)[-1]:
            yield "the hidden width of x is sharded, so no device has the whole sums"
        pieces = counts if len(weights) > 1 else [Packing.of(self.options).groups]
        if any(count % shards(weight, mesh.spec_of(weight)[1:]) for count, weight in zip(pieces, weights, strict=True)):
            yield "the mesh cuts the weights inside a head or, if they are packed, inside a group of q, k and v"

    def run(self, saved: tuple[tuple[int, ...], ...]) -> tuple[tuple[Array, ...], list[Array]]:
        """Return the results of `project_qkv`, and the products of each group of weights in `saved`."""
        x, projection = self.linear.x, read_heads(self.linear, self.options, self.layout)
        heads = list(map(Heads.apart, projection.counts, projection.widths))
        width = heads[0].width
        rotation = plan_rotation(self.arguments.angles, projection.tokens, heads[:2])
        positions, offset = jax.tree.map(_per_token, (rotation.positions, rotation.offset))
        if rotation.counts_tokens and self.layout.letters == "sbhd":
            positions = jnp.arange(x.shape[0], dtype=np.int32)[:, None, None]
        angles = None
        if rotation.frequencies is not None:
            angles = Angles(
                frequencies=rotation.frequencies.reshape(-1),
                start=width - rotation.dim if self.arguments.angles.span == "back" else 0,
                pair_distance=rotation.pair_distance,
                axes=rotation.axes,
                scale=rotation.scale,
            )
        outputs = self._outputs(heads, rotates=angles is not None)
        results, products = project(
            PerToken(x=x if projection.tokens.batched else x[None], positions=positions, offset=offset),
            Layer(
                weights=self.linear.weights,
                biases=self.linear.biases,
                angles=angles,
                outputs=outputs,
                head_dim=width,
                saved=saved,
            ),
        )

        def shaped(array: Array, *last: int) -> Array:
            spec = (*mesh.spec_of(x)[:-1], mesh.spec_of(array)[-1], None)
            return mesh.reshape(array, (*x.shape[:-1], *last), spec[: x.ndim - 1 + len(last)])

        return (
            tuple(shaped(results[name], results[name].shape[-1] // width, width) for name in outputs),
            [shaped(product, product.shape[-1]) for product in products],
        )

    def _outputs(self, heads: list[Heads], *, rotates: bool) -> dict[str, Output]:
        outputs, step = {}, self.options.q_step
        for number, (letter, place) in enumerate(zip(QKV, self._places(), strict=True)):
            outputs[letter] = dataclasses.replace(
                place,
                norm=self._norm(letter, heads[number]),
                rotates=rotates and letter != "v",
                multiplier=self.arguments.multiplier.constant if letter == "q" else 1.0,
            )
        if self.options.gate:
            outputs["gate"] = Output(weight=0, first=1, stride=step, end=outputs["q"].end)
        return outputs

    def _places(self) -> list[Output]:
        step = self.options.q_step
        if len(self.linear.weights) > 1:
            return [Output(weight=0, stride=step), Output(weight=1), Output(weight=2)]
        packing = Packing.of(self.options)
        counts = [count // packing.groups for count in packing.counts]
        firsts = itertools.accumulate(counts, initial=0)
        places = [Output(first=first, run=run, stride=sum(counts)) for first, run in zip(firsts, counts, strict=False)]
        return [Output(stride=step, end=counts[0]), *places[1:]] if self.options.gate else places

    def _norm(self, letter: str, heads: Heads) -> Norm | None:
        (given,) = self.arguments.norms[letter]
        if given is None:
            return None
        norm = plan_norm(given, heads, self.layout, f"{letter}_norm", self.linear.weights)
        return jax.tree.map(lambda weight: weight[0, 0, 0, :, 0], norm)


def _per_token(array: Array) -> Array:
    """From the canonical `[A, outer, inner, 1, 1, 1]`."""
    return jnp.moveaxis(array.squeeze((-3, -2, -1)), 0, -1)
