// A fragment is one thread's accumulators, in wgmma's layout. A warp holds 16 tokens.
//
// A quad is four adjacent lanes, and holds two tokens that are 8 apart: rows 0 and 1. An octet is 8 adjacent columns,
// of which each lane of the quad holds two: sides 0 and 1.
#pragma once

#include "cuda/projection/ptx.cuh"
#include "plan/project/plan.h"

namespace jax_rope::projection {

constexpr int kQuad = 4, kOctet = 8;

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarpSize; }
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

// Shared memory through which lanes swap partner channels: one value for each octet of each lane.
template <int kColumns>
using PartnerScratch = float[kColumns / kOctet][kWarpSize];

// Calls `body(0)` to `body(kCount - 1)` in straight-line code, so that what they index stays in registers.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

}  // namespace jax_rope::projection
