// Tells whether the kernels can run on a device. CMake also compiles this file first, to check nvcc.
#include "cuda/device.h"

namespace jax_rope::cuda {
namespace {

__global__ void empty_kernel() {}

}  // namespace

cudaError_t probe(int device) {
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, empty_kernel);
}

}  // namespace jax_rope::cuda
