// The CUDA launchers. They only enqueue kernels on the given stream, so a CUDA graph can capture them.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "cuda/preload.h"
#include "plan/position_problems.h"
#include "plan/rotate/launch.h"

namespace jax_rope::cuda {

// Chooses among the kernels below, and gives jobs that can share a launch to one.
cudaError_t rotate(const Work& work, cudaStream_t stream);

using TiledKernel = void (*)(Launch);
TiledKernel forward_kernel(const KernelShape& shape);
TiledKernel backward_kernel(const KernelShape& shape);

// Takes jobs of any kind that share a dtype.
cudaError_t launch_general(const std::vector<Job>& jobs, cudaStream_t stream);

cudaError_t add_up(const std::vector<Total>& totals, cudaStream_t stream);

cudaError_t packed_positions(const PackedProblem& problem, cudaStream_t stream);
cudaError_t grid_positions(const GridProblem& problem, cudaStream_t stream);

}  // namespace jax_rope::cuda
