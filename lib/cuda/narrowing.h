// Decides whether jobs fit the narrow form of a `Launch`, and puts them in it. The rest take the general kernel.
#pragma once

#include <vector>

#include "cuda/launch.h"

namespace jax_rope::cuda {

// Whether `job` can be one more stream beside `others`: it shares their dtype, tokens and angles.
bool can_join(const std::vector<Job>& others, const Job& job);

// Whether the tiled kernels can do the job with vectors of this many channels.
bool fits(const Job& job, int vector);

// Fills in all but the shape of a tile and what follows from it.
Launch narrowed(const std::vector<Job>& jobs, int vector);

}  // namespace jax_rope::cuda
