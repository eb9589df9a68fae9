// Computes a token's angles once for all its heads, as `Coefficients` for each channel of the span, and applies them.
#pragma once

#include "cpu/rows.h"
#include "math/pair_math.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

// Copies a head from `read` to `write`, a vector at a time, and rotates its span on the way. It may work in place.
template <class Real>
struct HeadRotation {
  Span span;
  Row<Real> own, other;  // Indexed by the head's channels.

  template <bool kTransposed = false, class Read, class Write>
  JAX_ROPE_INLINE void rotate_span(const Read read, const Write write) const {
    const int64_t distance = span.pair_distance;
    if (distance == 1) {
      const auto rotated = [&](Channels c) JAX_ROPE_LAMBDA {
        const Vector<Real> values = read(c), across = kTransposed ? shuffle_xor<1>(other(c)) : other(c);
        return Coefficients<Vector<Real>>{own(c), across}(values, shuffle_xor<1>(values));
      };
      return copy<Real>(rotated, write, span.start, span.dim);
    }
    for (int64_t block = span.start; block < span.start + span.dim; block += 2 * distance) {
      for_each_vector<Real>(block, distance, [&](Channels a) JAX_ROPE_LAMBDA {
        const Channels b = a + distance;
        PairCoefficients<Vector<Real>> pair{{own(a), other(a)}, {own(b), other(b)}};
        if (kTransposed) pair = pair.transposed();
        const Vector<Real> first = read(a), second = read(b);
        write_two(write, a, pair.a(first, second), b, pair.b(second, first));
      });
    }
  }

  template <class Read, class Write>
  JAX_ROPE_INLINE void copy_rest(const Read read, const Write write, int64_t width) const {
    copy<Real>(read, write, span.start ? 0 : span.dim, width - span.dim);
  }

  template <bool kTransposed = false, class Read, class Write>
  JAX_ROPE_INLINE void apply(const Read read, const Write write, int64_t width) const {
    rotate_span<kTransposed>(read, write), copy_rest(read, write, width);
  }
};

// Holds the coefficients of each token of a tile.
template <class Real, bool kRmsOnly>
class CoefficientRows {
 public:
  CoefficientRows(const Job& job, int tile_size)
      : angles_(job.angles),
        span_(job.span),
        by_head_(job.angles.vary_by_head()),
        norm_is_last_(job.norm.after_rope),
        rows_(kScratchRows + 2 * tile_size, job.width),
        doubles_(2, span_.dim / 2) {}

  // Call it for each token, before `of`.
  void start(const Token& token, int in_tile) {
    if (span_.dim && !by_head_) prepare(token, {}, in_tile);
  }

  JAX_ROPE_INLINE HeadRotation<Real> of(const Token& token, Head head, int in_tile) {
    if (!kRmsOnly && by_head_ && span_.dim) prepare(token, head, in_tile);
    return {span_, as_row(rows_[kScratchRows + 2 * in_tile]), as_row(rows_[kScratchRows + 2 * in_tile + 1])};
  }

  // The rotation comes before or after the norm. The other of these two only copies.
  JAX_ROPE_INLINE HeadRotation<Real> before_norm(const Token& token, Head head, int in_tile) {
    return !kRmsOnly && norm_is_last_ ? of(token, head, in_tile) : HeadRotation<Real>{};
  }

  JAX_ROPE_INLINE HeadRotation<Real> after_norm(const Token& token, Head head, int in_tile) {
    return !kRmsOnly && norm_is_last_ ? HeadRotation<Real>{} : of(token, head, in_tile);
  }

 private:
  enum { kCos, kSin, kOtherAxis, kScratchRows };

  // Calls `body(pair, a, b)` with each pair's number and its two channels. Iterations must be independent.
  template <class Body>
  void for_each_pair(const Body& body) const {
    const int64_t dim = span_.dim, distance = span_.pair_distance;
    if (distance == 1) {
#pragma GCC ivdep
      for (int64_t pair = 0; pair < dim / 2; ++pair) body(pair, 2 * pair, 2 * pair + 1);
      return;
    }
    for (int64_t block = 0; block < dim; block += 2 * distance) {
#pragma GCC ivdep
      for (int64_t i = 0; i < distance; ++i) body(block / 2 + i, block + i, block + distance + i);
    }
  }

