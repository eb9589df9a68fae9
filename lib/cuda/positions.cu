// The CUDA kernels that compute positions. Each thread takes a token, so uneven sequences or images cost no more.
#include <algorithm>

#include "cuda/kernels.h"

namespace jax_rope::cuda {
namespace {

constexpr int kThreads = 128;

template <class Problem>
cudaError_t launch(void (*kernel)(Problem), const Problem& problem, cudaStream_t stream) {
  if (problem.batch == 0) return cudaSuccess;
  const dim3 blocks(ceil_div<int64_t>(problem.tokens, kThreads), std::min<int64_t>(problem.batch, 65535));
  kernel<<<blocks, kThreads, 0, stream>>>(problem);
  return cudaGetLastError();
}

// Each block computes the prefix sum of the grids' sizes for itself, which saves a launch. A thread totals a run of
// grids, the totals are scanned, and each token then searches the runs and walks through one.
__device__ Patch find_patch(const GridPositions& problem, int64_t item, int64_t token) {
  __shared__ int64_t ends[kThreads];
  const int64_t run = ceil_div<int64_t>(problem.grids, kThreads);
  const int all_runs = minimum<int64_t>(problem.grids, kThreads);
  int64_t total = 0;
  for (int64_t grid = threadIdx.x * run; grid < minimum((threadIdx.x + 1) * run, problem.grids); ++grid) {
    total += problem.patches(item, grid);
  }
  for (int distance = 1; distance < 2 * all_runs; distance *= 2) {
    __syncthreads();
    ends[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= distance) total += ends[threadIdx.x - distance];
  }
  const int64_t runs = upper_bound(ends, all_runs, token);
  if (runs == all_runs || token >= problem.tokens) return {};
  int64_t grid = runs * run, number = token - (runs ? ends[runs - 1] : 0);
  while (number >= problem.patches(item, grid)) number -= problem.patches(item, grid++);
  return problem.patch(item, grid, number);
}

}  // namespace

__global__ void __launch_bounds__(kThreads) packed_kernel(const PackedPositions problem) {
  const int64_t token = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (token >= problem.tokens) return;
  for (int64_t item = blockIdx.y; item < problem.batch; item += gridDim.y) problem.write(item, token);
}

__global__ void __launch_bounds__(kThreads) grid_kernel(const GridPositions problem) {
  __shared__ int2 patches[kThreads];
  const int64_t first = int64_t{blockIdx.x} * kThreads, tokens = minimum<int64_t>(kThreads, problem.tokens - first);
  for (int64_t item = blockIdx.y; item < problem.batch; item += gridDim.y) {
    const Patch patch = find_patch(problem, item, first + threadIdx.x);
    if (!problem.frequencies) {
      if (threadIdx.x < tokens) problem.write_ids(item, first + threadIdx.x, patch);
      continue;
    }
    patches[threadIdx.x] = {patch.row, patch.column};
    __syncthreads();  // From here a warp takes one token at a time, so that its stores lie side by side.
    for (int64_t j = threadIdx.x % kWarpSize; j < problem.frequency_count; j += kWarpSize) {
      const float frequency = problem.frequency(item, j);
#pragma unroll 8
      for (int t = threadIdx.x / kWarpSize; t < tokens; t += kThreads / kWarpSize) {
        problem.write_angles(item, first + t, {patches[t].x, patches[t].y}, j, frequency);
      }
    }
    __syncthreads();
  }
}

cudaError_t packed_positions(const PackedPositions& problem, cudaStream_t stream) {
  return launch(preloaded<packed_kernel>(), problem, stream);
}

cudaError_t grid_positions(const GridPositions& problem, cudaStream_t stream) {
  return launch(preloaded<grid_kernel>(), problem, stream);
}

}  // namespace jax_rope::cuda
