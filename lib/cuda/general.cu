// Any job at all, with a warp to a row and one element at a time: odd widths, very wide heads, float64.
#include <algorithm>

#include "cuda/kernels.h"
#include "cuda/warp.cuh"

namespace jax_rope::cuda {
namespace {

constexpr int kWarpsPerBlock = 4;
constexpr int64_t kMaxBlocks = 1 << 16;

struct Jobs {
  Job each[kStreams];
};
static_assert(sizeof(Jobs) <= 4096, "kernel parameters are limited to 4 KiB");

template <class Real>
__device__ Real sum_over_warp(Real value) {
  Real values[] = {value};
  sum_over_lanes(values, kWarp);
  return values[0];
}

template <class Real>
__device__ CosSin<Real> table_entry(const Job& job, const Token& token, int32_t column) {
  if (!job.inside_table(token)) return {NAN, NAN};
  const int64_t i = job.table_offset(token, job.axis_of(column)) + column;
  return {load<Real>(job.cos.at(token), job.cos.dtype, i), load<Real>(job.sin.at(token), job.sin.dtype, i)};
}

// `a` is the pair's first channel, counted from the start of the span.
template <class Real>
__device__ __noinline__ PairMix<Real> mix_of_pair(const Job& job, Token token, int32_t pair, int32_t a) {
  CosSin<Real> first, second;
  if (job.frequencies) {
    const double frequency = load<double>(job.frequencies.at(token), job.frequencies.dtype, pair);
    first = second = exact_cos_sin<Real>(job.position(token, job.axis_of(pair)), frequency);
  } else {
    first = table_entry<Real>(job, token, job.per_channel ? a : pair);
    second = job.per_channel ? table_entry<Real>(job, token, a + job.half) : first;
  }
  return pair_mix(first, second, static_cast<Real>(job.scale), job.transposed);
}

template <class Real>
struct Row {
  const Job& job;
  Token token;
  uint32_t head, group;

  __device__ Row(const Job& job, int64_t number)
      : job(job),
        token(token_number(number / job.heads, job.extent)),
        head(number % job.heads),
        group(head / job.heads_in_group) {}

  __device__ char* in(const HeadView& view) const { return view.at(token) + view.head_offset(head, group); }
  __device__ Real weight(int32_t c) const {
    return job.weight ? load<Real>(job.weight.at(token), job.weight.dtype, c) + static_cast<Real>(job.weight_offset)
                      : 1;
  }

  // Calls `write(c, value)` for each channel, with `read` turned. The same lane always gets a channel, and reads both
  // of a pair before it writes either, so the target may be the source.
  template <class Read, class Write>
  __device__ void turn(const Read& read, const Write& write, bool outside_too) const {
    for (int32_t pair = threadIdx.x; pair < job.dim / 2; pair += kWarp) {
      const int32_t in_span = pair + pair / job.half * job.half, a = job.start + in_span, b = a + job.half;
      const Real first = read(a), second = read(b);
      const PairMix<Real> mix = mix_of_pair<Real>(job, token, pair, in_span);
      write(a, mix.a(first, second));
      write(b, mix.b(second, first));
    }
    for (int32_t i = threadIdx.x; outside_too && i < job.width - job.dim; i += kWarp) {
      write(job.outside_span(i), read(job.outside_span(i)));
    }
  }

  __device__ Real sum_of_squares(const char* row) const {
    Real sum = 0;
    for (int32_t c = threadIdx.x; c < job.width; c += kWarp) {
      const Real x = load<Real>(row, job.source.dtype, c);
      sum += x * x;
    }
    return sum_over_warp(sum);
  }

