"""Holds some of a GPU's multiprocessors from another stream, as a collective does that overlaps with other work."""

import ctypes
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from .timing import current_device

# A block writes its multiprocessor's number plus 1 to flags[1 + block], and sleeps until flags[0] is set or time is up.
PTX = b"""
.version 7.0
.target sm_80
.address_size 64

.visible .entry hold(.param .u64 flags, .param .u64 limit_ns)
{
    .reg .pred %leave;
    .reg .u32 %thread, %block, %place, %stop;
    .reg .u64 %flags, %own, %limit, %now, %deadline;

    mov.u32 %thread, %tid.x;
    setp.ne.u32 %leave, %thread, 0;
    @%leave bra DONE;
    ld.param.u64 %flags, [flags];
    cvta.to.global.u64 %flags, %flags;
    ld.param.u64 %limit, [limit_ns];
    mov.u64 %now, %globaltimer;
    add.u64 %deadline, %now, %limit;
    mov.u32 %block, %ctaid.x;
    mad.wide.u32 %own, %block, 4, %flags;
    mov.u32 %place, %smid;
    add.u32 %place, %place, 1;
    st.volatile.global.u32 [%own+4], %place;
    membar.sys;
WAIT:
    nanosleep.u32 20000;
    ld.volatile.global.u32 %stop, [%flags];
    mov.u64 %now, %globaltimer;
    setp.ne.u32 %leave, %stop, 0;
    setp.ge.or.u64 %leave, %now, %deadline, %leave;
    @!%leave bra WAIT;
DONE:
    barrier.sync 0;
    ret;
}
"""
_THREADS, _SHARED_BYTES = 512, 96 * 1024  # of a block: no matmul's block fits beside it
_MAX_BLOCKS = 1024
_LIMIT_S = 1.0  # Anything that waits for the whole device would otherwise wait for ever.
# From cuda.h.
_STREAM_NON_BLOCKING, _HOST_ALLOC_DEVICE_MAP, _MAX_DYNAMIC_SHARED_SIZE, _NOT_READY = 1, 2, 8, 600


class Holder:
    """The kernel above, on a stream of its own in the primary context, which is XLA's too."""

    def __init__(self, driver: ctypes.CDLL, ordinal: int) -> None:
        self._driver = driver
        self._context, self._kernel, self._stream, self._device_flags = c_void_p(), c_void_p(), c_void_p(), c_uint64()
        device, module, host_flags = c_int(), c_void_p(), c_void_p()
        flags_type = c_uint32 * (1 + _MAX_BLOCKS)
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleLoadData", byref(module), PTX)
        self._call("cuModuleGetFunction", byref(self._kernel), module, b"hold")
        self._call("cuFuncSetAttribute", self._kernel, _MAX_DYNAMIC_SHARED_SIZE, _SHARED_BYTES)
        self._call("cuStreamCreate", byref(self._stream), _STREAM_NON_BLOCKING)
        self._call("cuMemHostAlloc", byref(host_flags), c_size_t(ctypes.sizeof(flags_type)), _HOST_ALLOC_DEVICE_MAP)
        self._call("cuMemHostGetDevicePointer_v2", byref(self._device_flags), host_flags, 0)
        self._flags = flags_type.from_address(host_flags.value)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")

    @contextmanager
    def holding(self, count: int) -> Iterator[None]:
        """Raises an error unless `count` multiprocessors were held from start to end."""
        flags, limit_ns = self._flags, c_uint64(round(_LIMIT_S * 1e9))
        flags[: 1 + count] = [0] * (1 + count)
        parameters = (c_void_p * 2)(ctypes.addressof(self._device_flags), ctypes.addressof(limit_ns))
        shape = count, 1, 1, _THREADS, 1, 1, _SHARED_BYTES
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuLaunchKernel", self._kernel, *shape, self._stream, parameters, None)
        try:
            deadline = time.monotonic() + _LIMIT_S
            while not all(flags[1 : 1 + count]) and time.monotonic() < deadline:
                time.sleep(1e-4)
            if (held := len(set(flags[1 : 1 + count]) - {0})) < count:
                raise RuntimeError(f"only {held} of {count} multiprocessors were held")
            yield
            if self._driver.cuStreamQuery(self._stream) != _NOT_READY:
                raise RuntimeError("the multiprocessors were let go before the timing ended")
        finally:
            flags[0] = 1
            self._call("cuStreamSynchronize", self._stream)


@functools.cache
def _holder(ordinal: int) -> Holder:
    return Holder(ctypes.CDLL("libcuda.so.1"), ordinal)


@contextmanager
def multiprocessors_held(count: int) -> Iterator[None]:
    with _holder(current_device().local_hardware_id).holding(count):
        yield
