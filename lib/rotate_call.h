// Reads and checks a call of `jax_rope_rotate_v1`, which `jax_rope/_core/wire.py` writes.
//
// Every buffer is [vmap dimensions..., position axis, three rows, inner heads, last]. The rows are batch, sequence and
// heads in any order. An operand that is not rotated may have size 1 wherever it does not vary.
//
// Attributes. Buffers are named by their number, or -1 if absent.
//   angles        i64[6]    the operands positions, offset, frequencies, cos, sin and axes
//   streams       i64[13 n] for each stream, the fields of `StreamFields`
//   norms         f64[2 n]  for each stream, eps and weight_offset
//   dim, half     i64       the span's width, and the distance from a channel to its partner
//   seq_row       i64       which row is the sequence
//   head_row      i64       which row is the heads
//   scale         f64
//   back          bool      the span ends the head, rather than beginning it
//   transposed    bool      apply the transpose of the rotation
//   per_channel   bool      tables have a column for each channel, rather than for each pair
//   lookup        bool      tables keep their rows in place of the inner heads, and are read at the positions
//   paged         bool      a cache index counts across a cache's first two rows, not along its second
//   consecutive   bool      a cache index is that of the sequence's first token
//   widened       i64[]     optional: for each operand and then each result, a bit for each dimension to be
//                           treated as having size 1
//   shapes        i64[]     optional: see `Call`
#pragma once

#include <vector>

#include "buffers.h"
#include "job.h"

namespace jax_rope {

struct StreamFields {
  int64_t source, source_head;  // An operand, and the first of its inner heads.
  int64_t target, target_head;  // A result, and the first of its inner heads.
  int64_t heads, turns, normed, weight;
  int64_t norm_input;       // An operand shaped as the target.
  int64_t weight_gradient;  // A result: partial sums, with slots in place of the inner heads.
  int64_t weight_total;     // Optionally, a result in any float dtype: the sum over those slots.
  int64_t cache_index, cache_scale;
};

// Returns at least one job for each stream that is not empty.
std::vector<Job> read_rotate_call(const Call& call);

}  // namespace jax_rope
