"""`implementation="xla"`, which is what TPUs and AMD GPUs run, over the fastest jax.numpy spelling."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import jax

from .. import baselines
from ..inputs import frequencies
from ..jobs import Job, case_job, ours
from ..results import Row
from ..runner import Options, measure
from ..shapes import LLAMA, LLAMA_INTERLEAVED, Case, Size
from ..timing import Arrays, Function, current_device
from .cpu import keep_freed_memory


def _from_positions(case: Case, spelling: Function, inputs: Arrays) -> tuple[jax.Array, ...]:
    return spelling({**inputs, **baselines.tables_of(case.model, inputs, case.dtype)})


def _job(name: str, about: str, case: Case) -> Job:
    """Both sides work out their angles."""
    job = case_job(name, about, case, backward=not case.cache_rows)
    contenders = {
        key: functools.partial(_from_positions, case, each) for key, each in baselines.spellings(case).items()
    }
    contenders["ours"] = functools.partial(ours, case, implementation="xla")
    inputs = {key: array for key, array in job.inputs.items() if not key.endswith(("cos", "sin"))}
    return replace(job, inputs=inputs | {"inv_freq": frequencies(case.model)}, contenders=contenders, moved_bytes={})


def jobs(size: Size) -> Iterator[Job]:
    batch, seq = (1, size.seq // 8) if current_device().platform == "cpu" else (size.batch, size.seq)
    for model in (LLAMA, LLAMA_INTERLEAVED):
        case = Case(model, batch, seq, size.dtype)
        yield _job(model.pairing, f"{model.pairing} pairing", case)
        yield _job(f"{model.pairing}-norm", f"{model.pairing} pairing, QK-norm", replace(case, norm=True))
    packed = Case(LLAMA, batch, seq, size.dtype, packed=True)
    cached = replace(packed, norm=True, cache_rows=2 * seq)
    decode = replace(cached, batch=size.decode_batch, seq=1, cache_rows=size.cache_rows)
    yield _job("qkv", "`apply_rope_qkv`", packed)
    yield _job("qkv-norm", "`apply_rope_qkv`, QK-norm", replace(packed, norm=True))
    yield _job("cache-prefill", "`apply_rope_and_cache`, QK-norm, prefill", cached)
    yield _job("cache-decode", "`apply_rope_and_cache`, QK-norm, decode", decode)


def run(options: Options) -> Iterator[Row]:
    if current_device().platform == "cpu":
        keep_freed_memory()
    return measure(jobs(options.size), options)
