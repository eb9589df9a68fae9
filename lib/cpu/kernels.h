// The CPU kernels. Their work comes in independent tasks, and no result depends on which thread runs which.
#pragma once

#include "plan/job.h"
#include "plan/positions.h"

namespace jax_rope::cpu {

// Where a head's tokens lie side by side, they are taken this many at a time so that memory is read in runs.
constexpr int kTileTokens = 16;

JAX_ROPE_INLINE int tile_tokens(const Job& job) {
  const bool tokens_adjoin = job.heads > 1 && job.source.stride[0] < job.source.head_stride;
  return tokens_adjoin ? minimum(kTileTokens, job.extent[0]) : 1;
}

// Forward, a task is a tile of tokens. Backward, it is the tokens of one slot or, with no gradients to sum, one token.
JAX_ROPE_INLINE int64_t count_tasks(const Job& job) {
  if (!job.backward) return job.tokens() / job.extent[0] * ceil_div<int64_t>(job.extent[0], tile_tokens(job));
  return job.backward.sums() ? job.gradient_count() * job.backward.slots.count() : job.tokens();
}

void rotate(const Job& job, int64_t first_task, int64_t end_task);

void sum_slots(const GradientTotal& total);

// Names the widest vector instructions that `rotate` uses on this machine.
const char* instruction_set();

// Lets tests and benchmarks reach the narrower ones. Returns false, and changes nothing, if this machine lacks it.
bool use_instruction_set(const char* name);

// A task is one token of one batch item.
void packed_positions(const PackedPositions& problem, int64_t first_task, int64_t end_task);
void grid_positions(const GridPositions& problem, int64_t first_task, int64_t end_task);

}  // namespace jax_rope::cpu
