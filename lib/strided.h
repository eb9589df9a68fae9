// Reduces streams, whose buffers may have any number of dimensions, to jobs of at most `kTokenDims`.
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
  kWeightTotal,
  kRoles
};

View& view_of(Job& job, Role role);

struct Dimension {
  int64_t size = 1;
  std::array<int64_t, kRoles> stride = {};
};

struct StridedStream {
  Job job;                            // Complete but for its extents, head counts and strides.
  std::vector<Dimension> dimensions;  // Outermost first. The last holds the heads inside a group.
};

// The streams have equally many dimensions, of which number `groups` holds their groups of heads. Their tokens are
// numbered alike, so that a kernel can take several streams of one token together.
std::vector<Job> make_jobs(std::vector<StridedStream> streams, int groups);

}  // namespace jax_rope
