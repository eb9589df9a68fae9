// Asks about a device, and loads the kernels on it.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

namespace jax_rope::cuda {

// Of the current device. A query that fails gives 0, and its error surfaces as that of the next launch.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

// Loads an empty kernel that is built as the others are, so it fails wherever they would. It makes `device` current.
cudaError_t probe(int device);

// Loads every kernel on the current device, once. CUDA would load each at its first launch, and loading waits for
// running kernels: if one of those is a collective that waits for this device, several GPUs hang.
void preload_kernels();

// How many are loaded on a device so far.
int count_preloaded(int device);

// Every kernel of this module.
std::vector<const void*>& all_kernels();

template <auto kKernel>
inline const bool kListed = (all_kernels().push_back(reinterpret_cast<const void*>(kKernel)), true);

// Every launch names its kernel through this, which lists it when the module is imported.
template <auto kKernel>
auto preloaded() {
  static_cast<void>(kListed<kKernel>);
  return kKernel;
}

}  // namespace jax_rope::cuda
