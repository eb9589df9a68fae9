// Turns slices, whose buffers may have any rank, into jobs. It decides which dimensions count as heads, and coalesces
// the others into at most `kTokenDims` token dimensions.
#pragma once

#include <array>
#include <vector>

#include "plan/fields.h"

namespace jax_rope {

struct Dimension {
  int64_t size = 1;
  std::array<int64_t, std::size(kViews)> stride = {};
};

struct StridedSlice {
  Job job;                            // Complete but for its extents, head counts and strides.
  std::vector<Dimension> dimensions;  // Outermost first. The last holds the heads inside a group.
};

// The slices have equally many dimensions, of which number `groups` holds their groups of heads. Their tokens are
// numbered alike, so that a kernel can take several slices of one token together.
std::vector<Job> make_jobs(std::vector<StridedSlice> slices, int groups);

}  // namespace jax_rope
