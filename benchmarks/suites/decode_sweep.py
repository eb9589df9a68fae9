"""The decode step's call for the prompt of one sequence, past the few tokens that its kernel is made for."""

from collections.abc import Iterator

from ..decoder import Decoder
from ..jobs import Job
from ..shapes import Size
from .decode_step import cold_job


def jobs(size: Size) -> Iterator[Job]:
    for hidden in size.hidden_widths(1024, 4096):
        for tokens in (size.seq,) if size.smoke else (256, 512, 1024, 4096):
            yield cold_job(Decoder.of(hidden, 1, tokens, 2 * tokens, size.dtype), size.smoke)
