"""The rotation of each named model, from 1 to 128k tokens. Dtypes and layouts take turns, as compiling is dear."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from ..jobs import Job, case_job
from ..shapes import MODELS, Case, Size

_TOKENS = (1, 64, 1024, 16_384, 131_072)
_KINDS = list(itertools.product(("bfloat16", "float16", "float32"), ("bshd", "bhsd")))


def jobs(size: Size) -> Iterator[Job]:
    for first_kind, (name, model) in enumerate(MODELS.items()):
        for kind, tokens in enumerate((5,) if size.smoke else _TOKENS, first_kind):
            dtype, layout = _KINDS[kind % len(_KINDS)]
            case = Case(model, 1, tokens, size.dtype if size.smoke else dtype, layout)
            label = f"{name}/{case.dtype}/{layout}/{case.seq}"
            job = case_job(label, label, case, backward=dtype == "bfloat16", few_spellings=True)
            yield replace(job, moved_bytes={}, rounds=2 if tokens == _TOKENS[-1] else 3)
