// What a rotation or a projection asks for, before it is checked. `jax_rope/_ops/call_builder.py` writes it.
//
// A call is a list of slices. A slice is a run of one buffer's heads, such as q's, with what is done to them. Buffers
// are named by their number among the operands or the results. All but caches have the shape
//
//   [vmap dimensions..., position axes, three layout dimensions, heads in a group, channels]
//
// where the layout dimensions, which the attributes call rows, are batch, sequence and groups of heads in any order.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "ffi/call.h"
#include "plan/make_jobs.h"

namespace jax_rope {

// Of that shape: the rank with no vmap, and where each part starts, counted from the end.
constexpr int kRank = 6, kAxesDim = -6, kLayoutDims = -5, kHeadsDim = -2, kLastDim = -1;
constexpr int64_t kMaxHeadDim = 1 << 28;  // Offsets inside a head then fit int32, in bytes too.
constexpr int64_t kAbsent = -1;

// Which heads of each group a slice takes, and from which channel on.
struct HeadRange {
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

struct SliceSpec {
  SliceSpec() { buffers.fill(kAbsent); }

  bool has(Field view) const { return buffers[view] != kAbsent; }

  Job job;  // Only its options are set. A norm's width is `kAbsent` if it covers whole heads.
  // The buffer of each of the job's views. With a matmul, the source is x [..., hidden], which has no heads, and the
  // weight has the hidden width in place of the position axes. Partial sums have slots in place of the heads, and
  // slices that name the same result divide its slots among them.
  std::array<int64_t, std::size(kViews)> buffers;
  HeadRange source;  // With a matmul, it selects the heads of the weight, the bias and the saved product.
  HeadRange target;  // In the backward pass, it also selects those of the norm's input.
  int64_t heads = 0;
  int64_t width = kAbsent;  // By default, the source's.
  bool rotates = false, span_at_back = false;
  // A joined sequence runs through several slices, such as text and then image tokens. This is the slice whose tokens
  // come just before these. A buffer that is longer than its slice holds the whole sequence.
  int64_t follows = kAbsent;
  int32_t saved_after = 0;  // In the buffer for the saved product, how many heads of other products come first.
  std::optional<CacheSpec> cache;

  HeadRange saved_range() const { return {source.first_head + saved_after, source.head_step, source.first_channel}; }
};

// Two results: partial sums, and their sum over the slots in any float dtype.
struct TotalSpec {
  int64_t sums, total;
};

struct CallSpec {
  int64_t dim = 0, pair_distance = 1;       // As in `Span`.
  int64_t sequence_dim = 0, group_dim = 0;  // Which of the three layout dimensions each is.
  int64_t axes = kAbsent;                   // The operand with each column's position axis.
  std::vector<SliceSpec> slices;            // All have the same angles.
  std::vector<TotalSpec> totals;
  // If given, for each operand and then each result: a bit for each dimension that only repeats its first entry.
  Integers broadcast_dims;
  std::vector<int64_t> updated;  // Operands: what the caches and their scales held, in the order of those results.
};

// What a slice needs to know of the other slices.
struct SliceContext {
  bool joined = false;
  int64_t first_token = 0;                // In a joined sequence.
  int64_t slot_part = 0, slot_parts = 1;  // Which part of the partial sums' slots it writes.
};

// Checks one slice's buffers against its source, and collects their strides.
StridedSlice read_slice(const Call& call, const CallSpec& spec, const SliceSpec& slice, const SliceContext& context);

// Checks the buffers, and returns at least one job for each slice that is not empty.
Work make_work(const Call& call, const CallSpec& spec);

// Each reads the attributes of one FFI target, and calls `make_work`.
Work read_rotate_v1(Call& call);
Work read_rotate_v2(Call& call);
Work read_project_v1(Call& call);
Work read_project_v2(Call& call);

}  // namespace jax_rope
