// A thread's heads in a forward kernel: where they come from, and where they go.
#pragma once

#include "cuda/parameters.cuh"

namespace jax_rope::cuda {

// Blocks are in memory order, heads before tokens, which keeps the DRAM pages in use few.
__device__ __forceinline__ Tile tile_of_block(const Launch& launch) {
  uint32_t token_tile = blockIdx.x;
  const uint32_t head_tile = launch.head_tiles.take(token_tile);
  return Tile(launch, {{token_tile, blockIdx.y, blockIdx.z}}, head_tile);
}

template <class Vec, bool kMayCache>
class OwnHeads {
 public:
  static constexpr int kHeads = heads_per_thread(Vec::kBytes);

  __device__ __forceinline__ OwnHeads(const Launch& launch, const TiledJob& job, const Tile& tile)
      : launch_(launch), job_(job), tile_(tile) {}

  __device__ __forceinline__ void start_loads() {
    lane_ = Lane(launch_, job_);
    const TiledView source = job_.source;
    const uint32_t from = offset(source.stride);
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const OwnHead own = head(i);
      const uint32_t start = from + source.head_offset(own);
      if ((exists_[i] = own.exists)) x_[i].load(source.data, start, lane_);
      if (own.exists && start < job_.prefetch.limit) {
        prefetch(reinterpret_cast<const typename Vec::Bits*>(source.data) +
                 (start + job_.prefetch.distance + lane_.in_order));
      }
      to_[i] = offset(job_.target.stride) + job_.target.head_offset(own);
    }
    if (!cached() || !exists_[0]) return;
    const TiledView &index = job_.cache.index, &layer = job_.cache.layer;
    index_.fetch(index.data, index.dtype, offset(index.stride));
    layer_.fetch(layer.data, layer.dtype, offset(layer.stride));
  }

 protected:
  __device__ __forceinline__ bool cached() const { return kMayCache && job_.cache.index.data; }
  __device__ __forceinline__ OwnHead head(int i) const { return OwnHead(job_, tile_, lane_, i, kHeads); }
  __device__ __forceinline__ uint32_t offset(const Index& stride) const { return tile_.offset(stride, lane_.token); }

  // As `CacheWrite::place`.
  __device__ __forceinline__ CachePlace place() const {
    if (!cached()) return {};
    const TiledCache& cache = job_.cache;
    uint32_t row = index_.low + offset(cache.step), page = 0;
    const bool exists = index_.below(cache.rows) & (row < cache.rows) & layer_.below(cache.layers);
    if (cache.page_size) page = row / cache.page_size, row -= page * cache.page_size;
    return {exists, layer_.low, page, row};
  }

  __device__ __forceinline__ char* target(const CachePlace& place) const {
    return cached() ? job_.target.data + place.offset(job_.cache.strides) : job_.target.data;
  }

  const Launch& launch_;
  const TiledJob& job_;
  const Tile& tile_;
  Lane lane_;
  Share<Vec> x_[kHeads];
  uint32_t to_[kHeads];
  bool exists_[kHeads] = {};

 private:
  Wide index_, layer_;
};

}  // namespace jax_rope::cuda
