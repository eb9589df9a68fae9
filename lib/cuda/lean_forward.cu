// The forward pass of the commonest jobs, which is also the backward pass of those with no norm. Heads stay packed in
// their registers, and a norm's weights are folded into the coefficients.
#include "cuda/coefficients.cuh"
#include "cuda/kernels.h"
#include "cuda/own_heads.cuh"
#include "cuda/reduce.cuh"

namespace jax_rope::cuda {

// What a kernel is compiled to handle.
enum Features : uint32_t { kPlain = 0, kNormAndCache = 1, kOtherAngles = 2, kAll = 3 };

namespace {

Features needed_features(const Launch& launch) {
  bool caches = false;
  for (const TiledJob& job : launch.jobs) caches |= job.cache.index.data != nullptr;
  const bool usual = launch.angles.source == AngleSource::kUsual;
  return static_cast<Features>((usual ? kPlain : kOtherAngles) |
                               (caches || launch.angles.folded ? kNormAndCache : kPlain));
}

// One thread's work, in the order in which the kernel calls for it.
template <class Vec, bool kMayNormOrCache>
class LeanForward : public OwnHeads<Vec, kMayNormOrCache> {
  using Base = OwnHeads<Vec, kMayNormOrCache>;
  using Base::exists_, Base::job_, Base::kHeads, Base::lane_, Base::launch_, Base::to_, Base::x_;

 public:
  using Base::Base;

  // Does what needs no angles. The whole warp must call it.
  __device__ __forceinline__ void prepare() {
#pragma unroll
    for (int i = 0; i < kHeads; ++i) factor_[i] = 1;
    if (normed()) {
#pragma unroll
      for (int i = 0; i < kHeads; ++i) factor_[i] = x_[i].sum_of_squares(lane_);
      reduce_in_warp(factor_, job_.lanes.value);
#pragma unroll
      for (int i = 0; i < kHeads; ++i) factor_[i] = inverse_rms(factor_[i], job_.norm.per_count, job_.norm.eps);
    }
    const CachePlace place = this->place();
    target_ = this->target(place);
    exists_[0] &= place.exists;
  }

  __device__ __forceinline__ void rotate_and_store() {
    if (!exists_[0]) return;
    // Channels that nothing changes are never unpacked, so they keep their bits.
    if (lane_.in_span || normed()) launch_.angles.pair_distance.value == 1 ? rotate<true>() : rotate<false>();
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (exists_[i]) x_[i].store(kMayNormOrCache ? target_ : job_.target.data, to_[i], lane_);
    }
  }

 private:
  __device__ __forceinline__ bool normed() const { return kMayNormOrCache && job_.norm.width; }

  // Goes word by word, so that only one word's coefficients are in registers at a time.
  template <bool kInterleaved>
  __device__ __forceinline__ void rotate() {
    const char* first = coefficients_of<Vec>(launch_, lane_.token, lane_.coefficients);
#pragma unroll
    for (int w = 0; w < Vec::kWords; ++w) {
#pragma unroll
      for (int i = 0; i < kHeads; ++i) {
        float2 a = x_[i].a.words[w].unpack(), b = x_[i].b.words[w].unpack();
        WordCoefficients<Vec::kSize>(first, lane_, w).template apply<kInterleaved>(a, b);
        if (kMayNormOrCache) a = {a.x * factor_[i], a.y * factor_[i]}, b = {b.x * factor_[i], b.y * factor_[i]};
        x_[i].a.words[w].pack(a), x_[i].b.words[w].pack(b);
      }
    }
  }

  float factor_[kHeads];
  char* target_;
};

}  // namespace

// The loads come first, so that the angles are worked out while they are in flight.
template <class Vec, Features kFeatures>
__global__ void __maxnreg__(registers_of(Kernel::kLeanForward)) tiled_forward(const __grid_constant__ Launch launch) {
  const Tile tile = tile_of_block(launch);
  LeanForward<Vec, (kFeatures & kNormAndCache) != 0> forward(launch, job_of_thread(launch), tile);
  const bool in_job = threadIdx.x < launch.job_threads;
  if (in_job) forward.start_loads();
  if (threadIdx.x >= launch.angles.first_thread) {
    constexpr uint32_t kFilling = kFeatures & kOtherAngles ? kAnyAngles : kUsualAngles;
    const bool folded = kFeatures & kNormAndCache && launch.angles.folded;
    folded ? fill_coefficients<Vec, kFilling | kFolded>(launch, tile) : fill_coefficients<Vec, kFilling>(launch, tile);
  }
  if (in_job) forward.prepare();
  __syncthreads();
  forward.rotate_and_store();
}

TiledKernel lean_forward_kernel(const Launch& launch, const KernelShape& shape) {
  const Features needed = needed_features(launch);
  TiledKernel kernel = nullptr;
  const auto choose = [&](auto vector) {
    using Vec = decltype(vector);
    kernel = tiled_forward<Vec, kAll>;
    if constexpr (Vec::kBytes >= 8) {
      if (needed == kPlain) kernel = tiled_forward<Vec, kPlain>;
    }
    if constexpr (Vec::kBytes == 16) {
      if (needed == kNormAndCache) kernel = tiled_forward<Vec, kNormAndCache>;
      if (needed == kOtherAngles) kernel = tiled_forward<Vec, kOtherAngles>;
    }
  };
  if (shape.vector_bytes == 16) with_vector<16>(shape.dtype, choose);
  if (shape.vector_bytes == 8) with_vector<8>(shape.dtype, choose);
  if (shape.vector_bytes == 4) with_vector<4>(shape.dtype, choose);
  return kernel;
}

int oldest_architecture() {
  constexpr int kBuilt[] = {__CUDA_ARCH_LIST__};  // In ascending order.
  return kBuilt[0];
}

}  // namespace jax_rope::cuda
