// How the split-K kernel stores a fragment: straight from its registers, into a result or a cache.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "math/quantization.h"

namespace jax_rope::projection {

// A `Destination` of `epilogue.cuh`, for fragments of one row. It finds its addresses when it is made, which can be
// before the values are known.
template <DType kDType, class Values>
class DirectDestination {
 public:
  static_assert(Values::kRows == 1);

  // Unless it `stores`, it only goes through the motions.
  __device__ __forceinline__ DirectDestination(const SplitKPlan& plan, int32_t number, int32_t column, int32_t token,
                                               bool stores, typename Values::Scratch& scratch)
      : projection_(plan.problem.projections[number]),
        cache_(plan.decoding.caches[number]),
        scratch_(scratch),
        column_(column),
        token_(token) {
    const Token at = plan.problem.token(minimum(token, plan.problem.tokens - 1));
    const CacheLocation place = cache_.locate(at);
    const Head head{static_cast<uint32_t>(column / Values::kHeadDim)};
    const bool exists = stores && token < plan.problem.tokens && place.exists;
    heads_ = exists ? (projection_.width - column) / Values::kHeadDim : 0;
    target_ = projection_.target.at(at, head) + place.offset(cache_.strides);
    scale_ = cache_.scale.at(at, head) + place.offset(cache_.scale_strides);
  }

  __device__ __forceinline__ void start_saving(typename Values::Values& values) const {
    unrolled<Values::kHeads>([&](int head) {
      const int64_t column = projection_.columns[column_ + head * Values::kHeadDim];
      store_rounded(Values(values), head, projection_.saved.data + token_ * projection_.saved.row_bytes + column * kElementBytes);
    });
  }

  __device__ __forceinline__ void finish_saving() const {}

  __device__ __forceinline__ auto& scratch() const { return scratch_; }

  __device__ __forceinline__ void finish(typename Values::Values& values) const {
    unrolled<Values::kHeads>([&](int head) {
      char* target = target_ + head * projection_.target.head_stride;
      (projection_.target.dtype == kDType) ? store_rounded(Values(values), head, target)
                                           : store_converted(Values(values), head, target);
    });
  }

 private:
  __device__ __forceinline__ void store_rounded(const Values& fragment, int head, char* target) const {
    unrolled<Values::kHeadStripes>([&](int stripe) {
      const uint32_t pair = round_pair<kDType>(fragment(head, stripe, 0, 0), fragment(head, stripe, 0, 1));
      if (head < heads_) reinterpret_cast<uint32_t*>(target)[Values::kLanes * stripe + Values::lane()] = pair;
    });
  }

  __device__ __forceinline__ void store_converted(const Values& fragment, int head, char* target) const {
    const float scale = scale_of(fragment, head);
    fragment.for_each(head, 0, [&](float value, int stripe, int side) {
      const int channel = Values::kStripe * stripe + 2 * Values::lane() + side;
      if (head < heads_) store(target, projection_.target.dtype, channel, value / scale);
    });
  }

  __device__ __forceinline__ float scale_of(const Values& fragment, int head) const {
    if (!cache_.scale) return 1;
    char* address = scale_ + head * cache_.scale.head_stride;
    if (!cache_.writes_scale) return head < heads_ ? __ldg(reinterpret_cast<const float*>(address)) : 1;
    float largest = 0;
    fragment.for_each(head, 0, [&](float value, int, int) { largest = max_abs(largest, value); });
    largest = Values::reduce(largest, [](float a, float b) { return max_abs(a, b); });
    const float scale = quantization_scale(largest, projection_.target.dtype, cache_.scale.dtype);
    if (head < heads_ && Values::lane() == 0) store_float(address, cache_.scale.dtype, 0, scale);
    return scale;
  }

  const Projection& projection_;
  const CacheWrite& cache_;
  typename Values::Scratch& scratch_;
  int32_t column_, token_;
  int32_t heads_;  // How many of the fragment's heads it stores, or more.
  char *target_, *scale_;
};

}  // namespace jax_rope::projection
