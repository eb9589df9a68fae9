// The FFI handlers. Each backend defines them in its own module, which keeps them hidden from the other.
#pragma once

#include "xla/ffi/api/c_api.h"

extern "C" XLA_FFI_Error* JaxRopeRotateV1(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxRopeRotateV2(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxRopePackedPositions(XLA_FFI_CallFrame* frame);
extern "C" XLA_FFI_Error* JaxRopeGridPositions(XLA_FFI_CallFrame* frame);

// In the CUDA module alone. XLA calls it on each device before any of a program's kernels run.
extern "C" XLA_FFI_Error* JaxRopeInitialize(XLA_FFI_CallFrame* frame);

// In the CUDA module alone, if it was built for Hopper.
extern "C" XLA_FFI_Error* JaxRopeProject(XLA_FFI_CallFrame* frame);

// In the CPU module alone, and never part of a program: see `cpu/gpu_plan.cc`.
extern "C" XLA_FFI_Error* JaxRopeGpuPlan(XLA_FFI_CallFrame* frame);
