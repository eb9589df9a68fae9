// What a call of a rotate target says, before it is checked. `jax_rope/_ops/wire.py` writes these very names.
//
// Buffers are named by their number among the operands or the results. All but caches are
// [vmap dimensions..., position axis, three rows, inner heads, last], where the rows are batch, sequence and groups of
// heads in any order. A parameter has size 1 wherever it does not vary.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ffi/buffers.h"
#include "plan/job.h"

namespace jax_rope {

constexpr int64_t kAbsent = -1;

struct RotationSpec {
  int64_t dim = 0, pair_distance = 1;
  int64_t sequence_row = 0, head_row = 0;
  double scale = 1;
  bool transposed = false;
  bool per_channel = false;  // Tables have a column for each channel, rather than for each pair.
  bool lookup = false;       // Tables keep their rows in place of the inner heads, and are read at the positions.
  // With one of these, `cos` is the only table. `Entries` says what they mean.
  bool holds_angles = false, holds_cos_then_sin = false;
  int64_t positions = kAbsent, offset = kAbsent, frequencies = kAbsent, cos = kAbsent, sin = kAbsent, axes = kAbsent;
  int64_t grid_width = 0, column_cos = kAbsent, column_sin = kAbsent;  // As in `Angles`.
};

// Some of a buffer's inner heads, from some channel on.
struct Window {
  int64_t buffer = kAbsent, first_head = 0, head_step = 1, first_channel = 0;
};

struct NormSpec {
  double eps = 0, weight_offset = 0;
  bool centered = false, all_heads = false, after_rope = false;
  int64_t width = kAbsent;  // How many of a head's first channels it covers, if not all. The rest must be the span.
  int64_t weight = kAbsent, bias = kAbsent, moments = kAbsent;
  int64_t input = kAbsent;  // In the backward pass, an operand that is read through the target's window.
  // Results: partial sums, with slots in place of the inner heads. Where each head has its own, the last dimension
  // holds all of a group's. Slices that name the same result divide its slots among them.
  int64_t weight_sums = kAbsent, bias_sums = kAbsent;
};

struct CacheSpec {
  // A letter for each of the cache's dimensions after those of vmap: l, b, p, s, h, d and 2, as in `cache_layout`.
  // The first version also has g, for groups of heads, and 1.
  std::string_view layout;
  int64_t member = 0;        // The index along 2.
  bool consecutive = false;  // The index is that of the sequence's first token.
  int64_t index = kAbsent, layer = kAbsent, fixed_scale = kAbsent;
  int64_t scales = kAbsent;  // A result, shaped as the cache but for a width of 1.
};

// A run of heads, and what is done to them.
struct SliceSpec {
  Window source, target;
  int64_t heads = 0;
  int64_t width = kAbsent;  // By default, the source's.
  bool rotates = false, span_at_back = false;
  // A slice whose tokens come just before these in a joined sequence. Buffers that are longer than a slice of such a
  // chain hold the whole sequence.
  int64_t follows = kAbsent;
  double constant_multiplier = 1;
  int64_t multiplier = kAbsent;
  std::optional<NormSpec> norm;
  std::optional<CacheSpec> cache;
};

// Two results: partial sums, and their sum over the slots in any float dtype.
struct TotalSpec {
  int64_t sums, total;
};

struct RotateSpec {
  RotationSpec rotation;
  std::vector<SliceSpec> slices;
  std::vector<TotalSpec> totals;
  Integers widened;  // If given, for each operand and then each result, a bit for each dimension to read as size 1.
  std::vector<int64_t> updated = {};  // Operands: what the caches and their scales held, in the order of those results.
};

// Checks the buffers, and returns at least one job for each slice that is not empty.
Work make_work(const Call& call, const RotateSpec& spec);

// Each reads the attributes of one version of the target, and calls `make_work`.
Work read_rotate_v1(Call& call);
Work read_rotate_v2(Call& call);

}  // namespace jax_rope
