// The forward pass, which is also the backward pass of whatever has no norm. A thread's heads stay packed in its
// registers. It widens a word of each at a time or, where it needs a head's values together, one head at a time.
#include "cuda/coefficients.cuh"
#include "cuda/kernels.h"
#include "cuda/reduce.cuh"
#include "math/head_scale.h"

namespace jax_rope::cuda {
namespace {

// As `value / scale` wherever that is small enough not to saturate, but with no branches.
__device__ __forceinline__ float divided(float value, float scale, float reciprocal) {
  const float estimate = value * reciprocal;
  return fabsf(estimate) < 1024 ? fmaf(-fmaf(estimate, scale, -value), reciprocal, estimate) : estimate;
}

// One thread's work, in the order in which the kernel calls for it.
template <class Vec, Features kFeatures>
class ForwardPass {
  static constexpr int kHeads = heads_per_thread(Vec::kBytes);
  using Values = Floats<Vec::kSize>;

 public:
  __device__ __forceinline__ ForwardPass(const Launch& launch, const TiledJob& job, const Tile& tile)
      : launch_(launch), job_(job), tile_(tile), reducer_(launch, job) {}

  __device__ __forceinline__ bool normed() const { return kFeatures & (kFoldedNorm | kOwnWeights) && job_.norm.width; }
  __device__ __forceinline__ bool norm_is_last() const { return kFeatures & kAfterRope && job_.norm.after_rope; }

  __device__ __forceinline__ void start_loads() {
    lane_ = Lane(launch_, job_);
    const TiledView source = job_.source;
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const OwnHead own = head(i);
      const uint32_t start = offset(source.stride) + source.head_offset(own);
      const uint32_t first_of_round = (tile_.head_tile * launch_.thread_heads + i) * job_.head_rows.value;
      if (i < launch_.thread_heads && first_of_round < job_.heads) rounds_ = i + 1;
      if (own.exists) held_[i].x.load(source.data, start, lane_), count_ = i + 1;
      if (own.exists && start < job_.prefetch.limit) {
        prefetch(reinterpret_cast<const typename Vec::Bits*>(source.data) +
                 (start + job_.prefetch.distance + lane_.in_order));
      }
    }
  }

  // Apart from `start_loads`, so that a thread which works out angles has fewer values to keep meanwhile.
  __device__ __forceinline__ void start_locating() {
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const OwnHead own = head(i);
      held_[i].to = offset(job_.target.stride) + job_.target.head_offset(own);
      if (converts() && job_.cache.scale.data && !job_.cache.writes_scale && own.exists) {
        held_[i].scale = __ldg(reinterpret_cast<const float*>(
            job_.cache.scale.data + job_.cache.scale.head_offset(own) + offset(job_.cache.scale.stride)));
      }
    }
    if (!cached() || !count_) return;
    const TiledView &index = job_.cache.index, &layer = job_.cache.layer;
    index_.fetch(index.data, index.dtype, offset(index.stride));
    if (layer.data) layer_.fetch(layer.data, layer.dtype, offset(layer.stride));
  }

  // Whether the norm's moments are taken before the wait for the angles. That is early, but widens each head twice.
  __device__ __forceinline__ bool measures_first() const {
    return normed() && (!(kFeatures & (kCentered | kAfterRope)) || (kFeatures & kAcrossWarps && job_.norm.all_heads));
  }

