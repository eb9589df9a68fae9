"""One table of calls covering every op, and the means to shard a call and inspect what it compiles to.

Arrays are described by one letter for each axis, and a plan maps letters to mesh axes.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_all_close, integers, kernel_calls, normal
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_rope import (
    LayerNorm,
    Quantized,
    RMSNorm,
    Rope,
    Tables,
    apply_rope,
    apply_rope_and_cache,
    apply_rope_and_cache_latent,
    apply_rope_joint,
    apply_rope_qkv,
    apply_rope_tables,
    grid_positions,
    packed_positions,
)
from jax_rope.compat import apex, boostr, llmc, wall_x
from jax_rope.scaling import Dynamic

SIZES = {
    "1": 1,
    "2": 2,  # k and v in one cache
    "l": 3,  # layers
    "a": 3,  # position axes
    "b": 8,
    "s": 24,
    "t": 2,  # tokens of a decoding step
    "h": 16,
    "k": 8,
    "d": 12,
    "f": 6,  # pairs
    "r": 40,  # rows of a table or a cache
    "c": 32,  # packed heads in concat order
    "G": 32,  # packed heads in grouped order
    "g": 32 * 12,  # the same, with their channels
    "Q": 48,  # packed heads in grouped order, with gates
    "w": 16 * 12,  # q's heads, with their channels
    "j": 24 + 40,  # s and r joined
    "L": 12 + 6,  # a latent and its rotary part
}
HEADS = dict.fromkeys("hkgGQw", "heads")
TOKENS = {"b": "data", "s": "seq"}
EVERYTHING = TOKENS | HEADS

QUICK = {"xla_backend_optimization_level": 0}  # skips LLVM's passes, which come after partitioning

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
AXES = ("data", "seq", "heads")
MODES = {  # the type of each mesh axis, and the axes that shard_map makes manual
    "auto": ((AUTO,) * 3, ()),
    "explicit": ((EXPLICIT,) * 3, ()),
    "mixed": ((EXPLICIT, AUTO, AUTO), ()),
    "manual": ((AUTO,) * 3, AXES),
    "manual_and_auto": ((AUTO,) * 3, ("data",)),
    "manual_and_explicit": ((EXPLICIT,) * 3, ("data",)),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """`function(*activations, *parameters, *tables, *data)`. Activations and parameters get gradients.

    The first three are random, and given by their letters. Data is (letters, values).
    `whole` lists the letters that shard_map may not split, since the call counts along them from 0.
    """

    function: Callable
    activations: str
    parameters: str = ""
    data: tuple = ()
    outputs: str | None = None  # like the activations, if not given
    tables: str = ""
    whole: str = ""
    summed: str = ""  # the parameters' gradients as devices add them up, if a bias takes the shape of its weight
    differentiable: bool = True

    @property
    def floats(self):
        return [*self.activations.split(), *self.parameters.split()]

    @property
    def inputs(self):
        return [*self.floats, *self.tables.split(), *(letters for letters, _ in self.data)]

    @property
    def results(self):
        return (self.outputs or self.activations).split()

    def arguments(self):
        """The inputs, and a cotangent for each result."""
        random = self.floats + self.tables.split()
        floats = [normal(shape_of(letters), seed=i) for i, letters in enumerate(random)]
        cotangents = [normal(shape_of(letters), seed=99) for letters in self.results]
        return [*floats, *(values for _, values in self.data)], cotangents

    def forward_and_backward(self, wrap=lambda forward: forward):
        """`(inputs, cotangents) -> (results, gradients)`. `wrap` goes round the forward pass."""
        forward = wrap(lambda *inputs: jax.tree.leaves(self.function(*inputs)))
        count = len(self.floats)

        def both(inputs, cotangents):
            if not self.differentiable:
                return forward(*inputs), []
            results, pullback = jax.vjp(lambda *floats: forward(*floats, *inputs[count:]), *inputs[:count])
            return results, list(pullback(cotangents))

        return both


def shape_of(letters):
    return tuple(SIZES[letter] for letter in letters)


def indices(letters, high=1000):
    return letters, integers(shape_of(letters), high=high)


def in_layout(layout):
    positions = indices("bs" if "b" in layout else "s")
    arrays = f"{layout} {layout.replace('h', 'k')}"
    return Case(lambda q, k, p: apply_rope((q, k), p, layout=layout), arrays, data=(positions,))


def normed(q, k, q_weight, k_weight, positions):
    return apply_rope((q, k), positions, norm=(RMSNorm(q_weight), RMSNorm(k_weight)))


def packed_options(qkv, packing):
    """Head counts from the shape, since under shard_map they are those of the shard."""
    groups = math.prod(qkv.shape[2:]) // (4 * SIZES["d"])
    return {"num_heads": 2 * groups, "num_kv_heads": groups, "packing": packing}


def split(packing):
    def function(qkv, q_weight, k_weight, positions):
        norms = {"q_norm": RMSNorm(q_weight), "k_norm": RMSNorm(k_weight)}
        return apply_rope_qkv(qkv, positions, **norms, **packed_options(qkv, packing))

    return function


def decode(qkv, k_cache, v_cache, weight, positions, index):
    options = packed_options(qkv, "grouped")
    return apply_rope_and_cache(qkv, k_cache, v_cache, positions, cache_index=index, k_norm=RMSNorm(weight), **options)


def decode_paged(q, k, v, k_cache, v_cache, positions, slots):
    return apply_rope_and_cache((q, k, v), k_cache, v_cache, positions, slots=slots)


def decode_to_float8(q, k, v, cache, scale, index):
    cache, scales = cache.astype(jnp.float8_e4m3fn), {"k_scale": 1 + scale**2, "v_scale": 0.5}
    q, *caches = apply_rope_and_cache(
        (q, k, v), cache, -cache, index[:, None] + np.int32([[0, 1]]), cache_index=index, **scales
    )
    return q, [cache.astype(jnp.float32) for cache in caches]


def over_all_heads(qkv, q_weight, k_weight, k_bias, positions):
    q_norm, k_norm = RMSNorm(q_weight, over="all_heads"), LayerNorm(k_weight, k_bias, over="all_heads", after_rope=True)
    return apply_rope_qkv(qkv, positions, q_norm=q_norm, k_norm=k_norm, **packed_options(qkv, "grouped"))


def norms_by_head(qkv, q_weight, k_weight, k_bias, positions):
    norms = {"q_norm": RMSNorm(q_weight, after_rope=True), "k_norm": LayerNorm(k_weight, k_bias), "v_norm": RMSNorm()}
    return apply_rope_qkv(qkv, positions, **norms, **packed_options(qkv, "grouped"))


def gated(qkv, weight, multiplier, positions):
    heads = {"num_heads": qkv.shape[2] // 3, "num_kv_heads": qkv.shape[2] // 6, "packing": "grouped"}
    return apply_rope_qkv(qkv, positions, gate=True, q_norm=RMSNorm(weight), q_multiplier=multiplier, **heads)


def tables_by_head(q, k, v, weight, cos, sin):
    return apply_rope_qkv((q, k, v), None, Tables(cos, sin, per="channel"), k_norm=RMSNorm(weight), head_dim=SIZES["d"])


def joined(text, image, text_weight, image_weight, positions):
    norms = [RMSNorm(text_weight), RMSNorm(image_weight)]
    return apply_rope_joint([text, image], positions, q_norm=norms, **packed_options(text, "grouped"))


def in_cache_layout(layout, letters, quantized=False):
    """A decoding step into caches with these letters. Quantised ones come and go as float32."""

    def function(qkv, cache, weight, positions, index, layer):
        if quantized:
            cache = Quantized((cache * 30).astype(jnp.int8), cache.max(-1))
        options = {"slots" if "p" in layout else "cache_index": index, "layer": layer if "l" in layout else None}
        options |= {"cache_layout": layout, "k_norm": RMSNorm(weight), **packed_options(qkv, "grouped")}
        results = apply_rope_and_cache(qkv, cache, None if "2" in layout else cache, positions, **options)
        return jax.tree.map(lambda x: x.astype(jnp.float32), results)

    data = (indices("bt"), ("bt", SLOTS) if "p" in layout else ROWS, ("", np.int32(1)))
    caches = [letters, letters[:-1]][: 1 + quantized] * (1 if "2" in layout else 2)
    return Case(function, f"btg {letters}", "kd", data, outputs=" ".join(["bthd", *caches]), differentiable=False)


def decode_latent(q, latent, cache, weight, positions, index):
    options = {"norm": RMSNorm(weight), "cache_index": index, "cache_layout": "lbsd", "layer": 2}
    return apply_rope_and_cache_latent(q, latent, cache, positions, Rope(6, span="back"), **options)


def packed_sequences(x, cu_seqlens):
    return apply_rope(x, packed_positions(cu_seqlens, x.shape[0]), layout="shd")


def image_patches(x, grids):
    positions = grid_positions(grids, 2, total_tokens=x.shape[0])
    return apply_rope(x, positions, Rope.axial((6, 6)), layout="shd")


def patch_angles(x, inv_freq, grids):
    angles = wall_x.rot_pos_emb(inv_freq, grids, 2, total_tokens=x.shape[0])
    return apply_rope_tables(x, jnp.cos(angles), jnp.sin(angles), per="channel", layout="shd")


QK, QKV = "bshd bskd", "bshd bskd bskd"
POSITIONS = indices("bs")
CU_SEQLENS = np.int32([0, 5, 5, 21])
GRIDS = np.int32([[1, 2, 4], [2, 4, 2]])
SLOTS = np.random.default_rng(0).permutation(3 * 40)[:16].astype(np.int32).reshape(8, 2) - 5
ROWS = ("b", np.int32([0, 38, 39, -1, 7, 20, 19, 40]))

CASES = {
    "rope": in_layout("bshd"),
    "default_positions": Case(lambda q, k: apply_rope((q, k)), QK, whole="s"),
    "shared_positions_and_offsets": Case(
        lambda x, p, offset: apply_rope(x, p, offset=offset), "bshd", data=(indices("s"), indices("b"))
    ),
    "multimodal": Case(lambda x, p: apply_rope(x, p, Rope.multimodal(12, (2, 2, 2))), "bshd", data=(indices("abs"),)),
    "one_shared_k_head_in_place": Case(
        lambda q, k, p: apply_rope((q, k), p, Rope(6, span="back"), inplace=True),
        "bshd bs1f",
        data=(POSITIONS,),
    ),
    "traced_seq_len": Case(
        lambda x, p, n: apply_rope(x, p, Rope(12, scaling=Dynamic(2.0, 8)), seq_len=n),
        "bshd",
        data=(indices("bs", high=8), ("", np.int32(24))),
    ),
    "seq_len_for_each_sequence": Case(
        lambda x, p, n: apply_rope(x, p, Rope(12, scaling=Dynamic(2.0, 8)), seq_len=n + 8),
        "bshd",
        data=(indices("bs", high=8), indices("b")),
    ),
    "inv_freq": Case(lambda q, k, f, p: apply_rope((q, k), p, inv_freq=f), QK, "f", (POSITIONS,)),
    "inv_freq_per_head": Case(lambda x, f, p: apply_rope(x, p, inv_freq=f), "bshd", "hf", (POSITIONS,)),
    "float_positions": Case(apply_rope, "bshd", "bs"),
    "norm": Case(normed, QK, "d d", (POSITIONS,)),
    "norm_without_weight": Case(lambda x, p: apply_rope(x, p, norm=RMSNorm()), "bshd", data=(POSITIONS,)),
    "tables": Case(
        lambda q, k, cos, sin, p: apply_rope_tables((q, k), cos, sin, per="pair", positions=p),
        QK,
        tables="rf rf",
        data=(indices("bs", high=40),),
    ),
    "tables_by_token": Case(functools.partial(apply_rope_tables, per="channel"), "bshd", tables="bsd bsd"),
    "qkv_grouped": Case(split("grouped"), "bsg", "d d", (POSITIONS,), outputs=QKV),
    "qkv_concat": Case(split("concat"), "bscd", "d d", (POSITIONS,), outputs=QKV),
    "qkv_heads_first": Case(
        lambda qkv, p: apply_rope_qkv(
            qkv,
            p,
            layout="bhsd",
            num_heads=qkv.shape[1] // 2,
            num_kv_heads=qkv.shape[1] // 4,
            packing="grouped",
        ),
        "bGsd",
        data=(POSITIONS,),
        outputs="bhsd bksd bksd",
    ),
    "qkv_without_norm": Case(
        lambda qkv: apply_rope_qkv(qkv, **packed_options(qkv, "grouped")), "bsg", outputs=QKV, whole="s"
    ),
    "cache": Case(decode, "btg brkd brkd", "d", (indices("bt"), ROWS), outputs="bthd brkd brkd", differentiable=False),
    "float8_cache": Case(
        decode_to_float8, "bthd btkd btkd brkd", "k", (ROWS,), outputs="bthd brkd brkd", differentiable=False
    ),
    "paged_cache": Case(
        decode_paged,
        "bthd btkd btkd arkd arkd",
        data=(indices("bt"), ("bt", SLOTS)),
        outputs="bthd arkd arkd",
        differentiable=False,
    ),
    "all_heads": Case(over_all_heads, "bsg", "w kd d", (POSITIONS,), outputs=QKV, summed="w kd kd"),
    "norms_by_head": Case(norms_by_head, "bsg", "hd kd kd", (POSITIONS,), outputs=QKV),
    "gate": Case(gated, "bsQd", "d", (POSITIONS,), outputs=f"{QKV} bshd", tables="bs"),
    "tables_by_head": Case(tables_by_head, "bsw bshd bshd", "d", outputs="bshd bshd bshd", tables="1shd 1shd"),
    "joint": Case(joined, "bsg brg", "d d", (indices("bj"),), outputs="bjhd bjkd bjkd"),
    "cache_shbd": in_cache_layout("shbd", "rkbd"),
    "cache_bl2shd": in_cache_layout("bl2shd", "bl2rkd"),
    "cache_alternating": in_cache_layout("bs(h2)d", "brhd"),
    "cache_quantized": in_cache_layout("lbhsd", "lbkrd", quantized=True),
    "paged_hpsd": in_cache_layout("hpsd", "kard"),
    "paged_alternating_quantized": in_cache_layout("lps(h2)d", "larhd", quantized=True),
    "latent_cache": Case(
        decode_latent, "bthd btL lbrL", "d", (indices("bt"), ROWS), outputs="bthd lbrL", differentiable=False
    ),
    "packed_positions": Case(packed_sequences, "shd", data=(("1", CU_SEQLENS),), whole="s"),
    "grid_positions": Case(image_patches, "shd", data=(("11", GRIDS),), whole="s"),
    "vmap": Case(
        jax.vmap(lambda q, k, p: apply_rope((q, k), p, layout="shd"), (1, 0, 0), (1, 0)),
        "sbhd bskd",
        data=(POSITIONS,),
    ),
    "vmap_over_positions": Case(
        jax.vmap(functools.partial(apply_rope, layout="shd"), (None, 0)),
        "",
        "shd",
        (POSITIONS,),
        outputs="bshd",
    ),
    "vmap_over_norms": Case(
        jax.vmap(lambda x, w, p: apply_rope(x, p, layout="shd", norm=RMSNorm(w)), (0, 0, None)),
        "bshd",
        "bd",
        (indices("s"),),
    ),
    "vmap_over_cu_seqlens": Case(
        jax.vmap(packed_sequences),
        "bshd",
        data=(("b1", np.sort(integers((8, 4), high=25)) * np.int32([0, 1, 1, 1])),),
        whole="s",
    ),
    "wall_x": Case(functools.partial(wall_x.multimodal_rope, mrope_section=(1, 2, 3)), "bhsd bksd", tables="absd absd"),
    "wall_x_angles": Case(patch_angles, "shd", tables="f", data=(("11", GRIDS),), whole="s"),
    "apex": Case(apex.fused_apply_rotary_pos_emb, "sbhd", tables="s11f"),
    "apex_cached": Case(apex.fused_apply_rotary_pos_emb_cached, "sbhd", tables="r11d r11d", whole="s"),
    "apex_thd": Case(
        lambda t, freqs, cu_seqlens: apex.fused_apply_rotary_pos_emb_thd(t, cu_seqlens, freqs),
        "shd",
        tables="r11d",
        data=(("1", CU_SEQLENS),),
        whole="s",
    ),
    "apex_2d": Case(
        lambda t, *tables: apex.fused_apply_rotary_pos_emb_2d(t, 4, 6, *tables),
        "bshd",
        tables="1r1f " * 4,
        whole="s",
    ),
    "llmc": Case(llmc.rope_forward, "bshd", tables="rd", whole="s"),
    "boostr": Case(
        boostr.apply_rope_yarn,
        "bhsd",
        tables="sf sf",
        data=(("", np.float32(1.3)),),
    ),
}
# Concat packing keeps its heads together, and a paged cache is shared by the whole batch.
# A norm over all heads and a joined sequence communicate along those axes, so they have tests of their own.
PLANS = {"qkv_concat": TOKENS, "all_heads": TOKENS, "joint": {"b": "data", **HEADS}}
PLANS |= {name: HEADS for name in CASES if name.startswith("paged")}


def on_one_device(function, *args):
    return jax.device_get(jax.jit(function, compiler_options=QUICK)(*jax.device_put(args, jax.devices("cpu")[0])))


@functools.cache
def expected_of(case):
    return on_one_device(case.forward_and_backward(), *case.arguments())


def make_mesh(mode, shape=(2, 2, 2), platform="cpu"):
    devices = np.array(jax.devices(platform)[: math.prod(shape)]).reshape(shape)
    return Mesh(devices, AXES, axis_types=MODES[mode][0])


@dataclasses.dataclass
class Sharded:
    """A case laid out on a mesh."""

    case: Case
    mode: str
    mesh: Mesh
    plan: dict
    check_vma: bool = True

    @classmethod
    def named(cls, name, mode, platform="cpu"):
        plan = PLANS.get(name, EVERYTHING)
        if mode == "manual":
            plan = {letter: axis for letter, axis in plan.items() if letter not in CASES[name].whole}
        return cls(CASES[name], mode, make_mesh(mode, platform=platform), plan)

    def shardings(self, arrays):
        return [NamedSharding(self.mesh, P(*map(self.plan.get, letters))) for letters in arrays]

    def shard_map(self, forward):
        manual = MODES[self.mode][1]
        if not manual:
            return forward
        plan = {
            letter: tuple(axis for axis in jax.tree.leaves(axes) if axis in manual) or None
            for letter, axes in self.plan.items()
        }
        inputs, results = (
            [P(*map(plan.get, letters)) for letters in arrays] for arrays in (self.case.inputs, self.case.results)
        )
        options = {"mesh": self.mesh, "axis_names": set(manual), "check_vma": self.check_vma}
        return jax.shard_map(forward, in_specs=tuple(inputs), out_specs=results, **options)

    @property
    def argument_shardings(self):
        return self.shardings(self.case.inputs), self.shardings(self.case.results)

    @property
    def always_gathers(self):
        """Whether JAX itself gathers the operands of any function here, `jnp.sin` included."""
        return self.mode == "manual_and_explicit" and jax.__version_info__ < (0, 11)

    def compile(self):
        """Compiles from shapes alone, so the devices need not exist."""
        shapes = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            self.case.arguments(),
            self.argument_shardings,
        )
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            return jax.jit(self.case.forward_and_backward(self.shard_map)).lower(*shapes).compile(QUICK)

    def check_values(self):
        """Asserts that the results and gradients are one device's, and returns the compiled program."""
        compiled = self.compile()
        arguments = jax.device_put(self.case.arguments(), self.argument_shardings)
        assert_all_close(compiled(*arguments), expected_of(self.case))
        return compiled

    def assert_costs_nothing(self, compiled):
        """Kernels run on the shards, results stay where they are, and only parameter gradients move."""
        case = self.case
        passes = sum(target.startswith("jax_rope_rotate") for target in kernel_calls(compiled))
        assert passes >= 1 + case.differentiable, f"only {passes} native passes"

        if self.always_gathers:
            return

        parameters = (case.summed or case.parameters).split() if case.differentiable else []
        shards = [
            math.prod(sharding.shard_shape(shape_of(letters)))
            for letters, sharding in zip(parameters, self.shardings(parameters), strict=True)
        ]
        moved = collectives(compiled)
        assert {kind for kind, _ in moved} <= {"all-reduce"}, moved
        # XLA sums over one mesh axis at a time, and may join arrays. Each activation adds its own sum.
        sums = max(1, len(case.activations.split()))
        assert len(moved) <= len(AXES) * max(len(shards), bool(shards) * sums), moved
        assert all(size <= sums * sum(shards) for _, size in moved), (moved, shards)

        arrays = case.results + (case.floats if case.differentiable else [])
        actual = jax.tree.leaves(compiled.output_shardings)
        for letters, got, wanted in zip(arrays, actual, self.shardings(arrays), strict=True):
            assert got.is_equivalent_to(wanted, len(letters)), f"{letters}: {got} is not {wanted.spec}"


COLLECTIVE = re.compile(
    r" = (.*?) (all-reduce|all-gather|(?:ragged-)?all-to-all|reduce-scatter|collective-[a-z]+|send|recv)"
    r"(?:-done)?\("  # The start of an asynchronous one returns its operands too.
)


def collectives(compiled):
    """(kind, elements) for each array that a collective in the compiled program returns."""
    return [
        (kind, math.prod(int(size) for size in shape.split(",") if size))
        for shapes, kind in COLLECTIVE.findall(compiled.as_text())
        for shape in re.findall(r"\w\[([\d,]*)\]", shapes)
    ]
