// The arithmetic of a norm and of its backward pass, shared by the CPU and CUDA kernels.
#pragma once

#include "math/numbers.h"

namespace jax_rope {

template <class Real>
JAX_ROPE_INLINE Real inverse_sqrt(Real value) {
#ifdef __CUDA_ARCH__
  return rsqrt(value);
#else
  return 1 / std::sqrt(value);
#endif
}

// Means over the channels that one norm covers, where d is a value minus the pivot, and g is its cotangent times its
// weight. A layer norm's pivot is a first estimate of the mean, so that a large mean costs no accuracy. An RMS norm has
// only `squares` and `products`, and the forward pass has no g.
template <class Real>
struct Moments {
  Real pivot = 0;
  Real values = 0, squares = 0;       // Of d and d * d.
  Real cotangents = 0, products = 0;  // Of g and g * d.

  JAX_ROPE_INLINE Moments averaged(Real inverse_count, bool centered) const {
    return {pivot, centered ? values * inverse_count : 0, squares * inverse_count,
            centered ? cotangents * inverse_count : 0, products * inverse_count};
  }
};

constexpr int kMoments = sizeof(Moments<float>) / sizeof(float);

// Normalises by given moments. Its methods take scalars or SIMD vectors. By default it is the identity.
template <class Real>
class Normaliser {
 public:
  Normaliser() = default;

  JAX_ROPE_INLINE Normaliser(const Moments<Real>& means, Real eps) {
    const Real mean = means.values, variance = means.squares - mean * mean;
    // `squares * 0` is NaN if the squares overflowed. Without it rstd would be 0, and the head silently all zeros.
    rstd_ = inverse_sqrt((variance < 0 ? 0 : variance) + eps) + means.squares * 0;
    mean_rstd_ = mean * rstd_;
    // In this order, no factor underflows where the values are large.
    variance_term_ = (means.products - mean * means.cotangents) * rstd_ * rstd_;
    mean_term_ = means.cotangents * rstd_;
  }

  // Before the weight and the bias.
  template <bool kCentered = true, class Values>
  JAX_ROPE_INLINE Values normalised(Values d) const {
    return kCentered ? d * rstd_ - mean_rstd_ : d * rstd_;
  }

  // The cotangent of the norm's input.
  template <bool kCentered = true, class Values>
  JAX_ROPE_INLINE Values pull_back(Values normalised, Values g) const {
    return g * rstd_ - (kCentered ? normalised * variance_term_ + mean_term_ : normalised * variance_term_);
  }

 private:
  Real rstd_ = 1, mean_rstd_ = 0, variance_term_ = 0, mean_term_ = 0;
};

}  // namespace jax_rope
