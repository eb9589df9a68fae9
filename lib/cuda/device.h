#pragma once

#include <cuda_runtime_api.h>

namespace jax_rope::cuda {

// Of the current device. A query that fails gives 0, and its error surfaces as that of the next launch.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

}  // namespace jax_rope::cuda
