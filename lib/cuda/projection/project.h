// The launcher of the fused projection. It only enqueues a kernel on the given stream, so a CUDA graph can capture it.
#pragma once

#include <cuda_runtime_api.h>

#include "plan/projection_problem.h"

namespace jax_rope::projection {

// Throws if the current GPU is not Hopper.
cudaError_t project(const Problem& problem, cudaStream_t stream);

}  // namespace jax_rope::projection
