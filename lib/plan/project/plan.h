// Plans the launches of the fused projection. It is plain C++, so it can be tested with no GPU.
#pragma once

#include <vector>

#include "plan/job.h"
#include "plan/project/tiling.h"

namespace jax_rope::projection {

// Jobs that share x share a launch. Throws on one that the kernel does not accept, as no other kernel multiplies.
std::vector<Plan> plan_launches(const std::vector<Job>& jobs, int multiprocessors);

}  // namespace jax_rope::projection
