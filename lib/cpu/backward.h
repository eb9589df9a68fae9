// The backward pass of a norm and rotation. The job's rotation is the transpose of the forward one.
#pragma once

#include "cpu/coefficients.h"
#include "cpu/norm.h"

namespace jax_rope::cpu {

// With gradients to sum, a task is one slot and its share of the tokens. Otherwise it is a token.
inline int64_t backward_tasks(const Job& job) {
  return job.backward.sums() ? job.sum_count() * job.backward.slots.count() : job.tokens();
}

template <class Real>
class BackwardPass {
 public:
  explicit BackwardPass(const Job& job)
      : job_(job),
        sum_rows_(job.backward.sums().varies_by_head() ? job.heads : 1),
        coefficients_(job, 1),
        weights_(job, job.norm.weight, job.norm.weight_offset, 1),
        x_(job.heads_per_norm(), job.width),
        cotangents_(job.heads_per_norm(), job.width),
        weighted_(job.heads_per_norm(), job.width),
        weight_sums_(sum_rows_, job.width),
        bias_sums_(sum_rows_, job.width) {}

  void run(int64_t first_task, int64_t end_task) {
    const Backward& backward = job_.backward;
    const int64_t slots = backward.slots.count(), tokens = backward.sums() ? job_.tokens_per_sum() : 1;
    for (int64_t task = first_task; task < end_task; ++task) {
      const int64_t base = task / slots * tokens, slot = task % slots;
      for (int32_t i = 0; i < sum_rows_; ++i) {
        std::fill_n(weight_sums_[i], job_.width, Real{0}), std::fill_n(bias_sums_[i], job_.width, Real{0});
      }
      for (int64_t number = slot * tokens / slots; number < (slot + 1) * tokens / slots; ++number) {
        const Token token = token_number(base + number, job_.extent);
        const Located at{token, job_.source.at(token), backward.input.at(token), job_.target.at(token),
                         job_.multiplier.of<Real>(token)};
        for (int32_t head = 0; head < job_.heads; head += job_.heads_per_norm()) pull_back(at, job_.head(head));
      }
      write_sums(backward.weight_sums, weight_sums_, base, slot);
      write_sums(backward.bias_sums, bias_sums_, base, slot);
    }
  }

 private:
  struct Located {
    Token token;
    const char *source, *input;
    char* target;
    Real multiplier;
  };

  // Takes all the heads of one norm.
  void pull_back(const Located& at, Head first) {
    const int32_t count = job_.heads_per_norm();
    const auto head_at = [&](int32_t i) { return i ? job_.head(first.number + i) : first; };
    for (int32_t i = 0; i < count; ++i) read(at, head_at(i), i);
    const Normaliser<Real> normaliser = center_and_measure(job_, at.token, x_, &weighted_);
    for (int32_t i = 0; i < count; ++i) write(at, head_at(i), i, normaliser);
  }

  // Leaves the norm's input, and the cotangent of its result.
  void read(const Located& at, Head head, int32_t i) {
    const int64_t width = job_.width;
    const DType dtype = job_.source.dtype;
    Real* __restrict x = x_[i], * __restrict cotangent = cotangents_[i], * __restrict weighted = weighted_[i];
    const char *source = at.source + job_.source.head_offset(head),
               *input = at.input + job_.backward.input.head_offset(head);
    prefetch_beyond(source, width * size_of(dtype)), prefetch_beyond(input, width * size_of(dtype));
    widen(source, dtype, cotangent, width);
    widen(input, dtype, x, width);
    if (const Real multiplier = at.multiplier; multiplier != 1) {
      for (int64_t c = 0; c < width; ++c) cotangent[c] *= multiplier;
    }
    coefficients_.prepare(at.token, head, 0);
    job_.norm.after_rope ? coefficients_.template rotate<true>(x, x, 0) : coefficients_.rotate(cotangent, cotangent, 0);
    const Real* weight = weights_.of(at.token, head);
    for (int64_t c = 0; c < width; ++c) weighted[c] = cotangent[c] * weight[c];
  }

  void write(const Located& at, Head head, int32_t i, const Normaliser<Real> normaliser) {
    const int64_t width = job_.width, sum_row = sum_rows_ > 1 ? head.number : 0;
    Real *x = x_[i], *cotangent = cotangents_[i], *result = weighted_[i];
    Real *weight_sum = weight_sums_[sum_row], *bias_sum = bias_sums_[sum_row];
#pragma GCC ivdep
    for (int64_t c = 0; c < width; ++c) {
      weight_sum[c] += cotangent[c] * normaliser.unit(x[c]);
      result[c] = normaliser.pull_back(x[c], result[c]);
    }
    if (job_.backward.bias_sums) {
#pragma GCC ivdep
      for (int64_t c = 0; c < width; ++c) bias_sum[c] += cotangent[c];
    }
    if (job_.norm.after_rope) {
      if (job_.heads_per_norm() > 1 && job_.angles.vary_by_head()) coefficients_.prepare(at.token, head, 0);
      coefficients_.rotate(result, result, 0);
    }
    char* target = at.target + job_.target.head_offset(head);
    prefetch_beyond(target, width * size_of(job_.target.dtype));
    narrow(result, target, job_.target.dtype, width);
  }

  void write_sums(const HeadView& view, const Rows<Real>& sums, int64_t first_token, int64_t slot) const {
    for (int32_t i = 0; view && i < sum_rows_; ++i) {
      char* first_slot = view.at(token_number(first_token, job_.extent), job_.head(i));
      memcpy(first_slot + job_.backward.slots.offset(slot), sums[i], job_.width * sizeof(Real));
    }
  }

  const Job job_;
  const int32_t sum_rows_;
  CoefficientRows<Real> coefficients_;
  ParameterRows<Real> weights_;
  Rows<Real> x_, cotangents_, weighted_, weight_sums_, bias_sums_;
};

}  // namespace jax_rope::cpu
