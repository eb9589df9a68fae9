// The forward pass, which is also the backward pass of whatever has no norm.
#include "cuda/kernels.h"
#include "cuda/mixes.cuh"
#include "cuda/warp.cuh"

namespace jax_rope::cuda {

// What a kernel is compiled to handle. Code that is never run still costs time, in registers and instruction fetches.
enum Features : uint32_t { kPlain = 0, kNormAndCache = 1, kAnyAngles = 2, kAllButFloat8 = 3, kAll = 7 };

namespace {

Features needed_features(const Launch& launch) {
  bool caches = false;
  for (const Stream& stream : launch.streams) {
    if (stream.quantises) return kAll;
    caches |= stream.cache_index.data != nullptr;
  }
  const bool usual = launch.angles.source == AngleSource::kUsual;
  return static_cast<Features>((usual ? kPlain : kAnyAngles) |
                               (caches || launch.angles.weighted ? kNormAndCache : kPlain));
}

// One thread's work on its heads, in the order in which the kernel calls for it.
template <class Vec, Features kFeatures>
class Forward {
  static constexpr int kHeads = heads_per_thread(Vec::kBytes);
  static constexpr bool kMayNormOrCache = kFeatures & kNormAndCache, kMayQuantise = kFeatures == kAll;

 public:
  __device__ __forceinline__ Forward(const Launch& launch, const Tile& tile)
      : launch_(launch), stream_(stream_of_thread(launch)), tile_(tile) {}

  __device__ __forceinline__ void start_loads() {
    lane_ = Lane(launch_, stream_);
    const Rows source = stream_.source;
    const uint32_t from = offset(source.stride);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const Head head(stream_, tile_, lane_, i, kHeads);
      const uint32_t row = from + head.offset(source);
      if ((stores_[i] = head.exists)) x_[i].load(source.data, row, lane_);
      if (head.exists && row < stream_.ahead.limit) {
        prefetch(reinterpret_cast<const typename Vec::Bits*>(source.data) +
                 (row + stream_.ahead.distance + lane_.in_order));
      }
      to_[i] = offset(stream_.target.stride) + head.offset(stream_.target);
      const Rows& scales = stream_.cache_scale;
      const bool scaled = quantises() && scales.data && head.exists;
      divisor_[i] =
          scaled ? reinterpret_cast<const float*>(scales.data)[offset(scales.stride) + head.offset(scales)] : 1;
    }
    const Side& index = stream_.cache_index;
    if (cached() && stores_[0]) cache_index_.fetch(index.data, index.dtype, offset(index.stride));
  }

  // Does what needs no angles. The whole warp must call it.
  __device__ __forceinline__ void prepare() {
#pragma unroll
    for (int i = 0; i < kHeads; ++i) factor_[i] = 1;
    if (normed()) {
#pragma unroll
      for (int i = 0; i < kHeads; ++i) factor_[i] = x_[i].sum_of_squares(lane_);
      sum_over_lanes(factor_, stream_.lanes.value);
#pragma unroll
      for (int i = 0; i < kHeads; ++i) factor_[i] = inverse_rms(factor_[i], stream_.per_width, stream_.eps);
    }
    if (!cached()) return;
    const uint32_t row = cache_index_.low + offset(stream_.cache_step), rows = stream_.cache_rows;
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      to_[i] += row * stream_.cache_row_stride;
      stores_[i] &= cache_index_.below(rows) & (row < rows);
    }
  }

