// The fused projection's kernel for many tokens: a persistent, warp-specialised matmul. In each block one producer
// warpgroup loads by TMA, and two consumers multiply and run the epilogue. `plan/project/plan.h` defines the terms.
#pragma once

#include "cuda/projection/epilogue.cuh"
#include "cuda/projection/pipeline.cuh"
#include "cuda/projection/tile_queue.cuh"
#include "cuda/projection/tma_store.cuh"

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
  TileQueue queue;
};

// Barrier 0 is that of `__syncthreads`. `kOrder` and the next one keep the two consumers' main loops in order.
enum NamedBarrier : uint32_t { kTableFilled = 1, kOrder };

template <int kHeadDim, class Tiling>
using SlabFragment = Fragment<AccumulatorLayout, Tiling::kColumns, kHeadDim>;

template <int kHeadDim, class Tiling>
__device__ __forceinline__ void produce(const PersistentLaunch& launch, Pipeline<Tiling> pipeline, TileQueue& queue) {
  const Cluster cluster;
  const bool draws = cluster.rank == 0 && launch.counter != kNoCounter;
  for (int32_t turn = 0, number; (number = queue.tile(launch, turn)) < launch.plan.schedule.tiles(); ++turn) {
    uint32_t drawn = 0;
    const BlockTile tile = block_tile<Tiling>(launch.plan, number, cluster.rank);
    pipeline.template load_tile<kHeadDim>(launch, tile, cluster.rank, [&] {
      if (draws) drawn = TileQueue::draw(launch);
    });
    if (draws) queue.post(turn + 1, drawn);
  }
  pipeline.wait_until_empty();
}

template <int kHeadDim, class Tiling>
__device__ __forceinline__ auto read_positions(const Problem& problem, const SharedMemory<kHeadDim, Tiling>& shared,
                                               int32_t token) {
  using Values = SlabFragment<kHeadDim, Tiling>;
  return Positions<Values>::template read<Tiling::kGeneral>(problem.rotation, token_readers<Values>(problem, token),
                                                            shared.table.needs_float64);
}

// For a whole warp. The shuffle tells the compiler that the lanes agree.
__device__ __forceinline__ int32_t tile_of_warp(const PersistentLaunch& launch, TileQueue& queue, int32_t turn) {
  return __shfl_sync(~0u, queue.tile(launch, turn), 0);
}

template <DType kDType, int kHeadDim, class Tiling>
__device__ __forceinline__ PendingStores<Tiling> finish_slab(
    float (&accumulators)[Tiling::kColumns / 2], const BlockTile& tile, const PairTable<kHeadDim>& table,
    const TmaWriter<kHeadDim, Tiling>& writer, int32_t token,
    const Positions<SlabFragment<kHeadDim, Tiling>>& positions) {
  using Values = SlabFragment<kHeadDim, Tiling>;
  const Problem& problem = writer.launch.plan.problem;
  const HeadSteps<kDType, Values> heads{Values(accumulators), problem.projections[tile.projection], tile.column};
  return run_epilogue<Tiling::kGeneral>(heads, problem, table, token, positions,
                                        TmaDestination<kDType, kHeadDim, Tiling>{tile, writer, token});
}

