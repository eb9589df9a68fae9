"""Cache writes in the layouts and dtypes that servers keep: a decoding step, and a prefill."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

import jax_rope

from .. import baselines
from ..inputs import Input, Noise, constant, nbytes, rope_inputs, rope_of
from ..jobs import Job
from ..results import FORWARD
from ..shapes import LLAMA, MODELS, Size
from ..timing import Arrays

LAYOUTS = ("bshd", "bhsd", "shbd", "lbshd", "bl2shd", "pshd", "ps(h2)d", "psh2d", "hpsd", "p2hsd")
_LAYERS, _PAGE = 2, 16


@dataclass(frozen=True)
class Write:
    """Llama's heads, with QK-norm, into caches of `rows` for each sequence."""

    layout: str
    batch: int
    seq: int
    rows: int
    dtype: str
    stored: str
    quantized: bool = False

    @property
    def paged(self) -> bool:
        return "p" in self.layout

    def caches(self) -> dict[str, Input]:
        sizes = {"l": _LAYERS, "b": self.batch, "s": self.rows, "h": LLAMA.kv_heads, "2": 2, "d": LLAMA.head_dim}
        sizes["x"] = 2 * LLAMA.kv_heads
        if self.paged:
            sizes["s"] = math.gcd(_PAGE, self.rows)
            sizes["p"] = self.batch * self.rows // sizes["s"]
        shape = tuple(sizes[letter] for letter in self.layout.replace("(h2)", "x"))
        arrays: dict[str, Input] = {}
        for name in "k" if "2" in self.layout else "kv":
            arrays[f"{name}_cache"] = Noise(shape, self.stored, 4)
            if self.quantized:
                arrays[f"{name}_scales"] = Noise(shape[:-1], "float32", 0)
        return arrays

    def inputs(self) -> dict[str, Input]:
        """Each decoding sequence is at a row of its own, and pages are handed out at random."""
        first = np.arange(self.batch) * 13 % (self.rows - self.seq + 1)
        index, page = first, math.gcd(_PAGE, self.rows)
        if self.paged:
            pages = np.random.default_rng(0).permutation(self.batch * self.rows // page).reshape(self.batch, -1)
            rows = first[:, None] + np.arange(self.seq)
            index = np.take_along_axis(pages, rows // page, 1) * page + rows % page
        width = (LLAMA.heads + 2 * LLAMA.kv_heads) * LLAMA.head_dim
        return self.caches() | {
            "qkv": Noise((self.batch, self.seq, width), self.dtype, 0),
            "positions": constant(first[:, None] + np.arange(self.seq), "int32"),
            "index": constant(index, "int32"),
            "layer": constant(np.array(_LAYERS - 1), "int32"),
            "scale": constant(np.array(0.05), "float32"),
            **{f"{x}_weight": Noise((LLAMA.head_dim,), "float32", 2 + i) for i, x in enumerate("qk")},
        }

    def __call__(self, inputs: Arrays) -> tuple[jax.Array, ...]:
        caches = [inputs.get(f"{x}_cache") for x in "kv"]
        if self.quantized:
            caches = [
                None if cache is None else jax_rope.Quantized(cache, inputs[f"{x}_scales"])
                for x, cache in zip("kv", caches, strict=True)
            ]
        scale = inputs["scale"] if self.stored != self.dtype and not self.quantized else None
        results = jax_rope.apply_rope_and_cache(
            inputs["qkv"],
            *caches,
            inputs["positions"],
            rope_of(LLAMA),
            cache_layout=self.layout,
            layer=inputs["layer"] if "l" in self.layout else None,
            k_scale=scale,
            v_scale=scale,
            num_heads=LLAMA.heads,
            num_kv_heads=LLAMA.kv_heads,
            q_norm=jax_rope.RMSNorm(inputs["q_weight"]),
            k_norm=jax_rope.RMSNorm(inputs["k_weight"]),
            implementation="native",
            **{"slots" if self.paged else "cache_index": inputs["index"]},
        )
        return tuple(jax.tree.leaves(results))

    def job(self, phase: str) -> Job:
        kind = "Quantized " * self.quantized + self.stored
        name, about = f"{phase}/{self.layout}/{kind.lower().replace(' ', '-')}", f"{phase}, `{self.layout}`, {kind}"
        return Job(name, about, self.inputs(), {"ours": self}, donated=tuple(self.caches()))


def _decode_job(write: Write) -> Job:
    """Its rival is the default layout, paged or not as this one is, in the activations' dtype."""
    default = replace(write, layout="pshd" if write.paged else "bshd", stored=write.dtype, quantized=False)
    return replace(write.job("decode"), rivals={"default": default.job("decode")}, rounds=10)


def _prefill_job(write: Write) -> Job:
    stored_head = LLAMA.head_dim * jnp.dtype(write.stored).itemsize + 4 * write.quantized
    per_token = LLAMA.heads * LLAMA.head_dim * jnp.dtype(write.dtype).itemsize + 2 * LLAMA.kv_heads * stored_head
    job = write.job("prefill")
    moved = nbytes(job.inputs["qkv"]) + write.batch * write.seq * per_token
    return replace(job, moved_bytes={FORWARD: moved}, rounds=3)


_DEEPSEEK, _LATENT = MODELS["deepseek-v3"], 512


def _latent(inputs: Arrays) -> tuple[jax.Array, ...]:
    return jax_rope.apply_rope_and_cache_latent(
        *(inputs[name] for name in ("q", "latent", "cache", "positions")),
        rope_of(_DEEPSEEK),
        norm=jax_rope.RMSNorm(inputs["weight"]),
        cache_index=inputs["index"],
        implementation="native",
    )


def _latent_by_hand(spelling: baselines.Spelling, tables: str, update: bool, inputs: Arrays) -> tuple[jax.Array, ...]:
    cos, sin, latent = inputs[f"{tables}cos"], inputs[f"{tables}sin"], inputs["latent"]
    turn = baselines.within(_DEEPSEEK.turned(_DEEPSEEK.head_dim), spelling, update=update)
    parts = baselines.rms_norm(latent[..., :_LATENT], inputs["weight"]), spelling(latent[..., _LATENT:], cos, sin)
    cache = baselines.store(inputs["cache"], inputs["index"], jnp.concatenate(parts, -1))
    return turn(inputs["q"], cos[:, :, None], sin[:, :, None]), cache


def latent_job(size: Size) -> Job:
    batch, width = size.decode_batch, _LATENT + _DEEPSEEK.rotary_dim
    arrays: dict[str, Input] = {
        "q": Noise((batch, 1, _DEEPSEEK.heads, _DEEPSEEK.head_dim), size.dtype, 0),
        "latent": Noise((batch, 1, width), size.dtype, 1),
        "cache": Noise((batch, size.cache_rows, width), size.dtype, 2),
        "weight": Noise((_LATENT,), "float32", 3),
        "index": constant(np.arange(batch) * 13 % size.cache_rows, "int32"),
    }
    rivals = {
        f"jnp/{spelling.__name__}{'+set' * update}": functools.partial(_latent_by_hand, spelling, tables, update)
        for spelling, tables in baselines.choices(_DEEPSEEK.pairing)
        for update in (False, True)
    }
    arrays |= rope_inputs(_DEEPSEEK, (batch, 1), size.dtype)
    about = "decode, DeepSeek-V3's latent cache"
    return Job("decode/latent", about, arrays, {"ours": _latent, **rivals}, donated=("cache",), rounds=10)


def jobs(size: Size) -> Iterator[Job]:
    for layout in LAYOUTS:
        decode = Write(layout, size.decode_batch, 1, size.cache_rows, size.dtype, size.dtype)
        if layout not in ("bshd", "pshd"):
            yield _decode_job(decode)
        yield _decode_job(replace(decode, stored="int8", quantized=True))
    yield latent_job(size)
    small = [(stored, quantized) for quantized in (False, True) for stored in ("int8", "float8_e4m3fn")]
    for kind in [(size.dtype, False), *small]:
        for layout in LAYOUTS:
            yield _prefill_job(Write(layout, size.batch, size.seq, size.seq, size.dtype, *kind))
