// The forward pass. With no norm it is the backward pass too, since that is only the transposed rotation.
#pragma once

#include "cpu/coefficients.h"
#include "cpu/norm.h"
#include "math/quantization.h"

namespace jax_rope::cpu::JAX_ROPE_ISA {

template <DType kDType, bool kRmsOnly>
class ForwardPass {
  using Real = RealOf<kDType>;

 public:
  explicit ForwardPass(const Job& job)
      : job_(job),
        tile_(tile_tokens(job)),
        chunk_size_(HeadChunk::size(job)),
        sources_(job, job.source, job.source.stride[0], tile_),
        targets_(job, job.target, job.target.stride[0] + job.cache.step.stride[0] * job.cache.strides.row, tile_),
        coefficients_(job, tile_),
        weights_(job, job.norm.weight, job.norm.weight_offset, 1),
        biases_(job, job.norm.bias, 0, -0.0),
        normalisers_(job),
        values_(chunk_size_, job.width) {}

  void run(int64_t first_task, int64_t end_task) {
    const int32_t tiles[] = {ceil_div(job_.extent[0], tile_), job_.extent[1], job_.extent[2], job_.extent[3]};
    const bool only_spans = !kRmsOnly && job_.changes_only_span();
    for (int64_t task = first_task; task < end_task; ++task) {
      Token token = unravel_token(task, tiles);
      const int32_t first = token.index[0] * tile_, count = minimum(tile_, job_.extent[0] - first);
      TokenPointers tile[kTileTokens];
      for (int t = 0; t < count; ++t) token.index[0] = first + t, tile[t] = locate(token, t);
      for_each_chunk(job_, chunk_size_, [&](const HeadChunk& chunk) {
        for (int t = 0; t < count; ++t) {
          if (tile[t].target) only_spans ? rotate_spans(tile[t], chunk) : transform(tile[t], chunk);
        }
      });
    }
  }

 private:
  struct TokenPointers {
    Token token;
    int in_tile;                    // The token's number in its tile.
    char *source, *target, *scale;  // The target is null for a token that a cache write drops.
    Real multiplier;
  };

  TokenPointers locate(const Token& token, int in_tile) {
    const CacheWrite& cache = job_.cache;
    const CacheLocation row = cache.locate(token);
    if (!row.exists) return {};
    coefficients_.start(token, in_tile);
    return {token,
            in_tile,
            job_.source.at(token),
            job_.target.at(token) + row.offset(cache.strides),
            cache.scale ? cache.scale.at(token) + row.offset(cache.scale_strides) : nullptr,
            job_.multiplier.of<Real>(token)};
  }

  JAX_ROPE_INLINE void prefetch(const TokenPointers& at, Head head) const {
    sources_.prefetch(at.source, head), targets_.prefetch(at.target, head);
  }

  // The other channels are never converted to float, so they keep their bits.
  void rotate_spans(const TokenPointers at, const HeadChunk chunk) {
    const int64_t rest = int64_t{job_.outside_span(0)} * size_of(kDType);
    const int64_t rest_bytes = at.source == at.target ? 0 : int64_t{job_.width - job_.span.dim} * size_of(kDType);
    chunk.for_each([&](int32_t, Head head) JAX_ROPE_LAMBDA {
      prefetch(at, head);
      const ArrayRef<kDType> source{sources_(at.source, head)}, target{targets_(at.target, head)};
      if (rest_bytes) memcpy(target.data + rest, source.data + rest, rest_bytes);
      coefficients_.of(at.token, head, at.in_tile).rotate_span(source, target);
    });
  }

  void transform(const TokenPointers at, const HeadChunk chunk) {
    chunk.for_each([&](int32_t i, Head head) JAX_ROPE_LAMBDA { read(at, i, head); });
    if (job_.norm) normalisers_.finish(at.token, chunk, values_);
    weights_.start(at.token), biases_.start(at.token);
    if (!kRmsOnly && job_.target.dtype != kDType) return convert_and_store(at, chunk);
    chunk.for_each([&](int32_t i, Head head)
                       JAX_ROPE_LAMBDA { finish(at, i, head, ArrayRef<kDType>{targets_(at.target, head)}); });
  }

  JAX_ROPE_INLINE void read(const TokenPointers& at, int32_t i, Head head) {
    typename Normalisers<Real, false>::Sums sums;
    const Row<Real> values = as_row(values_[i]);
    const auto keep = [&](Channels c, Vector<Real> x) JAX_ROPE_LAMBDA { values(c, x), sums.add(x); };
    const ArrayRef<kDType> source{sources_(at.source, head)};
    coefficients_.before_norm(at.token, head, at.in_tile).apply(source, keep, job_.width);
    normalisers_.keep(i, sums);
  }

  template <class Target>
  JAX_ROPE_INLINE void finish(const TokenPointers& at, int32_t i, Head head, const Target target) {
    prefetch(at, head);
    const auto apply_norm = [values = as_row(values_[i]), weight = weights_.of(head), bias = biases_.of(head),
                             multiplier = at.multiplier](Normaliser<Real> normaliser) JAX_ROPE_LAMBDA {
      return [=](Channels c) JAX_ROPE_LAMBDA {
        const Vector<Real> weighted = normaliser.template normalised<!kRmsOnly>(values(c)) * weight(c);
        return kRmsOnly ? weighted : (weighted + bias(c)) * multiplier;
      };
    };
    const HeadRotation<Real> rotation = coefficients_.after_norm(at.token, head, at.in_tile);
    // A norm over part of a head leaves out the span.
    rotation.rotate_span(apply_norm(kRmsOnly || job_.norm.width == job_.width ? normalisers_[i] : Normaliser<Real>()),
                         target);
    rotation.copy_rest(apply_norm(normalisers_[i]), target, job_.width);
  }

  __attribute__((noinline)) void convert_and_store(const TokenPointers& at, const HeadChunk& chunk) {
    chunk.for_each([&](int32_t i, Head head) JAX_ROPE_LAMBDA {
      Real* values = values_[i];
      finish(at, i, head, as_row(values));
      if (at.scale) {
        const Real scale = scale_of(at.scale + job_.cache.scale.head_offset(head), values);
        for (int64_t c = 0, width = job_.width; c < width; ++c) values[c] /= scale;
      }
      store_row(values, targets_(at.target, head), job_.target.dtype, job_.width);
    });
  }

  Real scale_of(char* address, const Real* values) const {
    const DType dtype = job_.cache.scale.dtype;
    if (!job_.cache.writes_scale) return load<Real>(address, dtype, 0);
    Real largest = 0;
    for (int64_t c = 0; c < job_.width; ++c) largest = max_abs(largest, values[c]);
    const Real scale = quantization_scale(largest, job_.target.dtype, dtype);
    store_float(address, dtype, 0, scale);
    return scale;
  }

  const Job& job_;
  const int32_t tile_, chunk_size_;
  const HeadPointers sources_, targets_;
  CoefficientRows<Real, kRmsOnly> coefficients_;
  ParameterRows<Real> weights_, biases_;
  Normalisers<Real, false> normalisers_;
  Scratch<Real> values_;
};

}  // namespace jax_rope::cpu::JAX_ROPE_ISA