// Each warpgroup takes every other tile, and runs its epilogue while the other multiplies the next.
template <DType kDType, int kHeadDim>
__device__ __forceinline__ void consume(const PersistentLaunch& launch, Pipeline<PingPong> pipeline,
                                        SharedMemory<kHeadDim, PingPong>& shared, int warp) {
  using SlabPositions = Positions<SlabFragment<kHeadDim, PingPong>>;
  constexpr int kSlabs = PingPong::kSlabs;
  const Cluster cluster;
  const int32_t warpgroup = warp / kWarps;
  const TmaWriter<kHeadDim, PingPong> writer{launch, shared.staging[warp]};
  const auto has_tile = [&](int32_t turn) {
    return tile_of_warp(launch, shared.queue, turn) < launch.plan.schedule.tiles();
  };
  if (warpgroup) pipeline.skip_tile();
  // Nothing is posted after the first turn that has no tile.
  for (int32_t turn = warpgroup; (turn == 0 || has_tile(turn - 1)) && has_tile(turn); turn += kConsumers) {
    const BlockTile tile = block_tile<PingPong>(launch.plan, tile_of_warp(launch, shared.queue, turn), cluster.rank);
    const int32_t token = tile.token + warp % kWarps * kWarpRows;
    SlabPositions positions[kSlabs];
    unrolled<kSlabs>(
        [&](int slab) { positions[slab] = read_positions(launch.plan.problem, shared, token + slab * kSlabRows); });

    float accumulators[kSlabs][PingPong::kColumns / 2];
    const auto signal_order = [&] {
      if (has_tile(turn + 1)) arrive_at_named_barrier<kConsumerThreads>(kOrder + 1 - warpgroup);
    };
    if (turn) sync_named_barrier<kConsumerThreads>(kOrder + warpgroup);
    pipeline.multiply_tile<kDType>(accumulators, 0, tile.slabs, [](int32_t) {}, signal_order);
    pipeline.skip_tile();

    // Moving each slab into the first's registers keeps one copy of the epilogue in the instruction cache.
#pragma unroll 1
    for (int slab = 0; slab < tile.slabs; ++slab) {
      const PendingStores<PingPong> results =
          finish_slab<kDType>(accumulators[0], tile, shared.table, writer, token + slab * kSlabRows, positions[0]);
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
template <DType kDType, int kHeadDim, class Tiling>
__device__ __forceinline__ void consume(const PersistentLaunch& launch, Pipeline<Tiling> pipeline,
                                        SharedMemory<kHeadDim, Tiling>& shared, int warp) {
  using SlabPositions = Positions<SlabFragment<kHeadDim, Tiling>>;
  static_assert(Tiling::kSlabs == 2, "with two, every piece is as high as `max_height` says");
  const Cluster cluster;
  const int32_t slab = warp / kWarps;
  const auto staggered = [&](int32_t k_tile) { return minimum(k_tile + 2 * slab, pipeline.k_tiles - 1); };
  const int32_t first_store = staggered(2), second_store = staggered(6), find_tile = staggered(9);
  // Warpgroup 1 pauses at this k-tile, so that the two epilogues do not coincide. It holds one stage meanwhile, and
  // warpgroup 0 runs through the others. With fewer k-tiles there is no pause, as warpgroup 0 could arrive twice.
  const int32_t pause = pipeline.k_tiles - Tiling::kStages;
  const TmaWriter<kHeadDim, Tiling> writer{launch, shared.staging[warp]};
  PendingStores<Tiling> results;
  for (int32_t turn = 0, number; (number = tile_of_warp(launch, shared.queue, turn)) < launch.plan.schedule.tiles();
       ++turn) {
    BlockTile tile;
    SlabPositions positions;
    const auto after_k_tile = [&](int32_t k_tile) {
      if (k_tile == first_store) writer.store(results.first);
      if (k_tile == second_store) writer.store(results.second);
      if (k_tile == find_tile) {
        tile = block_tile<Tiling>(launch.plan, number, cluster.rank);
        tile.token += slab * kSlabRows + warp % kWarps * kWarpRows;
        positions = read_positions(launch.plan.problem, shared, tile.token);
      }
      if (slab && k_tile == pause) sync_named_barrier<kConsumerThreads>(kOrder);
    };
    const auto signal_order = [&] {
      if (!slab && pause > 0) arrive_at_named_barrier<kConsumerThreads>(kOrder);
    };
    const bool has_slab = slab < launch.plan.schedule.max_height(number);
    float accumulators[1][Tiling::kColumns / 2];
    pipeline.template multiply_tile<kDType>(accumulators, slab, has_slab, after_k_tile, signal_order);
    results = has_slab ? finish_slab<kDType>(accumulators[0], tile, shared.table, writer, tile.token, positions)
                       : PendingStores<Tiling>{};
  }
  writer.store(results.first);
  writer.store(results.second);
  writer.wait();
}

template <DType kDType, int kHeadDim, class Tiling>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    project_kernel(const __grid_constant__ PersistentLaunch launch) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<kHeadDim, Tiling>*>(bytes);
  const Pipeline<Tiling> pipeline{shared.ring, shared.barriers, count_k_tiles(launch.plan.problem),
                                  launch.plan.problem.k_major};
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells the compiler that the lanes agree on it.

  if (threadIdx.x == 0) shared.barriers.init();
  if (threadIdx.x == kWarpSize) shared.queue.init(), shared.table.start(launch.plan.problem.rotation);
  fence_mbarrier_init();
  __syncthreads();
  arrive_in_cluster(), wait_for_cluster();
  if (warp >= kConsumerThreads / kWarpSize) {
    shrink_registers<24>();
    if (warp == kConsumerThreads / kWarpSize && elect_one()) produce<kHeadDim>(launch, pipeline, shared.queue);
  } else {
    grow_registers<240>();
    shared.table.fill(launch.plan.problem.rotation, threadIdx.x);
    sync_named_barrier<kConsumerThreads>(kTableFilled);
    consume<kDType>(launch, pipeline, shared, warp);
  }
}

}  // namespace jax_rope::projection
