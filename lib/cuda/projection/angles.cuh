// The epilogue's sources of angles. Each has `at(pair, row, scale)`, which gives a pair's coefficients for one of the
// thread's tokens, from a table or from the exact product of position and frequency. The whole warp must call it.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "math/pair_math.h"

namespace jax_rope::projection {

// Under half pairing a thread has two adjacent pairs. `number` and the two channels, which count from the span's
// start, are then the even one's, and `side` picks one.
struct Pair {
  static constexpr int kUnknown = -1;

  uint32_t number, a, b;
  int side;
  bool is_interleaved = false;
  int stripe_of_a = kUnknown, stripe_of_b = kUnknown;  // Where the compiler knows them.

  __device__ __forceinline__ static Pair interleaved(uint32_t number, int stripe = kUnknown) {
    return {number, 2 * number, 2 * number, 0, true, stripe, stripe};
  }
};

__device__ __forceinline__ void rotate_pair(const PairCoefficients<float>& rotate, float& a, float& b) {
  const float first = rotate.a(a, b);
  b = rotate.b(b, a), a = first;
}

__device__ __forceinline__ void rotate_pair(const PairCoefficients<float>& rotate, float& a, float& b, bool in_span) {
  float first = a, second = b;
  rotate_pair(rotate, first, second);
  a = select(in_span, first, a), b = select(in_span, second, b);
}

// Clamped, since the axes are in device memory, where no handler can check them.
__device__ __forceinline__ uint32_t axis_of(const Rotation& rotation, uint32_t pair) {
  return rotation.axes ? minimum<uint32_t>(__ldg(rotation.axes + pair), rotation.axis_count - 1) : 0;
}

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

// What a block computes once about the rotation, in shared memory.
template <int kHeadDim>
struct alignas(16) PairTable {
  SplitFrequency frequencies[kHeadDim / 2];
  uint8_t axes[kHeadDim / 2], first_channels[kHeadDim / 2];
  uint32_t needs_float64;  // Set too if some int32 position gives an angle that is NaN or too large.

  // One thread must call this first.
  __device__ __forceinline__ void start(const Rotation& rotation) { needs_float64 = rotation.needs_float64; }

  __device__ __forceinline__ void fill(const Rotation& rotation, int thread) {
    if (thread >= kHeadDim / 2) return;
    const bool is_pair = 2 * thread < rotation.dim;
    const float frequency = is_pair && rotation.frequencies ? rotation.frequencies[thread] : 0;
    axes[thread] = is_pair ? axis_of(rotation, thread) : 0;
    frequencies[thread] = SplitFrequency::of(frequency);
    if (!(fabsf(frequency) * 0x1p31f < kLargestAngle)) atomicOr(&needs_float64, 1);
    first_channels[thread] = thread + thread / rotation.pair_distance * rotation.pair_distance;
  }
};

// Reads the values of one of a thread's tokens. Of the lanes that hold it, lane a reads those on position axis a.
template <class Layout>
struct TokenReader {
  Token token;
  int32_t axis;

  __device__ __forceinline__ TokenReader(const Problem& problem, int32_t first_token, int row)
      : token(problem.token(minimum(first_token + Layout::token(row), problem.tokens - 1))),
        axis(minimum(Layout::lane(), problem.rotation.axis_count - 1)) {}

  __device__ __forceinline__ int32_t index(const TokenValues& values) const {
    return axis * values.axis_stride + token.index[1] * values.outer_stride + token.index[0] * values.inner_stride;
  }

  __device__ __forceinline__ int64_t integer(const TokenValues& values) const {
    return values.data ? __ldg(values.data + index(values)) : index(values);
  }

