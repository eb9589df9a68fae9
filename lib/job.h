// The one problem that every rotation kernel solves: for each token and head, read a row, perhaps normalise it, turn
// its span, and write it. Layouts, packed projections and caches differ only in strides.
#pragma once

#include "numbers.h"
#include "pair_math.h"

namespace jax_rope {

constexpr int kTokenDims = 4;

// Index 0 varies fastest.
struct Token {
  int32_t index[kTokenDims];
};

// Where an operand keeps each token's values. Strides are in bytes, and 0 where tokens share the values.
struct View {
  char* data = nullptr;
  int64_t stride[kTokenDims] = {};
  DType dtype = DType::kF32;

  JAX_ROPE_INLINE explicit operator bool() const { return data != nullptr; }

  JAX_ROPE_INLINE int64_t offset(const Token& token) const {
    int64_t sum = 0;
    for (int d = 0; d < kTokenDims; ++d) sum += static_cast<uint32_t>(token.index[d]) * stride[d];
    return sum;
  }

  JAX_ROPE_INLINE char* at(const Token& token) const { return data + offset(token); }
};

// Heads come in groups. They are evenly spaced, but for a further gap before each new group.
struct HeadView : View {
  int64_t head_stride = 0, group_gap = 0;

  JAX_ROPE_INLINE int64_t head_offset(uint32_t head, uint32_t group) const {
    return head * head_stride + group * group_gap;
  }
};

template <class Integer>
JAX_ROPE_INLINE Token token_number(Integer number, const int32_t (&extent)[kTokenDims]) {
  Token token;
  for (int d = 0; d < kTokenDims; ++d) {
    token.index[d] = static_cast<int32_t>(number % extent[d]);
    number /= extent[d];
  }
  return token;
}

// Tokens share out a pool of partial sums of the weight's gradient, laid out with these extents and strides.
struct SlotPool {
  int32_t extent[kTokenDims] = {1, 1, 1, 1};
  View slots;

  JAX_ROPE_INLINE int32_t size() const { return extent[0] * extent[1] * extent[2] * extent[3]; }
  JAX_ROPE_INLINE int64_t offset(uint32_t slot) const { return slots.offset(token_number(slot, extent)); }
};

struct Job {
  int32_t extent[kTokenDims];
  int32_t heads, heads_in_group;
  int32_t width, start, dim;  // The span is `dim` channels from `start`. It is empty for v.
  int32_t half;               // The distance to a channel's partner: 1 when interleaved.
  HeadView source, target;

  // Angles are (positions + offset) * frequencies, or else come from the tables.
  View frequencies, positions, offset;
  View sequence_index;  // Has no data: a token's offset is its index, and its position where none is given.
  const int32_t* axes;  // For each pair, or for each channel of a per-channel table.
  int32_t axis_count;
  bool transposed, per_channel, lookup, normed, consecutive;
  double scale, eps, weight_offset, per_width;
  int64_t position_axis_stride;
  View weight;

  // With an index, the target is a cache, and each token goes to the row that it names.
  View cache_index;
  int64_t cache_rows, cache_row_stride;
  HeadView cache_scale;

  View cos, sin;
  int64_t table_axis_stride, table_rows;

  // With an input, this is a norm's backward pass: the source is a cotangent, turned first and then pulled back.
  HeadView norm_input;
  View weight_gradient;  // The pool of each token. Only the first `summed_dims` dimensions share one.
  SlotPool pool;
  int32_t summed_dims;
  View weight_total;  // If present, a second step adds up each pool, whose slots are then adjacent, into it.

  JAX_ROPE_INLINE int64_t tokens() const { return int64_t{extent[0]} * extent[1] * extent[2] * extent[3]; }

  JAX_ROPE_INLINE int64_t tokens_per_pool() const {
    int64_t count = 1;
    for (int d = 0; d < summed_dims; ++d) count *= extent[d];
    return count;
  }

  JAX_ROPE_INLINE int64_t pools() const { return tokens() / tokens_per_pool(); }
  JAX_ROPE_INLINE Token first_in_pool(int64_t number) const { return token_number(number * tokens_per_pool(), extent); }

  JAX_ROPE_INLINE char* gradient_slot(const Token& token, int32_t slot) const {
    return weight_gradient.at(token) + pool.offset(slot);
  }

  // In place, the channels outside the span are already where they belong.
  JAX_ROPE_INLINE bool touches_only_span() const { return source.data == target.data && !normed; }

  // The channel that is number `i` of those outside the span.
  JAX_ROPE_INLINE int32_t outside_span(int32_t i) const { return start ? i : dim + i; }

  // The axes are in device memory, so no handler has checked them.
  JAX_ROPE_INLINE int32_t axis_of(int32_t column) const {
    return axes ? smaller<uint32_t>(axes[column], axis_count - 1) : 0;
  }

  JAX_ROPE_INLINE uint64_t fetch_position(const Token& token, int32_t axis) const {
    if (!positions) return sequence_index.offset(token);
    return fetch(positions.at(token) + axis * position_axis_stride, positions.dtype);
  }

  JAX_ROPE_INLINE double position(const Token& token, int32_t axis) const {
    const double value = decode_wide(fetch_position(token, axis), positions.dtype);
    return offset ? value + decode_wide(fetch(offset.at(token), offset.dtype), offset.dtype) : value;
  }

  JAX_ROPE_INLINE bool inside_table(const Token& token) const {
    bool inside = true;
    for (int32_t axis = 0; lookup && axis < axis_count; ++axis) {
      inside &= static_cast<uint64_t>(table_row(token, axis)) < static_cast<uint64_t>(table_rows);
    }
    return inside;
  }

  JAX_ROPE_INLINE int64_t table_row(const Token& token, int32_t axis) const {
    return lookup ? decode_integer(fetch_position(token, axis), positions.dtype) : 0;
  }

  JAX_ROPE_INLINE int32_t table_columns() const { return per_channel ? dim : dim / 2; }

  // In elements, from the token's own start in either table.
  JAX_ROPE_INLINE int64_t table_offset(const Token& token, int32_t axis) const {
    return axis * table_axis_stride + table_row(token, axis) * table_columns();
  }

  // Returns null for a token that is not to be stored.
  JAX_ROPE_INLINE char* target_of(const Token& token) const {
    if (!cache_index) return target.at(token);
    const uint64_t first = decode_integer(fetch(cache_index.at(token), cache_index.dtype), cache_index.dtype),
                   rows = cache_rows;
    const uint64_t row = first + (consecutive ? sequence_index.offset(token) : 0);
    return first < rows && row < rows ? target.at(token) + row * cache_row_stride : nullptr;
  }

  JAX_ROPE_INLINE float cache_divisor(const Token& token, uint32_t head, uint32_t group) const {
    if (!cache_scale) return 1;
    return *reinterpret_cast<const float*>(cache_scale.at(token) + cache_scale.head_offset(head, group));
  }
};

}  // namespace jax_rope
