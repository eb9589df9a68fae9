#include "cuda/probe.h"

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
