"""The traced part of `project_qkv`: its choice between the fused kernel and XLA's matmuls, and its derivatives."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Self

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding

from jax_rope._base.checks import static_flag
from jax_rope._canonical.arguments import Arguments
from jax_rope._canonical.fused_planner import CONCATENATED, FusedPlanner, Products
from jax_rope._canonical.kv_caches import KvCaches
from jax_rope._canonical.layout import Layout
from jax_rope._canonical.out_sharding import on_each_shard
from jax_rope._canonical.packing import HeadOptions
from jax_rope._canonical.qkv_input import QKV, QkvArrays
from jax_rope._canonical.qkv_planner import rotate_qkv
from jax_rope._canonical.weights import align_shardings, in_layout_order, read_heads
from jax_rope._jax import mesh, remat
from jax_rope._jax.primitive import sparse_jvp
from jax_rope._native import availability
from jax_rope._ops.projection import accepted, costs, xla_matmul
from jax_rope._ops.projection.fused import Project
from jax_rope._ops.projection.xla_matmul import Linear

_Outputs = tuple[tuple[Array, ...], list[Array]]
"""The results, and the products that are saved for the derivatives."""
CHECKPOINT_NAME = "jax_rope_qkv"
"""That of both, for remat policies. With only one of them saved, the kernel would have to multiply again."""


@dataclasses.dataclass(frozen=True)
class Projector:
    """The static settings of a call, and the two ways to run it."""

    options: HeadOptions
    layout: Layout
    fuse: bool | None
    saved: Products = ()
    keeps_weights_apart: bool = False

    @classmethod
    def checked(
        cls, options: HeadOptions, layout: Layout, fuse_matmul: object, arguments: Arguments, *, borrows_kv: bool
    ) -> Self:
        if borrows_kv and (arguments.norms["k_norm"][0] or arguments.norms["v_norm"][0]):
            raise ValueError(
                "weights is (wq, None, None), so there is no k or v to normalise. Leave k_norm and v_norm out."
            )
        fuse = None if fuse_matmul is None else static_flag(fuse_matmul, "fuse_matmul")
        return cls(dataclasses.replace(options, borrows_kv=borrows_kv), layout, fuse)

    def with_heads_of(self, linear: Linear) -> Self:
        """State the head counts, which flat products do not show."""
        counts = read_heads(linear, self.options, self.layout).counts
        return dataclasses.replace(
            self, options=dataclasses.replace(self.options, heads=counts[0], kv_heads=counts[-1])
        )

    def concatenates(self, linear: Linear, *, training: bool) -> bool:
        if self.saved:
            return self.saved == CONCATENATED
        if self.keeps_weights_apart or not xla_matmul.can_concatenate(linear):
            return False
        one_width = len(set(read_heads(linear, self.options, self.layout).widths)) == 1
        return one_width and costs.concatenating_pays(linear, training=training)

    def products(self, linear: Linear) -> list[Array]:
        concatenates = self.concatenates(linear, training=False)
        return (xla_matmul.concatenated_product if concatenates else xla_matmul.separate_products)(linear)

    def as_qkv(self, products: Sequence[Array], linear: Linear) -> QkvArrays:
        """They stay flat, so that no layout needs a transpose. But q and k must show their heads to differ in width."""
        if len(set(read_heads(linear, self.options, self.layout).widths[:2])) > 1:

            def with_heads(product: Array, weight: Array) -> Array:
                rank, columns = product.ndim - 1, linear.of_columns(weight.shape)
                spec = (*mesh.spec_of(product), None)[: rank + len(columns)]
                split = mesh.reshape(product, (*product.shape[:rank], *columns), spec)
                return split.transpose(in_layout_order(self.layout, range(rank), range(rank, split.ndim)))

            products = list(map(with_heads, products, linear.weights))
        return QkvArrays(inputs=[products], names=("x @ weights",), options=self.options, layout=self.layout)

    def unfused(self, linear: Linear, arguments: Arguments) -> _Outputs:
        products = self.products(linear)
        return rotate_qkv(self.as_qkv(products, linear), arguments), [products[first] for first, *_ in self.saved]

    def fused(self, linear: Linear, arguments: Arguments, caches: KvCaches | None = None) -> _Outputs:
        """With caches, their buffers take the place of the saved products, and the results have no k or v."""
        if not self.fuse and not costs.fusing_input_norm_pays(linear):
            linear = xla_matmul.with_norm_applied(linear)
        op = Project(arguments.implementation, required=bool(self.fuse))
        outputs = FusedPlanner(linear, arguments, self.options, self.layout, self.saved, caches).run(op)
        if not (device_mesh := mesh.mesh_of((linear, arguments))).explicit_axes:
            return outputs
        # The results must be sharded as those of `unfused` are, whose tangents they take.
        # `eval_shape` would drop their sharding on a mesh that also has Auto axes.
        types = jax.make_jaxpr(self.unfused)(linear, arguments).out_avals
        types = [types[0], *types[len(QKV) :], *outputs[1]] if caches else types
        specs = jax.tree.unflatten(jax.tree.structure(outputs), map(mesh.spec_of, types))
        return jax.tree.map(partial(mesh.reshard, mesh=device_mesh), outputs, specs)

    def may_fuse(self, linear: Linear, arguments: Arguments) -> bool:
        """As far as tracing can tell. `Project` decides again once the devices are known."""
        if self.fuse is False:
            return False
        if arguments.implementation == "xla":
            accepted.require("implementation='xla' asks for plain jax.numpy" if self.fuse else None)
            return False
        if self.fuse is None:
            devices = mesh.devices_for(mesh.mesh_of(linear), jax.local_devices())
            on_hopper = not availability.why_no_projection(["cuda"], devices)
            if not on_hopper or mesh.has_auto_shards((linear, arguments)) or not costs.fusing_pays(linear):
                return False
        obstacle = next(FusedPlanner(linear, arguments, self.options, self.layout).obstacles(), None)
        accepted.require(obstacle if self.fuse else None)
        return not obstacle and 0 not in linear.x.shape


@partial(jax.jit, static_argnums=(0, 1))
def project(
    projector: Projector, out_sharding: NamedSharding | None, linear: Linear, arguments: Arguments
) -> tuple[Array, ...]:
    if out_sharding is None:
        return _project(projector, linear, arguments)
    heads = read_heads(linear, projector.options, projector.layout)
    # Gathered weights look replicated, but the gradient of their concatenation would be all-reduced, not scattered.
    projector = dataclasses.replace(projector, keeps_weights_apart=not xla_matmul.can_concatenate(linear))
    sharded = partial(on_each_shard, lambda *both: (_project(projector, *both), ()), heads, out_sharding)
    # Without the checkpoint, the backward pass would keep the weights as they were moved: a whole copy, under FSDP.
    policies = jax.checkpoint_policies
    is_plain = arguments.implementation == "xla"
    policy = policies.dots_saveable if is_plain else policies.save_only_these_names(CHECKPOINT_NAME)
    return jax.checkpoint(sharded, prevent_cse=False, policy=policy)(linear, arguments)[0]


def _project(projector: Projector, linear: Linear, arguments: Arguments) -> tuple[Array, ...]:
    projector, linear = projector.with_heads_of(linear), align_shardings(linear)
    if not projector.may_fuse(linear, arguments):
        projector = dataclasses.replace(projector, fuse=False)
    if arguments.implementation == "xla":
        return rotate_qkv(projector.as_qkv(xla_matmul.plain_products(linear), linear), arguments)
    return _run(projector, linear, arguments)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run(projector: Projector, linear: Linear, arguments: Arguments) -> _Outputs:
    return (projector.unfused if projector.fuse is False else projector.fused)(linear, arguments)


def _forward_pass(projector: Projector, linear: Linear, arguments: Arguments) -> _Outputs:
    """XLA's matmuls stay outside `_run`, since a remat policy cannot see into a `custom_jvp`."""
    if projector.fuse:
        return _run(projector, linear, arguments)
    unfused = projector.unfused(linear, arguments)
    if projector.fuse is False:
        return unfused
    return remat.unless_matmuls_are_saved(_run(projector, linear, arguments), unfused)


