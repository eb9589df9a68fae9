// Adds up the slots of partial sums that the backward kernels leave, in a fixed order.
#include <algorithm>

#include "cuda/kernels.h"

namespace jax_rope::cuda {
namespace {

constexpr int kThreads = 1024, kLoads = 16, kTotalsPerLaunch = 16;

struct Totals {
  GradientTotal each[kTotalsPerLaunch];
};

// A block takes `kChannels` channels, and spreads the slots over the rest of its threads.
template <class Real, int kChannels>
__device__ __forceinline__ void sum_channels(const GradientTotal& total, Real* sums) {
  constexpr int kSlotRows = kThreads / kChannels, kAdders = kChannels < kWarpSize ? kWarpSize : kChannels;
  const int32_t column = threadIdx.x % kChannels, row = threadIdx.x / kChannels;
  const int64_t channel = int64_t{blockIdx.x} * kChannels + column, step = kSlotRows * total.width;
  if (channel - column >= total.width) return;
#pragma unroll 1
  for (int64_t number = blockIdx.y; number < total.count; number += gridDim.y) {
    const Real* next = reinterpret_cast<const Real*>(total.sums) + (number * total.slots + row) * total.width + channel;
    Real sum = 0;
#pragma unroll 1
    for (int32_t left = channel < total.width ? total.slots - row : 0; left > 0; left -= kLoads * kSlotRows) {
      Real values[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i, next += step) values[i] = i * kSlotRows < left ? *next : 0;
#pragma unroll
      for (Real value : values) sum += value;
    }
#pragma unroll
    for (int distance = kChannels; distance < kWarpSize; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    __syncthreads();
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (row || channel >= total.width) continue;
#pragma unroll
    for (int other = kAdders; other < kThreads; other += kAdders) sum += sums[other + column];
    store_float(total.result, total.dtype, number * total.width + channel, sum);
  }
}

}  // namespace

template <int kChannels>
__global__ void __launch_bounds__(kThreads) sum_slots_kernel(const __grid_constant__ Totals totals) {
  __shared__ double sums[kThreads];
  const GradientTotal& total = totals.each[blockIdx.z];
  if (total.sums_dtype == DType::kF64) return sum_channels<double, kChannels>(total, sums);
  sum_channels<float, kChannels>(total, reinterpret_cast<float*>(sums));
}

cudaError_t sum_slots(const std::vector<GradientTotal>& totals, cudaStream_t stream) {
  for (size_t first = 0; first < totals.size(); first += kTotalsPerLaunch) {
    Totals some{};
    const uint32_t count = std::min<size_t>(kTotalsPerLaunch, totals.size() - first);
    int64_t width = 1, max_count = 1, channels = 0;
    for (uint32_t i = 0; i < count; ++i) {
      const GradientTotal& total = some.each[i] = totals[first + i];
      width = std::max(width, total.width), max_count = std::max(max_count, total.count),
      channels += total.width * total.count;
    }
    // With few channels the time is all latency, so each gets many threads. With many, one wave of blocks is quicker.
    constexpr int kFew = 8, kMany = 64, kMaxFewChannels = 2048;
    const bool few = channels <= kMaxFewChannels;
    const dim3 grid(ceil_div<int64_t>(width, few ? kFew : kMany), std::min<int64_t>(max_count, 65535), count);
    const auto kernel = few ? preloaded<sum_slots_kernel<kFew>>() : preloaded<sum_slots_kernel<kMany>>();
    kernel<<<grid, kThreads, 0, stream>>>(some);
    if (const cudaError_t error = cudaGetLastError()) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_rope::cuda
