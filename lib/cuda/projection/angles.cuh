// The epilogue's sources of angles. Each gives `at(pair, row, scale)`: the rotation of a pair of one of a thread's two
// tokens, by the exact product of its position and frequency. The whole warp must call it.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "math/pair_math.h"

namespace jax_rope::projection {

// `Turns` as two halves, for 32-bit multiplies.
struct alignas(8) SplitTurns {
  int32_t low, high;  // `low` is signed too, so that negative positions need no correction.

  __device__ __forceinline__ static SplitTurns of(float frequency) {
    const uint64_t fraction = Turns(frequency).fraction();
    return {static_cast<int32_t>(fraction), static_cast<int32_t>((fraction + (1u << 31)) >> 32)};
  }

  // Counts 2^32 to a turn.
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

// What a block works out once about the rope, in shared memory.
template <int kHeadDim>
struct alignas(16) PairTable {
  SplitTurns turns[kHeadDim / 2];
  ChannelPair of_channel[kHeadDim / 2];
  uint8_t axes[kHeadDim / 2];
  uint32_t may_leave_range;  // Whether some int32 position gives an angle that is NaN or too large.

  // `may_leave_range` must be cleared first.
  __device__ __forceinline__ void fill(const Rotation& rotation, int thread) {
    if (thread >= kHeadDim / 2) return;
    const bool is_pair = 2 * thread < rotation.dim;
    const float frequency = is_pair ? rotation.frequencies[thread] : 0;
    turns[thread] = SplitTurns::of(frequency);
    if (!(fabsf(frequency) * 0x1p31f < kLargestAngle)) atomicOr(&may_leave_range, 1);
    // The axes are in device memory, so no handler has checked them.
    axes[thread] = is_pair && rotation.axes ? smaller<uint32_t>(rotation.axes[thread], rotation.axis_count - 1) : 0;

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
  const int32_t axis = smaller(lane_in_quad(), rotation.axis_count - 1);
  const uint32_t token = smaller(first_token + fragment_token(row), problem.tokens - 1);
  const int32_t outer = token / rotation.inner_tokens, inner = token % rotation.inner_tokens;
  const auto value = [&](const TokenValues& values) -> int64_t {
    const int32_t index = axis * values.axis_stride + outer * values.outer_stride + inner * values.inner_stride;
    return values.data ? __ldg(values.data + index) : index;
  };
  return value(rotation.positions) + value(rotation.offset);
}

// Those of a thread's two tokens, read before the matmul ends and kept in two registers.
struct Positions {
  // Stands for any position that `FastAngles` cannot take. No register is free for a flag.
  static constexpr int32_t kUnusual = INT32_MIN;

  int32_t of_row[2];

  __device__ __forceinline__ static Positions read(const Problem& problem, int32_t first_token, bool may_leave_range) {
    Positions positions;
    unrolled<2>([&](int row) {
      const int64_t position = read_position(problem, first_token, row);
      positions.of_row[row] = may_leave_range || position != static_cast<int32_t>(position) ? kUnusual : position;
    });
    return positions;
  }

  __device__ __forceinline__ bool any_unusual_in_warp() const {
    return __any_sync(~0u, smaller(of_row[0], of_row[1]) == kUnusual);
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
    return coefficients_at(table.turns[pair].phase(position), scale);
  }
};

// For any position plus offset and any frequency. As in `Turns::at`, an angle out of range makes its own pair NaN.
template <int kHeadDim>
struct CheckedAngles {
  const PairTable<kHeadDim>& table;
  const Problem& problem;
  int32_t first_token;
  int64_t positions[2] = {read_position(problem, first_token, 0), read_position(problem, first_token, 1)};

  __device__ __forceinline__ PairCoefficients<float> at(int pair, int row, float scale) const {
    const int64_t position = __shfl_sync(~0u, positions[row], table.axes[pair], kQuad);
    const int32_t low = position, high = (position - low) >> 32;
    const SplitTurns turns = table.turns[pair];
    const int32_t phase = turns.phase(low) + static_cast<uint32_t>(high) * turns.low;
    const float frequency = __ldg(problem.rotation.frequencies + smaller(pair, problem.rotation.dim / 2 - 1));
    return coefficients_at(is_in_range(low, high, frequency) ? phase : NAN, scale);
  }
};

}  // namespace jax_rope::projection
