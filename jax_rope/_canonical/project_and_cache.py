"""The traced part of `project_qkv_and_cache`: one kernel for few tokens, and otherwise a projection and a write."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array
from jax.sharding import NamedSharding

from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.kv_caches import KvCaches, Written, rotate_and_cache
from jax_rope._canonical.layout import Layout
from jax_rope._canonical.out_sharding import cache_specs, on_each_shard
from jax_rope._canonical.packing import HeadOptions
from jax_rope._canonical.project_qkv import Projector, project
from jax_rope._canonical.qkv_input import QkvArrays
from jax_rope._canonical.weights import align_shardings, read_heads
from jax_rope._ops.projection import accepted, costs, xla_matmul
from jax_rope._ops.projection.xla_matmul import Linear


@partial(jax.jit, static_argnums=(0, 1))
def project_and_cache(
    projector: Projector, out_sharding: NamedSharding | None, linear: Linear, arguments: Arguments, caches: KvCaches
) -> Written:
    if out_sharding is None:
        return _project_and_cache(projector, linear, arguments, caches)
    heads = read_heads(linear, projector.options, projector.layout)
    caches.require_fit(heads)
    if cache_specs(caches, heads, out_sharding):
        function = partial(_project_and_cache, projector)
        return Written(*on_each_shard(function, heads, out_sharding, linear, arguments, caches))
    # The caches stay as they are sharded, and XLA's scatter finds each token's shard.
    accepted.require(accepted.SHARED_CACHE if projector.fuse else None)
    products = project(projector, out_sharding, linear, arguments.doing_nothing())
    return _write(products, projector.layout, arguments, caches)


def _project_and_cache(projector: Projector, linear: Linear, arguments: Arguments, caches: KvCaches) -> Written:
    projector, linear = projector.with_heads_of(linear), align_shardings(linear)
    if projector.may_fuse(linear, arguments):
        if projector.fuse or costs.has_few_tokens(linear):
            results, buffers = projector.fused(linear, arguments, caches)
            return Written(results, caches.updated(buffers))
        # The kernel rounds k and v to x's dtype, so a cache of another would hold them rounded twice.
        rounds_once = all(cache.values.dtype == linear.x.dtype for cache in caches.given)
        if rounds_once and costs.fusing_pays(linear, then_writes_cache=True):
            results, _ = projector.fused(linear, arguments)
            (_, *gates), updated = _write(results, projector.layout, arguments.doing_nothing(), caches)
            return Written((results[0], *gates), updated)
    products = (xla_matmul.plain_products if arguments.implementation == "xla" else projector.products)(linear)
    return rotate_and_cache(projector.as_qkv(products, linear), arguments, caches)


def _write(results: Sequence[Array], layout: Layout, arguments: Arguments, caches: KvCaches) -> Written:
    """Go on from the results of `project_qkv`."""
    options = HeadOptions(heads=None, kv_heads=None, head_dim=None, grouped=False, gate=False)
    arrays = QkvArrays(inputs=[results[:3]], names=("x @ weights",), options=options, layout=layout)
    (q,), updated = rotate_and_cache(arrays, arguments, caches)
    return Written((q, *results[3:]), updated)
