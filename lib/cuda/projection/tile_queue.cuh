// Hands the persistent kernel's tiles out as clusters come free. Another stream, such as a collective's, may hold some
// multiprocessors, and a cluster that waits for one would otherwise start on its whole share when the rest have ended.
// Which cluster computes a tile does not change its bits.
#pragma once

#include "cuda/projection/launch.h"
#include "cuda/projection/ptx.cuh"

namespace jax_rope::projection {

// Each is zero between launches. `project.cc` picks one for each launch.
static __device__ uint32_t tile_counters[kCounters];

struct Cluster {
  int32_t rank = blockIdx.x % kClusterBlocks, index = blockIdx.x / kClusterBlocks, count = gridDim.x / kClusterBlocks;
};

// A cluster's first tile is that of its index. The producer of its first block draws the others, and posts them to both
// blocks. A number past the last tile ends the work.
class TileQueue {
 public:
  // The ring of stages keeps the producer fewer tiles than this ahead of any reader, so no slot is overwritten early.
  static constexpr int kSlots = 8;

  __device__ __forceinline__ void init() {
    for (Mbarrier& barrier : posted_) barrier.init(1);
  }

  // Each tile draws once, so the last draw of a launch wraps the counter round to zero.
  __device__ __forceinline__ static uint32_t draw(const PersistentLaunch& launch) {
    return atomicInc(&tile_counters[launch.counter], launch.plan.schedule.tiles() - 1);
  }

  __device__ __forceinline__ void post(uint32_t turn, uint32_t drawn) {
    const uint32_t slot = (turn - 1) % kSlots;
#pragma unroll
    for (int rank = 0; rank < kClusterBlocks; ++rank) {
      posted_[slot].arrive_expecting_in(rank, sizeof(drawn));
      store_async(address_in(rank, &drawn_[slot]), drawn, address_in(rank, &posted_[slot]));
    }
  }

  // The cluster's tile at this turn, once it is known.
  __device__ __forceinline__ int32_t tile(const PersistentLaunch& launch, uint32_t turn) {
    const Cluster cluster;
    if (turn == 0 || launch.counter == kNoCounter) return cluster.index + turn * cluster.count;
    posted_[(turn - 1) % kSlots].wait((turn - 1) / kSlots % 2);
    return cluster.count + drawn_[(turn - 1) % kSlots];
  }

 private:
  Mbarrier posted_[kSlots];
  uint32_t drawn_[kSlots];
};

}  // namespace jax_rope::projection
