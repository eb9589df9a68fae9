// The tiled forward kernel. With no norm it is the backward pass too, since that is only the transposed rotation.
//
// A thread holds its heads in their own dtype, to save registers. `rotate_by_word` converts one `Word` of each to float
// at a time. Where a head's values are needed together, `transform_by_head` converts one head at a time.
#include "cuda/coefficients.cuh"
#include "cuda/find_build.cuh"
#include "cuda/reduce.cuh"
#include "math/quantization.h"

namespace jax_rope::cuda {
namespace {

// Equals `value / scale` wherever that is small enough not to saturate, but has no branches.
__device__ __forceinline__ float fast_divide(float value, float scale, float reciprocal) {
  const float estimate = value * reciprocal;
  return fabsf(estimate) < 1024 ? fmaf(-fmaf(estimate, scale, -value), reciprocal, estimate) : estimate;
}

// One thread's work. The public methods are in the order in which the kernel calls them.
template <class Vec, Features kFeatures>
class ForwardPass {
  static constexpr int kHeads = max_heads_per_thread(Vec::kBytes);
  using Values = FloatFragment<Vec::kSize>;

 public:
  __device__ __forceinline__ ForwardPass(const Launch& launch, const TiledJob& job, const Tile& tile)
      : launch_(launch), job_(job), tile_(tile), reducer_(launch, job) {}

  __device__ __forceinline__ bool normed() const {
    return kFeatures & (kFoldedNorm | kUnfoldedNorm) && job_.norm.width;
  }
  __device__ __forceinline__ bool norm_is_last() const { return kFeatures & kNormLast && job_.norm.after_rope; }

  __device__ __forceinline__ void start_loads() {
    lane_ = Lane(launch_, job_);
    const TiledView source = job_.source;
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const ThreadHead own = head(i);
      const uint32_t start = offset(source.stride) + source.head_offset(own);
      const uint32_t first_head = (tile_.head_tile * launch_.heads_per_thread + i) * job_.parallel_heads.value;
      if (i < launch_.heads_per_thread && first_head < job_.heads) max_head_count_ = i + 1;
      if (own.exists) states_[i].x.load(source.data, start, lane_), head_count_ = i + 1;
      if (own.exists && start < job_.prefetch.limit) {
        prefetch(reinterpret_cast<const typename Vec::Bits*>(source.data) +
                 (start + job_.prefetch.distance + lane_.linear_offset));
      }
    }
  }

  // Loads what a cache write needs. This comes after the angles, so that fewer registers are live during those.
  __device__ __forceinline__ void start_target_loads() {
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const ThreadHead own = head(i);
      states_[i].to = offset(job_.target.stride) + job_.target.head_offset(own);
      if (converts() && job_.cache.scale.data && !job_.cache.writes_scale && own.exists) {
        states_[i].scale = __ldg(reinterpret_cast<const float*>(
            job_.cache.scale.data + job_.cache.scale.head_offset(own) + offset(job_.cache.scale.stride)));
      }
    }
    if (!cached() || !head_count_) return;
    const TiledView &index = job_.cache.index, &layer = job_.cache.layer;
    index_.fetch(index.data, index.dtype, offset(index.stride));
    if (layer.data) layer_.fetch(layer.data, layer.dtype, offset(layer.stride));
  }

  // Whether the moments are computed before the barrier. That hides their time, but converts each head to float twice.
  __device__ __forceinline__ bool moments_first() const {
    return normed() && (!(kFeatures & (kLayerNorm | kNormLast)) || (kFeatures & kCrossWarp && job_.norm.all_heads));
  }

