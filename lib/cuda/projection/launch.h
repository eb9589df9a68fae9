// The parameter of the fused projection's kernel: the plan, and a TMA descriptor for each of its matrices.
#pragma once

#include <cuda.h>

#include "plan/project/plan.h"

namespace jax_rope::projection {

struct Launch {
  CUtensorMap x, weights[kMaxProjections], results[kMaxProjections], saved[kMaxProjections];
  Plan plan;
};

}  // namespace jax_rope::projection
