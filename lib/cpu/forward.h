// The forward pass, which is also the backward pass of whatever has no norm.
//
// Heads are widened into working memory, worked on there and narrowed, so one code path serves every dtype. `avx2.h`
// has a short cut for the commonest ones.
#pragma once

#include "cpu/avx2.h"
#include "cpu/coefficients.h"
#include "cpu/norm.h"
#include "math/head_scale.h"

namespace jax_rope::cpu {

// Where a head's tokens lie side by side, they are taken this many at a time so that memory is read in runs.
constexpr int kTileTokens = 16;

inline int tile_tokens(const Job& job) {
  const bool tokens_adjoin = job.heads > 1 && job.source.stride[0] < job.source.head_stride;
  return tokens_adjoin ? std::min(kTileTokens, job.extent[0]) : 1;
}

// A task is a tile.
inline int64_t forward_tasks(const Job& job) {
  return job.tokens() / job.extent[0] * ceil_div<int64_t>(job.extent[0], tile_tokens(job));
}

template <class Real>
class ForwardPass {
 public:
  explicit ForwardPass(const Job& job)
      : job_(job),
        tile_(tile_tokens(job)),
        coefficients_(job, tile_),
        weights_(job, job.norm.weight, job.norm.weight_offset, 1),
        biases_(job, job.norm.bias, 0, -0.0),
        values_(job.heads_per_norm(), job.width) {}

  void run(int64_t first_task, int64_t end_task) {
    const int32_t tiles[] = {ceil_div(job_.extent[0], tile_), job_.extent[1], job_.extent[2], job_.extent[3]};
    for (int64_t task = first_task; task < end_task; ++task) {
      Token token = token_number(task, tiles);
      const int32_t first = token.index[0] * tile_, count = std::min(tile_, job_.extent[0] - first);
      Located tile[kTileTokens];
      for (int t = 0; t < count; ++t) token.index[0] = first + t, tile[t] = locate(token, t);
      for (int32_t number = 0; number < job_.heads; number += job_.heads_per_norm()) {
        const Head head = job_.head(number);
        for (int t = 0; t < count; ++t) {
          if (tile[t].target) job_.changes_only_span() ? rotate_span(tile[t], head) : transform(tile[t], head);
        }
      }
    }
  }

 private:
  struct Located {
    Token token;
    int place;  // In the tile.
    const char* source;
    char *target, *scale;  // There is no target for a token that is not to be stored.
    Real multiplier;
  };

  Located locate(const Token& token, int place) const {
    const CacheWrite& cache = job_.cache;
    const CachePlace row = cache.place(token);
    if (!row.exists) return {};
    return {token,
            place,
            job_.source.at(token),
            job_.target.at(token) + row.offset(cache.strides),
            cache.scale ? cache.scale.at(token) + row.offset(cache.scale_strides) : nullptr,
            job_.multiplier.of<Real>(token)};
  }

  void rotate_span(const Located& at, Head head) {
    const DType dtype = job_.source.dtype;
    const int64_t width = job_.width, dim = job_.span.dim, size = size_of(dtype);
    const int64_t start = job_.span.start * size, rest = job_.outside_span(0) * size;
    const char* source = at.source + job_.source.head_offset(head);
    char* target = at.target + job_.target.head_offset(head);
    prefetch_beyond(source, width * size), prefetch_beyond(target, width * size);
    if (dim < width && source != target) memcpy(target + rest, source + rest, (width - dim) * size);
    coefficients_.prepare(at.token, head, at.place);
    if (size == sizeof(Real)) {
      return coefficients_.rotate(reinterpret_cast<const Real*>(source), reinterpret_cast<Real*>(target), at.place);
    }
    if constexpr (std::is_same_v<Real, float>) {
      const float *own = coefficients_.own(at.place), *other = coefficients_.other(at.place);
      if (rotate_with_avx2(source + start, target + start, dtype, own, other, dim, job_.span.pair_distance)) return;
    }
    Real* values = values_[0];
    widen(source + start, dtype, values + job_.span.start, dim);
    coefficients_.rotate(values, values, at.place);
    narrow(values + job_.span.start, target + start, dtype, dim);
  }

  // Takes all the heads of one norm.
  void transform(const Located& at, Head first) {
    const Norm& norm = job_.norm;
    const int32_t count = job_.heads_per_norm();
    const auto head_at = [&](int32_t i) { return i ? job_.head(first.number + i) : first; };
    for (int32_t i = 0; i < count; ++i) {
      const Head head = head_at(i);
      const char* source = at.source + job_.source.head_offset(head);
      prefetch_beyond(source, job_.width * size_of(job_.source.dtype));
      widen(source, job_.source.dtype, values_[i], job_.width);
      if (norm.after_rope) rotate(at, head, values_[i]);
    }
    const auto normaliser = norm ? center_and_measure<Real>(job_, at.token, values_, nullptr) : Normaliser<Real>();
    for (int32_t i = 0; i < count; ++i) {
      const Head head = head_at(i);
      Real* __restrict values = values_[i];
      const Real *weight = weights_.of(at.token, head), *bias = biases_.of(at.token, head);
      for (int64_t c = 0, width = norm.width; c < width; ++c)
        values[c] = normaliser.unit(values[c]) * weight[c] + bias[c];
      if (!norm.after_rope) rotate(at, head, values);
      finish(at, head, values);
    }
  }

  void rotate(const Located& at, Head head, Real* values) {
    coefficients_.prepare(at.token, head, at.place);
    coefficients_.rotate(values, values, at.place);
  }

  void finish(const Located& at, Head head, Real* values) const {
    const int64_t width = job_.width;
    if (const Real multiplier = at.multiplier; multiplier != 1) {
      for (int64_t c = 0; c < width; ++c) values[c] *= multiplier;
    }
    if (at.scale) {
      const Real scale = scale_of(at.scale + job_.cache.scale.head_offset(head), values);
      for (int64_t c = 0; c < width; ++c) values[c] /= scale;
    }
    char* target = at.target + job_.target.head_offset(head);
    prefetch_beyond(target, width * size_of(job_.target.dtype));
    narrow(values, target, job_.target.dtype, width);
  }

  Real scale_of(char* address, const Real* values) const {
    const DType dtype = job_.cache.scale.dtype;
    if (!job_.cache.writes_scale) return load<Real>(address, dtype, 0);
    Real largest = 0;
    for (int64_t c = 0; c < job_.width; ++c) largest = larger_magnitude(largest, values[c]);
    const Real scale = head_scale(largest, job_.target.dtype, dtype);
    store(address, dtype, 0, scale);
    return scale;
  }

  const Job job_;
  const int32_t tile_;
  CoefficientRows<Real> coefficients_;
  ParameterRows<Real> weights_, biases_;
  Rows<Real> values_;
};

}  // namespace jax_rope::cpu
