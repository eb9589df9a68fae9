// What the forward and backward passes of a norm share.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/rows.h"
#include "math/norm_math.h"
#include "plan/job.h"

namespace jax_rope::cpu {

// A weight or a bias, widened once and kept while the tokens share it.
template <class Real>
class ParameterRows {
 public:
  ParameterRows(const Job& job, const HeadView& view, double offset, Real if_absent)
      : view_(view),
        width_(job.norm.width),
        offset_(static_cast<Real>(offset)),
        held_(view.varies_by_head() ? job.heads : 1),
        rows_(held_.size(), width_) {
    if (!view) std::fill_n(rows_[0], width_, if_absent);
  }

  const Real* of(const Token& token, Head head) {
    const int64_t number = held_.size() > 1 ? head.number : 0;
    Real* row = rows_[number];
    const char* wanted = view_ ? view_.at(token, head) : nullptr;
    if (wanted == held_[number]) return row;
    widen(held_[number] = wanted, view_.dtype, row, width_);
    for (int64_t c = 0; c < width_; ++c) row[c] += offset_;
    return row;
  }

 private:
  const HeadView view_;
  const int64_t width_;
  const Real offset_;
  std::vector<const char*> held_;
  Rows<Real> rows_;
};

// Takes the pivot off each of the `heads_per_norm` rows of `x`. The backward pass also gives their weighted cotangents.
template <class Real>
Normaliser<Real> center_and_measure(const Job& job, const Token& token, const Rows<Real>& x, const Rows<Real>* g) {
  const Norm& norm = job.norm;
  const int64_t rows = job.heads_per_norm(), width = norm.width;
  const Real per_count = static_cast<Real>(job.norm_per_count()), eps = static_cast<Real>(norm.eps);
  const auto sum = [&](const Real* row) { return sum_of<Real>(width, [=](int64_t c) { return row[c]; }); };
  const auto dot = [&](const Real* a, const Real* b) {
    return sum_of<Real>(width, [=](int64_t c) { return a[c] * b[c]; });
  };

  Moments<Real> moments;
  if (norm.moments) {
    moments = *reinterpret_cast<const Moments<Real>*>(norm.moments.at(token));
  } else if (norm.centered) {
    for (int64_t i = 0; i < rows; ++i) moments.pivot += sum(x[i]);
    moments.pivot *= per_count;
  }
  for (int64_t i = 0; norm.centered && i < rows; ++i) {
    Real *row = x[i], pivot = moments.pivot;
    for (int64_t c = 0; c < width; ++c) row[c] -= pivot;
  }
  if (norm.moments) return {moments, eps};

  for (int64_t i = 0; i < rows; ++i) {
    moments.squares += dot(x[i], x[i]);
    if (g) moments.products += dot(x[i], (*g)[i]);
    if (norm.centered) moments.values += sum(x[i]);
    if (norm.centered && g) moments.cotangents += sum((*g)[i]);
  }
  return {moments.averaged(per_count, norm.centered), eps};
}

}  // namespace jax_rope::cpu
