"""The rotation of each named model, from 1 to 128k tokens, in three dtypes and two layouts."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ..inputs import Noise, nbytes
from ..jobs import Job, case_job
from ..results import Row
from ..runner import Options, measure
from ..shapes import MODELS, Case
from ..targets import BOTH, FORWARD, Check, no_slower_than, no_temporaries, total_us, verdict

DTYPES = ("bfloat16", "float32", "float16")
LAYOUTS = ("bshd", "bhsd")
TOKENS = (1, 64, 1024, 16_384, 131_072)
_MAX_INPUT_BYTES = 7 * 2**30
_MAX_GROWTH = 1.1


def jobs(token_counts: tuple[int, ...], dtypes: tuple[str, ...] = DTYPES) -> Iterator[Job]:
    for dtype, layout, name, tokens in itertools.product(dtypes, LAYOUTS, MODELS, token_counts):
        case = Case(MODELS[name], 1, tokens, dtype, layout)
        while nbytes(*(Noise(shape, dtype, 0) for shape in case.activations.values())) > _MAX_INPUT_BYTES:
            case = replace(case, seq=case.seq // 2)
        # Compiling is what a sweep costs, so the backward pass is timed in one dtype and layout.
        backward = (dtype, layout) == (dtypes[0], LAYOUTS[0])
        phases = BOTH if backward else (FORWARD,)
        targets = (*(no_slower_than("jnp", phase) for phase in phases), no_temporaries(phases))
        label = f"{name}/{dtype}/{layout}/{case.seq}"
        job = case_job(label, label, case, *targets, backward=backward, few_spellings=True)
        yield replace(job, moved_bytes={}, rounds=2 if tokens == token_counts[-1] else 3)


def _linearity(smaller: Row, larger: Row) -> Check:
    """The time a token does not grow from one size to the next."""
    small, large = (total_us(row.get("times", {}), (FORWARD,), "ours") for row in (smaller, larger))
    target = f"≤{_MAX_GROWTH}x the time a token"
    if small is None or large is None:
        return verdict(target, (FORWARD,), None, False)
    growth = (large / larger["tokens"]) / (small / smaller["tokens"])
    return verdict(target, (FORWARD,), f"{growth:.2f}x", growth <= _MAX_GROWTH) | {"growth": round(growth, 3)}


def run(options: Options) -> Iterator[Row]:
    previous: dict[tuple[str, ...], Row] = {}
    selected = jobs((1, 8), DTYPES[:1]) if options.smoke else jobs(TOKENS)
    for row in measure(selected, options):
        model, dtype, layout, tokens = row["job"].split("/")
        row |= {"model": model, "dtype": dtype, "layout": layout, "tokens": int(tokens)}
        smaller = previous.get((model, dtype, layout))
        if smaller and "checks" in row:
            row["checks"].append(_linearity(smaller, row))
        previous[model, dtype, layout] = row
        yield row
