// The CUDA launchers. They only enqueue kernels on the given stream, so a CUDA graph can capture them.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "cuda/device.h"
#include "plan/positions.h"
#include "plan/rotate/launch.h"

namespace jax_rope::cuda {

cudaError_t copy(const std::vector<Copy>& copies, cudaStream_t stream);

// Groups the jobs into launches, and runs each with one of the three kernels below.
cudaError_t rotate(const Work& work, cudaStream_t stream);

using TiledKernel = void (*)(Launch);
TiledKernel forward_kernel(const LaunchConfig& config);
TiledKernel backward_kernel(const LaunchConfig& config);

// Takes jobs of any kind that share a dtype.
cudaError_t launch_general(const std::vector<Job>& jobs, cudaStream_t stream);

cudaError_t sum_slots(const std::vector<GradientTotal>& totals, cudaStream_t stream);

cudaError_t packed_positions(const PackedPositions& problem, cudaStream_t stream);
cudaError_t grid_positions(const GridPositions& problem, cudaStream_t stream);

// The fused projection. It is compiled only for Hopper, and throws on any other GPU.
cudaError_t project(const Work& work, cudaStream_t stream);

}  // namespace jax_rope::cuda
