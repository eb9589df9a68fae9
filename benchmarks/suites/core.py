"""The main jobs on a GPU, beside a copy of the same bytes and the fastest jax.numpy spelling."""

from dataclasses import replace

from ..jobs import Job, case_job
from ..shapes import LLAMA, LLAMA_INTERLEAVED, LLAMA_PARTIAL, MODELS, Case, Size


def jobs(size: Size) -> list[Job]:
    half = Case(LLAMA, size.batch, size.seq, size.dtype)
    partial = replace(half, model=LLAMA_PARTIAL)
    mla = Case(MODELS["deepseek-v3"], 1, size.seq, size.dtype)
    decode = Case(LLAMA, size.decode_batch, 1, size.dtype)
    cached = replace(decode, packed=True, norm=True, cache_rows=size.cache_rows)
    return [
        case_job("half", "half pairing", half),
        case_job("interleaved", "interleaved pairing", replace(half, model=LLAMA_INTERLEAVED)),
        case_job("partial", "64 of 128 channels", partial),
        case_job("mla", "MLA, last 64 of 192 channels", mla),
        case_job("norm", "QK-norm and RoPE", replace(half, norm=True)),
        case_job("qkv", "split QKV and rotate", replace(half, packed=True)),
        case_job("qkv-norm", "split QKV, QK-norm and rotate", replace(half, packed=True, norm=True)),
        case_job("half-inplace", "half pairing, in place", replace(half, inplace=True)),
        case_job("partial-inplace", "64 of 128, in place", replace(partial, inplace=True)),
        case_job("mla-inplace", "MLA, in place", replace(mla, inplace=True)),
        case_job("few-heads", "1 + 1 heads", replace(half, model=replace(LLAMA, heads=1, kv_heads=1))),
        case_job("decode", "decode", decode, backward=False),
        case_job("decode-norm", "decode with QK-norm", replace(decode, norm=True), backward=False),
        case_job("decode-cache", "decode: split, norm, rotate, cache write", cached, backward=False),
    ]
