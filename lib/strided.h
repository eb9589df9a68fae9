// Reduces a stream's buffers, which may have any number of dimensions, to jobs of at most `kTokenDims`.
#pragma once

#include <array>
#include <vector>

#include "job.h"

namespace jax_rope {

enum Role {
  kSource,
  kTarget,
  kNormInput,
  kCacheScale,
  kFrequencies,
  kPositions,
  kOffset,
  kSequenceIndex,
  kWeight,
  kCacheIndex,
  kCos,
  kSin,
  kWeightGradient,
  kRoles
};

View& view_of(Job& job, Role role);

struct Dimension {
  int64_t size = 1;
  std::array<int64_t, kRoles> stride = {};
};

// `dimensions` are outermost first. `groups` and `inner` number the two that hold heads. `job` is complete
// but for its extents, head counts and strides.
void append_jobs(Job job, std::vector<Dimension> dimensions, int groups, int inner, std::vector<Job>& jobs);

}  // namespace jax_rope
