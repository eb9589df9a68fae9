// Keeps the list of all kernels, and loads them once on each device.
#include "cuda/device.h"

#include <map>
#include <mutex>

namespace jax_rope::cuda {
namespace {

std::mutex mutex;
std::map<int, int> count_by_device;

}  // namespace

std::vector<const void*>& all_kernels() {
  static std::vector<const void*> kernels;
  return kernels;
}

void preload_kernels() {
  int device = 0;
  cudaGetDevice(&device);
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = count_by_device.try_emplace(device);
  if (!is_new) return;
  cudaFuncAttributes attributes;
  for (const void* kernel : all_kernels()) entry->second += cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess;
  cudaGetLastError();  // Hopper's kernels load on no other GPU. That is an error only if one is launched.
}

int count_preloaded(int device) {
  const std::lock_guard lock(mutex);
  return count_by_device.count(device) ? count_by_device[device] : 0;
}

}  // namespace jax_rope::cuda
