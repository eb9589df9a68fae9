// Goes from a `LaunchConfig` to an instantiation of a tiled kernel. Only the builds that are listed get compiled.
#pragma once

#include "cuda/kernels.h"
#include "cuda/vector.cuh"

namespace jax_rope::cuda {

// Returns `kernel_of(vector, features)`, called with the config's `Vector` type and its features as a constant.
template <const auto& kBuilds, size_t kNumber = 0, int kBytes = 16, class KernelOf>
TiledKernel find_build(const LaunchConfig& config, const KernelOf& kernel_of) {
  constexpr std::integral_constant<Features, kBuilds[kNumber].features> features;
  if constexpr (kNumber + 1 < std::size(kBuilds)) {
    if (config.features != features) return find_build<kBuilds, kNumber + 1>(config, kernel_of);
  }
  if constexpr (kBytes > kBuilds[kNumber].min_vector_bytes) {
    if (config.vector_bytes < kBytes) return find_build<kBuilds, kNumber, kBytes / 2>(config, kernel_of);
  }
  if constexpr (kBytes >= 8) {
    if (config.dtype == DType::kF32) return kernel_of(Vector<DType::kF32, kBytes / 4>{}, features);
  }
  if (config.dtype == DType::kF16) return kernel_of(Vector<DType::kF16, kBytes / 2>{}, features);
  return kernel_of(Vector<DType::kBF16, kBytes / 2>{}, features);
}

}  // namespace jax_rope::cuda
