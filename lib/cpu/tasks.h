// How a job divides into tasks.
#pragma once

#include "plan/job.h"

namespace jax_rope::cpu {

// Where a head's tokens lie side by side, they are taken this many at a time so that memory is read in runs.
constexpr int kTileTokens = 16;

JAX_ROPE_INLINE int tile_tokens(const Job& job) {
  const bool tokens_adjoin = job.heads > 1 && job.source.stride[0] < job.source.head_stride;
  return tokens_adjoin ? smaller(kTileTokens, job.extent[0]) : 1;
}

// Forward, a task is a tile. Backward, it is one slot of the gradients' sums with its share of the tokens, or a token.
JAX_ROPE_INLINE int64_t count_tasks(const Job& job) {
  if (!job.backward) return job.tokens() / job.extent[0] * ceil_div<int64_t>(job.extent[0], tile_tokens(job));
  return job.backward.sums() ? job.sum_count() * job.backward.slots.count() : job.tokens();
}

}  // namespace jax_rope::cpu
