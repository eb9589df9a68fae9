// The fused projection's kernel: a persistent, warp-specialised matmul. In each block one producer warpgroup loads by
// TMA, and two consumers multiply and run the epilogue. `plan/project/plan.h` defines the terms.
#pragma once

#include "cuda/projection/epilogue.cuh"
#include "cuda/projection/pipeline.cuh"
#include "cuda/projection/store.cuh"

namespace jax_rope::projection {

constexpr int kWarps = kWarpgroup / kWarpSize;
constexpr int kThreads = (kConsumers + 1) * kWarpgroup, kConsumerThreads = kConsumers * kWarpgroup;

// The swizzled parts come first, since they must start at multiples of 1024 bytes.
template <int kHeadDim, class Tiling>
struct SharedMemory {
  Ring<Tiling> ring;
  Staging<Tiling> staging[kConsumerThreads / kWarpSize];
  PairTable<kHeadDim> table;
  RingBarriers<Tiling> barriers;
};

// Barrier 0 is that of `__syncthreads`. `kOrder` and the next one keep the two consumers' main loops in order.
enum NamedBarrier : uint32_t { kTableFilled = 1, kOrder };

struct Cluster {
  int32_t rank = blockIdx.x % kClusterBlocks, index = blockIdx.x / kClusterBlocks, count = gridDim.x / kClusterBlocks;
};

template <class Tiling>
__device__ __forceinline__ void produce(const Launch& launch, Pipeline<Tiling> pipeline) {
  const Cluster cluster;
  for (int32_t number = cluster.index; number < launch.plan.schedule.tiles(); number += cluster.count) {
    pipeline.load_tile(launch, block_tile<Tiling>(launch.plan, number, cluster.rank), cluster.rank);
  }
  pipeline.wait_until_empty();
}

template <DType kDType, int kHeadDim, class Tiling>
__device__ __forceinline__ PendingStores<Tiling> finish_slab(float (&accumulators)[Tiling::kColumns / 2],
                                                             const Launch& launch, const BlockTile& tile,
                                                             const PairTable<kHeadDim>& table,
                                                             const TmaWriter<Tiling>& writer, int32_t token,
                                                             const Positions& positions) {
  const Problem& problem = launch.plan.problem;
  const HeadSteps<kDType, Tiling::kColumns, kHeadDim> heads{
      {accumulators}, problem.projections[tile.projection], tile.column};
  return run_epilogue(heads, problem, table, token, positions,
                      TmaDestination<kDType, Tiling>{launch, tile, writer, token});
}

// Each warpgroup takes every other tile, and runs its epilogue while the other multiplies the next.
template <DType kDType, int kHeadDim>
__device__ __forceinline__ void consume(const Launch& launch, Pipeline<PingPong> pipeline,
                                        SharedMemory<kHeadDim, PingPong>& shared, int warp) {
  constexpr int kSlabs = PingPong::kSlabs;
  const Cluster cluster;
  const int32_t warpgroup = warp / kWarps, tiles = launch.plan.schedule.tiles();
  const TmaWriter<PingPong> writer{shared.staging[warp]};
  if (warpgroup) pipeline.skip_tile();
  for (int32_t number = cluster.index + warpgroup * cluster.count; number < tiles;
       number += kConsumers * cluster.count) {
    const BlockTile tile = block_tile<PingPong>(launch.plan, number, cluster.rank);
    const int32_t token = tile.token + warp % kWarps * kWarpRows;
    Positions positions[kSlabs];
    unrolled<kSlabs>([&](int slab) {
      positions[slab] = Positions::read(launch.plan.problem, token + slab * kSlabRows, shared.table.may_leave_range);
    });

    float accumulators[kSlabs][PingPong::kColumns / 2];
    const auto signal_order = [&] {
      if (number + cluster.count < tiles) arrive_at_named_barrier<kConsumerThreads>(kOrder + 1 - warpgroup);
    };
    if (number != cluster.index) sync_named_barrier<kConsumerThreads>(kOrder + warpgroup);
    pipeline.multiply_tile<kDType>(accumulators, 0, tile.slabs, [](int32_t) {}, signal_order);
    pipeline.skip_tile();

    // Moving each slab into the first's registers keeps one copy of the epilogue in the instruction cache.
#pragma unroll 1
    for (int slab = 0; slab < tile.slabs; ++slab) {
      const PendingStores<PingPong> results = finish_slab<kDType>(accumulators[0], launch, tile, shared.table, writer,
                                                                  token + slab * kSlabRows, positions[0]);
      writer.store(results.first);
      writer.store(results.second);
      unrolled<kSlabs - 1>([&](int done) {
        if (done != slab) return;
        positions[0] = positions[done + 1];
        unrolled<PingPong::kColumns / 2>([&](int i) { accumulators[0][i] = accumulators[done + 1][i]; });
        fence_registers(accumulators[0]);
      });
    }
  }
  writer.wait();
}

// Each warpgroup takes one slab of every tile. So that the tensor cores seldom wait for both at once, warpgroup 0 runs
// ahead through the last k-tiles, and each defers its stores to a different point of the next tile's main loop.
template <DType kDType, int kHeadDim>
__device__ __forceinline__ void consume(const Launch& launch, Pipeline<Cooperative> pipeline,
                                        SharedMemory<kHeadDim, Cooperative>& shared, int warp) {
  static_assert(Cooperative::kSlabs == 2, "with two, every piece is as high as `max_height` says");
  const Cluster cluster;
  const int32_t slab = warp / kWarps;
  const auto staggered = [&](int32_t k_tile) { return minimum(k_tile + 2 * slab, pipeline.k_tiles - 1); };
  const int32_t first_store = staggered(2), second_store = staggered(6), find_tile = staggered(9);
  // Warpgroup 1 pauses at this k-tile, so that the two epilogues do not coincide. It holds one stage meanwhile, and
  // warpgroup 0 runs through the others. With fewer k-tiles there is no pause, as warpgroup 0 could arrive twice.
  const int32_t pause = pipeline.k_tiles - Cooperative::kStages;
  const TmaWriter<Cooperative> writer{shared.staging[warp]};
  PendingStores<Cooperative> results;
  for (int32_t number = cluster.index; number < launch.plan.schedule.tiles(); number += cluster.count) {
    BlockTile tile;
    Positions positions;
    const auto after_k_tile = [&](int32_t k_tile) {
      if (k_tile == first_store) writer.store(results.first);
      if (k_tile == second_store) writer.store(results.second);
      if (k_tile == find_tile) {
        tile = block_tile<Cooperative>(launch.plan, number, cluster.rank);
        tile.token += slab * kSlabRows + warp % kWarps * kWarpRows;
        positions = Positions::read(launch.plan.problem, tile.token, shared.table.may_leave_range);
      }
      if (slab && k_tile == pause) sync_named_barrier<kConsumerThreads>(kOrder);
    };
    const auto signal_order = [&] {
      if (!slab && pause > 0) arrive_at_named_barrier<kConsumerThreads>(kOrder);
    };
    const bool has_slab = slab < launch.plan.schedule.max_height(number);
    float accumulators[1][Cooperative::kColumns / 2];
    pipeline.multiply_tile<kDType>(accumulators, slab, has_slab, after_k_tile, signal_order);
    results = has_slab ? finish_slab<kDType>(accumulators[0], launch, tile, shared.table, writer, tile.token, positions)
                       : PendingStores<Cooperative>{};
  }
  writer.store(results.first);
  writer.store(results.second);
  writer.wait();
}

template <DType kDType, int kHeadDim, class Tiling>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    project_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<kHeadDim, Tiling>*>(bytes);
  const Pipeline<Tiling> pipeline{shared.ring, shared.barriers, count_k_tiles(launch.plan.problem)};
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells the compiler that the lanes agree on it.

  if (threadIdx.x == 0) shared.barriers.init(), shared.table.may_leave_range = 0;
  __syncthreads();
  sync_cluster();
  if (warp >= kConsumerThreads / kWarpSize) {
    shrink_registers<24>();
    if (warp == kConsumerThreads / kWarpSize && elect_one()) produce(launch, pipeline);
  } else {
    grow_registers<240>();
    shared.table.fill(launch.plan.problem.rotation, threadIdx.x);
    sync_named_barrier<kConsumerThreads>(kTableFilled);
    consume<kDType>(launch, pipeline, shared, warp);
  }
}

}  // namespace jax_rope::projection
