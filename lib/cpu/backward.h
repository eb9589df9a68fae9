// The backward pass of a norm and rotation. The job's rotation is the transpose of the forward one.
#pragma once

#include "cpu/coefficients.h"
#include "cpu/norm.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

template <DType kDType, bool kRmsOnly>
class BackwardPass {
  using Real = RealOf<kDType>;

 public:
  explicit BackwardPass(const Job& job)
      : job_(job),
        chunk_size_(HeadChunk::size(job)),
        sum_rows_(job.backward.sums().varies_by_head() ? job.heads : 1),
        sources_(job, job.source, job.source.stride[0]),
        inputs_(job, job.backward.input, job.backward.input.stride[0]),
        targets_(job, job.target, job.target.stride[0]),
        coefficients_(job, 1),
        weights_(job, job.norm.weight, job.norm.weight_offset, 1),
        normalisers_(job),
        x_(chunk_size_, job.width),
        cotangents_(chunk_size_, job.width),
        weight_sums_(sum_rows_, job.width),
        bias_sums_(sum_rows_, job.width) {}

  void run(int64_t first_task, int64_t end_task) {
    const Backward& backward = job_.backward;
    const int64_t slots = backward.slots.count(), tokens = backward.sums() ? job_.tokens_per_gradient() : 1;
    for (int64_t task = first_task; task < end_task; ++task) {
      const int64_t base = task / slots * tokens, slot = task % slots;
      for (int32_t i = 0; i < sum_rows_; ++i) {
        fill(weight_sums_[i], job_.width, Real{0}), fill(bias_sums_[i], job_.width, Real{0});
      }
      for (int64_t number = slot * tokens / slots; number < (slot + 1) * tokens / slots; ++number) {
        pull_back(unravel_token(base + number, job_.extent));
      }
      write_sums(backward.weight_sums, weight_sums_, base, slot);
      write_sums(backward.bias_sums, bias_sums_, base, slot);
    }
  }

 private:
  struct TokenPointers {
    Token token;
    char *source, *input, *target;
    Real multiplier;
  };

  void pull_back(const Token& token) {
    const TokenPointers at{token, job_.source.at(token), job_.backward.input.at(token), job_.target.at(token),
                           job_.multiplier.of<Real>(token)};
    coefficients_.start(token, 0), weights_.start(token);
    for_each_chunk(job_, chunk_size_, [&](const HeadChunk& chunk) JAX_ROPE_LAMBDA {
      chunk.for_each([&](int32_t i, Head head) JAX_ROPE_LAMBDA { read(at, i, head); });
      normalisers_.finish(token, chunk, x_, &cotangents_, &weights_);
      chunk.for_each([&](int32_t i, Head head) JAX_ROPE_LAMBDA { write(at, i, head); });
    });
  }

  // Puts the norm's input in `x_`, and the cotangent of the norm's result in `cotangents_`.
  JAX_ROPE_INLINE void read(const TokenPointers& at, int32_t i, Head head) {
    sources_.prefetch(at.source, head);
    const ArrayRef<kDType> source{sources_(at.source, head)}, input{inputs_(at.input, head)};
    const Row<Real> x = as_row(x_[i]), cotangent = as_row(cotangents_[i]), weight = weights_.of(head);
    if (!kRmsOnly) coefficients_.before_norm(at.token, head, 0).template apply<true>(input, x, job_.width);
    typename Normalisers<Real, true>::Sums sums;
    const auto scaled = [source, factor = at.multiplier](Channels c)
                            JAX_ROPE_LAMBDA { return kRmsOnly ? source(c) : source(c) * factor; };
    const auto keep = [=, &sums](Channels c, Vector<Real> g) JAX_ROPE_LAMBDA {
      const Vector<Real> d = kRmsOnly ? input(c) : x(c);
      sums.add(d, g * weight(c)), cotangent(c, g);
      if (kRmsOnly) x(c, d);
    };
    coefficients_.after_norm(at.token, head, 0).apply(scaled, keep, job_.width);
    normalisers_.keep(i, sums);
  }

  JAX_ROPE_INLINE void write(const TokenPointers& at, int32_t i, Head head) {
    inputs_.prefetch(at.input, head), targets_.prefetch(at.target, head);
    const int64_t sum_row = sum_rows_ > 1 ? head.number : 0;
    const Row<Real> x = as_row(x_[i]), cotangent = as_row(cotangents_[i]), weight = weights_.of(head);
    const Row<Real> weight_sum = as_row(weight_sums_[sum_row]), bias_sum = as_row(bias_sums_[sum_row]);
    const auto pulled_back = [=, normaliser = normalisers_[i]](Channels c) JAX_ROPE_LAMBDA {
      const Vector<Real> normalised = normaliser.template normalised<!kRmsOnly>(x(c)), g = cotangent(c);
      weight_sum(c, weight_sum(c) + g * normalised);
      return normaliser.template pull_back<!kRmsOnly>(normalised, g * weight(c));
    };
    coefficients_.before_norm(at.token, head, 0)
        .apply(pulled_back, ArrayRef<kDType>{targets_(at.target, head)}, job_.width);
    if (kRmsOnly || !job_.backward.bias_sums) return;
    copy<Real>([=](Channels c) JAX_ROPE_LAMBDA { return bias_sum(c) + cotangent(c); }, bias_sum, 0, job_.width);
  }

  void write_sums(const View& view, const Scratch<Real>& sums, int64_t first_token, int64_t slot) const {
    for (int32_t i = 0; view && i < sum_rows_; ++i) {
      char* first_slot = view.at(unravel_token(first_token, job_.extent), job_.head(i));
      memcpy(first_slot + job_.backward.slots.offset(slot), sums[i], job_.width * sizeof(Real));
    }
  }

  const Job& job_;
  const int32_t chunk_size_, sum_rows_;
  const HeadPointers sources_, inputs_, targets_;
  CoefficientRows<Real, kRmsOnly> coefficients_;
  ParameterRows<Real> weights_;
  Normalisers<Real, true> normalisers_;
  Scratch<Real> x_, cotangents_, weight_sums_, bias_sums_;
};

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