  __attribute__((noinline)) void prepare(const Token& token, Head head, int in_tile) {
    angles_.frequencies ? compute_angles(token, head) : read_tables(token, head);
    if (angles_.holds_angles) decode<true>();
    if (angles_.holds_cos_then_sin) decode<false>();
    Real* own_row = rows_[kScratchRows + 2 * in_tile] + span_.start;
    Real* other_row = rows_[kScratchRows + 2 * in_tile + 1] + span_.start;
    const Real *cos = rows_[kCos], *sin = rows_[kSin], scale = static_cast<Real>(angles_.scale);
    const bool transposed = angles_.transposed;
    const auto set = [=](int64_t a, int64_t b, int64_t column_a, int64_t column_b) {
      const auto pair =
          pair_coefficients<Real>({cos[column_a], sin[column_a]}, {cos[column_b], sin[column_b]}, scale, transposed);
      own_row[a] = pair.a.own, other_row[a] = pair.a.other;
      own_row[b] = pair.b.own, other_row[b] = pair.b.other;
    };
    if (angles_.per_channel) {
      for_each_pair([=](int64_t, int64_t a, int64_t b) { set(a, b, a, b); });
    } else {
      for_each_pair([=](int64_t pair, int64_t a, int64_t b) { set(a, b, pair, pair); });
    }
  }

  void compute_angles(const Token& token, Head head) {
    const int32_t pairs = span_.dim / 2;
    double *positions = doubles_[0], *frequencies = doubles_[1];
    load_row(angles_.frequencies.at(token, head), angles_.frequencies.dtype, frequencies, pairs);
    fill(positions, pairs, angles_.position(token, 0));
    for (int32_t axis = 1; axis < angles_.axis_count; ++axis) {
      const double position = angles_.position(token, axis);
      for (int32_t j = 0; j < pairs; ++j) positions[j] = angles_.axis_of(j) == axis ? position : positions[j];
    }
    Real *cos = rows_[kCos], *sin = rows_[kSin];
#pragma GCC ivdep
    for (int32_t j = 0; j < pairs; ++j) {
      const CosSin<Real> angle = exact_cos_sin<Real>(positions[j], frequencies[j]);
      cos[j] = angle.cos, sin[j] = angle.sin;
    }
  }

  void read_tables(const Token& token, Head head) {
    const int32_t columns = angles_.columns, halves = angles_.grid_width ? 2 : 1;
    if (!angles_.inside_table(token)) {
      for (int number = kCos; number <= kSin; ++number)
        fill<Real>(rows_[number], halves * columns, angles_.outside_entry(token));
      return;
    }
    for (int32_t half = 0; half < halves; ++half) {
      for (int32_t axis = 0; axis < angles_.axis_count; ++axis) {
        const TableRows rows = angles_.rows_of(token, head, axis, half);
        read_row(rows.cos, angles_.cos.dtype, axis, rows_[kCos] + half * columns);
        // One table that stands for both is read once, and then decoded.
        if (!angles_.has_one_table()) read_row(rows.sin, angles_.sin.dtype, axis, rows_[kSin] + half * columns);
      }
    }
  }

  // Axis 0 fills every column, and later ones replace their own.
  void read_row(char* row, DType dtype, int32_t axis, Real* to) {
    Real* values = axis ? rows_[kOtherAxis] : to;
    load_row(row, dtype, values, angles_.columns);
    for (int32_t j = 0; axis && j < angles_.columns; ++j) to[j] = angles_.axis_of(j) == axis ? values[j] : to[j];
  }

  template <bool kAreAngles>
  void decode() {
    for_each_pair([cos = rows_[kCos], sin = rows_[kSin]](int64_t, int64_t a, int64_t b) {
      const PairAngles<Real> pair = decode_pair(kAreAngles, cos[a], cos[b]);
      cos[a] = pair.a.cos, sin[a] = pair.a.sin, cos[b] = pair.b.cos, sin[b] = pair.b.sin;
    });
  }

  const Angles angles_;
  const Span span_;
  const bool by_head_, norm_is_last_;
  Scratch<Real> rows_;
  Scratch<double> doubles_;
};

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
