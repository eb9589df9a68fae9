"""Tables, packed sequences, vision grids and everything in `jax_rope.compat`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import jax_rope
from jax_rope.compat import apex, boostr, llmc, wall_x

from .. import baselines
from ..baselines import MERGE, PER_CHANNEL, PER_PAIR, Spelling
from ..inputs import Input, Noise, constant, frequencies, nbytes, rope_of
from ..jobs import Job, case_job
from ..results import BACKWARD, FORWARD
from ..shapes import LLAMA, MODELS, Case, Size
from ..timing import Arrays, Function

Array = jax.Array
Outputs = tuple[Array, ...]

_NATIVE = {"implementation": "native"}
_H, _K, _D = LLAMA.heads, LLAMA.kv_heads, LLAMA.head_dim
_SECTIONS = (16, 24, 24)


def _job(
    name: str,
    about: str,
    activations: Mapping[str, Input],
    others: Mapping[str, Input],
    ours: Function,
    spell: Callable[[Spelling, Arrays], Outputs],
    spellings: Sequence[Spelling] = PER_CHANNEL["half"],
    table_bytes: int | None = None,
) -> Job:
    """`table_bytes` counts the entries that the job uses, each once. By default that is all of `others`."""
    moved = 2 * nbytes(*activations.values()) + (nbytes(*others.values()) if table_bytes is None else table_bytes)
    contenders = {"ours": ours} | {f"jnp/{each.__name__}": functools.partial(spell, each) for each in spellings}
    inputs = {**activations, **others}
    return Job(name, about, inputs, contenders, tuple(activations), moved_bytes={FORWARD: moved, BACKWARD: moved})


def _tables(shape: tuple[int, ...], dtype: str) -> dict[str, Input]:
    return {"cos": Noise(shape, dtype, 10), "sin": Noise(shape, dtype, 11)}


def _qk(case: Case) -> dict[str, Input]:
    return {name: Noise(shape, case.dtype, seed) for seed, (name, shape) in enumerate(case.activations.items())}


def _cu_seqlens(lengths: Sequence[int]) -> Input:
    return constant(np.cumsum([0, *lengths]), "int32")


def _grids(images: int, side: int) -> Input:
    return constant(np.tile([1, side, side], (images, 1)), "int32")


def _tables_job(size: Size) -> Job:
    def ours(a: Arrays) -> Outputs:
        return jax_rope.apply_rope_tables((a["q"], a["k"]), a["cos"], a["sin"], per="channel", **_NATIVE)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        return tuple(spelling(a[x], a["cos"][:, None], a["sin"][:, None]) for x in "qk")

    qk = _qk(Case(LLAMA, size.batch, size.seq, size.dtype))
    return _job("tables", "`apply_rope_tables`", qk, _tables((size.seq, _D), size.dtype), ours, spell)


def _from_positions(
    name: str,
    about: str,
    case: Case,
    source: Mapping[str, Input],
    find: Callable[..., Array],
    by_hand: Callable[..., Array],
) -> Job:
    """Each side first works out the positions from the one array of `source`."""
    [key] = source

    def ours(a: Arrays) -> Outputs:
        positions = find(a[key], total_tokens=case.tokens, **_NATIVE)
        return jax_rope.apply_rope((a["q"], a["k"]), positions, rope_of(case.model), layout="shd", **_NATIVE)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        cos, sin = baselines.cos_sin(case.model, by_hand(a[key], case.tokens)[..., None], a["inv_freq"])
        return tuple(spelling(a[x], cos, sin) for x in "qk")

    others = {**source, "inv_freq": frequencies(case.model)}
    return _job(name, about, _qk(case), others, ours, spell, PER_PAIR["half"], table_bytes=0)


def _packed_job(name: str, about: str, lengths: Sequence[int], dtype: str) -> Job:
    case, source = Case(LLAMA, 1, sum(lengths), dtype, "shd"), {"cu_seqlens": _cu_seqlens(lengths)}
    return _from_positions(name, about, case, source, jax_rope.packed_positions, baselines.packed_positions)


def _vision_job(size: Size) -> Job:
    case = Case(MODELS["qwen2.5-vl-vision"], 1, size.batch * size.seq, size.dtype, "shd")
    about, source = "80-wide vision heads, with `grid_positions`", {"grid_thw": _grids(size.batch, size.side)}
    find = functools.partial(jax_rope.grid_positions, merge_size=MERGE)
    return _from_positions("vision-grid", about, case, source, find, baselines.grid_positions)


def _beside_even_lengths(job: Job, lengths: Sequence[int]) -> Job:
    """Add the rival "even": our own function on as many tokens, in sequences of equal length."""
    even = replace(job, inputs={**job.inputs, "cu_seqlens": _cu_seqlens(lengths)})
    return replace(job, rivals={"even": even})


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

    qk = _qk(Case(LLAMA, size.batch, size.seq, size.dtype, "bhsd"))
    name, about = f"wall-x-{convention}", f"`wall_x.multimodal_rope`, {convention} sections"
    return _job(name, about, qk, tables, ours, spell, table_bytes=nbytes(*tables.values()) // 3)


def _rot_pos_emb_job(images: int, side: int) -> Job:
    tokens = images * side**2

    def ours(a: Arrays) -> Outputs:
        return (wall_x.rot_pos_emb(a["inv_freq"], a["grid_thw"], MERGE, total_tokens=tokens, **_NATIVE),)

    def spell(search: str, a: Arrays) -> Outputs:
        positions = baselines.grid_positions(a["grid_thw"], tokens, search)
        return ((positions.T[..., None] * a["inv_freq"]).reshape(tokens, -1),)

    name, about = f"rot-pos-emb-{images}", f"`wall_x.rot_pos_emb`, {images} of {side} x {side}"
    inputs = {"inv_freq": Noise((20,), "float32", 0), "grid_thw": _grids(images, side)}
    rivals = {f"jnp/{search}": functools.partial(spell, search) for search in ("scan_unrolled", "compare_all")}
    return Job(name, about, inputs, {"ours": ours, **rivals})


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
    return _job(name, about, t, tables, ours, spell)


def _apex_thd_job(name: str, about: str, lengths: Sequence[int], dtype: str) -> Job:
    tokens, freqs = sum(lengths), Noise((max(lengths), 1, 1, _D), "float32", 10)

    def ours(a: Arrays) -> Outputs:
        return (apex.fused_apply_rotary_pos_emb_thd(a["t"], a["cu_seqlens"], a["freqs"], **_NATIVE),)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        rows = baselines.packed_positions(a["cu_seqlens"], tokens)
        cos, sin = (function(a["freqs"][:, 0]).astype(dtype)[rows] for function in (jnp.cos, jnp.sin))
        return (spelling(a["t"], cos, sin),)

    t, others = {"t": Noise((tokens, _H, _D), dtype, 0)}, {"cu_seqlens": _cu_seqlens(lengths), "freqs": freqs}
    return _job(name, about, t, others, ours, spell, table_bytes=nbytes(freqs))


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

    t = {"t": Noise((size.batch, size.seq, _H, _D), size.dtype, 0)}
    return _job("apex-2d", "Apex, 2d", t, tables, ours, spell)


def _llmc_job(size: Size, function: Callable[..., Array], sign: int) -> Job:
    batch, seq = 2 * size.batch, size.seq // 4
    table = Noise((seq, _D), "float32", 10)

    def ours(a: Arrays) -> Outputs:
        return (function(a["x"], a["freqs_cis"], **_NATIVE),)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        pairs = a["freqs_cis"].reshape(seq, 1, -1, 2)
        return (spelling(a["x"], pairs[..., 0], sign * pairs[..., 1]),)

    name, about = f"llmc-{function.__name__}", f"`llmc.{function.__name__}`, float32"
    x = {"x": Noise((batch, seq, _H, _D), "float32", 0)}
    return _job(name, about, x, {"freqs_cis": table}, ours, spell, PER_PAIR["interleaved"])


def _boostr_job(size: Size, function: Callable[..., Array], pairing: str, *scale: float) -> Job:
    tables = _tables((size.seq, _D // 2), "float32")

    def ours(a: Arrays) -> Outputs:
        return (function(a["x"], a["cos"], a["sin"], *scale, **_NATIVE),)

    def spell(spelling: Spelling, a: Arrays) -> Outputs:
        return (spelling(a["x"], *(a[name] * scale[0] if scale else a[name] for name in tables)),)

    name, about = f"boostr-{function.__name__}", f"`boostr.{function.__name__}`"
    x = {"x": Noise((size.batch, _H, size.seq, _D), size.dtype, 0)}
    return _job(name, about, x, tables, ours, spell, PER_PAIR[pairing])


def jobs(size: Size) -> list[Job]:
    dtype, tokens = size.dtype, size.batch * size.seq
    usual = [tokens // size.side] * size.side
    skewed, even = [8 * size.seq] + [16] * (size.seq // 2), [32] * (size.seq // 2)
    mrope = Case(MODELS["qwen2.5-vl-text"], size.batch, size.seq, dtype, "bhsd")
    vision = Case(MODELS["qwen2.5-vl-vision"], 1, tokens, dtype)
    skewed_jobs = [
        _packed_job("packed-skewed", "packed, skewed lengths", skewed, dtype),
        _apex_thd_job("apex-thd-skewed", "Apex, thd, skewed lengths", skewed, dtype),
    ]
    return [
        _tables_job(size),
        case_job("mrope", "M-RoPE from positions", mrope),
        case_job("vision", "80-wide vision heads", vision),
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
