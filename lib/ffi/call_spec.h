// What a call of the rotation or the projection says, before it is checked. `jax_rope/_ops/wire.py` writes it.
//
// Buffers are named by their number among the operands or the results. All but caches are
// [vmap dimensions..., position axis, three rows, inner heads, last], where the rows are batch, sequence and groups of
// heads in any order. A parameter has size 1 wherever it does not vary.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "ffi/buffers.h"
#include "plan/fields.h"

namespace jax_rope {

constexpr int64_t kAbsent = -1;

// Some of a buffer's inner heads, from some channel on.
struct Window {
  int64_t first_head = 0, head_step = 1, first_channel = 0;
};

struct CacheSpec {
  // A letter for each of the cache's dimensions after those of vmap: l, b, p, s, h, d and 2, as in `cache_layout`.
  // The first version also has g, for groups of heads, and 1.
  std::string_view layout;
  int64_t member = 0;        // The index along 2.
  bool consecutive = false;  // The index is that of the sequence's first token.
  int64_t scales = kAbsent;  // A result, shaped as the cache but for a width of 1.
};

// A run of heads, and what is done to them.
struct SliceSpec {
  SliceSpec() { buffers.fill(kAbsent); }

  bool has(Field view) const { return buffers[view] != kAbsent; }

  Job job;  // Only its options are set. A norm's width is `kAbsent` if it covers whole heads.
  // For each view of the job. With a matmul, the source is x [..., hidden], which has no heads, and the weight keeps
  // the hidden width in place of the position axis. Partial sums of gradients have slots in place of the inner heads,
  // which slices that name the same result divide among them.
  std::array<int64_t, std::size(kViews)> buffers;
  Window source;  // With a matmul, it selects the heads of the weight, the bias and the saved product.
  Window target;  // In the backward pass, it also selects those of the norm's input.
  int64_t heads = 0;
  int64_t width = kAbsent;  // By default, the source's.
  bool rotates = false, span_at_back = false;
  // A slice whose tokens come just before these in a joined sequence. Buffers that are longer than a slice of such a
  // chain hold the whole sequence.
  int64_t follows = kAbsent;
  int32_t saved_after = 0;  // How many heads of other products come first in the result that saves this one.
  std::optional<CacheSpec> cache;

  Window saved_window() const { return {source.first_head + saved_after, source.head_step, source.first_channel}; }
};

// Two results: partial sums, and their sum over the slots in any float dtype.
struct TotalSpec {
  int64_t sums, total;
};

struct CallSpec {
  int64_t dim = 0, pair_distance = 1;  // As in `Span`.
  int64_t sequence_row = 0, head_row = 0;
  int64_t axes = kAbsent;
  std::vector<SliceSpec> slices;  // All have the same angles.
  std::vector<TotalSpec> totals;
  // If given, for each operand and then each result: a bit for each dimension that only repeats its first entry.
  Integers broadcast_dims;
  std::vector<int64_t> updated;  // Operands: what the caches and their scales held, in the order of those results.
};

// Checks the buffers, and returns at least one job for each slice that is not empty.
Work make_work(const Call& call, const CallSpec& spec);

// Each reads the attributes of one FFI target, and calls `make_work`.
Work read_rotate_v1(Call& call);
Work read_rotate_v2(Call& call);
Work read_project_v1(Call& call);
Work read_project_v2(Call& call);

}  // namespace jax_rope
