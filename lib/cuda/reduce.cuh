// All-reduces across adjacent threads, in a fixed order.
#pragma once

#include "cuda/tile.cuh"

namespace jax_rope::cuda {

struct Add {
  template <class Real>
  __device__ __forceinline__ Real operator()(Real a, Real b) const {
    return a + b;
  }
};

// Over groups of `lanes` threads, a power of two. The whole warp must call it.
template <class Real, int kCount, class Combine = Add>
__device__ __forceinline__ void reduce_in_warp(Real (&values)[kCount], int lanes, const Combine& combine = {}) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= lanes) break;
#pragma unroll
    for (Real& value : values) value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
}

// Over groups of a job's threads, which may be several whole warps. All of the job's threads must call it.
class Reducer {
 public:
  __device__ __forceinline__ Reducer(const Launch& launch, const TiledJob& job) : launch_(launch), job_(job) {}

  template <int kCount, class Combine = Add>
  __device__ __forceinline__ void reduce(float (&values)[kCount], uint32_t threads, const Combine& combine = {}) {
    reduce_in_warp(values, min(threads, uint32_t{kWarpSize}), combine);
    if (threads <= kWarpSize) return;
    static_assert(kCount * sizeof(float) <= kScratchBytesPerWarp);
    struct alignas(kCount * sizeof(float) < 16 ? kCount * sizeof(float) : 16) Entry {
      float values[kCount];
    };
    // Each job has its own part of the scratch, since other jobs reduce entries of other sizes at the same time.
    static_assert(kScratchBytesPerWarp == kWarpSize);
    const uint32_t start = launch_.scratch_start + job_.first_thread + buffer_, own = threadIdx.x - job_.first_thread;
    Entry* entries = reinterpret_cast<Entry*>(reinterpret_cast<char*>(shared_memory) + start);
    buffer_ ^= kScratchBytes / 2;
    if (threadIdx.x % kWarpSize == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) entries[own / kWarpSize].values[i] = values[i];
    }
    wait_for_job();
    // Most groups are a whole job, which spares the division.
    const Entry* group = entries + (own < threads ? 0 : (own - own % threads) / kWarpSize);
    Entry total = group[0];
#pragma unroll 4
    for (uint32_t warp = 1; warp < threads / kWarpSize; ++warp) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) total.values[i] = combine(total.values[i], group[warp].values[i]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = total.values[i];
  }

 private:
  // A barrier named by a register would make the block reserve all sixteen, and fewer blocks would fit.
  template <int kJob = 0>
  __device__ __forceinline__ void wait_for_job() const {
    if constexpr (kJob + 1 < kMaxJobs) {
      if (job_.number != kJob) return wait_for_job<kJob + 1>();
    }
    asm volatile("bar.sync %0, %1;" : : "n"(kJob + 1), "r"(job_.threads) : "memory");
  }

  const Launch& launch_;
  const TiledJob& job_;
  uint32_t buffer_ = 0;
};

}  // namespace jax_rope::cuda
