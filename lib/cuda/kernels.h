// The CUDA launchers. They only enqueue kernels on the given stream, so a CUDA graph can capture them.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "cuda/launch.h"
#include "position_problems.h"

namespace jax_rope::cuda {

// Chooses among the launchers below, and gives jobs that can share a launch to one.
cudaError_t rotate(const std::vector<Job>& jobs, cudaStream_t stream);

cudaError_t launch_tiled_forward(const Launch& launch, const KernelShape& shape, cudaStream_t stream);
cudaError_t launch_tiled_backward(const Launch& launch, const KernelShape& shape, cudaStream_t stream);

// Takes up to `kStreams` jobs that share a dtype, of any kind.
cudaError_t launch_general(const std::vector<Job>& jobs, cudaStream_t stream);

// Writes the `weight_total` of those that have one.
cudaError_t add_up_slots(const std::vector<Job>& jobs, cudaStream_t stream);

cudaError_t packed_positions(const PackedProblem& problem, cudaStream_t stream);
cudaError_t grid_positions(const GridProblem& problem, cudaStream_t stream);

// As `__CUDA_ARCH__` counts: 800 for sm_80.
int oldest_architecture();

}  // namespace jax_rope::cuda
