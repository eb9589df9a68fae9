"""`project_qkv` while another stream holds some multiprocessors."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from ..attention import Layer, back_to_back
from ..holder import multiprocessors_held
from ..jobs import Job
from ..shapes import Size
from ..timing import current_device

_CALLS = 8


def jobs(size: Size) -> Iterator[Job]:
    for hidden in size.hidden_widths(1024, 4096):
        layer = Layer.with_qk_norm(hidden, size)
        idle = layer.job(f"{hidden}/0", f"hidden {hidden}, none", layer.default_and_unfused(), layer.weights())
        idle = replace(back_to_back(idle, _CALLS), rounds=6)
        yield idle
        for count in (2, 8, 16, 32) if current_device().platform == "gpu" else ():
            around = functools.partial(multiprocessors_held, count)
            yield replace(idle, name=f"{hidden}/{count}", about=f"hidden {hidden}, {count}", around=around)
