// A token's rotation, as two coefficients for each channel of the span.
#pragma once

#include "cpu/rows.h"
#include "math/pair_math.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

// Moves a head from `read` to `write`, a vector at a time, and turns its span on the way. It may work in place.
template <class Real>
struct Rotation {
  Span span;
  Row<Real> own, other;  // Indexed by the head's channels.

  template <bool kTransposed = false, class Read, class Write>
  JAX_ROPE_INLINE void turn_span(const Read read, const Write write) const {
    const int64_t distance = span.pair_distance;
    if (distance == 1) {
      return for_each_vector<Real>(span.start, span.dim, [&](Channels c) JAX_ROPE_LAMBDA {
        const Vector<Real> values = read(c), across = kTransposed ? exchanged<1>(other(c)) : other(c);
        write(c, Coefficients<Vector<Real>>{own(c), across}(values, exchanged<1>(values)));
      });
    }
    for (int64_t block = span.start; block < span.start + span.dim; block += 2 * distance) {
      for_each_vector<Real>(block, distance, [&](Channels a) JAX_ROPE_LAMBDA {
        const Channels b = a + distance;
        PairCoefficients<Vector<Real>> pair{{own(a), other(a)}, {own(b), other(b)}};
        if (kTransposed) pair = pair.transposed();
        const Vector<Real> first = read(a), second = read(b);
        write(a, pair.a(first, second)), write(b, pair.b(second, first));
      });
    }
  }

  template <class Read, class Write>
  JAX_ROPE_INLINE void copy_rest(const Read read, const Write write, int64_t width) const {
    copy<Real>(read, write, span.start ? 0 : span.dim, width - span.dim);
  }

  template <bool kTransposed = false, class Read, class Write>
  JAX_ROPE_INLINE void move(const Read read, const Write write, int64_t width) const {
    turn_span<kTransposed>(read, write), copy_rest(read, write, width);
  }
};

// Holds the coefficients of several tokens at once, each in a place of its own.
template <class Real>
class CoefficientRows {
 public:
  CoefficientRows(const Job& job, int places)
      : angles_(job.angles),
        span_(job.span),
        by_head_(job.angles.vary_by_head()),
        rows_(kScratchRows + 2 * places, job.width),
        wide_(2, span_.dim / 2) {}

  // Call it for each token, before `of`.
  void start(const Token& token, int place) {
    if (span_.dim && !by_head_) prepare(token, {}, place);
  }

  // One that turns nothing, unless `wanted`.
  JAX_ROPE_INLINE Rotation<Real> of(const Token& token, Head head, int place, bool wanted = true) {
    if (!wanted) return {};
    if (by_head_ && span_.dim) prepare(token, head, place);
    return {span_, as_row(rows_[kScratchRows + 2 * place]), as_row(rows_[kScratchRows + 2 * place + 1])};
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

  __attribute__((noinline)) void prepare(const Token& token, Head head, int place) {
    angles_.frequencies ? compute_angles(token, head) : read_tables(token, head);
    if (angles_.entries == Entries::kAngles) decode<Entries::kAngles>();
    if (angles_.entries == Entries::kCosThenSin) decode<Entries::kCosThenSin>();
    Real* own_row = rows_[kScratchRows + 2 * place] + span_.start;
    Real* other_row = rows_[kScratchRows + 2 * place + 1] + span_.start;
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
    double *positions = wide_[0], *frequencies = wide_[1];
    widen(angles_.frequencies.at(token, head), angles_.frequencies.dtype, frequencies, pairs);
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
    const int32_t columns = angles_.columns;
    const bool inside = angles_.inside_table(token);
    const int last = angles_.entries == Entries::kApart ? kSin : kCos;  // One table is read once, and then decoded.
    for (int number = kCos; number <= last; ++number) {
      const HeadView& table = number == kCos ? angles_.cos : angles_.sin;
      Real* to = rows_[number];
      if (!inside) fill<Real>(to, columns, angles_.outside_entry(token));
      for (int32_t axis = 0; inside && axis < angles_.axis_count; ++axis) {
        Real* values = axis ? rows_[kOtherAxis] : to;
        char* row = table.at(token, head) + angles_.table_offset(token, axis) * size_of(table.dtype);
        widen(row, table.dtype, values, columns);
        for (int32_t j = 0; axis && j < columns; ++j) to[j] = angles_.axis_of(j) == axis ? values[j] : to[j];
      }
    }
  }

  template <Entries kEntries>
  void decode() {
    for_each_pair([cos = rows_[kCos], sin = rows_[kSin]](int64_t, int64_t a, int64_t b) {
      const PairAngles<Real> pair = decode_pair(kEntries, cos[a], cos[b]);
      cos[a] = pair.a.cos, sin[a] = pair.a.sin, cos[b] = pair.b.cos, sin[b] = pair.b.sin;
    });
  }

  const Angles angles_;
  const Span span_;
  const bool by_head_;
  Rows<Real> rows_;
  Rows<double> wide_;
};

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
