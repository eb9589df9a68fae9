// Chooses a tiled kernel for some jobs, and the shape of its tiles.
#pragma once

#include <optional>
#include <vector>

#include "cuda/launch.h"

namespace jax_rope::cuda {

// The jobs must be able to join one another. Returns nothing if no tiled kernel can do them.
std::optional<KernelShape> plan_launch(const std::vector<Job>& jobs, const Gpu& gpu, Launch& launch);

}  // namespace jax_rope::cuda