@partial(_run.defjvp, symbolic_zeros=True)
def _run_jvp(projector: Projector, primals: tuple[Linear, Arguments], tangents: object) -> tuple[_Outputs, _Outputs]:
    """The tangent is that of XLA's matmuls and `apply_rope_qkv`, at the products that the forward pass saves.

    So the transpose is the backward kernel and then XLA's matmuls. The forward work repeated here is dead code.
    """
    linear, arguments = primals
    d_linear, d_arguments = jax.tree.map(lambda leaf: None if isinstance(leaf, SymbolicZero) else leaf, tangents)
    concatenates = projector.concatenates(linear, training=True)
    keys = CONCATENATED if concatenates else tuple((i,) for i in range(len(linear.weights)))
    rotated = "qk" if jax.tree.leaves(d_arguments.angles) else ""  # The angles' gradient needs their inputs too.

    def is_needed(key: tuple[int, ...]) -> bool:
        letters = QKV if len(keys) == 1 else QKV[key[0]]
        return key in projector.saved or any(arguments.norms[f"{each}_norm"][0] or each in rotated for each in letters)

    def prepared(linear: Linear) -> Linear:
        """No norm is left for the kernel. It needs whole weights, and gathers that are alike are done only once."""
        normed = xla_matmul.with_norm_applied(linear)
        return normed if projector.fuse is False else xla_matmul.with_weights_gathered(normed)

    needed = tuple(filter(is_needed, keys))
    outputs = _forward_pass(dataclasses.replace(projector, saved=needed), prepared(linear), arguments)
    results, saved = jax.tree.map(partial(checkpoint_name, name=CHECKPOINT_NAME), outputs)
    # The checkpoint saves x and the weights, in place of the copies of either that the matmuls read.
    multiply = xla_matmul.concatenated_product if concatenates else xla_matmul.separate_products
    checkpointed = jax.checkpoint(lambda linear: multiply(prepared(linear)), prevent_cse=False)
    recomputed, d_products = sparse_jvp(checkpointed, linear, d_linear)
    products = dict(zip(keys, recomputed, strict=True)) | dict(zip(needed, saved, strict=True))
    point = list(products.values()), arguments
    _, d_results = sparse_jvp(
        lambda both: rotate_qkv(projector.as_qkv(both[0], linear), both[1]), point, (d_products, d_arguments)
    )
    d_saved = [d_products[keys.index(key)] for key in projector.saved]
    return (results, [products[key] for key in projector.saved]), (d_results, d_saved)