  // All of the job's threads must call it.
  template <bool kRotated>
  __device__ __forceinline__ void measure_all() {
    Values heads[kHeads];
    Moments<float> moments[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      heads[i] = Values(held_[i].x);
      if (kRotated) rotate_head(i, heads[i]);
    }
    center_and_measure(0, heads, moments);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      held_[i].moments = moments[i];
      held_[i].factor = Normaliser<float>(moments[i], job_.norm.eps).unit(1.f);
    }
  }

  // As `CacheWrite::place`.
  __device__ __forceinline__ void locate() {
    target_ = job_.target.data;
    if (!cached()) return;
    const TiledCache& cache = job_.cache;
    uint32_t row = index_.low + offset(cache.step), page = 0;
    stores_ = index_.below(cache.rows) & (row < cache.rows) & layer_.below(cache.layers);
    if (cache.page_size) page = row / cache.page_size, row -= page * cache.page_size;
    const CachePlace place{true, layer_.low, page, row};
    target_ += place.offset(cache.strides);
    if (converts()) scales_ = cache.scale.data + place.offset(cache.scale_strides) + offset(cache.scale.stride);
  }

  // Whether a head's change is a factor and the coefficients, with nothing more to read or add up.
  __device__ __forceinline__ bool stays_packed() const {
    return kFeatures & kPacked && !converts() && !(kFeatures & kOwnWeights && job_.norm.width);
  }

  // Goes word by word, which reads each coefficient once for all the heads and needs few registers.
  __device__ __forceinline__ void rotate_packed() {
    if (!count_ || !stores_) return;
    const float multiplier = multiplies() ? multiplier_of(job_, tile_, lane_.token) : 1;
    const auto run = [&](auto interleaved) {
#pragma unroll
      for (int w = 0; w < Vec::kWords; ++w) {
#pragma unroll
        for (int i = 0; i < kHeads; ++i) {
          Held& held = held_[i];
          const char* first = coefficients_of<Vec>(launch_, lane_.token, lane_.coefficients);
          float2 a = held.x.a.words[w].unpack(), b = held.x.b.words[w].unpack();
          WordCoefficients<Vec::kSize>(first, lane_, w).template apply<decltype(interleaved)::value>(a, b);
          const float factor = kFeatures & kFoldedNorm ? held.factor * multiplier : 1;
          held.x.a.words[w].pack({a.x * factor, a.y * factor}), held.x.b.words[w].pack({b.x * factor, b.y * factor});
        }
      }
    };
    // Channels that nothing changes are never widened, so they keep their bits.
    if (has_coefficients()) launch_.angles.pair_distance.value == 1 ? run(std::true_type{}) : run(std::false_type{});
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (i < count_) held_[i].x.store(kFeatures & kCaches ? target_ : job_.target.data, held_[i].to, lane_);
    }
  }

  // All of the job's threads must call it. As a loop, it has its code and its registers only once.
  __device__ __forceinline__ void transform_widened() {
    if (norm_is_last() && measures_first()) measure_all<true>();
#pragma unroll 1
    for (int i = 0; i < rounds_; ++i) {
      Held& held = held_[0];
      if (converts()) {
        convert_and_store(i, transformed(i), held);
      } else {
        // Under a norm every thread takes this branch, so all of them reach its sums.
        if (lane_.in_span || normed() || multiplies()) held.x = transformed(i).template narrowed<Vec>();
        if (stores_ && i < count_) held.x.store(kFeatures & kCaches ? target_ : job_.target.data, held.to, lane_);
      }
#pragma unroll
      for (int next = 1; next < kHeads; ++next) held_[next - 1] = held_[next];
    }
  }

 private:
  struct Held {
    Share<Vec> x;
    uint32_t to;
    float scale = 1;  // A cache's fixed one.
    Moments<float> moments;
    float factor = 1;  // All that an RMS norm needs of the moments.
  };

  __device__ __forceinline__ bool centered() const { return kFeatures & kCentered && job_.norm.centered; }
  __device__ __forceinline__ bool cached() const { return kFeatures & kCaches && job_.cache.index.data; }
  __device__ __forceinline__ bool converts() const { return kFeatures & kConverts && job_.target.dtype != Vec::kDType; }
  __device__ __forceinline__ bool multiplies() const { return kFeatures & kMultiplies && job_.multiplies; }
  __device__ __forceinline__ bool covered() const {
    return !(kFeatures & kAcrossWarps) || job_.norm.covers_span || !lane_.in_span;
  }
  __device__ __forceinline__ bool has_coefficients() const {
    return lane_.in_span || (kFeatures & kFoldedNorm && normed());
  }
  __device__ __forceinline__ uint32_t offset(const Index& stride) const { return tile_.offset(stride, lane_.token); }
  __device__ __forceinline__ OwnHead head(int i) const { return OwnHead(job_, tile_, lane_, i, launch_.thread_heads); }

  __device__ __forceinline__ void rotate_head(int i, Values& values) const {
    if (!has_coefficients() || i >= count_) return;
    const uint32_t row = kFeatures & kRareOptions ? coefficient_row(launch_, lane_.token, head(i)) : lane_.token;
    rotate(launch_, coefficients_of<Vec>(launch_, row, lane_.coefficients), lane_, values);
  }

  template <int kCount, class Combine>
  __device__ __forceinline__ void reduce_over_head(float (&values)[kCount], const Combine& combine) {
    if (kFeatures & kAcrossWarps) return reducer_.reduce(values, job_.lanes.value, combine);
    reduce_in_warp(values, job_.lanes.value, combine);
  }

  // Fills `means[term * kCount + i]` with the mean of `function(term, x)` under the norm of head `first + i`.
  template <int kCount, int kMeans, class Function>
  __device__ __forceinline__ void average(int first, const Values (&heads)[kCount], float (&means)[kMeans],
                                          const Function& function) {
#pragma unroll
    for (int n = 0; n < kMeans; ++n) {
      const float sum = heads[n % kCount].sum(lane_, [&](float x) { return function(n / kCount, x); });
      means[n] = first + n % kCount < count_ && covered() ? sum : 0;
    }
    if (kCount > 1 && kFeatures & kAcrossWarps && job_.norm.all_heads) {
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
    for (float& mean : means) mean *= job_.norm.per_count;
  }

  // Takes the pivot off the heads.
  template <int kCount>
  __device__ __forceinline__ void center_and_measure(int first, Values (&heads)[kCount],
                                                     Moments<float> (&moments)[kCount]) {
    if (kFeatures & kRareOptions && job_.norm.moments.data) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (count_) moments[i] = given_moments(job_.norm, tile_, lane_.token);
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
    if (kFeatures & kCentered) values.each([pivot = covered() ? pivot : 0](float& x) { x -= pivot; });
  }

  __device__ __forceinline__ void normalise(int i, Values (&head)[1]) {
    const TiledNorm& norm = job_.norm;
    Moments<float> moments[] = {measures_first() ? held_[0].moments : Moments<float>{}};
    measures_first() ? subtract(head[0], moments[0].pivot) : center_and_measure(i, head, moments);
    if (!covered()) return;
    if (kFeatures & (kCentered | kAfterRope)) {
      head[0].each([normaliser = Normaliser<float>(moments[0], norm.eps)](float& d) { d = normaliser.unit(d); });
    } else {
      head[0].each([factor = held_[0].factor](float& x) { x *= factor; });
    }
    if (kFeatures & kOwnWeights)
      apply(i, norm.weight, head[0], [&](float& x, float weight) { x *= weight + norm.weight_offset; });
    if (kFeatures & kCentered) apply(i, norm.bias, head[0], [](float& x, float bias) { x += bias; });
  }

  __device__ __forceinline__ Values transformed(int i) {
    Values head[] = {Values(held_[0].x)};
    if (norm_is_last()) rotate_head(i, head[0]);
    if (normed()) normalise(i, head);
    if (!norm_is_last()) rotate_head(i, head[0]);
    if (multiplies() && i < count_)
      head[0].each([factor = multiplier_of(job_, tile_, lane_.token)](float& x) { x *= factor; });
    return head[0];
  }

  // Calls `step` with each channel and its entry of a weight or bias, if there is one.
  template <class Step>
  __device__ __forceinline__ void apply(int i, const TiledView& view, Values& values, const Step& step) const {
    if (!view.data || i >= count_) return;
    const char* row = view.data + (offset(view.stride) + view.head_offset(head(i)));
    with_floats<Vec::kSize>(view.dtype, [&](auto vector) {
      Share<decltype(vector)> entries;
      entries.load(row, 0, lane_);
      values.each(step, Values(entries));
    });
  }

  __device__ __forceinline__ void convert_and_store(int i, Values values, const Held& held) {
    const bool stores = stores_ && i < count_;
    const auto store_as = [&](auto vector) {
      if (stores) values.template narrowed<decltype(vector)>().store(target_, held.to, lane_);
    };
    const DType dtype = job_.target.dtype;
    if (kFeatures & kRareOptions && size_of(dtype) > 1) return with_floats<Vec::kSize>(dtype, store_as);
    const float scale = job_.cache.writes_scale ? write_scale(i, values, stores) : held.scale;
    values.each([scale, reciprocal = __frcp_rn(scale)](float& x) { x = divided(x, scale, reciprocal); });
    dtype == DType::kS8 ? store_as(Vector<DType::kS8, Vec::kSize>{}) : store_as(Vector<DType::kF8, Vec::kSize>{});
  }

  __device__ __forceinline__ float write_scale(int i, Values& values, bool stores) {
    const auto larger = [](float a, float b) { return larger_magnitude(a, b); };
    float largest[] = {0};
    values.each([&](float x) { largest[0] = larger(largest[0], x); });
    if (i >= count_) largest[0] = 0;
    reduce_over_head(largest, larger);
    const TiledView& view = job_.cache.scale;
    const float scale = head_scale(largest[0], job_.target.dtype, view.dtype);
    if (stores && lane_.is_first) store_float(scales_ + view.head_offset(head(i)), view.dtype, 0, scale);
    return scale;
  }

  const Launch& launch_;
  const TiledJob& job_;
  const Tile& tile_;
  Reducer reducer_;
  Lane lane_;
  Held held_[kHeads];
  int count_ = 0, rounds_ = 0;  // How many of those exist: in this thread, and in the first of its job.
  Wide index_, layer_;
  bool stores_ = true;
  char *target_, *scales_;
};

}  // namespace

