// What the forward and backward passes of a norm share.
#pragma once

#include "cpu/rows.h"
#include "math/norm_math.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

// A weight or a bias, widened once and kept while the tokens share it. Channels that it lacks hold `neutral`.
template <class Real>
class ParameterRows {
 public:
  ParameterRows(const Job& job, const HeadView& view, double offset, Real neutral)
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
      widen(view_.at(token, job_.head(i)), view_.dtype, row, job_.norm.width);
      for (int64_t c = 0, width = job_.norm.width; c < width; ++c) row[c] += offset;
    }
  }

  JAX_ROPE_INLINE Row<Real> of(Head head) const { return as_row(rows_[count_ > 1 ? head.number : 0]); }

 private:
  const Job& job_;
  const HeadView& view_;
  const Real offset_;
  const int32_t count_;
  const char* held_ = nullptr;
  Rows<Real> rows_;
};

// Works out the `Normaliser` of each head in a batch.
template <class Real>
class Normalisers {
 public:
  explicit Normalisers(const Job& job)
      : norm_(job.norm),
        together_(job.heads_per_norm() > 1),
        per_count_(static_cast<Real>(job.norm_per_count())),
        eps_(static_cast<Real>(job.norm.eps)),
        found_(1, HeadBatch::size(job)) {
    fill(found_[0], HeadBatch::size(job), Normaliser<Real>());
  }

  JAX_ROPE_INLINE Normaliser<Real> operator[](int32_t i) const { return found_[0][together_ ? 0 : i]; }

  // Takes the pivots off `x`. The backward pass also gives the cotangents, and the weights.
  template <bool kBackward = false>
  JAX_ROPE_INLINE void center_and_measure(const Token& token, const HeadBatch& batch, const Rows<Real>& x,
                                          const Rows<Real>* cotangents = nullptr,
                                          const ParameterRows<Real>* weights = nullptr) {
    const int32_t rows = together_ ? batch.count : 1;
    const int64_t width = norm_.width;
    for (int32_t first = 0; first < batch.count; first += rows) {
      Moments<Real> moments;
      if (norm_.moments) moments = *reinterpret_cast<const Moments<Real>*>(norm_.moments.at(token));
      if (norm_.centered) center(x, first, rows, moments.pivot);
      if (!norm_.moments) {
        Vector<Real> values{}, squares{}, weighted{}, products{};
        for (int32_t i = first; i < first + rows; ++i) {
          const Row<Real> row = as_row(x[i]), cotangent = kBackward ? as_row((*cotangents)[i]) : row;
          const Row<Real> weight = kBackward ? weights->of({batch.first.number + i}) : row;
          for_each_vector<Real>(0, width, [&](Channels c) JAX_ROPE_LAMBDA {
            const Vector<Real> d = row(c), g = cotangent(c) * weight(c);
            values += d, squares += d * d, weighted += g, products += g * d;
          });
        }
        moments.squares = mean(squares);
        if (kBackward) moments.products = mean(products);
        if (norm_.centered) moments.values = mean(values);
        if (norm_.centered && kBackward) moments.cotangents = mean(weighted);
      }
      found_[0][first] = {moments, eps_};
    }
  }

 private:
  JAX_ROPE_INLINE Real mean(Vector<Real> sums) const { return sum_of_lanes<Real>(sums) * per_count_; }

  void center(const Rows<Real>& x, int32_t first, int32_t rows, Real& pivot) const {
    Vector<Real> sums{};
    for (int32_t i = first; !norm_.moments && i < first + rows; ++i) {
      for_each_vector<Real>(0, norm_.width, [&](Channels c) JAX_ROPE_LAMBDA { sums += as_row(x[i])(c); });
    }
    if (!norm_.moments) pivot = mean(sums);
    for (int32_t i = first; i < first + rows; ++i) {
      const Row<Real> row = as_row(x[i]);
      copy<Real>([row, pivot](Channels c) JAX_ROPE_LAMBDA { return row(c) - pivot; }, row, 0, norm_.width);
    }
  }

  const Norm& norm_;
  const bool together_;
  const Real per_count_, eps_;
  Rows<Normaliser<Real>> found_;
};

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
