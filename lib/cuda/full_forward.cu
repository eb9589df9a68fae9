// The forward pass with every option. A thread widens its share of each head, and takes it through one step after
// another.
#include "cuda/coefficients.cuh"
#include "cuda/kernels.h"
#include "cuda/own_heads.cuh"
#include "cuda/reduce.cuh"
#include "math/head_scale.h"

namespace jax_rope::cuda {
namespace {

// As `value / scale` wherever that is small enough not to saturate, but with no branches.
__device__ __forceinline__ float divided(float value, float scale, float reciprocal) {
  const float estimate = value * reciprocal;
  return fabsf(estimate) < 1024 ? fmaf(-fmaf(estimate, scale, -value), reciprocal, estimate) : estimate;
}

template <class Vec>
class FullForward : public OwnHeads<Vec, true> {
  using Base = OwnHeads<Vec, true>;
  using Base::exists_, Base::job_, Base::kHeads, Base::lane_, Base::launch_, Base::tile_, Base::to_, Base::x_;
  using Values = Floats<Vec::kSize>;

 public:
  __device__ __forceinline__ FullForward(const Launch& launch, const TiledJob& job, const Tile& tile)
      : Base(launch, job, tile), reducer_(launch, job) {}

  // Channels that nothing changes are stored at once, and so keep their bits.
  __device__ __forceinline__ void widen() {
    const bool copies = job_.changes_only_span && !lane_.in_span;
    const CachePlace place = copies ? this->place() : CachePlace{false};
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (place.exists && exists_[i]) x_[i].store(this->target(place), to_[i], lane_);
      exists_[i] &= !copies;
      values_[i] = Values(x_[i]);
    }
  }

  // All of the job's threads must call it.
  __device__ __forceinline__ void normalise() {
    const TiledNorm& norm = job_.norm;
    const bool covered = norm.covers_span || !lane_.in_span;
    Moments<float> moments[kHeads];
    if (norm.moments.data && exists_[0]) {
#pragma unroll
      for (Moments<float>& each : moments) each = given_moments(norm, tile_, lane_.token);
    }
    const auto measure = [&](float Moments<float>::* moment, const auto& term) {
      if (!norm.moments.data) average(moments, moment, covered, term);
    };
    if (norm.centered) {
      measure(&Moments<float>::pivot, [](float x) { return x; });
#pragma unroll
      for (int i = 0; i < kHeads; ++i)
        values_[i].each([pivot = covered ? moments[i].pivot : 0](float& x) { x -= pivot; });
      measure(&Moments<float>::values, [](float d) { return d; });
    }
    measure(&Moments<float>::squares, [](float d) { return d * d; });
    if (!covered) return;
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      values_[i].each([normaliser = Normaliser<float>(moments[i], norm.eps)](float& d) { d = normaliser.unit(d); });
    }
    apply(norm.weight, [offset = norm.weight_offset](float& x, float weight) { x *= weight + offset; });
    apply(norm.bias, [](float& x, float bias) { x += bias; });
  }

  __device__ __forceinline__ void rotate_span() {
    if (!exists_[0] || !lane_.in_span) return;
    if (launch_.angles.heads.value == 1) {
      return rotate(launch_, coefficients_of<Vec>(launch_, lane_.token, lane_.coefficients), lane_, values_);
    }
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const uint32_t row = coefficient_row(launch_, lane_.token, this->head(i));
      Values head[] = {values_[i]};
      if (exists_[i]) rotate(launch_, coefficients_of<Vec>(launch_, row, lane_.coefficients), lane_, head);
      values_[i] = head[0];
    }
  }

  // All of the job's threads must call it.
  __device__ __forceinline__ void store_all() {
    if (exists_[0] && (job_.multiplier.data || job_.constant_multiplier != 1)) {
      const float multiplier = multiplier_of(job_, tile_, lane_.token);
#pragma unroll
      for (Values& head : values_) head.each([&](float& x) { x *= multiplier; });
    }
    const CachePlace place = this->place();
    if (job_.cache.scale.data) divide_by_scales(place);
    if (!place.exists || !exists_[0]) return;
    const auto store_as = [&, target = this->target(place)](auto vector) {
#pragma unroll
      for (int i = 0; i < kHeads; ++i) {
        if (exists_[i]) values_[i].template narrowed<decltype(vector)>().store(target, to_[i], lane_);
      }
    };
    const DType dtype = job_.target.dtype;
    if (size_of(dtype) > 1) return with_floats<Vec::kSize>(dtype, store_as);
    dtype == DType::kS8 ? store_as(Vector<DType::kS8, Vec::kSize>{}) : store_as(Vector<DType::kF8, Vec::kSize>{});
  }

 private:
  template <class Term>
  __device__ __forceinline__ void average(Moments<float> (&moments)[kHeads], float Moments<float>::* moment,
                                          bool covered, const Term& term) {
    float sums[kHeads], total = 0;
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const float sum = values_[i].sum(lane_, term);
      total += sums[i] = exists_[i] && covered ? sum : 0;
    }