  // All of the job's threads must call it.
  template <bool kRotated>
  __device__ __forceinline__ void compute_all_moments() {
    Values heads[kHeads];
    Moments<float> moments[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      heads[i] = Values(states_[i].x);
      if (kRotated) rotate_head(i, heads[i]);
    }
    compute_moments(0, heads, moments);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      states_[i].moments = moments[i];
      states_[i].factor = Normaliser<float>(moments[i], job_.norm.eps).normalised(1.f);
    }
  }

  // As `CacheWrite::locate`.
  __device__ __forceinline__ void locate_target() {
    target_ = job_.target.data;
    if (!cached()) return;
    const TiledCache& cache = job_.cache;
    uint32_t row = index_.low + offset(cache.step), page = 0;
    stores_ = index_.below(cache.rows) & (row < cache.rows) & layer_.below(cache.layers);
    if (cache.page_size) page = row / cache.page_size, row -= page * cache.page_size;
    const CacheLocation place{true, layer_.low, page, row};
    target_ += place.offset(cache.strides);
    if (converts()) scales_ = cache.scale.data + place.offset(cache.scale_strides) + offset(cache.scale.stride);
  }

  // Whether a head needs only its coefficients and one factor, with nothing more to read or reduce.
  __device__ __forceinline__ bool can_rotate_by_word() const {
    return kFeatures & kRotateByWord && !converts() && !(kFeatures & kUnfoldedNorm && job_.norm.width);
  }

  // Goes word by word, which reads each coefficient once for all the heads and needs few registers.
  __device__ __forceinline__ void rotate_by_word() {
    if (!head_count_ || !stores_) return;
    const float multiplier = multiplies() ? multiplier_of(job_, tile_, lane_.token) : 1;
    const auto run = [&](auto interleaved) {
#pragma unroll
      for (int w = 0; w < Vec::kWords; ++w) {
#pragma unroll
        for (int i = 0; i < kHeads; ++i) {
          HeadState& state = states_[i];
          const char* first = coefficients_of<Vec>(launch_, lane_.token, lane_.coefficients);
          float2 a = state.x.a.words[w].unpack(), b = state.x.b.words[w].unpack();
          WordCoefficients<Vec::kSize>(first, lane_, w).template apply<decltype(interleaved)::value>(a, b);
          const float factor = kFeatures & kFoldedNorm ? state.factor * multiplier : 1;
          state.x.a.words[w].pack({a.x * factor, a.y * factor}), state.x.b.words[w].pack({b.x * factor, b.y * factor});
        }
      }
    };
    // Channels that nothing changes are never converted, so they keep their bits.
    if (has_coefficients()) launch_.angles.pair_distance.value == 1 ? run(std::true_type{}) : run(std::false_type{});
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (i < head_count_)
        states_[i].x.store(kFeatures & kCacheWrite ? target_ : job_.target.data, states_[i].to, lane_);
    }
  }

  // All of the job's threads must call it. The loop shifts the next head into `states_[0]`, so it need not be unrolled.
  __device__ __forceinline__ void transform_by_head() {
    if (norm_is_last() && moments_first()) compute_all_moments<true>();
#pragma unroll 1
    for (int i = 0; i < max_head_count_; ++i) {
      HeadState& state = states_[0];
      if (converts()) {
        convert_and_store(i, transformed(i), state);
      } else {
        // Under a norm every thread takes this branch, so all of them reach its reductions.
        if (lane_.in_span || normed() || multiplies()) state.x = transformed(i).template cast<Vec>();
        if (stores_ && i < head_count_)
          state.x.store(kFeatures & kCacheWrite ? target_ : job_.target.data, state.to, lane_);
      }
#pragma unroll
      for (int next = 1; next < kHeads; ++next) states_[next - 1] = states_[next];
    }
  }

 private:
  struct HeadState {
    Fragment<Vec> x;
    uint32_t to;      // The offset in the target, in vectors.
    float scale = 1;  // A quantized cache's fixed scale.
    Moments<float> moments;
    float factor = 1;  // All that an RMS norm needs of the moments.
  };

  __device__ __forceinline__ bool centered() const { return kFeatures & kLayerNorm && job_.norm.centered; }
  __device__ __forceinline__ bool cached() const { return kFeatures & kCacheWrite && job_.cache.index.data; }
  __device__ __forceinline__ bool converts() const {
    return kFeatures & kCacheCast && job_.target.dtype != Vec::kDType;
  }
  __device__ __forceinline__ bool multiplies() const { return kFeatures & kMultiply && job_.multiplies; }
  __device__ __forceinline__ bool in_norm() const {
    return !(kFeatures & kCrossWarp) || job_.norm.covers_span || !lane_.in_span;
  }
  __device__ __forceinline__ bool has_coefficients() const {
    return lane_.in_span || (kFeatures & kFoldedNorm && normed());
  }
  __device__ __forceinline__ uint32_t offset(const Index3& stride) const { return tile_.offset(stride, lane_.token); }
  __device__ __forceinline__ ThreadHead head(int i) const {
    return ThreadHead(job_, tile_, lane_, i, launch_.heads_per_thread);
  }

  __device__ __forceinline__ void rotate_head(int i, Values& values) const {
    if (!has_coefficients() || i >= head_count_) return;
    const uint32_t row = kFeatures & kHeadAngles ? coefficient_row(launch_, lane_.token, head(i)) : lane_.token;
    rotate(launch_, coefficients_of<Vec>(launch_, row, lane_.coefficients), lane_, values);
  }

  template <int kCount, class Combine>
  __device__ __forceinline__ void reduce_over_head(float (&values)[kCount], const Combine& combine) {
    if (kFeatures & kCrossWarp) return reducer_.reduce(values, job_.lanes.value, combine);
    reduce_in_warp(values, job_.lanes.value, combine);
  }

  // Fills `means[term * kCount + i]` with the mean of `function(term, x)` under the norm of head `first + i`.
  template <int kCount, int kMeans, class Function>
  __device__ __forceinline__ void average(int first, const Values (&heads)[kCount], float (&means)[kMeans],
                                          const Function& function) {
#pragma unroll
    for (int n = 0; n < kMeans; ++n) {
      const float sum = heads[n % kCount].sum(lane_, [&](float x) { return function(n / kCount, x); });
      means[n] = first + n % kCount < head_count_ && in_norm() ? sum : 0;
    }
    if (kCount > 1 && kFeatures & kCrossWarp && job_.norm.all_heads) {
      float totals[kMeans / kCount] = {};
#pragma unroll
      for (int n = 0; n < kMeans; ++n) totals[n / kCount] += means[n];
      reducer_.reduce(totals, job_.norm.threads);
#pragma unroll
      for (int n = 0; n < kMeans; ++n) means[n] = totals[n / kCount];
    } else {
      reduce_over_head(means, Add{});
    }
#pragma unroll
    for (float& mean : means) mean *= job_.norm.inverse_count;
  }

  // Also subtracts the pivots from the heads.
  template <int kCount>
  __device__ __forceinline__ void compute_moments(int first, Values (&heads)[kCount],
                                                  Moments<float> (&moments)[kCount]) {
    if (kFeatures & kGivenMoments && job_.norm.moments.data) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (head_count_) moments[i] = given_moments(job_.norm, tile_, lane_.token);
        subtract(heads[i], moments[i].pivot);
      }
    } else if (centered()) {
      float pivots[kCount], means[2 * kCount];
      average(first, heads, pivots, [](int, float x) { return x; });
#pragma unroll
      for (int i = 0; i < kCount; ++i) subtract(heads[i], pivots[i]);
      average(first, heads, means, [](int term, float d) { return term ? d * d : d; });
#pragma unroll
      for (int i = 0; i < kCount; ++i) moments[i] = {pivots[i], means[i], means[kCount + i]};
    } else {
      float squares[kCount];
      average(first, heads, squares, [](int, float x) { return x * x; });
#pragma unroll
      for (int i = 0; i < kCount; ++i) moments[i].squares = squares[i];
    }
  }

  __device__ __forceinline__ void subtract(Values& values, float pivot) const {
    if (kFeatures & kLayerNorm) values.each([pivot = in_norm() ? pivot : 0](float& x) { x -= pivot; });
  }

  __device__ __forceinline__ void normalise(int i, Values (&head)[1]) {
    const TiledNorm& norm = job_.norm;
    Moments<float> moments[] = {moments_first() ? states_[0].moments : Moments<float>{}};
    moments_first() ? subtract(head[0], moments[0].pivot) : compute_moments(i, head, moments);
    if (!in_norm()) return;
    if (kFeatures & (kLayerNorm | kNormLast)) {
      head[0].each([normaliser = Normaliser<float>(moments[0], norm.eps)](float& d) { d = normaliser.normalised(d); });
    } else {
      head[0].each([factor = states_[0].factor](float& x) { x *= factor; });
    }
    if (kFeatures & kUnfoldedNorm)
      apply(i, norm.weight, head[0], [&](float& x, float weight) { x *= weight + norm.weight_offset; });
    if (kFeatures & kLayerNorm) apply(i, norm.bias, head[0], [](float& x, float bias) { x += bias; });
  }

  __device__ __forceinline__ Values transformed(int i) {
    Values head[] = {Values(states_[0].x)};
    if (norm_is_last()) rotate_head(i, head[0]);
    if (normed()) normalise(i, head);
    if (!norm_is_last()) rotate_head(i, head[0]);
    if (multiplies() && i < head_count_)
      head[0].each([factor = multiplier_of(job_, tile_, lane_.token)](float& x) { x *= factor; });
    return head[0];
  }

  // Calls `step` with each channel and its entry of a weight or bias, if there is one.
  template <class Step>
  __device__ __forceinline__ void apply(int i, const TiledView& view, Values& values, const Step& step) const {
    if (!view.data || i >= head_count_) return;
    const char* row = view.data + (offset(view.stride) + view.head_offset(head(i)));
    with_float_vector<Vec::kSize>(view.dtype, [&](auto vector) {
      Fragment<decltype(vector)> entries;
      entries.load(row, 0, lane_);
      values.each(step, Values(entries));
    });
  }

  __device__ __forceinline__ void convert_and_store(int i, Values values, const HeadState& state) {
    const bool stores = stores_ && i < head_count_;
    const auto store_as = [&](auto vector) {
      if (stores) values.template cast<decltype(vector)>().store(target_, state.to, lane_);
    };
    const DType dtype = job_.target.dtype;
    if (kFeatures & kFloatCast && size_of(dtype) > 1) return with_float_vector<Vec::kSize>(dtype, store_as);
    const float scale = job_.cache.writes_scale ? write_scale(i, values, stores) : state.scale;
    values.each([scale, reciprocal = __frcp_rn(scale)](float& x) { x = fast_divide(x, scale, reciprocal); });
    dtype == DType::kS8 ? store_as(Vector<DType::kS8, Vec::kSize>{}) : store_as(Vector<DType::kF8, Vec::kSize>{});
  }

  __device__ __forceinline__ float write_scale(int i, Values& values, bool stores) {
    const auto larger = [](float a, float b) { return max_abs(a, b); };
    float largest[] = {0};
    values.each([&](float x) { largest[0] = larger(largest[0], x); });
    if (i >= head_count_) largest[0] = 0;
    reduce_over_head(largest, larger);
    const TiledView& view = job_.cache.scale;
    const float scale = quantization_scale(largest[0], job_.target.dtype, view.dtype);
    if (stores && lane_.is_first) store_float(scales_ + view.head_offset(head(i)), view.dtype, 0, scale);
    return scale;
  }

  const Launch& launch_;
  const TiledJob& job_;
  const Tile& tile_;
  Reducer reducer_;
  Lane lane_;
  HeadState states_[kHeads];
  int head_count_ = 0, max_head_count_ = 0;  // How many heads this thread has, and its job's first thread.
  ScalarBits index_, layer_;
  bool stores_ = true;
  char *target_, *scales_;
};

}  // namespace

