// Adds up the partial sums of weights' gradients, in a fixed order.
#include <algorithm>

#include "cuda/kernels.h"

namespace jax_rope::cuda {
namespace {

// A block takes a few channels and spreads the slots over many threads, as the time is all latency.
constexpr int kChannels = 8, kSlotRows = 64, kLoads = 8;

struct Pools {
  const char* slots;  // [count, slots_in_pool, width]
  char* totals;       // [count, width]
  int64_t count;
  int32_t slots_in_pool, width;
  DType total_dtype;
};

struct AllPools {
  Pools each[kNormedStreams];
};

}  // namespace

template <class Real>
__global__ void __launch_bounds__(kChannels* kSlotRows) slot_sums(const __grid_constant__ AllPools all) {
  __shared__ Real sums[kSlotRows][kChannels];
  const Pools& pools = all.each[blockIdx.z];
  const int32_t channel = blockIdx.x * kChannels + threadIdx.x, row = threadIdx.y;
  for (int64_t pool = blockIdx.y; pool < pools.count; pool += gridDim.y) {
    const Real* slots = reinterpret_cast<const Real*>(pools.slots) + pool * pools.slots_in_pool * pools.width + channel;
    Real sum = 0;
    const int64_t end = channel < pools.width ? pools.slots_in_pool : 0;
    for (int64_t slot = row; slot < end; slot += kLoads * kSlotRows) {
      Real values[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        values[i] = slot + i * kSlotRows < end ? slots[(slot + i * kSlotRows) * pools.width] : 0;
#pragma unroll
      for (Real value : values) sum += value;
    }
#pragma unroll
    for (int rows = kSlotRows / 8; rows; rows /= 8) {
      __syncthreads();
      sums[row][threadIdx.x] = sum;
      __syncthreads();
#pragma unroll
      for (int i = 1; i < 8; ++i) sum += row < rows ? sums[row + i * rows][threadIdx.x] : 0;
    }
    if (row == 0 && channel < pools.width) store(pools.totals, pools.total_dtype, pool * pools.width + channel, sum);
  }
}

cudaError_t add_up_slots(const std::vector<Job>& jobs, cudaStream_t stream) {
  AllPools all{};
  dim3 grid(0, 0, 0);
  for (const Job& job : jobs) {
    if (!job.weight_total) continue;
    all.each[grid.z++] = {job.weight_gradient.data, job.weight_total.data, job.pools(), job.pool.size(), job.width,
                          job.weight_total.dtype};
    grid.x = std::max<uint32_t>(grid.x, ceil_div(job.width, kChannels));
    grid.y = std::max<uint32_t>(grid.y, std::min<int64_t>(job.pools(), 65535));
  }
  if (grid.z == 0) return cudaSuccess;
  const auto kernel = jobs[0].source.dtype == DType::kF64 ? slot_sums<double> : slot_sums<float>;
  kernel<<<grid, dim3(kChannels, kSlotRows), 0, stream>>>(all);
  return cudaGetLastError();
}

}  // namespace jax_rope::cuda