  __device__ __forceinline__ double number(const TokenValues& values) const {
    const int32_t bits = integer(values);
    return values.is_float ? static_cast<double>(bit_cast<float>(bits)) : bits;
  }
};

// Returns `reader_of(row)`, for a warp whose tokens start at `first_token`.
template <class Layout>
__device__ __forceinline__ auto token_readers(const Problem& problem, int32_t first_token) {
  return [&problem, first_token](int row) { return TokenReader<Layout>(problem, first_token, row); };
}

// The positions of a thread's tokens, read before the matmul ends so that their latency is hidden. With tables, these
// are their rows.
template <class Values>
struct Positions {
  // Stands for any position that needs `Float64Angles`, or is outside the tables. No register is free for a flag.
  static constexpr int32_t kUnusual = INT32_MIN;

  int32_t of_row[Values::kRows];

  template <bool kMayHaveTables, class Readers>
  __device__ __forceinline__ static Positions read(const Rotation& rotation, const Readers& reader_of,
                                                   bool needs_float64) {
    Positions positions;
    unrolled<Values::kRows>([&](int row) {
      const TokenReader<Values> reader = reader_of(row);
      const int64_t position = reader.integer(rotation.positions) + reader.integer(rotation.offset);
      int32_t& own = positions.of_row[row];
      own = needs_float64 || position != static_cast<int32_t>(position) ? kUnusual : position;
      if (kMayHaveTables && rotation.tables.cos) {
        const bool inside = static_cast<uint32_t>(own) < rotation.tables.length;
        own = inside ? own + reader.index(rotation.first_row) : kUnusual;
        if (inside) prefetch_row(rotation.tables, own);
      }
    });
    return positions;
  }

  __device__ __forceinline__ bool any_unusual() const {
    return __any_sync(~0u, minimum(of_row[0], of_row[Values::kRows - 1]) == kUnusual);
  }

 private:
  __device__ __forceinline__ static void prefetch_row(const Tables& tables, int32_t row) {
    const int64_t first = int64_t{row} * tables.row_bytes;
#pragma unroll 1
    for (int32_t byte = kLineBytes * Values::lane(); byte < tables.row_bytes; byte += kLineBytes * Values::kLanes) {
      prefetch_to_l2(tables.cos + first + byte);
      prefetch_to_l2(tables.sin + first + byte);
    }
  }
};

// For positions within int32, and angles that are sure to be in range.
template <class Values, bool kHasAxes>
struct FastAngles {
  const PairTable<Values::kHeadDim>& table;
  Positions<Values> positions;

  __device__ __forceinline__ PairCoefficients<float> at(Pair pair, int row, float scale) const {
    const int32_t own = positions.of_row[row], number = pair.number + pair.side;
    const int32_t position = kHasAxes ? __shfl_sync(~0u, own, table.axes[number], Values::kLanes) : own;
    const CosSin<float> both = hardware_cos_sin(table.frequencies[number].phase(position));
    return pair_coefficients(both, both, scale, false);
  }
};

// For any position plus offset and any frequencies. An angle out of range makes its own pair NaN.
template <class Values>
class Float64Angles {
 public:
  template <class Readers>
  __device__ __forceinline__ Float64Angles(const Rotation& rotation, const Readers& reader_of) : rotation_(rotation) {
    unrolled<Values::kRows>([&](int row) {
      const TokenReader<Values> reader = reader_of(row);
      positions_[row] = reader.number(rotation_.positions) + reader.number(rotation_.offset);
      frequencies_[row] = rotation_.frequencies + int64_t{reader.index(rotation_.first_row)} * (rotation_.dim / 2);
    });
  }

  __device__ __forceinline__ PairCoefficients<float> at(Pair pair, int row, float scale) const {
    const int32_t number = pair.number + pair.side;
    const double position = __shfl_sync(~0u, positions_[row], axis_of(rotation_, number), Values::kLanes);
    const float angle = reduce_angle<float, 4>(position, __ldg(frequencies_[row] + number)).angle;
    const CosSin<float> both{__cosf(angle), __sinf(angle)};
    return pair_coefficients(both, both, scale, false);
  }

 private:
  const Rotation& rotation_;
  double positions_[Values::kRows];
  const float* frequencies_[Values::kRows];
};

}  // namespace jax_rope::projection
