// What happens to a fragment between the product and its store: bias, norm, rotation and multiplier.
//
// Every instruction here takes about a cycle from the tensor cores, even while another warpgroup feeds them.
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
  const Outbox<Tiling>& outbox;
  const Projection& projection = launch.problem.projections[tile.projection];
  const Rotation& rotation = launch.problem.rotation;

  // Returns the results, for the caller to send when that suits the tensor cores.
  __device__ __forceinline__ Parcels<Tiling> run(int32_t token, const Positions& positions) const {
    const bool whole_head = projection.rotates && 2 * rotation.pair_distance == kHeadDim;
    if (projection.bias.data) add_bias();
    Parcels<Tiling> saved{};
    if (projection.saved.data) {
      saved = pack_saved(token);
      outbox.send(saved.first);
      if (Tiling::kTakesTurns) outbox.send(saved.second);  // There are no registers to hold it.
    }
    multiply(projection.multiplier * (whole_head ? rotation.scale : 1));
    if (!Tiling::kTakesTurns) outbox.send(saved.second);

    const bool usual = !positions.any_unusual_in_warp();
    if (whole_head && !rotation.axes && usual) {
      rotator(1).template halves<kHeadDim / 2>(FastAngles<kHeadDim, false>{table, positions});
      return pack_results(token);  // Before the paths join, which would move every value back to its register.
    }
    if (projection.rotates && !usual) {
      rotate_any(rotator(whole_head ? 1 : rotation.scale), CheckedAngles<kHeadDim>{table, launch.problem, token});
    } else if (whole_head) {
      rotator(1).template halves<kHeadDim / 2>(FastAngles<kHeadDim, true>{table, positions});
    } else if (projection.rotates) {
      rotate_otherwise(rotator(rotation.scale), positions);
    }
    return pack_results(token);
  }

 private:
  __device__ __forceinline__ int32_t panel_column(int panel) const { return tile.column + panel * kPanelColumns; }

  // Heads past the last are never stored, and borrow its bias and weight.
  __device__ __forceinline__ int32_t head_column(int head) const {
    return smaller(tile.column + head * kHeadDim, projection.result.width - kHeadDim);
  }

  // Calls `body` with a function that reads a vector's entries for this lane's two channels, in an octet from `first`.
  template <class Body>
  __device__ __forceinline__ static void with_reader(const Vector& vector, const Body& body) {
    const auto load = [&](auto pair, uint32_t first, int octet) {
      return __ldg(reinterpret_cast<const decltype(pair)*>(vector.data) + (first / 2 + lane_in_quad()) + kQuad * octet);
    };
    if (vector.is_float32) return body([&](int32_t first, int octet) { return load(float2{}, first, octet); });
    body([&](int32_t first, int octet) {
      constexpr auto widen = kDType == DType::kBF16 ? from_bf16 : from_f16;
      const uint32_t bits = load(uint32_t{}, first, octet);
      return float2{widen(bits), widen(bits >> 16)};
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

  __device__ __forceinline__ void add_bias() const {
    with_reader(projection.bias, [&](const auto& read) {
      unrolled<kHeads>([&](int head) {
        const int32_t first = projection.columns[head_column(head)];
        for_channels(head, read, first, [](float& value, int, float bias) { value += bias; });
      });
    });
  }

  __device__ __forceinline__ Parcels<Tiling> pack_results(int32_t token) const {
    const auto column_of = [&](int panel) { return panel_column(panel); };
    return pack<kDType, Tiling>(fragment.values, launch.results[tile.projection], token, column_of);
  }

  // A copy to a column outside the matrix is dropped.
  __device__ __forceinline__ Parcels<Tiling> pack_saved(int32_t token) const {
    return pack<kDType, Tiling>(fragment.values, launch.saved[tile.projection], token, [&](int panel) {
      const int32_t column = panel_column(panel);
      return column < projection.result.width ? projection.saved_shift + projection.columns[column]
                                              : projection.saved.width;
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
    return Normaliser<float>({0, 0, sum * (1.0f / kHeadDim)}, projection.norm.eps).unit(1.f);
  }

  // Applies the norm, if there is one, and `factor`. No branch lies between the heads, so their latencies overlap.
  __device__ __forceinline__ void multiply(float factor) const {
    const Norm& norm = projection.norm;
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

  __device__ __forceinline__ Rotator<Tiling::kColumns, kHeadDim> rotator(float scale) const {
    return {fragment, rotation, scale};
  }

  template <class Angles>
  __device__ __forceinline__ void rotate_any(const Rotator<Tiling::kColumns, kHeadDim>& rotator,
                                             const Angles& angles) const {
    if (rotation.pair_distance == 1) return rotator.neighbours(angles);
    outbox.drain();
    rotator.by_exchange(angles, outbox.staging.exchange);
  }

  // Models that turn a part of each head nearly all turn its first half or quarter.
  __device__ __forceinline__ void rotate_otherwise(const Rotator<Tiling::kColumns, kHeadDim>& rotator,
                                                   const Positions& positions) const {
    const FastAngles<kHeadDim, true> angles{table, positions};
    const int32_t distance = rotation.pair_distance;
    const bool front_halves = rotation.start == 0 && rotation.dim == 2 * distance;
    if (distance == 1 && !rotation.axes) {
      rotator.neighbours(FastAngles<kHeadDim, false>{table, positions});
    } else if (front_halves && distance == kHeadDim / 4) {
      rotator.template halves<kHeadDim / 4>(angles);
    } else if (front_halves && distance == kHeadDim / 8) {
      rotator.template halves<kHeadDim / 8>(angles);
    } else {
      rotate_any(rotator, angles);
    }
  }
};

}  // namespace jax_rope::projection
