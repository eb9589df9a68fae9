"""The main jobs on a GPU, beside a copy of the same bytes and the fastest jax.numpy spelling."""

from collections.abc import Iterator
from dataclasses import replace

from ..jobs import Job, case_job
from ..results import Row
from ..runner import Options, measure
from ..shapes import LLAMA, LLAMA_INTERLEAVED, LLAMA_PARTIAL, MODELS, Case, Size
from ..targets import BACKWARD, FORWARD, Limit, Speedup, each_direction, no_temporaries


def jobs(size: Size) -> list[Job]:
    half = Case(LLAMA, size.batch, size.seq, size.dtype)
    partial = replace(half, model=LLAMA_PARTIAL)
    mla = Case(MODELS["deepseek-v3"], 1, size.seq, size.dtype)
    decode = Case(LLAMA, size.decode_batch, 1, size.dtype)
    forward = (FORWARD,)
    one_pass = (Limit("kernels", 1), no_temporaries())
    one_pass_forward = (Limit("kernels", 1, forward), no_temporaries(forward))
    at_the_floor = (*each_direction("copy", 0.95), Speedup("copy", 0.97), *one_pass)
    return [
        case_job("half", "half pairing", half, *at_the_floor),
        case_job("interleaved", "interleaved pairing", replace(half, model=LLAMA_INTERLEAVED), *at_the_floor),
        case_job("partial", "64 of 128 channels", partial, *each_direction("copy", 0.93), *one_pass),
        case_job("mla", "MLA, last 64 of 192 channels", mla, *one_pass),
        case_job("norm", "QK-norm and RoPE", replace(half, norm=True), *one_pass_forward),
        case_job(
            "qkv",
            "split QKV and rotate",
            replace(half, packed=True),
            *each_direction("copy", 0.95),
            *one_pass,
        ),
        case_job(
            "qkv-norm",
            "split QKV, QK-norm and rotate",
            replace(half, packed=True, norm=True),
            Speedup("copy", 0.88),
            *one_pass_forward,
            Limit("kernels", 2, (BACKWARD,)),
        ),
        case_job("half-inplace", "half pairing, in place", replace(half, inplace=True), *one_pass),
        case_job("partial-inplace", "64 of 128, in place", replace(partial, inplace=True), *one_pass),
        case_job("mla-inplace", "MLA, in place", replace(mla, inplace=True), *each_direction("jnp", 2), *one_pass),
        case_job("few-heads", "1 + 1 heads", replace(half, model=replace(LLAMA, heads=1, kv_heads=1)), *each_direction("jnp", 1)),
        case_job("decode", "decode", decode, Speedup("jnp", 1.5, forward), *one_pass_forward, backward=False),
        case_job("decode-norm", "decode with QK-norm", replace(decode, norm=True), backward=False),
        case_job(
            "decode-cache",
            "decode: split, norm, rotate, cache write",
            replace(decode, packed=True, norm=True, cache_rows=size.cache_rows),
            Speedup("jnp", 4, forward),
            *one_pass_forward,
            backward=False,
        ),
    ]


def run(options: Options) -> Iterator[Row]:
    return measure(jobs(options.size), options)
