// The forward pass, which is also the backward pass of whatever has no norm.
#pragma once

#include "cpu/coefficients.h"
#include "cpu/norm.h"
#include "cpu/tasks.h"
#include "math/head_scale.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

template <DType kDType, bool kPlain>
class ForwardPass {
  using Real = RealOf<kDType>;

 public:
  explicit ForwardPass(const Job& job)
      : job_(job),
        tile_(tile_tokens(job)),
        batch_size_(HeadBatch::size(job)),
        sources_(job, job.source, job.source.stride[0], tile_),
        targets_(job, job.target, job.target.stride[0] + job.cache.step.stride[0] * job.cache.strides.row, tile_),
        coefficients_(job, tile_),
        weights_(job, job.norm.weight, job.norm.weight_offset, 1),
        biases_(job, job.norm.bias, 0, -0.0),
        normalisers_(job),
        values_(batch_size_, job.width) {}

  void run(int64_t first_task, int64_t end_task) {
    const int32_t tiles[] = {ceil_div(job_.extent[0], tile_), job_.extent[1], job_.extent[2], job_.extent[3]};
    const bool only_spans = !kPlain && job_.changes_only_span();
    for (int64_t task = first_task; task < end_task; ++task) {
      Token token = token_number(task, tiles);
      const int32_t first = token.index[0] * tile_, count = smaller(tile_, job_.extent[0] - first);
      Located tile[kTileTokens];
      for (int t = 0; t < count; ++t) token.index[0] = first + t, tile[t] = locate(token, t);
      for_each_batch(job_, batch_size_, [&](const HeadBatch& batch) {
        for (int t = 0; t < count; ++t) {
          if (tile[t].target) only_spans ? rotate_spans(tile[t], batch) : transform(tile[t], batch);
        }
      });
    }
  }

 private:
  struct Located {
    Token token;
    int place;                      // In the tile.
    char *source, *target, *scale;  // There is no target for a token that is not to be stored.
    Real multiplier;
  };

  Located locate(const Token& token, int place) {
    const CacheWrite& cache = job_.cache;
    const CachePlace row = cache.place(token);
    if (!row.exists) return {};
    coefficients_.start(token, place);
    return {token,
            place,
            job_.source.at(token),
            job_.target.at(token) + row.offset(cache.strides),
            cache.scale ? cache.scale.at(token) + row.offset(cache.scale_strides) : nullptr,
            job_.multiplier.of<Real>(token)};
  }

  JAX_ROPE_INLINE void prefetch(const Located& at, Head head) const {
    sources_.prefetch(at.source, head), targets_.prefetch(at.target, head);
  }

  // The other channels are never widened, so they keep their bits.
  void rotate_spans(const Located at, const HeadBatch batch) {
    const int64_t rest = int64_t{job_.outside_span(0)} * size_of(kDType);
    const int64_t rest_bytes = at.source == at.target ? 0 : int64_t{job_.width - job_.span.dim} * size_of(kDType);
    batch.for_each([&](int32_t, Head head) JAX_ROPE_LAMBDA {
      prefetch(at, head);
      const Array<kDType> source{sources_(at.source, head)}, target{targets_(at.target, head)};
      if (rest_bytes) memcpy(target.data + rest, source.data + rest, rest_bytes);
      coefficients_.of(at.token, head, at.place).turn_span(source, target);
    });
  }

  void transform(const Located at, const HeadBatch batch) {
    batch.for_each([&](int32_t i, Head head) JAX_ROPE_LAMBDA { read(at, i, head); });
    if (job_.norm) normalisers_.finish(at.token, batch, values_);
    weights_.start(at.token), biases_.start(at.token);
    if (!kPlain && job_.target.dtype != kDType) return convert_and_store(at, batch);
    batch.for_each([&](int32_t i, Head head)
                       JAX_ROPE_LAMBDA { finish(at, i, head, Array<kDType>{targets_(at.target, head)}); });
  }

  JAX_ROPE_INLINE void read(const Located& at, int32_t i, Head head) {
    typename Normalisers<Real, false>::Sums sums;
    const Row<Real> values = as_row(values_[i]);
    const auto keep = [&](Channels c, Vector<Real> x) JAX_ROPE_LAMBDA { values(c, x), sums.add(x); };
    const Array<kDType> source{sources_(at.source, head)};
    coefficients_.before_norm(at.token, head, at.place).move(source, keep, job_.width);
    normalisers_.keep(i, sums);
  }

  template <class Target>
  JAX_ROPE_INLINE void finish(const Located& at, int32_t i, Head head, const Target target) {
    prefetch(at, head);
    const auto normalised = [values = as_row(values_[i]), weight = weights_.of(head), bias = biases_.of(head),
                             multiplier = at.multiplier](Normaliser<Real> normaliser) JAX_ROPE_LAMBDA {
      return [=](Channels c) JAX_ROPE_LAMBDA {
        const Vector<Real> weighted = normaliser.template unit<!kPlain>(values(c)) * weight(c);
        return kPlain ? weighted : (weighted + bias(c)) * multiplier;
      };
    };
    const Rotation<Real> rotation = coefficients_.after_norm(at.token, head, at.place);
    // A norm over part of a head leaves out the span.
    rotation.turn_span(normalised(kPlain || job_.norm.width == job_.width ? normalisers_[i] : Normaliser<Real>()),
                       target);
    rotation.copy_rest(normalised(normalisers_[i]), target, job_.width);
  }

  __attribute__((noinline)) void convert_and_store(const Located& at, const HeadBatch& batch) {
    batch.for_each([&](int32_t i, Head head) JAX_ROPE_LAMBDA {
      Real* values = values_[i];
      finish(at, i, head, as_row(values));
      if (at.scale) {
        const Real scale = scale_of(at.scale + job_.cache.scale.head_offset(head), values);
        for (int64_t c = 0, width = job_.width; c < width; ++c) values[c] /= scale;
      }
      narrow(values, targets_(at.target, head), job_.target.dtype, job_.width);
    });
  }

  Real scale_of(char* address, const Real* values) const {
    const DType dtype = job_.cache.scale.dtype;
    if (!job_.cache.writes_scale) return load<Real>(address, dtype, 0);
    Real largest = 0;
    for (int64_t c = 0; c < job_.width; ++c) largest = larger_magnitude(largest, values[c]);
    const Real scale = head_scale(largest, job_.target.dtype, dtype);
    store_float(address, dtype, 0, scale);
    return scale;
  }

  const Job& job_;
  const int32_t tile_, batch_size_;
  const HeadFinder sources_, targets_;
  CoefficientRows<Real, kPlain> coefficients_;
  ParameterRows<Real> weights_, biases_;
  Normalisers<Real, false> normalisers_;
  Rows<Real> values_;
};

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
