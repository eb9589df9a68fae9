// The epilogue's steps beside the rotation: bias and norm. Each changes a fragment in place, whatever matmul made it.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "math/norm_math.h"

namespace jax_rope::projection {

// A fragment, and which of a projection's heads it holds.
template <DType kDType, class Values>
struct HeadSteps {
  static constexpr int kHeads = Values::kHeads, kHeadDim = Values::kHeadDim, kRows = Values::kRows;

  Values fragment;
  const Projection& projection;
  int32_t first_column;

  __device__ __forceinline__ void add_bias() const {
    with_reader(projection.bias, [&](const auto& read) {
      unrolled<kHeads>([&](int head) {
        const int32_t first = projection.columns[head_column(head)];
        for_channels(head, read, first, [](float& value, int, float bias) { value += bias; });
      });
    });
  }

  // Applies the RMS norm, if there is one, and `factor`. No branch lies between the heads, so their latencies overlap.
  __device__ __forceinline__ void rms_norm_and_scale(float factor) const {
    const ChannelNorm& norm = projection.norm;
    if (norm.weight.data) {
      with_reader(norm.weight, [&](const auto& read) {
        float of_row[kHeads][kRows];
        for_heads([&](int head, int row) { of_row[head][row] = factor * inverse_rms_of(head, row); });
        unrolled<kHeads>([&](int head) {
          for_channels(head, read, first_entry(norm.weight, head), [&](float& value, int row, float weight) {
            value *= fmaf(weight, of_row[head][row], norm.weight_offset * of_row[head][row]);
          });
        });
      });
    }
    // As an `else`, this would make the compiler spill registers.
    if (__any_sync(~0u, !norm.weight.data && (norm.present || factor != 1))) {
      for_heads([&](int head, int row) {
        const float of_row = norm.present ? factor * inverse_rms_of(head, row) : factor;
        fragment.for_each(head, row, [&](float& value, int, int) { value *= of_row; });
      });
    }
  }

  // The same for either kind of norm.
  __device__ __forceinline__ void norm_and_scale(float factor) const {
    const ChannelNorm& norm = projection.norm;
    if (norm.centered) subtract_means();
    rms_norm_and_scale(factor);
    if (!norm.bias.data) return;
    with_reader(norm.bias, [&](const auto& read) {
      unrolled<kHeads>([&](int head) {
        const int32_t first = first_entry(norm.bias, head);
        for_channels(head, read, first, [&](float& value, int, float bias) { value = fmaf(bias, factor, value); });
      });
    });
  }

  __device__ __forceinline__ void scale(float factor) const {
    for_heads(
        [&](int head, int row) { fragment.for_each(head, row, [&](float& value, int, int) { value *= factor; }); });
  }

  __device__ __forceinline__ void subtract_means() const {
    for_heads([&](int head, int row) {
      const float mean = mean_of(head, row, [](float value) { return value; });
      fragment.for_each(head, row, [&](float& value, int, int) { value -= mean; });
    });
  }

  __device__ __forceinline__ float inverse_rms_of(int head, int row) const {
    const float squares = mean_of(head, row, [](float value) { return value * value; });
    return Normaliser<float>({0, 0, squares}, projection.norm.eps).normalised(1.f);
  }

 private:
  template <class Body>
  __device__ __forceinline__ static void for_heads(const Body& body) {
    unrolled<kHeads * kRows>([&](int i) { body(i / kRows, i % kRows); });
  }

  // Heads past the last are never stored. They read the last one's bias and weight, to stay inside the buffers.
  __device__ __forceinline__ int32_t head_column(int head) const {
    return minimum(first_column + head * kHeadDim, projection.width - kHeadDim);
  }

  __device__ __forceinline__ int32_t first_entry(const ChannelArray& array, int head) const {
    return array.per_head ? head_column(head) : 0;
  }

  // Calls `body` with `read(first, stripe)`, which gives this lane's two entries of that stripe, counted from `first`.
  template <class Body>
  __device__ __forceinline__ static void with_reader(const ChannelArray& array, const Body& body) {
    const auto reader = [&](auto dtype) {
      return [&](uint32_t first, int stripe) {
        constexpr DType kEntry = decltype(dtype)::value;
        const char* own = array.data + size_t{first / 2 + Values::lane()} * (2 * size_of(kEntry));
        return read_pair<kEntry>(own, Values::kLanes * stripe);
      };
    };
    if (array.is_float32) return body(reader(std::integral_constant<DType, DType::kF32>{}));
    body(reader(std::integral_constant<DType, kDType>{}));
  }

  // Calls `body(value, row, entry)` on every value of a head.
  template <class Reader, class Body>
  __device__ __forceinline__ void for_channels(int head, const Reader& read, int32_t first, const Body& body) const {
    unrolled<Values::kHeadStripes>([&](int stripe) {
      const float2 entries = read(first, stripe);
      unrolled<2 * kRows>(
          [&](int i) { body(fragment(head, stripe, i / 2, i % 2), i / 2, i % 2 ? entries.y : entries.x); });
    });
  }

  template <class Term>
  __device__ __forceinline__ float mean_of(int head, int row, const Term& term) const {
    float sides[2] = {};
    fragment.for_each(head, row, [&](float value, int, int side) { sides[side] += term(value); });
    return Values::sum(sides[0] + sides[1]) * (1.0f / kHeadDim);
  }
};

}  // namespace jax_rope::projection
