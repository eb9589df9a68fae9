// The general kernel: slow, but it takes what the tiled kernels cannot, such as odd widths, very wide heads and
// float64. A warp takes the heads that one norm covers, one element at a time.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/reduce.cuh"
#include "math/norm_math.h"
#include "math/quantization.h"

namespace jax_rope::cuda {
namespace {

constexpr int kWarpsPerBlock = 4;
constexpr int64_t kMaxBlocks = 1 << 16;
constexpr int kJobsPerLaunch = 4096 / sizeof(Job);  // Kernel parameters are limited to 4 KiB.

struct Jobs {
  Job each[kJobsPerLaunch];
};

template <class Real>
__device__ CosSin<Real> table_entry(const Angles& angles, const Token& token, Head head, int32_t column) {
  if (!angles.inside_table(token)) return {angles.outside_entry(token), NAN};
  const bool second_half = column >= angles.columns;
  const TableRows rows = angles.rows_of(token, head, angles.axis_of(column), second_half);
  if (second_half) column -= angles.columns;
  return {load<Real>(rows.cos, angles.cos.dtype, column), load<Real>(rows.sin, angles.sin.dtype, column)};
}

// A pair of the span's channels, or one channel outside it.
template <class Real>
struct Pair {
  int32_t count, channel[2];
  PairCoefficients<Real> coefficients;

  __device__ void rotate(Real (&values)[2], bool transposed = false) const {
    if (count == 1) return;
    const PairCoefficients<Real> pair = transposed ? coefficients.transposed() : coefficients;
    const Real first = values[0], second = values[1];
    values[0] = pair.a(first, second), values[1] = pair.b(second, first);
  }
};

template <class Real>
__device__ __noinline__ Pair<Real> compute_pair(const Job& job, Token token, Head head, int32_t number) {
  const Span& span = job.span;
  const Angles& angles = job.angles;
  if (number >= span.dim / 2) {
    const int32_t channel = job.outside_span(number - span.dim / 2);
    return {1, {channel, channel}, {}};
  }
  const int32_t a = number + number / span.pair_distance * span.pair_distance, b = a + span.pair_distance;
  CosSin<Real> first, second;
  if (angles.frequencies) {
    first = second = angles.cos_sin<Real>(token, head, number);
  } else {
    first = table_entry<Real>(angles, token, head, angles.per_channel ? a : number);
    second = angles.per_channel ? table_entry<Real>(angles, token, head, b) : first;
    if (angles.has_one_table()) {
      const PairAngles<Real> decoded = decode_pair(angles.holds_angles, first.cos, second.cos);
      first = decoded.a, second = decoded.b;
    }
  }
  return {2,
          {span.start + a, span.start + b},
          pair_coefficients(first, second, static_cast<Real>(angles.scale), angles.transposed)};
}

template <class Real>
__device__ __noinline__ Real entry(const View& view, Token token, Head head, int32_t channel) {
  return load<Real>(view.at(token, head), view.dtype, channel);
}

// The heads of one token that one norm covers. Each pass over them reads them afresh. The same lane always gets a
// pair, and reads it whole before it writes, so the target may be the source.
template <class Real>
class Heads {
 public:
  __device__ Heads(const Job& job, int64_t number)
      : job_(job),
        token_(unravel_token(number * job.heads_per_norm() / job.heads, job.extent)),
        first_(number * job.heads_per_norm() % job.heads),
        multiplier_(job.multiplier.of<Real>(token_)) {}

  __device__ void forward() {
    const CacheLocation place = job_.cache.locate(token_);
    if (!place.exists) return;
    const Normaliser<Real> normaliser = measure();
    for (int32_t i = 0; i < job_.heads_per_norm(); ++i) {
      const Head head = job_.head(first_ + i);
      char* target = job_.target.at(token_, head) + place.offset(job_.cache.strides);
      const Real scale = scale_of(head, place, normaliser);
      for_each_pair(head, !job_.changes_only_span(), [&](const Pair<Real>& pair) {
        Real values[2];
        transform(head, pair, normaliser, values);
        for (int c = 0; c < pair.count; ++c) store(target, job_.target.dtype, pair.channel[c], values[c] / scale);
      });
      if (job_.changes_only_span()) copy_outside_span(job_.source.at(token_, head), target);
    }
  }

