"""Tables, packed sequences, vision grids and everything in `jax_rope.compat`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import jax_rope
from jax_rope.compat import apex, boostr, llmc, wall_x

from .. import baselines
from ..baselines import PER_CHANNEL, PER_PAIR, SEARCHES, Spelling
from ..inputs import Input, Noise, constant, nbytes, rope_inputs, rope_of
from ..jobs import Job, case_job
from ..results import Row
from ..runner import Options, measure
from ..shapes import LLAMA, MODELS, Case, Size
from ..targets import BOTH, FORWARD, Limit, each_direction, no_slower_than
from ..timing import Arrays, Function

Array = jax.Array
Outputs = tuple[Array, ...]

_NATIVE = {"implementation": "native"}
_NEAR_THE_FLOOR = each_direction("copy", 0.90)
_H, _K, _D = LLAMA.heads, LLAMA.kv_heads, LLAMA.head_dim
_SECTIONS = (16, 24, 24)
_MERGE = 2


def _job(
    name: str,
    about: str,
    activations: Mapping[str, Input],
    others: Mapping[str, Input],
    table_bytes: int,
    ours: Function,
    rivals: Mapping[str, Function],
) -> Job:
    """`table_bytes` counts the entries that the job uses, each once."""
    moved = dict.fromkeys(BOTH, 2 * nbytes(*activations.values()) + table_bytes)
    inputs, contenders = {**activations, **others}, {"ours": ours, **rivals}
    return Job(name, about, inputs, contenders, tuple(activations), (), moved, _NEAR_THE_FLOOR)


def _spelled(function: Callable[[Spelling, Arrays], Outputs], spellings: Sequence[Spelling]) -> dict[str, Function]:
    return {f"jnp/{spelling.__name__}": functools.partial(function, spelling) for spelling in spellings}


def _searched(function: Callable[..., Outputs], spellings: Sequence[Spelling]) -> dict[str, Function]:
    """Each spelling with the first search, and the first spelling with each other search."""
    choices = [(spelling, SEARCHES[0]) for spelling in spellings]
    choices += [(spellings[0], search) for search in SEARCHES[1:]]
    return {
        f"jnp/{spelling.__name__}+{search}": functools.partial(function, spelling, search)
        for spelling, search in choices
    }


def _tables(shape: tuple[int, ...], dtype: str, suffix: str = "") -> dict[str, Input]:
    return {f"cos{suffix}": Noise(shape, dtype, 10), f"sin{suffix}": Noise(shape, dtype, 11)}


def _qk(case: Case) -> dict[str, Input]:
    return {name: Noise(shape, case.dtype, seed) for seed, (name, shape) in enumerate(case.activations.items())}


def _cu_seqlens(lengths: Sequence[int]) -> Input:
    return constant(np.cumsum([0, *lengths]), "int32")


def _grids(images: int, side: int) -> Input:
    return constant(np.tile([1, side, side], (images, 1)), "int32")


def _tables_job(size: Size) -> Job:
    tables = _tables((size.seq, _D), size.dtype)

    def ours(a: Arrays) -> Outputs:
        return jax_rope.apply_rope_tables((a["q"], a["k"]), a["cos"], a["sin"], per="channel", **_NATIVE)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        return tuple(spelling(a[x], a["cos"][:, None], a["sin"][:, None]) for x in "qk")

    qk, rivals = _qk(Case(LLAMA, size.batch, size.seq, size.dtype)), _spelled(spell, PER_CHANNEL["half"])
    return _job("tables", "`apply_rope_tables`", qk, tables, nbytes(*tables.values()), ours, rivals)


def _packed_job(name: str, about: str, lengths: Sequence[int], dtype: str) -> Job:
    tokens = sum(lengths)

    def ours(a: Arrays) -> Outputs:
        positions = jax_rope.packed_positions(a["cu_seqlens"], tokens, **_NATIVE)
        return jax_rope.apply_rope((a["q"], a["k"]), positions, rope_of(LLAMA), layout="shd", **_NATIVE)

    def spell(spelling: Spelling, search: str, a: Arrays) -> Outputs:
        positions = baselines.packed_positions(a["cu_seqlens"], tokens, search)
        cos, sin = baselines.cos_sin(LLAMA, positions[:, None], a["inv_freq"])
        return tuple(spelling(a[x], cos, sin) for x in "qk")

    others = {"cu_seqlens": _cu_seqlens(lengths), "inv_freq": rope_inputs(LLAMA, (1, 1), dtype)["inv_freq"]}
    qk = _qk(Case(LLAMA, 1, tokens, dtype, "shd"))
    return _job(name, about, qk, others, 0, ours, _searched(spell, PER_PAIR["half"]))


def _packed_positions_job(lengths: Sequence[int]) -> Job:
    tokens = sum(lengths)

    def ours(a: Arrays) -> Outputs:
        return (jax_rope.packed_positions(a["cu_seqlens"], tokens, **_NATIVE),)

    def spell(search: str, a: Arrays) -> Outputs:
        return (baselines.packed_positions(a["cu_seqlens"], tokens, search),)

    contenders = {"ours": ours} | {f"jnp/{search}": functools.partial(spell, search) for search in SEARCHES}
    about = "`packed_positions`, skewed lengths"
    return Job("packed-positions-skewed", about, {"cu_seqlens": _cu_seqlens(lengths)}, contenders)


def _beside_even_lengths(job: Job, lengths: Sequence[int]) -> Job:
    """Add the rival "even": our own function on as many tokens, in sequences of equal length."""

    def even(a: Arrays) -> Outputs:
        return job.contenders["ours"]({**a, "cu_seqlens": a["even_cu_seqlens"]})

    phases = BOTH if job.differentiated else (FORWARD,)
    return replace(
        job,
        inputs={**job.inputs, "even_cu_seqlens": _cu_seqlens(lengths)},
        contenders={**job.contenders, "even": even},
        targets=(*job.targets, *(no_slower_than("even", phase) for phase in phases)),
    )


def _vision_job(size: Size) -> Job:
    model, tokens = MODELS["qwen2.5-vl-vision"], size.batch * size.seq

    def ours(a: Arrays) -> Outputs:
        positions = jax_rope.grid_positions(a["grid_thw"], _MERGE, total_tokens=tokens, **_NATIVE)
        return jax_rope.apply_rope((a["q"], a["k"]), positions, rope_of(model), layout="shd", **_NATIVE)

    def spell(spelling: Spelling, search: str, a: Arrays) -> Outputs:
        positions = baselines.grid_positions(a["grid_thw"], _MERGE, tokens, search)
        cos, sin = baselines.cos_sin(model, positions[..., None], a["inv_freq"])
        return tuple(spelling(a[x], cos, sin) for x in "qk")

    inv_freq = rope_inputs(model, (1, 1), size.dtype)["inv_freq"]
    others = {"grid_thw": _grids(size.batch, size.side), "inv_freq": inv_freq}
    qk, rivals = _qk(Case(model, 1, tokens, size.dtype, "shd")), _searched(spell, PER_PAIR["half"])
    return _job("vision-grid", "80-wide vision heads, with `grid_positions`", qk, others, 0, ours, rivals)


def _wall_x_job(size: Size, convention: str) -> Job:
    tables = _tables((3, size.batch, size.seq, _D), size.dtype)
    runs = [2 * pairs for pairs in _SECTIONS] if convention == "wall_x" else _SECTIONS * 2

    def ours(a: Arrays) -> Outputs:
        arrays = a["q"], a["k"], a["cos"], a["sin"]
        return tuple(wall_x.multimodal_rope(*arrays, _SECTIONS, convention=convention, **_NATIVE))

    def select(table: Array) -> Array:
        parts = jnp.split(table, np.cumsum(runs)[:-1], -1)
        return jnp.concatenate([part[index % 3] for index, part in enumerate(parts)], -1)[:, None]

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        cos, sin = select(a["cos"]), select(a["sin"])
        return tuple(spelling(a[x], cos, sin) for x in "qk")

    qk, rivals = (
        _qk(Case(LLAMA, size.batch, size.seq, size.dtype, "bhsd")),
        _spelled(spell, PER_CHANNEL["half"]),
    )
    name, about = f"wall-x-{convention}", f"`wall_x.multimodal_rope`, {convention} sections"
    return _job(name, about, qk, tables, nbytes(*tables.values()) // 3, ours, rivals)


def _rot_pos_emb_job(images: int, side: int) -> Job:
    tokens = images * side**2

    def ours(a: Arrays) -> Outputs:
        return (wall_x.rot_pos_emb(a["inv_freq"], a["grid_thw"], _MERGE, total_tokens=tokens, **_NATIVE),)

    def spell(search: str, a: Arrays) -> Outputs:
        positions = baselines.grid_positions(a["grid_thw"], _MERGE, tokens, search)
        return ((positions.T[..., None] * a["inv_freq"]).reshape(tokens, -1),)

    return Job(
        f"rot-pos-emb-{images}",
        f"`wall_x.rot_pos_emb`, {images} of {side} x {side}",
        {"inv_freq": Noise((20,), "float32", 0), "grid_thw": _grids(images, side)},
        {"ours": ours} | {f"jnp/{search}": functools.partial(spell, search) for search in SEARCHES},
        targets=(Limit("kernels", 2, (FORWARD,)),),
    )


def _apex_job(size: Size, name: str, about: str, *, cached: bool, width: int = _D) -> Job:
    shape = (size.seq, 1, 1, width)
    tables = _tables(shape, size.dtype) if cached else {"freqs": Noise(shape, "float32", 10)}
    function = apex.fused_apply_rotary_pos_emb_cached if cached else apex.fused_apply_rotary_pos_emb

    def ours(a: Arrays) -> Outputs:
        return (function(a["t"], *(a[table] for table in tables), **_NATIVE),)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        cos, sin = (a["cos"], a["sin"]) if cached else (jnp.cos(a["freqs"]), jnp.sin(a["freqs"]))
        t = a["t"]
        return (baselines.within(slice(0, width), spelling)(t, cos.astype(t.dtype), sin.astype(t.dtype)),)

    t = {"t": Noise((size.seq, size.batch, _H, _D), size.dtype, 0)}
    return _job(name, about, t, tables, nbytes(*tables.values()), ours, _spelled(spell, PER_CHANNEL["half"]))


def _apex_thd_job(name: str, about: str, lengths: Sequence[int], dtype: str) -> Job:
    tokens, freqs = sum(lengths), Noise((max(lengths), 1, 1, _D), "float32", 10)

    def ours(a: Arrays) -> Outputs:
        return (apex.fused_apply_rotary_pos_emb_thd(a["t"], a["cu_seqlens"], a["freqs"], **_NATIVE),)

    def spell(spelling: Spelling, search: str, a: Arrays) -> Outputs:
        rows = baselines.packed_positions(a["cu_seqlens"], tokens, search)
        cos, sin = (function(a["freqs"][:, 0]).astype(dtype)[rows] for function in (jnp.cos, jnp.sin))
        return (spelling(a["t"], cos, sin),)

    t, others = {"t": Noise((tokens, _H, _D), dtype, 0)}, {"cu_seqlens": _cu_seqlens(lengths), "freqs": freqs}
    return _job(name, about, t, others, nbytes(freqs), ours, _searched(spell, PER_CHANNEL["half"]))


def _apex_2d_job(size: Size) -> Job:
    side = size.side
    names = ("cos_h", "sin_h", "cos_w", "sin_w")
    tables = {name: Noise((1, side, 1, _D // 2), size.dtype, 10 + seed) for seed, name in enumerate(names)}

    def ours(a: Arrays) -> Outputs:
        return (apex.fused_apply_rotary_pos_emb_2d(a["t"], side, side, *(a[name] for name in names), **_NATIVE),)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        by_row, by_column = jnp.split(a["t"].reshape(size.batch, side, side, _H, _D), 2, -1)
        by_row = spelling(by_row, a["cos_h"][:, :, None], a["sin_h"][:, :, None])
        by_column = spelling(by_column, a["cos_w"][:, None], a["sin_w"][:, None])
        return (jnp.concatenate([by_row, by_column], -1).reshape(a["t"].shape),)

    t, rivals = (
        {"t": Noise((size.batch, size.seq, _H, _D), size.dtype, 0)},
        _spelled(spell, PER_CHANNEL["half"]),
    )
    return _job("apex-2d", "Apex, 2d", t, tables, nbytes(*tables.values()), ours, rivals)


def _llmc_job(size: Size, function: Callable[..., Array], sign: int) -> Job:
    batch, seq = 2 * size.batch, size.seq // 4
    table = Noise((seq, _D), "float32", 10)

    def ours(a: Arrays) -> Outputs:
        return (function(a["x"], a["freqs_cis"], **_NATIVE),)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        pairs = a["freqs_cis"].reshape(seq, 1, -1, 2)
        return (spelling(a["x"], pairs[..., 0], sign * pairs[..., 1]),)

    name, about = f"llmc-{function.__name__}", f"`llmc.{function.__name__}`, float32"
    x, rivals = {"x": Noise((batch, seq, _H, _D), "float32", 0)}, _spelled(spell, PER_PAIR["interleaved"])
    return _job(name, about, x, {"freqs_cis": table}, nbytes(table), ours, rivals)


def _boostr_job(size: Size, function: Callable[..., Array], pairing: str, *scale: float) -> Job:
    tables = _tables((size.seq, _D // 2), "float32")

    def ours(a: Arrays) -> Outputs:
        return (function(a["x"], a["cos"], a["sin"], *scale, **_NATIVE),)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        return (spelling(a["x"], *(a[name] * scale[0] if scale else a[name] for name in tables)),)

    name, about = f"boostr-{function.__name__}", f"`boostr.{function.__name__}`"
    x, rivals = (
        {"x": Noise((size.batch, _H, size.seq, _D), size.dtype, 0)},
        _spelled(spell, PER_PAIR[pairing]),
    )
    return _job(name, about, x, tables, nbytes(*tables.values()), ours, rivals)


def jobs(size: Size) -> list[Job]:
    dtype, tokens = size.dtype, size.batch * size.seq
    usual = [tokens // size.side] * size.side
    skewed, even = [8 * size.seq] + [16] * (size.seq // 2), [32] * (size.seq // 2)
    mrope = Case(MODELS["qwen2.5-vl-text"], size.batch, size.seq, dtype, "bhsd")
    vision = Case(MODELS["qwen2.5-vl-vision"], 1, tokens, dtype)
    skewed_jobs = [
        _packed_job("packed-skewed", "packed, skewed lengths", skewed, dtype),
        _apex_thd_job("apex-thd-skewed", "Apex, thd, skewed lengths", skewed, dtype),
        _packed_positions_job(skewed),
    ]
    return [
        _tables_job(size),
        case_job("mrope", "M-RoPE from positions", mrope, *_NEAR_THE_FLOOR),
        case_job("vision", "80-wide vision heads", vision, *_NEAR_THE_FLOOR),
        _vision_job(size),
        _packed_job("packed", "packed, with `packed_positions`", usual, dtype),
        _wall_x_job(size, "wall_x"),
        _wall_x_job(size, "qwen2_vl"),
        _apex_job(size, "apex", "Apex, from angles", cached=False),
        _apex_job(size, "apex-partial", "Apex, from angles, 64 of 128", cached=False, width=_D // 2),
        _apex_job(size, "apex-cached", "Apex, cached", cached=True),
        _apex_thd_job("apex-thd", "Apex, thd", usual, dtype),
        _apex_2d_job(size),
        _llmc_job(size, llmc.rope_forward, 1),
        _llmc_job(size, llmc.rope_backward, -1),
        _boostr_job(size, boostr.apply_rope, "half"),
        _boostr_job(size, boostr.apply_rope_interleaved, "interleaved"),
        _boostr_job(size, boostr.apply_rope_yarn, "half", 1.25),
        *(_beside_even_lengths(job, even) for job in skewed_jobs),
        _rot_pos_emb_job(1, 2 * size.side),
        _rot_pos_emb_job(size.seq // 4, 4),
    ]


def run(options: Options) -> Iterator[Row]:
    return measure(jobs(options.size), options)
