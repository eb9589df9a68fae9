// The one problem that every kernel solves. A job is one run of heads, such as q's: for each token and head, read the
// channels, perhaps normalise them, rotate them, and write them. Layouts and KV caches differ only in strides.
#pragma once

#include <vector>

#include "math/pair_math.h"
#include "plan/view.h"

namespace jax_rope {

// The span is the part of a head that is rotated. It lies at one end of the head, and is empty in v.
struct Span {
  int32_t start = 0, dim = 0;
  int32_t pair_distance = 1;  // From a channel to its partner.
};

struct TableRows {
  char *cos, *sin;
};

// Angles are (positions + offset) * frequencies, or else come from the tables.
struct Angles {
  View frequencies, cos, sin;
  View positions, offset;
  View sequence_index;  // Plus `first_index`, a token's index in its sequence. It is the default position.
  int32_t first_index = 0, axis_count = 1;
  const int32_t* axes = nullptr;  // The position axis of each column.
  int32_t columns = 0;  // Of the frequencies or a table: one per pair, or per channel. A grid's have half each.
  bool transposed = false, per_channel = false;
  bool lookup = false;  // Whether the positions index the tables' rows. If not, each token has its own row.
  // With either of these, `cos` is the only table. With the first it holds each channel's angle, and row -1 reads as
  // zeros. With the second it holds each pair's cosine at its first channel, and its sine at the second.
  bool holds_angles = false, holds_cos_then_sin = false;
  double scale = 1;
  int64_t position_axis_stride = 0, table_axis_stride = 0, table_rows = 0;  // The tables' stride is in elements.
  // For images: with a `grid_width`, positions count a grid's cells row by row. The span's first half reads `cos` and
  // `sin` at a cell's row, and its second half reads these at the cell's column. `table_rows` then counts the cells.
  View column_cos, column_sin;
  int32_t grid_width = 0;

  JAX_ROPE_INLINE bool vary_by_head() const {
    return frequencies.varies_by_head() || cos.varies_by_head() || sin.varies_by_head();
  }

  JAX_ROPE_INLINE bool has_one_table() const { return holds_angles || holds_cos_then_sin; }

  // Clamped, since the axes are in device memory, where no handler can check them.
  JAX_ROPE_INLINE int32_t axis_of(int32_t column) const {
    return axes ? minimum<uint32_t>(axes[column], axis_count - 1) : 0;
  }

  JAX_ROPE_INLINE double position(const Token& token, int32_t axis) const {
    const double value = decode_double(position_bits(token, axis), positions.dtype);
    return offset ? value + decode_double(load_bits(offset.at(token), offset.dtype), offset.dtype) : value;
  }

  template <class Real>
  JAX_ROPE_INLINE CosSin<Real> cos_sin(const Token& token, Head head, int32_t pair) const {
    const DType dtype = frequencies.dtype;
    return cos_sin_of<Real>({position_bits(token, axis_of(pair)), positions.dtype},
                            {offset ? load_bits(offset.at(token), offset.dtype) : 0, offset.dtype},
                            {load_bits(frequencies.at(token, head) + pair * size_of(dtype), dtype), dtype});
  }

  JAX_ROPE_INLINE bool inside_table(const Token& token) const {
    bool inside = true;
    for (int32_t axis = 0; lookup && axis < axis_count; ++axis) {
      inside &= table_row(token, axis) < static_cast<uint64_t>(table_rows);
    }
    return inside;
  }

  // What a token reads if its position is outside the table.
  JAX_ROPE_INLINE float outside_entry(const Token& token) const {
    return holds_angles && table_row(token, 0) == ~uint64_t{0} ? 0 : NAN;
  }

  // Where the token's entries start, in the tables of one position axis or one half of a grid.
  JAX_ROPE_INLINE TableRows rows_of(const Token& token, Head head, int32_t axis, bool second_half) const {
    uint64_t row = lookup ? table_row(token, axis) : 0;
    if (grid_width) row = second_half ? row % grid_width : row / grid_width;
    const int64_t first = axis * table_axis_stride + row * columns;
    return {(second_half ? column_cos : cos).at(token, head) + first * size_of(cos.dtype),
            (second_half ? column_sin : sin).at(token, head) + first * size_of(sin.dtype)};
  }

 private:
  JAX_ROPE_INLINE uint64_t position_bits(const Token& token, int32_t axis) const {
    if (!positions) return first_index + sequence_index.offset(token);
    return load_bits(positions.at(token) + axis * position_axis_stride, positions.dtype);
  }

  JAX_ROPE_INLINE uint64_t table_row(const Token& token, int32_t axis) const {
    return static_cast<uint64_t>(decode_integer(position_bits(token, axis), positions.dtype)) + offset.integer(token);
  }
};

struct Norm {
  int32_t width = 0;  // The norm covers this many of a head's first channels. With 0, there is no norm.
  bool centered = false, all_heads = false, after_rope = false;
  double eps = 0, weight_offset = 0;
  View weight, bias;
  View moments;  // If present, each token's `Moments`, computed outside because the heads are sharded.

  JAX_ROPE_INLINE explicit operator bool() const { return width > 0; }
};

// Scales every channel, after the norm and the rotation.
struct Multiplier {
  double constant = 1;
  View per_token;

  JAX_ROPE_INLINE explicit operator bool() const { return constant != 1 || per_token; }