// The loads come first, so that the angles are worked out while they are in flight. Blocks are in memory order,
// which keeps the DRAM pages in use few.
template <class Vec, Features kFeatures>
__global__ void __maxnreg__(forward_registers(kFeatures)) tiled_forward(const __grid_constant__ Launch launch) {
  Index place{{blockIdx.x, blockIdx.y, blockIdx.z}};
  const bool tokens_first = can_go_along_tokens(kFeatures) && launch.tokens_first;
  const uint32_t head_tile =
      tokens_first ? launch.head_tiles.take(place.along[1]) : launch.head_tiles.take(place.along[0]);
  const bool apart = kFeatures & kAcrossWarps && launch.jobs_apart;
  const Tile tile(launch, place, apart ? 0 : head_tile);
  const uint32_t warp = uniform(threadIdx.x);
  const TiledJob& job = launch.jobs[uniform(apart ? head_tile : job_of_thread(launch))];
  const bool in_job = warp < (apart ? job.threads : launch.job_threads);
  ForwardPass<Vec, kFeatures> pass(launch, job, tile);
  if (in_job) pass.start_loads();
  if (warp >= launch.angles.first_thread && (!apart || job.span_lanes)) {
    const bool folded = kFeatures & kFoldedNorm && launch.angles.folded;
    folded ? fill_coefficients<Vec, kFeatures>(launch, tile)
           : fill_coefficients<Vec, kFeatures & ~kFoldedNorm>(launch, tile);
  }
  if (in_job) pass.start_locating();
  if (in_job && pass.measures_first() && !pass.norm_is_last()) pass.template measure_all<false>();
  if (in_job) pass.locate();
  __syncthreads();
  if (!in_job) return;
  pass.stays_packed() ? pass.rotate_packed() : pass.transform_widened();
}

TiledKernel forward_kernel(const KernelShape& shape) {
  TiledKernel kernel = nullptr;
  with_build<kForwardBuilds>(shape, [&](auto vector, auto features) {
    kernel = preloaded<tiled_forward<decltype(vector), decltype(features)::value>>();
  });
  return kernel;
}

}  // namespace jax_rope::cuda
