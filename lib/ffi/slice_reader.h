// Checks one slice's buffers against its source, and collects their strides.
#pragma once

#include "ffi/call_spec.h"
#include "plan/strided.h"

namespace jax_rope {

constexpr int kRank = 6, kPositionAxis = -6, kFirstRow = -5, kInner = -2, kLast = -1;
constexpr int64_t kWidestHead = 1 << 28;  // Offsets inside a head then fit int32, in bytes too.

// What a slice's place among the others decides.
struct SlicePlace {
  bool joined = false;
  int64_t first_token = 0;        // In a joined sequence.
  int64_t share = 0, shares = 1;  // Of the slots of its partial sums.
};

StridedSlice read_slice(const Call& call, const CallSpec& spec, const SliceSpec& slice, const SlicePlace& place);

}  // namespace jax_rope
