#pragma once

#include <cuda.h>

#include "plan/project/tiling.h"

namespace jax_rope::projection {

// The kernel's parameter: the plan, and its matrices as TMA describes them.
struct Launch {
  CUtensorMap x, weights[kMaxProjections], results[kMaxProjections], saved[kMaxProjections];
  Plan plan;
};

}  // namespace jax_rope::projection
