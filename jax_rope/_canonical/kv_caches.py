"""`KvCaches`: a call's caches for k and v, and the step that writes them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
from jax import Array

from jax_rope._canonical import caches
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.cache_address import Address
from jax_rope._canonical.caches import Cache, Destination
from jax_rope._canonical.layout import Heads
from jax_rope._canonical.qkv_input import QkvArrays, QkvInput
from jax_rope._canonical.qkv_planner import QkvPlanner
from jax_rope._jax.operands import Operands, flatten
from jax_rope._jax.primitive import bind
from jax_rope._ops.cache.write import RotateAndCache
from jax_rope._ops.plan import RotatePart, pytree
from jax_rope._specs import Quantized


class Written(NamedTuple):
    results: tuple[Array, ...]
    """q and perhaps the gate."""
    caches: list[Array | Quantized]

    def in_public_order(self) -> tuple[Array | Quantized | None, ...]:
        k_cache, v_cache, *_ = *self.caches, None
        return self.results[0], k_cache, v_cache, *self.results[1:]


@pytree
class KvCaches:
    given: list[Cache]
    """k's and v's, or one that holds both."""
    fixed_scales: tuple[Array | None, Array | None]
    address: Address

    @classmethod
    def checked(cls, k_cache: object, v_cache: object, k_scale: object, v_scale: object, address: Address) -> Self:
        if address.holds_both != (v_cache is None):
            raise ValueError(
                f"v_cache must be None exactly when cache_layout has a 2, and k_cache so holds both. Here it is "
                f"{'None' if v_cache is None else 'given'}, beside cache_layout={address.layout_text!r}."
            )
        given = [caches.checked_cache(k_cache, "k_cache")]
        given += [] if address.holds_both else [caches.checked_cache(v_cache, "v_cache")]
        caches.require_layer_inside(address, given[0])
        scales = caches.checked_scale(k_scale, given[0], "k_scale"), caches.checked_scale(v_scale, given[-1], "v_scale")
        return cls(given=given, fixed_scales=scales, address=address)

    def require_fit(self, heads: QkvInput) -> None:
        for cache, width in zip(self.given, heads.widths[1:], strict=False):
            caches.require_fit(cache, self.address, heads.tokens, Heads(heads.counts[1], width))

    def parts(self, planner: QkvPlanner) -> dict[str, RotatePart]:
        """The planner's parts, by their letters, with k and v sent to the caches."""
        destinations = {
            letter: Destination(cache, scale, f"{letter}_scale", planner.heads[letter])
            for letter, cache, scale in zip("kv", (self.given[0], self.given[-1]), self.fixed_scales, strict=True)
        }
        parts = {}
        for letters in ["q", "kv"] if planner.separate and self.address.holds_both else planner.part_letters:
            by_output = {i: destinations[letter] for i, letter in enumerate(letters) if letter in destinations}
            parts[letters] = caches.write_into(planner.part(letters), by_output, self.address, planner.tokens)
        caches.require_same_rows(self.address, self.given)
        return parts

    def updated(self, buffers: Sequence[Array]) -> list[Array | Quantized]:
        return caches.from_buffers(self.given, buffers)


@jax.jit
def rotate_and_cache(arrays: QkvArrays, arguments: Arguments, kv_caches: KvCaches) -> Written:
    """The traced part of `apply_rope_and_cache`."""
    planner = QkvPlanner(arrays.read(), arguments, arrays.options)
    operands = Operands(planner.rotation, tuple(kv_caches.parts(planner).values()))
    results, uncached = flatten(bind(RotateAndCache(arguments.implementation), operands)), len(planner.outputs("q"))
    return Written(tuple(map(planner.from_canonical, results[:uncached])), kv_caches.updated(results[uncached:]))
