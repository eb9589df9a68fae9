// The epilogue's sources of angles. Each has `at(pair, row, scale)`, which gives a pair's coefficients for one of the
// thread's two tokens, from the exact product of position and frequency. The whole warp must call it.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "math/pair_math.h"

namespace jax_rope::projection {

// A `FixedPointFrequency` in two halves, for 32-bit multiplies.
struct alignas(8) SplitFrequency {
  int32_t low, high;  // `low` is signed too, so that negative positions need no correction.

  __device__ __forceinline__ static SplitFrequency of(float frequency) {
    const uint64_t fraction = FixedPointFrequency(frequency).fraction();
    return {static_cast<int32_t>(fraction), static_cast<int32_t>((fraction + (1u << 31)) >> 32)};
  }

  // In units of 2^-32 turns.
  __device__ __forceinline__ int32_t phase(int32_t position) const {
    return static_cast<uint32_t>(position) * high + __mulhi(position, low);
  }
};

__device__ __forceinline__ PairCoefficients<float> coefficients_at(float phase, float scale) {
  const CosSin<float> both = hardware_cos_sin(phase);
  return pair_coefficients(both, both, scale, false);
}

// The pair that an even channel belongs to. Under half pairing, the next channel has the next pair and partner.
struct alignas(4) ChannelPair {
  uint8_t pair, partner, in_span, is_second;
};

// What a block computes once about the rotation, in shared memory.
template <int kHeadDim>
struct alignas(16) PairTable {
  SplitFrequency frequencies[kHeadDim / 2];
  ChannelPair of_channel[kHeadDim / 2];
  uint8_t axes[kHeadDim / 2];
  uint32_t may_leave_range;  // Whether some int32 position gives an angle that is NaN or too large.

  // `may_leave_range` must be cleared first.
  __device__ __forceinline__ void fill(const Rotation& rotation, int thread) {
    if (thread >= kHeadDim / 2) return;
    const bool is_pair = 2 * thread < rotation.dim;
    const float frequency = is_pair ? rotation.frequencies[thread] : 0;
    frequencies[thread] = SplitFrequency::of(frequency);
    if (!(fabsf(frequency) * 0x1p31f < kLargestAngle)) atomicOr(&may_leave_range, 1);
    // Clamped, since the axes are in device memory, where no handler can check them.
    axes[thread] = is_pair && rotation.axes ? minimum<uint32_t>(rotation.axes[thread], rotation.axis_count - 1) : 0;

    const uint32_t channel = 2 * thread, inside = channel - rotation.start, distance = rotation.pair_distance;
    ChannelPair own{};
    if (inside < rotation.dim) {
      own.in_span = true;
      own.is_second = inside / distance % 2;
      own.pair = inside / (2 * distance) * distance + inside % distance;
      own.partner = own.is_second ? channel - distance : channel + distance;
    }
    of_channel[thread] = own;
  }
};

// The position plus offset of one of a thread's two tokens. Lane a of each quad reads that on axis a.
__device__ __forceinline__ int64_t read_position(const Problem& problem, int32_t first_token, int row) {
  const Rotation& rotation = problem.rotation;
  const int32_t axis = minimum(lane_in_quad(), rotation.axis_count - 1);
  const uint32_t token = minimum(first_token + fragment_token(row), problem.tokens - 1);
  const int32_t outer = token / rotation.inner_tokens, inner = token % rotation.inner_tokens;
  const auto value = [&](const TokenValues& values) -> int64_t {
    const int32_t index = axis * values.axis_stride + outer * values.outer_stride + inner * values.inner_stride;
    return values.data ? __ldg(values.data + index) : index;
  };
  return value(rotation.positions) + value(rotation.offset);
}

// The positions of a thread's two tokens, read before the matmul ends so that their latency is hidden.
struct Positions {
  // Stands for any position that needs `CheckedAngles`. No register is free for a flag.
  static constexpr int32_t kNeedsCheck = INT32_MIN;

  int32_t of_row[2];

  __device__ __forceinline__ static Positions read(const Problem& problem, int32_t first_token, bool may_leave_range) {
    Positions positions;
    unrolled<2>([&](int row) {
      const int64_t position = read_position(problem, first_token, row);
      positions.of_row[row] = may_leave_range || position != static_cast<int32_t>(position) ? kNeedsCheck : position;
    });
    return positions;
  }

  __device__ __forceinline__ bool any_needs_check() const {
    return __any_sync(~0u, minimum(of_row[0], of_row[1]) == kNeedsCheck);
  }
};

// For positions within int32, and angles that are sure to be in range.
template <int kHeadDim, bool kHasAxes>
struct FastAngles {
  const PairTable<kHeadDim>& table;
  Positions positions;

  __device__ __forceinline__ PairCoefficients<float> at(int pair, int row, float scale) const {
    const int32_t own = positions.of_row[row];
    const int32_t position = kHasAxes ? __shfl_sync(~0u, own, table.axes[pair], kQuad) : own;
    return coefficients_at(table.frequencies[pair].phase(position), scale);
  }
};

// For any position plus offset and any frequency. An angle out of range makes its own pair NaN.
template <int kHeadDim>
struct CheckedAngles {
  const PairTable<kHeadDim>& table;
  const Problem& problem;
  int32_t first_token;
  int64_t positions[2] = {read_position(problem, first_token, 0), read_position(problem, first_token, 1)};

  __device__ __forceinline__ PairCoefficients<float> at(int pair, int row, float scale) const {
    const int64_t position = __shfl_sync(~0u, positions[row], table.axes[pair], kQuad);
    const int32_t low = position, high = (position - low) >> 32;
    const SplitFrequency split = table.frequencies[pair];
    const int32_t phase = split.phase(low) + static_cast<uint32_t>(high) * split.low;
    const float frequency = __ldg(problem.rotation.frequencies + minimum(pair, problem.rotation.dim / 2 - 1));
    return coefficients_at(is_in_range(low, high, frequency) ? phase : NAN, scale);
  }
};

}  // namespace jax_rope::projection
