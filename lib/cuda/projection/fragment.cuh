// A thread's share of a warp's 16 tokens, as the tensor cores leave it.
//
// The four lanes of a quad hold two tokens, 8 apart. Of every octet of columns, each lane has two neighbours.
#pragma once

#include "cuda/projection/ptx.cuh"
#include "plan/project/tiling.h"

namespace jax_rope::projection {

constexpr int kQuad = 4, kOctet = 8;

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int lane_in_quad() { return threadIdx.x % kQuad; }
__device__ __forceinline__ int fragment_token(int row) { return lane_id() / kQuad + row * kWarpRows / 2; }

template <int kColumns, int kHeadDim>
struct Fragment {
  static constexpr int kHeads = kColumns / kHeadDim, kHeadOctets = kHeadDim / kOctet;

  float (&values)[kColumns / 2];

  // Channel `8 * octet + 2 * lane_in_quad() + side` of a head. All four must be known to the compiler.
  __device__ __forceinline__ float& operator()(int head, int octet, int row, int side) const {
    return values[4 * (head * kHeadOctets + octet) + 2 * row + side];
  }
};

// Shared memory for one value of each octet of each lane.
template <int kColumns>
using Exchange = float[kColumns / kOctet][kWarp];

// Calls `body(0)` to `body(kCount - 1)` in straight-line code, so that what they index stays in registers.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

}  // namespace jax_rope::projection
