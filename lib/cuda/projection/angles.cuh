// The epilogue's sources of angles. Each has `at(pair, row, scale)`, which gives a pair's coefficients for one of the
// thread's tokens, from a table or from the exact product of position and frequency. The whole warp must call it.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "math/pair_math.h"

namespace jax_rope::projection {

// Under half pairing a thread has two adjacent pairs. `number` and the two channels, which count from the span's
// start, are then the even one's, and `side` picks one.
struct Pair {
  uint32_t number, a, b;
  int side;
  bool is_interleaved = false;

  __device__ __forceinline__ static Pair interleaved(uint32_t number) { return {number, 2 * number, 0, 0, true}; }
};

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
    // Clamped, since the axes are in device memory, where no handler can check them.
    axes[thread] = is_pair && rotation.axes ? minimum<uint32_t>(rotation.axes[thread], rotation.axis_count - 1) : 0;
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

// The positions of a thread's tokens, read before the matmul ends so that their latency is hidden. With tables, these
// are their rows.
template <class Values>
struct Positions {
  // Stands for any position that needs `Float64Angles`, or is outside the tables. No register is free for a flag.
  static constexpr int32_t kUnusual = INT32_MIN;

  int32_t of_row[Values::kRows];

  template <bool kMayHaveTables>
  __device__ __forceinline__ static Positions read(const Problem& problem, int32_t first_token,
                                                   const PairTable<Values::kHeadDim>& table) {
    const Rotation& rotation = problem.rotation;
    Positions positions;
    unrolled<Values::kRows>([&](int row) {
      const TokenReader<Values> reader(problem, first_token, row);
      const int64_t position = reader.integer(rotation.positions) + reader.integer(rotation.offset);
      int32_t& own = positions.of_row[row];
      own = table.needs_float64 || position != static_cast<int32_t>(position) ? kUnusual : position;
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
  __device__ __forceinline__ Float64Angles(const PairTable<Values::kHeadDim>& table, const Problem& problem,
                                           int32_t first_token)
      : table_(table), rotation_(problem.rotation) {
    unrolled<Values::kRows>([&](int row) {
      const TokenReader<Values> reader(problem, first_token, row);
      positions_[row] = reader.number(rotation_.positions) + reader.number(rotation_.offset);
      frequencies_[row] = rotation_.frequencies + int64_t{reader.index(rotation_.first_row)} * (rotation_.dim / 2);
    });
  }

  __device__ __forceinline__ PairCoefficients<float> at(Pair pair, int row, float scale) const {
    const int32_t number = pair.number + pair.side;
    const double position = __shfl_sync(~0u, positions_[row], table_.axes[number], Values::kLanes);
    const float angle = reduce_angle<float, 4>(position, __ldg(frequencies_[row] + number)).angle;
    const CosSin<float> both{__cosf(angle), __sinf(angle)};
    return pair_coefficients(both, both, scale, false);
  }

 private:
  const PairTable<Values::kHeadDim>& table_;
  const Rotation& rotation_;
  double positions_[Values::kRows];
  const float* frequencies_[Values::kRows];
};

// A token that is outside the tables reads their first row.
template <class Values, DType kEntry, bool kPerChannel>
class TableAngles {
 public:
  __device__ __forceinline__ TableAngles(const Tables& tables, const Positions<Values>& rows) {
    unrolled<Values::kRows>([&](int row) {
      const int64_t first = int64_t{max(rows.of_row[row], 0)} * tables.row_bytes;
      cos_[row] = tables.cos + first, sin_[row] = tables.sin + first;
    });
  }

  __device__ __forceinline__ PairCoefficients<float> at(Pair pair, int row, float scale) const {
    if (kPerChannel) {
      const CosSin<float> a = entries(row, pair.a, pair.side);
      const CosSin<float> b = pair.is_interleaved ? entries(row, pair.a, 1) : entries(row, pair.b, pair.side);
      return pair_coefficients(a, b, scale, false);
    }
    const CosSin<float> both =
        pair.is_interleaved ? CosSin<float>{entry(cos_[row], pair.number), entry(sin_[row], pair.number)}
                            : entries(row, pair.number, pair.side);
    return pair_coefficients(both, both, scale, false);
  }

 private:
  // Both sides make the same loads, which the compiler merges.
  __device__ __forceinline__ CosSin<float> entries(int row, uint32_t even_column, int side) const {
    const float2 cos = read_pair<kEntry>(cos_[row], even_column / 2), sin = read_pair<kEntry>(sin_[row], even_column / 2);
    return side ? CosSin<float>{cos.y, sin.y} : CosSin<float>{cos.x, sin.x};
  }

  __device__ __forceinline__ static float entry(const char* row, uint32_t column) {
    if constexpr (kEntry == DType::kF32) {
      return __ldg(reinterpret_cast<const float*>(row) + column);
    } else {
      return widen_pair<kEntry>(__ldg(reinterpret_cast<const uint16_t*>(row) + column)).x;
    }
  }

  const char *cos_[Values::kRows], *sin_[Values::kRows];
};

// Calls `body` with the `TableAngles` that suits the tables.
template <DType kDType, class Values, class Body>
__device__ __forceinline__ void with_table_angles(const Tables& tables, const Positions<Values>& rows, const Body& body) {
  if (tables.is_float32 && tables.per_channel) return body(TableAngles<Values, DType::kF32, true>(tables, rows));
  if (tables.is_float32) return body(TableAngles<Values, DType::kF32, false>(tables, rows));
  if (tables.per_channel) return body(TableAngles<Values, kDType, true>(tables, rows));
  body(TableAngles<Values, kDType, false>(tables, rows));
}

}  // namespace jax_rope::projection