  __device__ void backward(int64_t slot_offset) {
    const Normaliser<Real> normaliser = measure();
    for (int32_t i = 0; i < job_.heads_per_norm(); ++i) {
      const Head head = job_.head(first_ + i);
      const auto add = [&](const View& sums, int32_t channel, Real term) {
        if (sums) reinterpret_cast<Real*>(sums.at(token_, head) + slot_offset)[channel] += term;
      };
      for_each_pair(head, true, [&](const Pair<Real>& pair) {
        Real d[2], g[2];
        read(head, pair, d, g);
        for (int c = 0; c < pair.count; ++c) {
          add(job_.backward.weight_sums, pair.channel[c], g[c] * normaliser.normalised(d[c]));
          add(job_.backward.bias_sums, pair.channel[c], g[c]);
          g[c] = normaliser.pull_back(normaliser.normalised(d[c]), g[c] * weight(head, pair.channel[c]));
        }
        if (job_.norm.after_rope) pair.rotate(g);
        for (int c = 0; c < pair.count; ++c)
          store(job_.target.at(token_, head), job_.target.dtype, pair.channel[c], g[c]);
      });
    }
  }

 private:
  template <class Body>
  __device__ void for_each_pair(Head head, bool outside_too, const Body& body) const {
    const int32_t count = outside_too ? job_.width - job_.span.dim / 2 : job_.span.dim / 2;
    for (int32_t number = threadIdx.x; number < count; number += kWarpSize)
      body(compute_pair<Real>(job_, token_, head, number));
  }

  __device__ bool is_normed(const Pair<Real>& pair) const { return pair.channel[0] < job_.norm.width; }

  __device__ Real weight(Head head, int32_t channel) const {
    const Norm& norm = job_.norm;
    return norm.weight ? entry<Real>(norm.weight, token_, head, channel) + static_cast<Real>(norm.weight_offset) : 1;
  }

  // The norm's input minus the pivot and, in the backward pass, the cotangent of the norm's result.
  __device__ __noinline__ void read(Head head, const Pair<Real>& pair, Real (&d)[2], Real (&g)[2]) const {
    const bool backward = static_cast<bool>(job_.backward);
    for (int c = 0; c < 2; ++c) {
      d[c] = entry<Real>(backward ? job_.backward.input : job_.source, token_, head, pair.channel[c]);
      g[c] = backward ? entry<Real>(job_.source, token_, head, pair.channel[c]) * multiplier_ : 0;
    }
    // In the backward pass, the job's rotation is the transpose of the forward one.
    job_.norm.after_rope ? pair.rotate(d, backward) : pair.rotate(g);
    for (int c = 0; c < 2 && is_normed(pair); ++c) d[c] -= pivot_;
  }

  // Computes the moments, and sets the pivot.
  __device__ __noinline__ Normaliser<Real> measure() {
    const Norm& norm = job_.norm;
    if (!norm) return {};
    if (norm.moments) {
      const auto& given = *reinterpret_cast<const Moments<Real>*>(norm.moments.at(token_));
      pivot_ = given.pivot;
      return {given, static_cast<Real>(norm.eps)};
    }
    Moments<Real> means;
    for (int pass = 0; pass <= norm.centered; ++pass) {
      pivot_ = means.values;
      Real sums[4] = {};
      for (int32_t i = 0; i < job_.heads_per_norm(); ++i) {
        const Head head = job_.head(first_ + i);
        for_each_pair(head, true, [&](const Pair<Real>& pair) {
          Real d[2], g[2];
          read(head, pair, d, g);
          for (int c = 0; c < pair.count && is_normed(pair); ++c) {
            const Real weighted = job_.backward ? g[c] * weight(head, pair.channel[c]) : 0;
            sums[0] += d[c], sums[1] += d[c] * d[c], sums[2] += weighted,
                sums[3] += job_.backward ? weighted * d[c] : 0;
          }
        });
      }
      reduce_in_warp(sums, kWarpSize);
      means =
          Moments<Real>{pivot_, sums[0], sums[1], sums[2], sums[3]}.averaged(job_.norm_inverse_count(), norm.centered);
    }
    return {means, static_cast<Real>(norm.eps)};
  }

  __device__ __noinline__ void transform(Head head, const Pair<Real>& pair, const Normaliser<Real>& normaliser,
                                         Real (&values)[2]) const {
    Real unused[2];
    read(head, pair, values, unused);
    for (int c = 0; c < pair.count && is_normed(pair); ++c) {
      values[c] = normaliser.normalised(values[c]) * weight(head, pair.channel[c]);
      if (job_.norm.bias) values[c] += entry<Real>(job_.norm.bias, token_, head, pair.channel[c]);
    }
    if (!job_.norm.after_rope) pair.rotate(values);
    for (Real& value : values) value *= multiplier_;
  }

