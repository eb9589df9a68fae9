// The epilogue's steps before the rotation: bias and norm. Each changes a fragment in place, whatever matmul made it.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "math/norm_math.h"

namespace jax_rope::projection {

// A fragment, and which of a projection's heads it holds.
template <DType kDType, int kColumns, int kHeadDim>
struct HeadSteps {
  using Values = Fragment<kColumns, kHeadDim>;
  static constexpr int kHeads = Values::kHeads, kHeadOctets = Values::kHeadOctets;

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

  // Applies the norm, if there is one, and `factor`. No branch lies between the heads, so their latencies overlap.
  __device__ __forceinline__ void normalise_and_scale(float factor) const {
    const RmsNorm& norm = projection.norm;
    if (norm.weight.data) {
      with_reader(norm.weight, [&](const auto& read) {
        float of_row[kHeads][2];
        unrolled<2 * kHeads>([&](int i) { of_row[i / 2][i % 2] = factor * inverse_rms_of(i / 2, i % 2); });
        unrolled<kHeads>([&](int head) {
          const float offsets[2] = {norm.weight_offset * of_row[head][0], norm.weight_offset * of_row[head][1]};
          for_channels(
              head, read, norm.weight_per_head ? head_column(head) : 0,
              [&](float& value, int row, float weight) { value *= fmaf(weight, of_row[head][row], offsets[row]); });
        });
      });
    }
    // As an `else`, this would make the compiler spill registers.
    if (__any_sync(~0u, !norm.weight.data && (norm.present || factor != 1))) {
      unrolled<2 * kHeads>([&](int i) {
        const int head = i / 2, row = i % 2;
        const float of_row = norm.present ? factor * inverse_rms_of(head, row) : factor;
        unrolled<2 * kHeadOctets>([&](int j) { fragment(head, j / 2, row, j % 2) *= of_row; });
      });
    }
  }

 private:
  // Heads past the last are never stored. They read the last one's bias and weight, to stay inside the buffers.
  __device__ __forceinline__ int32_t head_column(int head) const {
    return minimum(first_column + head * kHeadDim, projection.result.width - kHeadDim);
  }

  // Calls `body` with `read(first, octet)`, which gives this lane's two entries of that octet, counted from `first`.
  template <class Body>
  __device__ __forceinline__ static void with_reader(const ChannelArray& vector, const Body& body) {
    const auto load = [&](auto pair, uint32_t first, int octet) {
      return __ldg(reinterpret_cast<const decltype(pair)*>(vector.data) + (first / 2 + lane_in_quad()) + kQuad * octet);
    };
    if (vector.is_float32) return body([&](int32_t first, int octet) { return load(float2{}, first, octet); });
    body([&](int32_t first, int octet) {
      constexpr auto to_float = kDType == DType::kBF16 ? from_bf16 : from_f16;
      const uint32_t bits = load(uint32_t{}, first, octet);
      return float2{to_float(bits), to_float(bits >> 16)};
    });
  }

  // Calls `body(value, row, entry)` on every value of a head.
  template <class Reader, class Body>
  __device__ __forceinline__ void for_channels(int head, const Reader& read, int32_t first, const Body& body) const {
    unrolled<kHeadOctets>([&](int octet) {
      const float2 entries = read(first, octet);
      unrolled<4>([&](int i) { body(fragment(head, octet, i / 2, i % 2), i / 2, i % 2 ? entries.y : entries.x); });
    });
  }

  __device__ __forceinline__ float inverse_rms_of(int head, int row) const {
    float sides[2] = {};
    unrolled<2 * kHeadOctets>([&](int i) {
      const float value = fragment(head, i / 2, row, i % 2);
      sides[i % 2] += value * value;
    });
    float sum = sides[0] + sides[1];
    sum += __shfl_xor_sync(~0u, sum, 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    return Normaliser<float>({0, 0, sum * (1.0f / kHeadDim)}, projection.norm.eps).normalised(1.f);
  }
};

}  // namespace jax_rope::projection
