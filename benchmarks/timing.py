"""Compile many JAX programs at once, then time them one at a time."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .clocks import RUN_LENGTH, WARM_UPS, AttributionError, Clock, DeviceClock, Kernel, Sample, describe
from .inputs import Input

Arrays = Mapping[str, jax.Array]
Function = Callable[[Arrays], tuple[jax.Array, ...]]
Surroundings = Callable[[], AbstractContextManager[object]]  # of each turn of a contender

# XLA waits ten seconds before it reports a failed allocation, so a program too large is not even tried.
_MAX_SHARE_OF_MEMORY = 0.55


@dataclass(frozen=True)
class Program:
    """A function of named arrays. All are arguments, so XLA can fold none into a constant.

    The last outputs take the place of the `donated` inputs in the next call.
    """

    function: Function
    inputs: tuple[tuple[str, Input], ...]
    donated: tuple[str, ...] = ()
    cublas_matmuls: bool = False  # every matmul is cuBLAS's, so none hides part of a rotation

    @property
    def options(self) -> dict[str, bool]:
        return {"xla_gpu_enable_triton_gemm": False} if self.cublas_matmuls else {}

    def lower(self) -> jax.stages.Lowered:
        def program(donated: Sequence[jax.Array], kept: Arrays) -> tuple[jax.Array, ...]:
            return self.function({**kept, **dict(zip(self.donated, donated, strict=True))})

        kept = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in self.inputs}
        donated = tuple(kept.pop(name) for name in self.donated)
        return jax.jit(program, donate_argnums=0).lower(donated, kept)

    def bind(self, executable: jax.stages.Compiled, shared: dict[Input, jax.Array]) -> Callable[[], Any]:
        """A call that waits for its outputs. Inputs come from `shared`, which gains the missing ones."""
        inputs = dict(self.inputs)
        donated = tuple(inputs.pop(name).make() for name in self.donated)
        for array in inputs.values():
            if array not in shared:
                shared[array] = array.make()
        kept = {name: shared[array] for name, array in inputs.items()}
        jax.block_until_ready((donated, kept))

        def call() -> Any:
            nonlocal donated
            outputs = executable(donated, kept)
            for output in outputs:
                output.block_until_ready()
            donated = outputs[len(outputs) - len(donated) :]
            return outputs

        return call


@dataclass(frozen=True)
class Contest:
    """Programs that take turns, `rounds` times, so that drift in the machine's speed touches all alike."""

    programs: Sequence[Program]
    rounds: int
    around: Surroundings = nullcontext


Executables = dict[Program, jax.stages.Compiled | Exception]
Outcomes = dict[Program, list[Sample] | Exception]


def current_device() -> jax.Device:
    return jax.config.jax_default_device or jax.devices()[0]


def compile_all(programs: Iterable[Program]) -> Executables:
    """Trace here and compile on all cores. Nothing still runs on return: autotuning uses the GPU."""
    executables: Executables = {}
    pending: dict[Program, Future] = {}
    prepared: set[Input] = set()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for program in dict.fromkeys(programs):
            try:
                pending[program] = pool.submit(program.lower().compile, program.options)
            except Exception as error:
                executables[program] = error
            for _, array in program.inputs:
                if array not in prepared:
                    prepared.add(array)
                    pool.submit(array.prepare())
    return executables | {program: job.exception() or job.result() for program, job in pending.items()}


def time_all(contests: Sequence[Contest], executables: Executables, *, by_wall: bool = False) -> list[Outcomes]:
    """Each contest's samples by program, or the error that took their place."""
    device = current_device()
    clock = Clock() if by_wall or device.platform == "cpu" else DeviceClock(profile, *markers(device))
    shared: dict[Input, jax.Array] = {}
    try:
        with clock.session():
            errors = [_run(contest, index, executables, clock, shared) for index, contest in enumerate(contests)]
    except AttributionError as error:
        print(f"discarding a profile: {describe(error)}", file=sys.stderr, flush=True)
        if len(contests) == 1:
            return [dict.fromkeys(contests[0].programs, error)]
        shared.clear()
        return [time_all([contest], executables)[0] for contest in contests]
    return [
        {program: errors[index].get(program) or clock.samples[index, program] for program in contest.programs}
        for index, contest in enumerate(contests)
    ]


def _run(
    contest: Contest, index: int, executables: Executables, clock: Clock, shared: dict[Input, jax.Array]
) -> dict[Program, Exception]:
    needed = {array for program in contest.programs for _, array in program.inputs}
    for array in shared.keys() - needed:
        del shared[array]
    calls, errors = {}, {}
    for program in contest.programs:
        try:
            call = program.bind(_runnable(executables[program]), shared)
            for _ in range(WARM_UPS):
                call()
            calls[program] = call
        except Exception as error:
            errors[program] = error.with_traceback(None)  # its frames would keep device arrays alive
    for _ in range(contest.rounds):
        for program, call in list(calls.items()):
            try:
                with contest.around():
                    for _ in range(RUN_LENGTH):
                        clock.time((index, program), call)
            except Exception as error:
                errors[program] = error.with_traceback(None)
                del calls[program]
    return errors


def _runnable(executable: jax.stages.Compiled | Exception) -> jax.stages.Compiled:
    if isinstance(executable, Exception):
        raise executable
    memory = executable.memory_analysis()
    needed = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    limit = (current_device().memory_stats() or {}).get("bytes_limit")
    if limit and needed > _MAX_SHARE_OF_MEMORY * limit:
        raise MemoryError(f"not run: it needs {needed / 2**30:.0f} GiB")
    return executable


def on_hopper() -> bool:
    return getattr(current_device(), "compute_capability", None) == "9.0"


@functools.cache
def markers(device: jax.Device) -> list[Callable[[], object]]:
    """XLA names a kernel after its operation, and nothing that is timed counts bits."""
    bits = jax.device_put(np.arange(32, dtype=np.int32), device)
    kernels = [jax.jit(op).lower(bits).compile() for op in (jax.lax.population_count, jax.lax.clz)]
    calls = [lambda kernel=kernel: kernel(bits).block_until_ready() for kernel in kernels]
    for call in calls:
        call()
    return calls


@contextmanager
def profile() -> Iterator[list[Kernel]]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = options.host_tracer_level = 0
    options.enable_hlo_proto = False
    kernels: list[Kernel] = []
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            yield kernels
        path = next(Path(folder).rglob("*.xplane.pb"))
        kernels += device_activity(jax.profiler.ProfileData.from_file(str(path)))


def device_activity(data: jax.profiler.ProfileData) -> list[Kernel]:
    """Kernels, copies and memsets on every stream, those inside CUDA graphs included."""
    return [
        Kernel(event.name, event.start_ns / 1e3, event.start_ns / 1e3 + event.duration_ns / 1e3)
        for plane in data.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