  __device__ __forceinline__ void mix_and_store() {
    if (!stores_[0]) return;
    char* target = stream_.target.data;
    // Channels that nothing changes are never unpacked, so they keep their bits.
    const bool mixed = lane_.in_span || normed();
    if (mixed || quantises()) launch_.angles.half.value == 1 ? mix<true>(mixed) : mix<false>(mixed);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      if (stores_[i]) quantises() ? quantised_[i].store(target, to_[i], lane_) : x_[i].store(target, to_[i], lane_);
    }
  }

 private:
  __device__ __forceinline__ bool normed() const { return kMayNormOrCache && stream_.normed; }
  __device__ __forceinline__ bool cached() const { return kMayNormOrCache && stream_.cache_index.data; }
  __device__ __forceinline__ bool quantises() const { return kMayQuantise && stream_.quantises; }
  __device__ __forceinline__ uint32_t offset(const Index& stride) const { return tile_.offset(stride, lane_.token); }

  // Goes word by word, so that only one word's mixes are in registers at a time.
  template <bool kInterleaved>
  __device__ __forceinline__ void mix(bool mixed) {
    const char* mixes = mixes_of<Vec>(launch_, lane_.token, lane_.mix_a);
#pragma unroll
    for (int w = 0; w < Vec::kWords; ++w) {
#pragma unroll
      for (int i = 0; i < kHeads; ++i) {
        float2 a = x_[i].a.words[w].unpack(), b = x_[i].b.words[w].unpack();
        if (mixed || !kMayQuantise) WordMixes<Vec>(mixes, lane_, w).template apply<kInterleaved>(a, b);
        if (kMayNormOrCache) a = {a.x * factor_[i], a.y * factor_[i]}, b = {b.x * factor_[i], b.y * factor_[i]};
        x_[i].a.words[w].pack(a), x_[i].b.words[w].pack(b);
        if (!quantises()) continue;
        quantised_[i].a.words[w].pack({a.x / divisor_[i], a.y / divisor_[i]});
        quantised_[i].b.words[w].pack({b.x / divisor_[i], b.y / divisor_[i]});
      }
    }
  }

  const Launch& launch_;
  const Stream& stream_;
  const Tile& tile_;
  Lane lane_;
  Share<Vec> x_[kHeads];
  Share<Vector<kMayQuantise ? DType::kF8 : Vec::kDType, Vec::kSize>> quantised_[kHeads];
  float factor_[kHeads], divisor_[kHeads];
  uint32_t to_[kHeads];
  bool stores_[kHeads] = {};
  Wide cache_index_;
};

}  // namespace

// The loads come first, so that the angles are worked out while they are in flight. Blocks are in memory order, heads
// before tokens, which keeps the DRAM pages in use few.
template <class Vec, Features kFeatures>
__global__ void __maxnreg__(kFeatures == kAll ? 96 : 64) tiled_forward(const __grid_constant__ Launch launch) {
  uint32_t token_tile = blockIdx.x;
  const uint32_t head_tile = launch.head_tiles.take(token_tile);
  const Tile tile(launch, {{token_tile, blockIdx.y, blockIdx.z}}, head_tile);
  Forward<Vec, kFeatures> forward(launch, tile);
  const bool in_stream = threadIdx.x < launch.stream_threads;
  if (in_stream) forward.start_loads();
  if (threadIdx.x >= launch.angles.first_thread) {
    constexpr bool kUsual = !(kFeatures & kAnyAngles);
    const bool weighted = kFeatures & kNormAndCache && launch.angles.weighted;
    weighted ? fill_mixes<Vec, kUsual, true>(launch, tile) : fill_mixes<Vec, kUsual, false>(launch, tile);
  }
  if (in_stream) forward.prepare();
  __syncthreads();
  forward.mix_and_store();
}

cudaError_t launch_tiled_forward(const Launch& launch, const KernelShape& shape, cudaStream_t stream) {
  const Features needed = needed_features(launch);
  void (*kernel)(Launch) = nullptr;
  const auto choose = [&](auto vector) {
    using Vec = decltype(vector);
    kernel = tiled_forward<Vec, kAllButFloat8>;
    if constexpr (Vec::kBytes >= 8) {
      if (needed == kPlain) kernel = tiled_forward<Vec, kPlain>;
    }
    if constexpr (Vec::kBytes == 16) {
      if (needed == kNormAndCache) kernel = tiled_forward<Vec, kNormAndCache>;
      if (needed == kAnyAngles) kernel = tiled_forward<Vec, kAnyAngles>;
      if (needed == kAll) kernel = tiled_forward<Vec, kAll>;
    }
  };
  if (shape.vector_bytes == 16) with_vector<16>(shape.dtype, choose);
  if (shape.vector_bytes == 8) with_vector<8>(shape.dtype, choose);
  if (shape.vector_bytes == 4) with_vector<4>(shape.dtype, choose);
  kernel<<<dim3(shape.grid[0], shape.grid[1], shape.grid[2]), shape.threads, shape.shared_bytes, stream>>>(launch);
  return cudaGetLastError();
}

int oldest_architecture() {
  constexpr int kBuilt[] = {__CUDA_ARCH_LIST__};  // In ascending order.
  return kBuilt[0];
}

}  // namespace jax_rope::cuda