  __device__ void forward() const {
    char* target = job.target_of(token);
    if (!target) return;
    target += job.target.head_offset(head, group);
    const char* source = in(job.source);
    const DType from = job.source.dtype, to = job.target.dtype;
    const Real factor = job.normed ? inverse_rms<Real>(sum_of_squares(source), job.per_width, job.eps) : 1;
    const Real divisor = job.cache_divisor(token, head, group);
    const bool keeps_bits = !job.normed && from == to;
    turn([&](int32_t c) { return load<Real>(source, from, c) * (factor * weight(c)); },
         [&](int32_t c, Real y) { store(target, to, c, to == DType::kF8 ? y / divisor : y); }, !keeps_bits);
    if (!keeps_bits || source == target) return;
    const int32_t units = size_of(from) / sizeof(uint16_t), first = job.outside_span(0) * units;
    for (int32_t i = first + threadIdx.x; i < first + (job.width - job.dim) * units; i += kWarp) {
      reinterpret_cast<uint16_t*>(target)[i] = reinterpret_cast<const uint16_t*>(source)[i];
    }
  }

  __device__ void backward(Real* sums) const {
    const char *source = in(job.source), *input = in(job.norm_input);
    char* target = in(job.target);
    const DType dtype = job.source.dtype;
    const auto cotangent = [&](int32_t c) { return load<Real>(source, dtype, c); };
    Real dot = 0;
    turn(cotangent, [&](int32_t c, Real turned) { dot += turned * weight(c) * load<Real>(input, dtype, c); }, true);
    const NormPullback<Real> pull(sum_of_squares(input), sum_over_warp(dot), job.per_width, job.eps);
    const auto finish = [&](int32_t c, Real turned) {
      const Real x = load<Real>(input, dtype, c);
      if (sums) sums[c] += turned * pull.inverse * x;
      store(target, dtype, c, pull(x, turned, weight(c)));
    };
    turn(cotangent, finish, true);
  }
};

// With a weight's gradient, a task is one slot of partial sums and its share of the rows. Otherwise it is a row.
__host__ __device__ int64_t rows_per_pool(const Job& job) {
  return job.weight_gradient ? job.tokens_per_pool() * job.heads : 1;
}

__host__ __device__ int64_t count_tasks(const Job& job) {
  return job.tokens() * job.heads / rows_per_pool(job) * job.pool.size();
}

}  // namespace

template <class Real>
__global__ void __launch_bounds__(kWarp* kWarpsPerBlock) general(const __grid_constant__ Jobs jobs) {
  const Job& job = jobs.each[blockIdx.y];
  const int64_t tasks = count_tasks(job), rows = rows_per_pool(job), slots = job.pool.size();
  for (int64_t task = blockIdx.x * kWarpsPerBlock + threadIdx.y; task < tasks; task += gridDim.x * kWarpsPerBlock) {
    if (!job.norm_input) {
      Row<Real>(job, task).forward();
      continue;
    }
    const int64_t first = task / slots * rows, slot = task % slots;
    Real* sums = nullptr;
    if (job.weight_gradient) {
      sums = reinterpret_cast<Real*>(job.gradient_slot(Row<Real>(job, first).token, slot));
      for (int32_t c = threadIdx.x; c < job.width; c += kWarp) sums[c] = 0;
      __syncwarp();
    }
    for (int64_t number = slot; number < rows; number += slots) Row<Real>(job, first + number).backward(sums);
  }
}

cudaError_t launch_general(const std::vector<Job>& jobs, cudaStream_t stream) {
  Jobs parameter{};
  std::copy(jobs.begin(), jobs.end(), parameter.each);
  int64_t tasks = 0;
  for (const Job& job : jobs) tasks = std::max(tasks, count_tasks(job));
  const dim3 blocks(std::min(ceil_div<int64_t>(tasks, kWarpsPerBlock), kMaxBlocks), jobs.size());
  const auto kernel = jobs[0].source.dtype == DType::kF64 ? general<double> : general<float>;
  kernel<<<blocks, dim3(kWarp, kWarpsPerBlock), 0, stream>>>(parameter);
  return cudaGetLastError();
}

}  // namespace jax_rope::cuda
