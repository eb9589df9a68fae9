// The epilogue of the split-K kernel, where its latency adds to the kernel's time. It has the steps and the sources of
// angles of `epilogue.cuh`, but reads every operand into registers before the sums are known.
//
// The sums come from shared memory, so a lane can take whole pairs, and no pairing needs a method of its own.
#pragma once

#include "cuda/projection/steps.cuh"
#include "cuda/projection/tables.cuh"
#include "math/quantization.h"

namespace jax_rope::projection {

template <DType kDType, int kHeadDim>
class PreparedEpilogue {
 public:
  using Values = Fragment<TokenLayout<kWarpSize / SplitK::kWarpTokens, 1>, SplitK::columns(kHeadDim), kHeadDim>;
  // Value `head * kHeadValues + i` of a fragment is at `channels[i]` of that head. Values 2p and 2p + 1 are partners.
  static constexpr int kHeads = Values::kHeads, kHeadValues = kHeadDim / Values::kLanes, kPairs = kHeadValues / 2;

  // What a lane needs to know about its token.
  struct Tokens {
    PairCoefficients<float> coefficients[kPairs];
    char *target, *scale_or_saved;
    int32_t stored_heads;  // How many of the fragment's heads are stored, or more.
  };

  uint32_t channels[kHeadValues];

  // For the tile of projection `number` that starts at `column`.
  __device__ __forceinline__ PreparedEpilogue(const SplitKPlan& plan, int32_t number, int32_t column)
      : problem_(plan.problem),
        projection_(plan.problem.projections[number]),
        cache_(plan.decoding.caches[number]),
        column_(column) {
    const Rotation& rotation = problem_.rotation;
    const uint32_t dim = projection_.rotates ? rotation.dim : 0, start = projection_.rotates ? rotation.start : 0;
    unrolled<kPairs>([&](int i) {
      const uint32_t pair = pair_number(i), distance = rotation.pair_distance;
      const uint32_t block = pair * plan.distance_inverse >> 16;
      in_span_[i] = 2 * pair < dim;
      channels[2 * i] = in_span_[i] ? start + pair + block * distance : 2 * pair - (start ? dim : 0);
      channels[2 * i + 1] = channels[2 * i] + (in_span_[i] ? distance : 1);
    });
    const ChannelNorm& norm = projection_.norm;
    read(projection_.bias, bias_, [&](int32_t first) { return projection_.columns[first]; });
    read(norm.weight, weight_, [](int32_t first) { return first; });
    read(norm.bias, norm_bias_, [](int32_t first) { return first; });
  }

  // For the warp's tokens, from `first` on. The whole warp must call it.
  __device__ __forceinline__ Tokens prepare(int32_t first) const {
    const int32_t token = first + Values::token(0);
    const TokenReader<Values> reader(problem_, first, 0);
    const CacheLocation place = cache_.locate(reader.token);
    const Head head{static_cast<uint32_t>(column_) / kHeadDim};
    Tokens own{};
    if (projection_.rotates) find_angles(reader, own.coefficients);
    own.stored_heads = token < problem_.tokens && place.exists ? (projection_.width - column_) / kHeadDim : 0;
    own.target = projection_.target.at(reader.token, head) + place.offset(cache_.strides);
    own.scale_or_saved = projection_.saved.data + token * projection_.saved.row_bytes;
    if (cache_.scale) own.scale_or_saved = cache_.scale.at(reader.token, head) + place.offset(cache_.scale_strides);
    return own;
  }

  // The product is `factor` times the sums.
  __device__ __forceinline__ void finish(const Tokens& own, typename Values::Values& values, float factor) const {
    const ChannelNorm& norm = projection_.norm;
    const HeadSteps<kDType, Values> heads{Values(values), projection_, column_};
    const float offset = norm.weight.data ? norm.weight_offset : 1, multiplier = projection_.multiplier;
    for_values([&](int, int i) { values[i] = fmaf(values[i], factor, bias_[i]); });
    if (__builtin_expect(norm.after_rope || norm.centered || projection_.saved.data, false)) {
      if (projection_.saved.data) save(own, values);
      if (norm.after_rope) rotate(own, values, true);
      if (norm.centered) heads.subtract_means();
    }
    float scales[kHeads];
    unrolled<kHeads>([&](int head) { scales[head] = select(norm.present, heads.inverse_rms_of(head, 0), 1); });
    for_values([&](int head, int i) {
      values[i] = fmaf(values[i] * scales[head], (weight_[i] + offset) * multiplier, norm_bias_[i] * multiplier);
    });
    rotate(own, values, !norm.after_rope);
    if (__builtin_expect(projection_.target.dtype != kDType, false)) return store_converted(own, values);
    unrolled<kHeads>(
        [&](int head) { store_head(own, values, head, own.target + head * projection_.target.head_stride, kDType); });
  }

