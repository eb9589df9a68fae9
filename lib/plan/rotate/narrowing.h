// Decides whether jobs fit the narrow form of a `Launch`, and puts them in it. The rest take the general kernel.
#pragma once

#include <vector>

#include "plan/rotate/launch.h"

namespace jax_rope::cuda {

// Whether `job` can share a launch with `others`: it has their dtype, tokens and angles.
bool can_join(const std::vector<Job>& others, const Job& job);

// Whether the tiled kernels can do the job with vectors of this many channels.
bool fits(const Job& job, int vector);

// What a kernel must handle to do these jobs. It may fold their weights only if `may_fold`.
Features features_needed(const std::vector<Job>& jobs, int vector, bool may_fold);

// Threads that add up a sum together are a power of two within a warp, or else whole warps.
int64_t padded_for_sums(int64_t threads);

// Fills in all but the shape of a tile and what follows from it.
void narrow(const std::vector<Job>& jobs, int vector, Features features, Launch& launch);

}  // namespace jax_rope::cuda
