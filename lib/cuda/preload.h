// Loads the kernels before a program runs. CUDA would load each at its first launch, and loading waits for running
// kernels: if one of those is a collective that waits for this device, several GPUs hang.
#pragma once

#include <vector>

namespace jax_rope::cuda {

// Loads them all on the current device, unless that has been done.
void preload_kernels();

// How many are loaded on a device so far.
int count_preloaded(int device);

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
