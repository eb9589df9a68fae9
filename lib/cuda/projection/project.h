// The launcher of the fused projection. It only enqueues a kernel on the given stream, so a CUDA graph can capture it.
#pragma once

#include <cuda_runtime_api.h>

#include "plan/job.h"

namespace jax_rope::projection {

// Throws if the current GPU is not Hopper.
cudaError_t project(const Work& work, cudaStream_t stream);

}  // namespace jax_rope::projection
