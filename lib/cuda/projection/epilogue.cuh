// What happens to a fragment between the product and its store: bias, norm, rotation and multiplier.
//
// Every instruction here costs time, even beside another warpgroup's product, so the factors are gathered into one.
#pragma once

#include "cuda/projection/outbox.cuh"
#include "cuda/projection/rotation.cuh"
#include "math/norm_math.h"

namespace jax_rope::projection {

template <DType kDType, int kHeadDim, class Tiling>
struct Epilogue {
  using Values = Fragment<Tiling::kColumns, kHeadDim>;
  static constexpr int kHeads = Values::kHeads, kHeadOctets = Values::kHeadOctets;

  Values fragment;
  const Launch& launch;
  const BlockTile& tile;
  const PairTable<kHeadDim>& table;
  Outbox<kDType, Tiling>& outbox;
  const Projection& projection = launch.problem.projections[tile.projection];
  const Rotation& rotation = launch.problem.rotation;

  __device__ __forceinline__ void run(int32_t token, const Positions& positions) const {
    const bool whole_head = projection.rotates && 2 * rotation.pair_distance == kHeadDim;
    if (projection.bias.data) add_bias();
    if (projection.saved.data) save(token);
    multiply(projection.multiplier * (whole_head ? table.scale : 1));
    outbox.flush();
    const Rotator<Tiling::kColumns, kHeadDim> rotator{fragment, rotation, table, positions};
    if (whole_head) {
      rotation.axes ? rotator.template halves<kHeadDim / 2, true>(1) : rotator.template halves<kHeadDim / 2, false>(1);
    } else if (projection.rotates) {
      rotate_otherwise(rotator);
    }
    outbox.put(fragment.values, launch.results[tile.projection], token, [&](int panel) { return panel_column(panel); });
  }

 private:
  __device__ __forceinline__ int32_t panel_column(int panel) const { return tile.column + panel * kPanelColumns; }

  // Heads past the last are never stored, and borrow its bias and weight.
  __device__ __forceinline__ int32_t head_column(int head) const {
    return smaller(tile.column + head * kHeadDim, projection.result.width - kHeadDim);
  }

  // Calls `body(value, row, entry)` on every value of a head, with its channel's entry among those from `first` on.
  template <class Body>
  __device__ __forceinline__ void for_channels(int head, const Vector& vector, int32_t first, const Body& body) const {
    const auto with = [&](const auto* pairs, const auto& widen) {
      pairs += static_cast<uint32_t>(first) / 2 + lane_in_quad();
      unrolled<kHeadOctets>([&](int octet) {
        const float2 entries = widen(__ldg(pairs + kQuad * octet));
        unrolled<4>([&](int i) { body(fragment(head, octet, i / 2, i % 2), i / 2, i % 2 ? entries.y : entries.x); });
      });
    };
    if (vector.is_float32) return with(reinterpret_cast<const float2*>(vector.data), [](float2 pair) { return pair; });
    with(reinterpret_cast<const uint32_t*>(vector.data), [](uint32_t bits) {
      constexpr auto widen = kDType == DType::kBF16 ? from_bf16 : from_f16;
      return float2{widen(bits), widen(bits >> 16)};
    });
  }

  __device__ __forceinline__ void add_bias() const {
    unrolled<kHeads>([&](int head) {
      const int32_t first = projection.columns[head_column(head)];
      for_channels(head, projection.bias, first, [](float& value, int, float bias) { value += bias; });
    });
  }

  // A copy to a column outside the matrix is dropped.
  __device__ __forceinline__ void save(int32_t token) const {
    outbox.put(fragment.values, launch.saved[tile.projection], token, [&](int panel) {
      const int32_t column = panel_column(panel);
      return column < projection.result.width ? projection.saved_shift + projection.columns[column] : projection.saved.width;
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
    return inverse_root(sum * (1.0f / kHeadDim) + projection.norm.eps);
  }

  // Applies the norm, if there is one, and `factor`.
  __device__ __forceinline__ void multiply(float factor) const {
    const Norm& norm = projection.norm;
    unrolled<kHeads>([&](int head) {
      float of_row[2] = {factor, factor};
      if (norm.present) unrolled<2>([&](int row) { of_row[row] *= inverse_rms_of(head, row); });
      const float offsets[2] = {norm.weight_offset * of_row[0], norm.weight_offset * of_row[1]};
      if (norm.weight.data) {
        for_channels(head, norm.weight, norm.weight_per_head ? head_column(head) : 0,
                     [&](float& value, int row, float weight) { value *= fmaf(weight, of_row[row], offsets[row]); });
      }
      // As an `else`, this would make the compiler spill registers.
      if (__any_sync(~0u, !norm.weight.data && (norm.present || factor != 1))) {
        unrolled<4 * kHeadOctets>([&](int i) { fragment(head, i / 4, i / 2 % 2, i % 2) *= of_row[i / 2 % 2]; });
      }
    });
  }

  // Models that turn a part of each head nearly all turn its first half or quarter.
  __device__ __forceinline__ void rotate_otherwise(const Rotator<Tiling::kColumns, kHeadDim>& rotator) const {
    const int32_t distance = rotation.pair_distance;
    const bool front_halves = rotation.start == 0 && rotation.dim == 2 * distance;
    if (distance == 1) {
      rotation.axes ? rotator.template neighbours<true>(table.scale) : rotator.template neighbours<false>(table.scale);
    } else if (front_halves && distance == kHeadDim / 4) {
      rotator.template halves<kHeadDim / 4, true>(table.scale);
    } else if (front_halves && distance == kHeadDim / 8) {
      rotator.template halves<kHeadDim / 8, true>(table.scale);
    } else {
      rotator.by_exchange(table.scale, outbox.drain().exchange);
    }
  }
};

}  // namespace jax_rope::projection
