// The RMS norm of x, in the split-K kernel. Its weight multiplies x on the way to the tensor cores. Its scale needs all
// of a token's squares, so it waits for the epilogue.
#pragma once

#include "cuda/projection/fragment.cuh"

namespace jax_rope::projection {

// A thread's part of one k-tile of x, as wgmma takes it: two adjacent values for each stripe and row.
using XFragment = uint32_t[kTileK / AccumulatorLayout::kStripe][AccumulatorLayout::kRows];

// One k-tile of the weight, in float32 or in x's dtype.
union alignas(16) InputWeightTile {
  float2 wide[kTileK / 2];
  uint32_t narrow[kTileK / 2];
};

template <DType kDType>
class InputNorm {
  using Layout = AccumulatorLayout;
  static constexpr int kStripes = kTileK / Layout::kStripe;

 public:
  // `width` is how much of the k-tile lies within the hidden width.
  template <int kCount>
  __device__ __forceinline__ void apply(const ChannelNorm& norm, const InputWeightTile& tile, int32_t width,
                                        XFragment& x, float (&accumulators)[kCount]) {
    float2 weights[kStripes];
    unrolled<kStripes>([&](int stripe) { weights[stripe] = {}; });
    const auto read = [&](const auto& entry) {
      unrolled<kStripes>([&](int stripe) {
        if (Layout::kStripe * stripe < width) weights[stripe] = entry(Layout::kLanes * stripe + Layout::lane());
      });
    };
    if (norm.weight.data && norm.weight.is_float32) read([&](int i) { return tile.wide[i]; });
    if (norm.weight.data && !norm.weight.is_float32) read([&](int i) { return widen_pair<kDType>(tile.narrow[i]); });
    const float offset = norm.weight.data ? norm.weight_offset : 1;

    unrolled<Layout::kRows>([&](int row) {
      float2 weighted[kStripes];
      unrolled<kStripes>([&](int stripe) {
        const float2 values = widen_pair<kDType>(x[stripe][row]);
        squares_[row][0] += values.x * values.x, squares_[row][1] += values.y * values.y;
        weighted[stripe] = {values.x * (weights[stripe].x + offset), values.y * (weights[stripe].y + offset)};
      });
      const float factor = kDType == DType::kF16 ? fit_range(row, weighted, accumulators) : 1;
      unrolled<kStripes>([&](int stripe) {
        x[stripe][row] = round_pair<kDType>(weighted[stripe].x * factor, weighted[stripe].y * factor);
      });
    });
  }

  // What the accumulators of a row must be multiplied by in the end.
  __device__ __forceinline__ float unit(int row) const { return kDType == DType::kF16 ? units_[row] : 1; }

  // The whole warp must call it.
  __device__ __forceinline__ float sum_of_squares(int row) const {
    return Layout::sum(squares_[row][0] + squares_[row][1]);
  }

  // Without a norm, the accumulators keep their unit.
  __device__ __forceinline__ explicit InputNorm(bool present) { units_[0] = units_[1] = present ? 0x1p-100f : 1; }

 private:
  // Before the norm's scale, x times the weight may overflow or underflow float16. So each token is counted in a unit
  // that keeps its largest value so far near the top of the range. That is a power of two, so a change rounds nothing.
  // Returns the unit's inverse.
  template <int kCount>
  __device__ __forceinline__ float fit_range(int row, const float2 (&values)[kStripes], float (&accumulators)[kCount]) {
    float largest = 0;
    unrolled<kStripes>([&](int i) { largest = fmaxf(largest, fmaxf(fabsf(values[i].x), fabsf(values[i].y))); });
    largest = Layout::reduce(largest, [](float a, float b) { return fmaxf(a, b); });
    const float unit = fmaxf(units_[row], bit_cast<float>(bit_cast<uint32_t>(largest) & kFloatInfinity) * 0x1p-14f);
    const float inverse = bit_cast<float>(2 * bit_cast<uint32_t>(1.f) - bit_cast<uint32_t>(unit));
    const float change = units_[row] * inverse;
    unrolled<kCount / 2>([&](int i) { accumulators[i / 2 * 4 + 2 * row + i % 2] *= change; });
    units_[row] = unit;
    return inverse;
  }

  float squares_[Layout::kRows][2] = {}, units_[Layout::kRows];
};

}  // namespace jax_rope::projection