  template <class Real>
  JAX_ROPE_INLINE Real of(const Token& token) const {
    return static_cast<Real>(constant) * (per_token ? load<Real>(per_token.at(token), per_token.dtype, 0) : 1);
  }
};

struct CacheStrides {
  int64_t layer = 0, page = 0, row = 0;
};

struct CacheLocation {
  bool exists = true;
  uint64_t layer = 0, page = 0, row = 0;

  JAX_ROPE_INLINE int64_t offset(const CacheStrides& by) const {
    return layer * by.layer + page * by.page + row * by.row;
  }
};

// With an `index`, the target is a KV cache, and each token is written to the row that its index names. A token whose
// row or layer is out of range is dropped.
struct CacheWrite {
  View index, layer;
  View step;  // Where `index` is that of a sequence's first token: each token's distance from it.
  int64_t layers = 1, rows = 0;
  int64_t page_size = 0;  // 0 where rows are evenly spaced, even across pages.
  CacheStrides strides, scale_strides;
  View scale;  // What an 8-bit cache divides by: an operand or, with `writes_scale`, a result.
  bool writes_scale = false;

  JAX_ROPE_INLINE explicit operator bool() const { return static_cast<bool>(index); }

  JAX_ROPE_INLINE CacheLocation locate(const Token& token) const {
    if (!index) return {};
    const uint64_t number = layer.integer(token), first = index.integer(token), row = first + step.offset(token);
    const bool exists = number < static_cast<uint64_t>(layers) && first < static_cast<uint64_t>(rows) &&
                        row < static_cast<uint64_t>(rows);
    if (!exists) return {false};
    return page_size ? CacheLocation{true, number, row / page_size, row % page_size}
                     : CacheLocation{true, number, 0, row};
  }
};

// A weight's gradient is a sum over tokens. Each block or thread writes its partial sum to a slot of its own, and the
// slots are added afterwards in a fixed order. So there are no atomics, and every run gives the same bits.
struct Slots {
  int32_t extent[kTokenDims] = {1, 1, 1, 1};
  View layout;

  JAX_ROPE_INLINE int32_t count() const { return extent[0] * extent[1] * extent[2] * extent[3]; }
  JAX_ROPE_INLINE int64_t offset(uint32_t slot) const { return layout.offset(unravel_token(slot, extent)); }
};

// With an `input`, the job is a norm's backward pass: its source is the result's cotangent, and its target the input's.
struct Backward {
  View input;
  // The partial sums of the gradients, at slot 0. Both are laid out alike.
  View weight_sums, bias_sums;
  Slots slots;
  int32_t summed_dims = 0;  // A gradient sums over this many first token dimensions. `vmap` may add others.

  JAX_ROPE_INLINE explicit operator bool() const { return static_cast<bool>(input); }
  JAX_ROPE_INLINE const View& sums() const { return weight_sums ? weight_sums : bias_sums; }
};

// With a `weight`, the job's source is x, and its heads are x @ weight + bias. Only the fused projection takes this.
struct Matmul {
  View weight, bias;
  View saved;       // If present, the product is stored here too, for the backward pass.
  Norm input_norm;  // An RMS norm over the hidden width of x.
  int64_t hidden = 0, weight_hidden_stride = 0, weight_channel_stride = 0;

  JAX_ROPE_INLINE explicit operator bool() const { return static_cast<bool>(weight); }
};

struct Job {
  int32_t extent[kTokenDims] = {};                   // The sizes of the token dimensions.
  int32_t heads = 0, heads_in_group = 0, width = 0;  // `width` is the head dimension.
  View source, target;
  Matmul matmul;
  Span span;
  Angles angles;
  Norm norm;
  Multiplier multiplier;
  CacheWrite cache;
  Backward backward;

  JAX_ROPE_INLINE int64_t tokens() const { return int64_t{extent[0]} * extent[1] * extent[2] * extent[3]; }
  JAX_ROPE_INLINE Head head(uint32_t number) const { return {number, number / heads_in_group}; }

  // How many heads a kernel must see together to compute their moments.
  JAX_ROPE_INLINE int32_t heads_per_norm() const { return norm.all_heads && !norm.moments ? heads : 1; }
  JAX_ROPE_INLINE double norm_inverse_count() const { return 1.0 / (1.0 * norm.width * heads_per_norm()); }

  JAX_ROPE_INLINE int64_t tokens_per_gradient() const {
    int64_t count = 1;
    for (int d = 0; d < backward.summed_dims; ++d) count *= extent[d];
    return count;
  }

  JAX_ROPE_INLINE int64_t gradient_count() const { return tokens() / tokens_per_gradient(); }

  // If so, the channels outside the span are copied bit for bit.
  JAX_ROPE_INLINE bool changes_only_span() const { return !norm && !multiplier && source.dtype == target.dtype; }

  // If so, the job runs in place and can skip the channels outside the span.
  JAX_ROPE_INLINE bool touches_only_span() const { return source.data == target.data && changes_only_span(); }

  // The channel that is number `i` of those outside the span.
  JAX_ROPE_INLINE int32_t outside_span(int32_t i) const { return span.start ? i : span.dim + i; }
};

// Adds up a gradient's partial sums, from `[count, slots, width]` to `[count, width]`.
struct GradientTotal {
  const char* sums;
  char* result;
  int64_t count, slots, width;
  DType sums_dtype, dtype;
};

struct Copy {
  const char* from;
  char* to;
  size_t bytes;
};

// All that one FFI call asks for, in the order in which it runs.
struct Work {
  std::vector<Copy> copies;
  std::vector<Job> jobs;
  std::vector<GradientTotal> totals;
};

}  // namespace jax_rope
