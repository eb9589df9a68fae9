// Each token's positions, each pair's frequency, and the cosine and sine of their exact product.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "math/pair_math.h"

namespace jax_rope::projection {

// `Turns` cut down for an epilogue: int32 positions alone, and the hardware's sine and cosine in place of series.
struct alignas(8) QuickTurns {
  int32_t low, high;  // `low` is signed too, so that negative positions need no correction.

  __device__ __forceinline__ static QuickTurns of(float frequency) {
    const uint64_t fraction = Turns(frequency).fraction();
    return {static_cast<int32_t>(fraction), static_cast<int32_t>((fraction + (1u << 31)) >> 32)};
  }

  __device__ __forceinline__ PairCoefficients<float> at(int32_t position, float scale) const {
    const int32_t phase = static_cast<uint32_t>(position) * high + __mulhi(position, low);
    const CosSin<float> both = hardware_cos_sin(phase);
    return pair_coefficients(both, both, scale, false);
  }
};

// What an even channel belongs to. Under half pairing, the next channel has the next pair and the next partner.
struct alignas(4) Link {
  uint8_t pair, partner, in_span, is_second;
};

template <int kHeadDim>
struct alignas(16) PairTable {
  QuickTurns turns[kHeadDim / 2];
  Link links[kHeadDim / 2];
  uint8_t axes[kHeadDim / 2];
  float scale;  // NaN if a frequency is NaN or too large, which `QuickTurns` cannot show.

  // `scale` must be set first.
  __device__ __forceinline__ void fill(const Rotation& rotation, int thread) {
    if (thread >= kHeadDim / 2) return;
    const bool is_pair = 2 * thread < rotation.dim;
    const float frequency = is_pair ? rotation.frequencies[thread] : 0;
    turns[thread] = QuickTurns::of(frequency);
    if (!(fabsf(frequency) < kLargestAngle)) atomicExch(&scale, NAN);
    // The axes are in device memory, so no handler has checked them.
    axes[thread] = is_pair && rotation.axes ? smaller<uint32_t>(rotation.axes[thread], rotation.axis_count - 1) : 0;

    const uint32_t channel = 2 * thread, inside = channel - rotation.start, distance = rotation.pair_distance;
    Link link{};
    if (inside < rotation.dim) {
      link.in_span = true;
      link.is_second = inside / distance % 2;
      link.pair = inside / (2 * distance) * distance + inside % distance;
      link.partner = link.is_second ? channel - distance : channel + distance;
    }
    links[thread] = link;
  }
};

// The positions of a thread's two tokens. Lane a of each quad holds those on axis a.
struct Positions {
  int32_t of_row[2];

  // Where an offset takes a position out of int32, the block's `scale` becomes NaN. No register is free to say more.
  __device__ __forceinline__ static Positions read(const Problem& problem, int32_t first_token, float& scale) {
    const Rotation& rotation = problem.rotation;
    const int32_t axis = smaller(lane_in_quad(), rotation.axis_count - 1);
    Positions positions;
    unrolled<2>([&](int row) {
      const uint32_t token = smaller(first_token + fragment_token(row), problem.tokens - 1);
      const int32_t outer = token / rotation.inner_tokens, inner = token % rotation.inner_tokens;
      const auto value = [&](const TokenValues& values) -> uint32_t {
        const int32_t index = axis * values.axis_stride + outer * values.outer_stride + inner * values.inner_stride;
        return values.data ? __ldg(values.data + index) : index;
      };
      const uint32_t position = value(rotation.positions), offset = value(rotation.offset), sum = position + offset;
      if (static_cast<int32_t>((position ^ sum) & (offset ^ sum)) < 0) atomicExch(&scale, NAN);
      positions.of_row[row] = sum;
    });
    return positions;
  }

  // The whole warp must call it.
  __device__ __forceinline__ int32_t on_axis(int axis, int row) const {
    return __shfl_sync(~0u, of_row[row], axis, kQuad);
  }
};

}  // namespace jax_rope::projection
