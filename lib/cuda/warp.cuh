#pragma once

namespace jax_rope::cuda {

// Sums each value over groups of `lanes` threads, a power of two. The whole warp must call it.
template <class Real, int kCount>
__device__ __forceinline__ void sum_over_lanes(Real (&values)[kCount], int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance; distance /= 2) {
#pragma unroll
    for (Real& value : values) value += __shfl_xor_sync(~0u, value, distance);
  }
}

}  // namespace jax_rope::cuda
