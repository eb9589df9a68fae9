// What the forward and backward passes of a norm share.
#pragma once

#include "cpu/rows.h"
#include "math/norm_math.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

// The usual QK-norm: an RMS norm of the whole head before the rotation, and nothing else. The passes are compiled a
// second time for it, as the other options cost a sixth of their time even when they are off.
JAX_ROPE_INLINE bool is_rms_only(const Job& job) {
  const Norm& norm = job.norm;
  return norm.width == job.width && !norm.centered && !norm.after_rope && !norm.bias && !job.backward.bias_sums &&
         !job.multiplier && !job.angles.vary_by_head() && job.target.dtype == job.source.dtype;
}

// A weight or a bias, converted to `Real` once and kept while the tokens share it. Channels it lacks hold `neutral`.
template <class Real>
class ParameterRows {
 public:
  ParameterRows(const Job& job, const View& view, double offset, Real neutral)
      : job_(job),
        view_(view),
        offset_(static_cast<Real>(offset)),
        count_(view.varies_by_head() ? job.heads : 1),
        rows_(count_, job.width) {
    for (int32_t i = 0; i < count_; ++i) fill(rows_[i], job.width, neutral);
  }

  // Call it for each token, before `of`.
  void start(const Token& token) {
    if (!view_ || view_.at(token) == held_) return;
    held_ = view_.at(token);
    for (int32_t i = 0; i < count_; ++i) {
      Real *row = rows_[i], offset = offset_;
      load_row(view_.at(token, job_.head(i)), view_.dtype, row, job_.norm.width);
      for (int64_t c = 0, width = job_.norm.width; c < width; ++c) row[c] += offset;
    }
  }

  JAX_ROPE_INLINE Row<Real> of(Head head) const { return as_row(rows_[count_ > 1 ? head.number : 0]); }

 private:
  const Job& job_;
  const View& view_;
  const Real offset_;
  const int32_t count_;
  const char* held_ = nullptr;
  Scratch<Real> rows_;
};

// A sum in each SIMD lane. It alternates between two registers, so that one addition need not wait for the last.
template <class Real>
class Accumulator {
 public:
  JAX_ROPE_INLINE void add(Vector<Real> term) {
    const Vector<Real> sum = older_ + term;
    older_ = newer_, newer_ = sum;
  }

  JAX_ROPE_INLINE Vector<Real> lanes() const { return older_ + newer_; }

 private:
  Vector<Real> older_{}, newer_{};
};

// Computes the `Normaliser` of each head in a chunk. Each step goes through all the heads before the next starts: for
// one head, the steps make a dependency chain too long for the processor to overlap with other work.
template <class Real, bool kBackward>
class Normalisers {
 public:
  // What a pass adds up as it reads a head: d is a value, and g its cotangent times its weight.
  struct Sums {
    Accumulator<Real> squares, products;

    JAX_ROPE_INLINE void add(Vector<Real> d, Vector<Real> g = Vector<Real>{}) {
      squares.add(d * d);
      if (kBackward) products.add(g * d);
    }
  };

  explicit Normalisers(const Job& job)
      : norm_(job.norm),
        all_heads_(job.heads_per_norm() > 1),
        second_pass_(job.norm.centered || job.norm.width != job.width),
        inverse_count_(static_cast<Real>(job.norm_inverse_count())),
        eps_(static_cast<Real>(job.norm.eps)),
        lanes_(kSums, HeadChunk::size(job)),
        means_(kSums, HeadChunk::size(job)),
        normalisers_(1, HeadChunk::size(job)) {
    for (int sum = 0; sum < kSums; ++sum) fill(means_[sum], HeadChunk::size(job), Real{0});
    fill(normalisers_[0], HeadChunk::size(job), Normaliser<Real>());
  }

  JAX_ROPE_INLINE Normaliser<Real> operator[](int32_t i) const { return normalisers_[0][i]; }

  JAX_ROPE_INLINE void keep(int32_t i, const Sums& sums) {
    lanes_[kSquares][i] = sums.squares.lanes();
    if (kBackward) lanes_[kProducts][i] = sums.products.lanes();
  }

