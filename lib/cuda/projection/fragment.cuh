// A fragment is one thread's share of some tokens' heads.
//
// `kLanes` adjacent lanes hold `kRows` tokens together. A stripe is 2 * kLanes adjacent columns, of which each of those
// lanes holds two: sides 0 and 1.
#pragma once

#include "cuda/projection/ptx.cuh"
#include "plan/project/plan.h"

namespace jax_rope::projection {

__device__ __forceinline__ int lane_id() { return threadIdx.x % kWarpSize; }

// Calls `body(0)` to `body(kCount - 1)` in straight-line code, so that what they index stays in registers.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(const Body& body) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) body(i);
}

template <int kLaneCount, int kRowCount>
struct TokenLayout {
  static constexpr int kLanes = kLaneCount, kRows = kRowCount, kStripe = 2 * kLanes;

  // Among the lanes that hold its tokens.
  __device__ __forceinline__ static int lane() { return threadIdx.x % kLanes; }

  // Among the warp's tokens.
  __device__ __forceinline__ static int token(int row) { return lane_id() / kLanes + row * (kWarpSize / kLanes); }

  // Combines the values of the lanes that hold one token. The whole warp must call it.
  template <class Combine>
  __device__ __forceinline__ static float reduce(float value, const Combine& combine) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      value = combine(value, __shfl_xor_sync(~0u, value, distance));
    return value;
  }

  __device__ __forceinline__ static float sum(float value) {
    return reduce(value, [](float a, float b) { return a + b; });
  }
};

// That of wgmma's accumulators: a warp holds 16 tokens.
using AccumulatorLayout = TokenLayout<4, 2>;

template <class Tokens, int kColumnCount, int kHeadWidth>
struct Fragment : Tokens {
  using Layout = Tokens;
  static constexpr int kColumns = kColumnCount, kHeadDim = kHeadWidth;
  static constexpr int kHeads = kColumns / kHeadDim, kHeadStripes = kHeadDim / Layout::kStripe;
  using Values = float[Layout::kRows * kColumns / Layout::kLanes];
  // Shared memory in which lanes reach partner channels: one value for each stripe of each lane.
  using Scratch = float[kColumns / Layout::kStripe][kWarpSize];

  Values& values;

  __device__ __forceinline__ explicit Fragment(Values& values) : values(values) {}

  // Channel `kStripe * stripe + 2 * lane() + side` of a head. All four must be known to the compiler.
  __device__ __forceinline__ float& operator()(int head, int stripe, int row, int side) const {
    return values[2 * (Layout::kRows * (head * kHeadStripes + stripe) + row) + side];
  }

  // Calls `body(value, stripe, side)` on the values of one head of one token.
  template <class Body>
  __device__ __forceinline__ void for_each(int head, int row, const Body& body) const {
    unrolled<2 * kHeadStripes>([&](int i) { body((*this)(head, i / 2, row, i % 2), i / 2, i % 2); });
  }
};

// Two adjacent values of 16 bits, and back.
template <DType kDType>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  if constexpr (kDType == DType::kBF16) return bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
  return bit_cast<uint32_t>(__floats2half2_rn(low, high));
}

template <DType kDType>
__device__ __forceinline__ float2 widen_pair(uint32_t bits) {
  if constexpr (kDType == DType::kBF16) return {bit_cast<float>(bits << 16), bit_cast<float>(bits & 0xFFFF0000)};
  return __half22float2(bit_cast<__half2>(bits));
}

// Entries `2 * index` and the next of an array in global memory.
template <DType kDType>
__device__ __forceinline__ float2 read_pair(const char* array, uint32_t index) {
  if constexpr (kDType == DType::kF32) {
    return __ldg(reinterpret_cast<const float2*>(array) + index);
  } else {
    return widen_pair<kDType>(__ldg(reinterpret_cast<const uint32_t*>(array) + index));
  }
}

}  // namespace jax_rope::projection
