// A thread to a token, so the time follows the token count however uneven the sequences or images are.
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

// Each block adds up the grids for itself, which saves a launch: a thread totals a run of them, the runs are scanned,
// and a token then searches the runs and walks through one.
__device__ Patch find_patch(const GridProblem& problem, int64_t item, int64_t token) {
  __shared__ int64_t ends[kThreads];
  const int64_t run = ceil_div<int64_t>(problem.grids, kThreads);
  const int all_runs = smaller<int64_t>(problem.grids, kThreads);
  int64_t total = 0;
  for (int64_t grid = threadIdx.x * run; grid < smaller((threadIdx.x + 1) * run, problem.grids); ++grid) {
    total += problem.patches(item, grid);
  }
  for (int distance = 1; distance < 2 * all_runs; distance *= 2) {
    __syncthreads();
    ends[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= distance) total += ends[threadIdx.x - distance];
  }
  const int64_t runs = runs_before(ends, all_runs, token);
  if (runs == all_runs || token >= problem.tokens) return {};
  int64_t grid = runs * run, number = token - (runs ? ends[runs - 1] : 0);
  while (number >= problem.patches(item, grid)) number -= problem.patches(item, grid++);
  return problem.patch(item, grid, number);
}

}  // namespace

__global__ void __launch_bounds__(kThreads) packed_kernel(const PackedProblem problem) {
  const int64_t token = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (token >= problem.tokens) return;
  for (int64_t item = blockIdx.y; item < problem.batch; item += gridDim.y) problem.write(item, token);
}

__global__ void __launch_bounds__(kThreads) grid_kernel(const GridProblem problem) {
  __shared__ int2 patches[kThreads];
  const int64_t first = int64_t{blockIdx.x} * kThreads, tokens = smaller<int64_t>(kThreads, problem.tokens - first);
  for (int64_t item = blockIdx.y; item < problem.batch; item += gridDim.y) {
    const Patch patch = find_patch(problem, item, first + threadIdx.x);
    if (!problem.frequencies) {
      if (threadIdx.x < tokens) problem.write_ids(item, first + threadIdx.x, patch);
      continue;
    }
    patches[threadIdx.x] = {patch.row, patch.column};
    __syncthreads();  // From here a warp takes one token at a time, so that its stores lie side by side.
    for (int64_t j = threadIdx.x % kWarp; j < problem.frequency_count; j += kWarp) {
      const float frequency = problem.frequency(item, j);
#pragma unroll 8
      for (int t = threadIdx.x / kWarp; t < tokens; t += kThreads / kWarp) {
        problem.write_angles(item, first + t, {patches[t].x, patches[t].y}, j, frequency);
      }
    }
    __syncthreads();
  }
}

cudaError_t packed_positions(const PackedProblem& problem, cudaStream_t stream) {
  return launch(preloaded<packed_kernel>(), problem, stream);
}

cudaError_t grid_positions(const GridProblem& problem, cudaStream_t stream) {
  return launch(preloaded<grid_kernel>(), problem, stream);
}

}  // namespace jax_rope::cuda