 private:
  __device__ __forceinline__ static uint32_t pair_number(int i) { return Values::kLanes * i + Values::lane(); }

  // Calls `body(head, i)` for each of a fragment's values.
  template <class Body>
  __device__ __forceinline__ static void for_values(const Body& body) {
    unrolled<kHeads * kHeadValues>([&](int i) { body(i / kHeadValues, i); });
  }

  // Heads past the last are never stored. They read the last one's entries, to stay inside the buffers.
  template <class Place>
  __device__ __forceinline__ void read(const ChannelArray& array, typename Values::Values& entries,
                                       const Place& place) const {
    const auto read_as = [&](DType dtype) {
      for_values([&](int head, int i) {
        const int32_t first =
            array.per_head ? place(minimum(column_ + head * kHeadDim, projection_.width - kHeadDim)) : 0;
        entries[i] = load<float>(array.data, dtype, first + channels[i % kHeadValues]);
      });
    };
    for (float& entry : entries) entry = 0;
    if (array.data) array.is_float32 ? read_as(DType::kF32) : read_as(kDType);
  }

  __device__ __forceinline__ void find_angles(const TokenReader<Values>& reader,
                                              PairCoefficients<float> (&coefficients)[kPairs]) const {
    const Rotation& rotation = problem_.rotation;
    const auto find = [&](const auto& angles, float scale) {
      unrolled<kPairs>([&](int i) {
        const uint32_t number = in_span_[i] ? pair_number(i) : 0,
                       a = in_span_[i] ? channels[2 * i] - rotation.start : 0;
        const Pair half{number & ~1u, a & ~1u, (a & ~1u) + rotation.pair_distance, static_cast<int>(number % 2)};
        coefficients[i] = angles.at(rotation.pair_distance == 1 ? Pair::interleaved(number) : half, 0, scale);
      });
    };
    if (rotation.tables.cos) {
      const auto rows = Positions<Values>::template read<true>(rotation, [&](int) { return reader; }, false);
      const float scale = rows.of_row[0] == rows.kUnusual ? NAN : rotation.scale;
      with_table_angles<kDType>(rotation.tables, rows, [&](const auto& angles) { find(angles, scale); });
    } else {
      find(Float64Angles<Values>(rotation, [&](int) { return reader; }), rotation.scale);
    }
  }

  __device__ __forceinline__ void rotate(const Tokens& own, typename Values::Values& values, bool is_due) const {
    unrolled<kHeads * kPairs>([&](int i) {
      rotate_pair(own.coefficients[i % kPairs], values[2 * i], values[2 * i + 1], is_due && in_span_[i % kPairs]);
    });
  }

  __device__ __forceinline__ void store_head(const Tokens& own, const typename Values::Values& values, int head,
                                             char* target, DType dtype, float scale = 1) const {
    __builtin_assume(__isGlobal(target));
    if (head >= own.stored_heads) return;
    unrolled<kHeadValues>([&](int i) { store(target, dtype, channels[i], values[head * kHeadValues + i] / scale); });
  }

  __device__ __forceinline__ void save(const Tokens& own, const typename Values::Values& values) const {
    unrolled<kHeads>([&](int head) {
      const int64_t column = projection_.columns[column_ + head * kHeadDim];
      store_head(own, values, head, own.scale_or_saved + column * kElementBytes, kDType);
    });
  }

  __device__ __forceinline__ void store_converted(const Tokens& own, const typename Values::Values& values) const {
    const DType dtype = projection_.target.dtype;
    unrolled<kHeads>([&](int head) {
      char *target = own.target + head * projection_.target.head_stride,
           *address = own.scale_or_saved + head * cache_.scale.head_stride;
      float scale = 1;
      if (cache_.writes_scale) {
        float largest = 0;
        unrolled<kHeadValues>([&](int i) { largest = max_abs(largest, values[head * kHeadValues + i]); });
        largest = Values::reduce(largest, [](float a, float b) { return max_abs(a, b); });
        scale = quantization_scale(largest, dtype, cache_.scale.dtype);
        if (head < own.stored_heads && Values::lane() == 0) store_float(address, cache_.scale.dtype, 0, scale);
      } else if (cache_.scale && head < own.stored_heads) {
        scale = load<float>(address, DType::kF32, 0);
      }
      if (dtype == DType::kS8) return store_head(own, values, head, target, DType::kS8, scale);
      if (dtype == DType::kF8) return store_head(own, values, head, target, DType::kF8, scale);
      store_head(own, values, head, target, dtype);
    });
  }

  const Problem& problem_;
  const Projection& projection_;
  const CacheWrite& cache_;
  const int32_t column_;
  bool in_span_[kPairs];
  typename Values::Values bias_, weight_, norm_bias_;
};

}  // namespace jax_rope::projection