  // Call it after `keep` for each head. It subtracts the pivots from `x`.
  __attribute__((noinline)) void finish(const Token& token, const HeadChunk& chunk, const Scratch<Real>& x,
                                        const Scratch<Real>* cotangents = nullptr,
                                        const ParameterRows<Real>* weights = nullptr) {
    const int32_t count = chunk.count;
    if (norm_.moments) {
      const auto given = *reinterpret_cast<const Moments<Real>*>(norm_.moments.at(token));
      for (int32_t i = 0; norm_.centered && i < count; ++i) subtract(as_row(x[i]), given.pivot);
      return fill(normalisers_[0], count, Normaliser<Real>(given, eps_));
    }
    if (norm_.centered) find_pivots(count, x);
    for (int32_t i = 0; second_pass_ && i < count; ++i) {
      const Row<Real> row = as_row(x[i]);
      kBackward ? accumulate(i, row, as_row((*cotangents)[i]), weights->of({chunk.first.number + i}))
                : accumulate(i, row, row, row);
    }
    average(kSquares, count);
    if (kBackward) average(kProducts, count);
    if (norm_.centered) average(kValues, count);
    if (norm_.centered && kBackward) average(kCotangents, count);
    const Real *values = means_[kValues], *squares = means_[kSquares], eps = eps_;
    const Real *weighted = means_[kCotangents], *products = means_[kProducts];
    Normaliser<Real>* normalisers = normalisers_[0];
#pragma GCC ivdep
    for (int32_t i = 0; i < count; ++i) normalisers[i] = {{0, values[i], squares[i], weighted[i], products[i]}, eps};
  }

 private:
  enum Sum { kPivots, kValues, kSquares, kCotangents, kProducts, kSums };

  JAX_ROPE_INLINE void average(Sum sum, int32_t count) {
    const Vector<Real>* lanes = lanes_[sum];
    Real *means = means_[sum], inverse_count = inverse_count_;
    if (all_heads_) {
      Vector<Real> total{};
      for (int32_t i = 0; i < count; ++i) total += lanes[i];
      return fill(means, count, sum_of_lanes<Real>(total) * inverse_count);
    }
    for (int32_t i = 0; i < count; ++i) means[i] = sum_of_lanes<Real>(lanes[i]) * inverse_count;
  }

  void find_pivots(int32_t count, const Scratch<Real>& x) {
    for (int32_t i = 0; i < count; ++i) {
      Accumulator<Real> sums;
      for_each_vector<Real>(0, norm_.width, [&, row = as_row(x[i])](Channels c) JAX_ROPE_LAMBDA { sums.add(row(c)); });
      lanes_[kPivots][i] = sums.lanes();
    }
    average(kPivots, count);
    for (int32_t i = 0; i < count; ++i) subtract(as_row(x[i]), means_[kPivots][i]);
  }

  JAX_ROPE_INLINE void subtract(Row<Real> row, Real pivot) const {
    copy<Real>([=](Channels c) JAX_ROPE_LAMBDA { return row(c) - pivot; }, row, 0, norm_.width);
  }

  JAX_ROPE_INLINE void accumulate(int32_t i, Row<Real> row, Row<Real> cotangent, Row<Real> weight) {
    Sums sums;
    Vector<Real> values{}, weighted{};
    for_each_vector<Real>(0, norm_.width, [&](Channels c) JAX_ROPE_LAMBDA {
      const Vector<Real> d = row(c), g = cotangent(c) * weight(c);
      sums.add(d, g), values += d, weighted += g;
    });
    keep(i, sums);
    lanes_[kValues][i] = values;
    if (kBackward) lanes_[kCotangents][i] = weighted;
  }

  const Norm& norm_;
  const bool all_heads_, second_pass_;
  const Real inverse_count_, eps_;
  Scratch<Vector<Real>> lanes_;
  Scratch<Real> means_;
  Scratch<Normaliser<Real>> normalisers_;
};

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
