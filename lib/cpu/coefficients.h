// A token's rotation, as two coefficients for each channel of the span.
#pragma once

#include <algorithm>

#include "cpu/rows.h"
#include "plan/job.h"

namespace jax_rope::cpu {

// Holds the coefficients of several tokens at once, each in a place of its own.
template <class Real>
class CoefficientRows {
 public:
  CoefficientRows(const Job& job, int places)
      : angles_(job.angles),
        span_(job.span),
        by_head_(job.angles.vary_by_head()),
        rows_(kScratchRows + 2 * places, span_.dim),
        wide_(2, span_.dim / 2) {}

  const Real* own(int place) const { return rows_[kScratchRows + 2 * place]; }
  const Real* other(int place) const { return rows_[kScratchRows + 2 * place + 1]; }

  // Call it for each head in turn. Heads that share their angles cost nothing after the first.
  void prepare(const Token& token, Head head, int place) {
    if (span_.dim == 0 || (head.number && !by_head_)) return;
    angles_.frequencies ? compute_angles(token, head) : read_tables(token, head);
    Real *own_row = rows_[kScratchRows + 2 * place], *other_row = rows_[kScratchRows + 2 * place + 1];
    const Real *cos = rows_[kCos], *sin = rows_[kSin], scale = static_cast<Real>(angles_.scale);
    const bool transposed = angles_.transposed;
    const auto set = [=](int64_t a, int64_t b, int64_t column_a, int64_t column_b) {
      const auto pair =
          pair_coefficients<Real>({cos[column_a], sin[column_a]}, {cos[column_b], sin[column_b]}, scale, transposed);
      own_row[a] = pair.a.own, other_row[a] = pair.a.other;
      own_row[b] = pair.b.own, other_row[b] = pair.b.other;
    };
    if (angles_.per_channel) {
      for_each_pair(span_.dim, span_.pair_distance, [=](int64_t, int64_t a, int64_t b) { set(a, b, a, b); });
    } else {
      for_each_pair(span_.dim, span_.pair_distance, [=](int64_t pair, int64_t a, int64_t b) { set(a, b, pair, pair); });
    }
  }

  // Takes whole heads, and writes only the span. They may be the same.
  template <bool kTransposed = false>
  void rotate(const Real* from, Real* to, int place) const {
    const Real *own_row = own(place), *other_row = other(place), *in = from + span_.start;
    Real* out = to + span_.start;
    for_each_pair(span_.dim, span_.pair_distance, [=](int64_t, int64_t a, int64_t b) {
      PairCoefficients<Real> pair{{own_row[a], other_row[a]}, {own_row[b], other_row[b]}};
      if (kTransposed) pair = pair.transposed();
      const Real first = in[a], second = in[b];
      out[a] = pair.a(first, second), out[b] = pair.b(second, first);
    });
  }

 private:
  enum { kCos, kSin, kOtherAxis, kScratchRows };

  void compute_angles(const Token& token, Head head) {
    const int32_t pairs = span_.dim / 2;
    double *positions = wide_[0], *frequencies = wide_[1];
    widen(angles_.frequencies.at(token, head), angles_.frequencies.dtype, frequencies, pairs);
    std::fill_n(positions, pairs, angles_.position(token, 0));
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
    const int32_t columns = angles_.columns;
    const bool inside = angles_.inside_table(token);
    for (const auto& [table, to] : {std::pair{&angles_.cos, rows_[kCos]}, std::pair{&angles_.sin, rows_[kSin]}}) {
      if (!inside) std::fill_n(to, columns, Real{NAN});
      for (int32_t axis = 0; inside && axis < angles_.axis_count; ++axis) {
        Real* values = axis ? rows_[kOtherAxis] : to;
        const char* row = table->at(token, head) + angles_.table_offset(token, axis) * size_of(table->dtype);
        widen(row, table->dtype, values, columns);
        for (int32_t j = 0; axis && j < columns; ++j) to[j] = angles_.axis_of(j) == axis ? values[j] : to[j];
      }
    }
  }

  const Angles angles_;
  const Span span_;
  const bool by_head_;
  Rows<Real> rows_;
  Rows<double> wide_;
};

}  // namespace jax_rope::cpu