// The loads come first, so that the angles are computed while they are in flight. Blocks are in memory order, so that
// few DRAM pages are open at once.
template <class Vec, Features kFeatures>
__global__ void __maxnreg__(forward_registers(kFeatures)) tiled_forward(const __grid_constant__ Launch launch) {
  Index3 place{{blockIdx.x, blockIdx.y, blockIdx.z}};
  const bool tokens_first = supports_tokens_first(kFeatures) && launch.tokens_first;
  const uint32_t head_tile =
      tokens_first ? launch.head_tiles.divmod(place.along[1]) : launch.head_tiles.divmod(place.along[0]);
  const bool separate = kFeatures & kCrossWarp && launch.separate_jobs;
  const Tile tile(launch, place, separate ? 0 : head_tile);
  const uint32_t warp = warp_uniform(threadIdx.x);
  const TiledJob& job = launch.jobs[warp_uniform(separate ? head_tile : job_of_thread(launch))];
  const bool in_job = warp < (separate ? job.threads : launch.job_threads);
  ForwardPass<Vec, kFeatures> pass(launch, job, tile);
  if (in_job) pass.start_loads();
  if (warp >= launch.angles.first_thread && (!separate || job.span_lanes)) {
    const bool folded = kFeatures & kFoldedNorm && launch.angles.folded;
    folded ? fill_coefficients<Vec, kFeatures>(launch, tile)
           : fill_coefficients<Vec, kFeatures & ~kFoldedNorm>(launch, tile);
  }
  if (in_job) pass.start_target_loads();
  if (in_job && pass.moments_first() && !pass.norm_is_last()) pass.template compute_all_moments<false>();
  if (in_job) pass.locate_target();
  __syncthreads();
  if (!in_job) return;
  pass.can_rotate_by_word() ? pass.rotate_by_word() : pass.transform_by_head();
}

TiledKernel forward_kernel(const LaunchConfig& config) {
  return find_build<kForwardBuilds>(config, [](auto vector, auto features) {
    return preloaded<tiled_forward<decltype(vector), decltype(features)::value>>();
  });
}

}  // namespace jax_rope::cuda
