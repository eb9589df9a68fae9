// The FFI targets that each backend handles.
#pragma once

#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jax_rope {

struct Target {
  const char* name;
  int version;
  XLA_FFI_Handler* handler;
};

namespace cpu {
std::vector<Target> targets();
// Never part of a program: see `cpu/gpu_plans.cc`.
std::vector<Target> gpu_plans();
}  // namespace cpu

namespace cuda {
std::vector<Target> targets();
// XLA calls it on each device before any of a program's kernels run.
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame);
}  // namespace cuda

}  // namespace jax_rope