#pragma unroll
    for (float& sum : sums) sum = job_.norm.all_heads ? total : sum;
    reducer_.reduce(sums, job_.norm.threads);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) moments[i].*moment = sums[i] * job_.norm.per_count;
  }

  // Calls `step` with each channel and its entry of a weight or bias, if there is one.
  template <class Step>
  __device__ __forceinline__ void apply(const TiledView& view, const Step& step) {
    if (!view.data || !exists_[0]) return;
    with_floats<Vec::kSize>(view.dtype, [&](auto vector) {
#pragma unroll
      for (int i = 0; i < kHeads; ++i) {
        Share<decltype(vector)> entries;
        entries.load(view.data + (this->offset(view.stride) + (exists_[i] ? view.head_offset(this->head(i)) : 0)), 0,
                     lane_);
        values_[i].each(step, Values(entries));
      }
    });
  }

  __device__ __forceinline__ void divide_by_scales(const CachePlace& place) {
    const TiledCache& cache = job_.cache;
    const auto larger = [](float a, float b) { return larger_magnitude(a, b); };
    float scales[kHeads] = {};
    if (cache.writes_scale) {
#pragma unroll
      for (int i = 0; i < kHeads; ++i) {
        values_[i].each([&](float x) { scales[i] = larger(scales[i], x); });
        scales[i] = exists_[i] ? scales[i] : 0;
      }
      reducer_.reduce(scales, job_.lanes.value, larger);
    }
    char* row = cache.scale.data + place.offset(cache.scale_strides) + this->offset(cache.scale.stride);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (!exists_[i] || !place.exists) continue;
      char* address = row + cache.scale.head_offset(this->head(i));
      const float scale = cache.writes_scale ? head_scale(scales[i], job_.target.dtype, cache.scale.dtype)
                                             : *reinterpret_cast<const float*>(address);
      if (cache.writes_scale && lane_.is_first) store(address, cache.scale.dtype, 0, scale);
      values_[i].each([scale, reciprocal = __frcp_rn(scale)](float& x) { x = divided(x, scale, reciprocal); });
    }
  }

  Values values_[kHeads];
  Reducer reducer_;
};

}  // namespace

template <class Vec>
__global__ void __maxnreg__(registers_of(Kernel::kFullForward))
    tiled_forward_full(const __grid_constant__ Launch launch) {
  Tile tile = tile_of_block(launch);
  const TiledJob& job = launch.jobs_apart ? launch.jobs[tile.head_tile] : job_of_thread(launch);
  if (launch.jobs_apart) tile.head_tile = 0;
  FullForward<Vec> forward(launch, job, tile);
  const bool in_job = threadIdx.x - job.first_thread < job.threads;
  if (in_job) forward.start_loads();
  if (threadIdx.x >= launch.angles.first_thread && (!launch.jobs_apart || job.span_lanes)) {
    fill_coefficients<Vec, kAnyAngles | kByHead>(launch, tile);
  }
  if (in_job) forward.widen();
  // As a loop, the norm's code is there only once.
#pragma unroll 1
  for (uint32_t rotated = 0; rotated < 2; ++rotated) {
    if (in_job && job.norm.width && job.norm.after_rope == rotated) forward.normalise();
    if (rotated) break;
    __syncthreads();
    forward.rotate_span();
  }
  if (in_job) forward.store_all();
}

TiledKernel full_forward_kernel(const KernelShape& shape) {
  TiledKernel kernel = nullptr;
  const auto choose = [&](auto vector) { kernel = tiled_forward_full<decltype(vector)>; };
  shape.vector_bytes == 16 ? with_vector<16>(shape.dtype, choose) : with_vector<8>(shape.dtype, choose);
  return kernel;
}

}  // namespace jax_rope::cuda