  __device__ Real scale_of(Head head, const CacheLocation& place, const Normaliser<Real>& normaliser) const {
    const CacheWrite& cache = job_.cache;
    if (!cache.scale) return 1;
    char* address = cache.scale.at(token_, head) + place.offset(cache.scale_strides);
    if (!cache.writes_scale) return load<Real>(address, cache.scale.dtype, 0);
    Real largest[] = {0};
    for_each_pair(head, true, [&](const Pair<Real>& pair) {
      Real values[2];
      transform(head, pair, normaliser, values);
      for (int c = 0; c < pair.count; ++c) largest[0] = max_abs(largest[0], values[c]);
    });
    reduce_in_warp(largest, kWarpSize, [](Real a, Real b) { return max_abs(a, b); });
    const Real scale = quantization_scale(largest[0], job_.target.dtype, cache.scale.dtype);
    if (threadIdx.x == 0) store(address, cache.scale.dtype, 0, scale);
    return scale;
  }

  __device__ void copy_outside_span(const char* source, char* target) const {
    const int32_t units = size_of(job_.source.dtype) / sizeof(uint16_t), first = job_.outside_span(0) * units;
    for (int32_t i = threadIdx.x; source != target && i < (job_.width - job_.span.dim) * units; i += kWarpSize) {
      reinterpret_cast<uint16_t*>(target)[first + i] = reinterpret_cast<const uint16_t*>(source)[first + i];
    }
  }

  const Job& job_;
  const Token token_;
  const uint32_t first_;
  const Real multiplier_;
  Real pivot_ = 0;
};

// With gradients to sum, a task is one slot and the norms that add to it. Otherwise it is one norm.
__host__ __device__ int64_t norms_per_gradient(const Job& job) {
  return job.backward.sums() ? job.tokens_per_gradient() * (job.heads / job.heads_per_norm()) : 1;
}

__host__ __device__ int64_t count_tasks(const Job& job) {
  return job.tokens() * (job.heads / job.heads_per_norm()) / norms_per_gradient(job) * job.backward.slots.count();
}

template <class Real>
__device__ void clear(const Job& job, const View& sums, const Token& token, int64_t slot_offset) {
  for (int32_t head = 0; sums && head < (sums.varies_by_head() ? job.heads : 1); ++head) {
    Real* row = reinterpret_cast<Real*>(sums.at(token, job.head(head)) + slot_offset);
    for (int32_t c = threadIdx.x; c < job.width; c += kWarpSize) row[c] = 0;
  }
  __syncwarp();
}

}  // namespace

template <class Real>
__global__ void __launch_bounds__(kWarpSize* kWarpsPerBlock) general(const __grid_constant__ Jobs jobs) {
  const Job& job = jobs.each[blockIdx.y];
  const int64_t tasks = count_tasks(job), norms = norms_per_gradient(job), slots = job.backward.slots.count();
  for (int64_t task = blockIdx.x * kWarpsPerBlock + threadIdx.y; task < tasks; task += gridDim.x * kWarpsPerBlock) {
    if (!job.backward) {
      Heads<Real>(job, task).forward();
      continue;
    }
    const int64_t first = task / slots * norms, slot = task % slots, slot_offset = job.backward.slots.offset(slot);
    const Token token = unravel_token(first * job.heads_per_norm() / job.heads, job.extent);
    clear<Real>(job, job.backward.weight_sums, token, slot_offset);
    clear<Real>(job, job.backward.bias_sums, token, slot_offset);
    for (int64_t number = slot; number < norms; number += slots) Heads<Real>(job, first + number).backward(slot_offset);
  }
}

cudaError_t launch_general(const std::vector<Job>& jobs, cudaStream_t stream) {
  const auto kernel = jobs[0].source.dtype == DType::kF64 ? preloaded<general<double>>() : preloaded<general<float>>();
  for (size_t first = 0; first < jobs.size(); first += kJobsPerLaunch) {
    Jobs some;
    const uint32_t count = std::min<size_t>(kJobsPerLaunch, jobs.size() - first);
    int64_t tasks = 0;
    for (uint32_t i = 0; i < count; ++i) tasks = std::max(tasks, count_tasks(some.each[i] = jobs[first + i]));
    const dim3 blocks(std::min(ceil_div<int64_t>(tasks, kWarpsPerBlock), kMaxBlocks), count);
    kernel<<<blocks, dim3(kWarpSize, kWarpsPerBlock), 0, stream>>>(some);
    if (const cudaError_t error = cudaGetLastError()) return error;
  }
  return cudaSuccess;
}

}  // namespace jax_rope::cuda
