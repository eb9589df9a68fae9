// The source of angles that reads them from tables.
#pragma once

#include "cuda/projection/angles.cuh"

namespace jax_rope::projection {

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
    const auto of_two = [&](uint32_t column, int stripe, int side) {
      const float2 cos = read<2>(cos_[row], column, stripe), sin = read<2>(sin_[row], column, stripe);
      return side ? CosSin<float>{cos.y, sin.y} : CosSin<float>{cos.x, sin.x};
    };
    if (kPerChannel) {
      const CosSin<float> b = of_two(pair.b, pair.stripe_of_b, pair.is_interleaved || pair.side);
      return pair_coefficients(of_two(pair.a, pair.stripe_of_a, pair.side), b, scale, false);
    }
    const auto one = [&](const char* table) { return read<1>(table, pair.number, pair.stripe_of_a).x; };
    const CosSin<float> both = pair.is_interleaved ? CosSin<float>{one(cos_[row]), one(sin_[row])}
                                                   : of_two(pair.number, pair.stripe_of_a, pair.side);
    return pair_coefficients(both, both, scale, false);
  }

 private:
  // Reads `kCount` adjacent entries. The compiler merges the loads and shuffles that several calls repeat.
  template <int kCount>
  __device__ __forceinline__ static float2 read(const char* row, uint32_t column, int stripe) {
    constexpr int kBytes = kCount * size_of(kEntry);
    using Bits = std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>;
    const Bits* entries = reinterpret_cast<const Bits*>(row);
    Bits bits = __ldg(stripe == Pair::kUnknown ? entries + column / kCount
                                               : entries + Values::lane() + Values::kLanes * stripe);
    if constexpr (kBytes == 4 && Values::kLanes == 4) {
      if (stripe != Pair::kUnknown) bits = read_transposed(row, stripe);
    }
    if constexpr (kEntry != DType::kF32) return widen_pair<kEntry>(bits);
    if constexpr (kEntry == DType::kF32 && kCount == 2) return bit_cast<float2>(bits);
    if constexpr (kEntry == DType::kF32 && kCount == 1) return {bit_cast<float>(bits)};
  }

  // Four bytes to a lane would use half of each sector. So a token's four lanes read a stripe each, and transpose them.
  __device__ __forceinline__ static uint32_t read_transposed(const char* row, int stripe) {
    const uint4 own = __ldg(reinterpret_cast<const uint4*>(row) + Values::lane() + stripe / 4 * 4);
    uint32_t words[] = {own.x, own.y, own.z, own.w};
    const auto swap = [&](int low, int high) {
      const bool is_high = Values::lane() & (high - low);
      const uint32_t moved = mergeable_shuffle_xor(is_high ? words[low] : words[high], high - low);
      words[low] = is_high ? moved : words[low], words[high] = is_high ? words[high] : moved;
    };
    swap(0, 1), swap(2, 3), swap(0, 2), swap(1, 3);
    return words[stripe % 4];
  }

  const char *cos_[Values::kRows], *sin_[Values::kRows];
};

// Calls `body` with the `TableAngles` that suits the tables.
template <DType kDType, class Values, class Body>
__device__ __forceinline__ auto with_table_angles(const Tables& tables, const Positions<Values>& rows,
                                                  const Body& body) {
  if (tables.is_float32 && tables.per_channel) return body(TableAngles<Values, DType::kF32, true>(tables, rows));
  if (tables.is_float32) return body(TableAngles<Values, DType::kF32, false>(tables, rows));
  if (tables.per_channel) return body(TableAngles<Values, kDType, true>(tables, rows));
  return body(TableAngles<Values, kDType, false>(tables, rows));
}

}  // namespace jax_rope::projection
