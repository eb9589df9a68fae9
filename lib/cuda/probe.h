#pragma once

#include <cuda_runtime_api.h>

namespace jax_rope::cuda {

// Loads an empty kernel that is built as the others are, so it fails wherever they would. It makes `device` current.
cudaError_t probe(int device);

}  // namespace jax_rope::cuda
