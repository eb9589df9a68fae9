// The fused projection: persistent clusters, in whose blocks one warpgroup loads and two compute.
#pragma once

#include "cuda/projection/epilogue.cuh"
#include "cuda/projection/pipeline.cuh"

namespace jax_rope::projection {

constexpr int kWarps = kWarpgroup / kWarp;
constexpr int kThreads = (kConsumers + 1) * kWarpgroup, kConsumerThreads = kConsumers * kWarpgroup;

// The swizzled parts come first, since they must start at multiples of 1024 bytes.
template <int kHeadDim, class Tiling>
struct SharedMemory {
  Ring<Tiling> ring;
  Staging<Tiling> staging[kConsumerThreads / kWarp];
  PairTable<kHeadDim> table;
  RingBarriers<Tiling> barriers;
};

// Barrier 0 is that of `__syncthreads`. Each warpgroup has one for its turn.
enum NamedBarrier : uint32_t { kTableFilled = 1, kTurn };

struct Cluster {
  int32_t rank = blockIdx.x % kClusterBlocks, index = blockIdx.x / kClusterBlocks, count = gridDim.x / kClusterBlocks;
};

template <class Tiling>
__device__ __forceinline__ void produce(const Launch& launch, Pipeline<Tiling> pipeline) {
  const Cluster cluster;
  for (int32_t number = cluster.index; number < launch.schedule.tiles(); number += cluster.count) {
    pipeline.load_tile(launch, block_tile<Tiling>(launch, number, cluster.rank), cluster.rank);
  }
  pipeline.wait_until_empty();
}

// Each warpgroup takes every other tile, and finishes it while the other multiplies the next.
template <DType kDType, int kHeadDim>
__device__ __forceinline__ void consume(const Launch& launch, Pipeline<PingPong> pipeline,
                                        SharedMemory<kHeadDim, PingPong>& shared, int warp) {
  constexpr int kSlabs = PingPong::kSlabs;
  const Cluster cluster;
  const int32_t warpgroup = warp / kWarps, tiles = launch.schedule.tiles();
  const Outbox<PingPong> outbox{shared.staging[warp]};
  if (warpgroup) pipeline.skip_tile();
  for (int32_t number = cluster.index + warpgroup * cluster.count; number < tiles;
       number += kConsumers * cluster.count) {
    const BlockTile tile = block_tile<PingPong>(launch, number, cluster.rank);
    const int32_t token = tile.token + warp % kWarps * kWarpRows;
    Positions positions[kSlabs];
    unrolled<kSlabs>([&](int slab) {
      positions[slab] = Positions::read(launch.problem, token + slab * kSlabRows, shared.table.may_leave_range);
    });

    float sums[kSlabs][PingPong::kColumns / 2];
    const auto pass_turn = [&] {
      if (number + cluster.count < tiles) arrive_at_named_barrier<kConsumerThreads>(kTurn + 1 - warpgroup);
    };
    if (number != cluster.index) sync_named_barrier<kConsumerThreads>(kTurn + warpgroup);
    pipeline.multiply_tile<kDType>(sums, 0, tile.slabs, [](int32_t) {}, pass_turn);
    pipeline.skip_tile();

    // Moving each slab into the first's registers keeps one copy of the epilogue in the instruction cache.
#pragma unroll 1
    for (int slab = 0; slab < tile.slabs; ++slab) {
      const Epilogue<kDType, kHeadDim, PingPong> epilogue{{sums[0]}, launch, tile, shared.table, outbox};
      const Parcels<PingPong> results = epilogue.run(token + slab * kSlabRows, positions[0]);
      outbox.send(results.first);
      outbox.send(results.second);
      unrolled<kSlabs - 1>([&](int done) {
        if (done != slab) return;
        positions[0] = positions[done + 1];
        unrolled<PingPong::kColumns / 2>([&](int i) { sums[0][i] = sums[done + 1][i]; });
        pin_registers(sums[0]);
      });
    }
  }
  outbox.drain();
}

// Each warpgroup takes one slab of every tile. So that the tensor cores seldom wait for both at once, the first runs
// ahead through a tile's last steps, and whatever can wait is done during the next product, by one at a time.
template <DType kDType, int kHeadDim>
__device__ __forceinline__ void consume(const Launch& launch, Pipeline<Cooperative> pipeline,
                                        SharedMemory<kHeadDim, Cooperative>& shared, int warp) {
  static_assert(Cooperative::kSlabs == 2, "with two, every piece is as high as `max_height` says");
  const Cluster cluster;
  const int32_t slab = warp / kWarps;
  const auto own_step = [&](int32_t step) { return smaller(step + 2 * slab, pipeline.steps - 1); };
  const int32_t first_send = own_step(2), second_send = own_step(6), locate = own_step(9);
  // The second holds one stage while it waits, and the first runs through the others. A tile with fewer steps than
  // that would let the first reach the barrier twice.
  const int32_t yield = pipeline.steps - Cooperative::kStages;
  const Outbox<Cooperative> outbox{shared.staging[warp]};
  Parcels<Cooperative> results;
  for (int32_t number = cluster.index; number < launch.schedule.tiles(); number += cluster.count) {
    BlockTile tile;
    Positions positions;
    const auto meanwhile = [&](int32_t step) {
      if (step == first_send) outbox.send(results.first);
      if (step == second_send) outbox.send(results.second);
      if (step == locate) {
        tile = block_tile<Cooperative>(launch, number, cluster.rank);
        tile.token += slab * kSlabRows + warp % kWarps * kWarpRows;
        positions = Positions::read(launch.problem, tile.token, shared.table.may_leave_range);
      }
      if (slab && step == yield) sync_named_barrier<kConsumerThreads>(kTurn);
    };
    const auto pass_turn = [&] {
      if (!slab && yield > 0) arrive_at_named_barrier<kConsumerThreads>(kTurn);
    };
    const bool has_slab = slab < launch.schedule.max_height(number);
    float sums[1][Cooperative::kColumns / 2];
    pipeline.multiply_tile<kDType>(sums, slab, has_slab, meanwhile, pass_turn);
    const Epilogue<kDType, kHeadDim, Cooperative> epilogue{{sums[0]}, launch, tile, shared.table, outbox};
    results = has_slab ? epilogue.run(tile.token, positions) : Parcels<Cooperative>{};
  }
  outbox.send(results.first);
  outbox.send(results.second);
  outbox.drain();
}

template <DType kDType, int kHeadDim, class Tiling>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    project_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) char bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<kHeadDim, Tiling>*>(bytes);
  const Pipeline<Tiling> pipeline{shared.ring, shared.barriers, count_steps(launch.problem)};
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);  // Tells the compiler that the lanes agree on it.

  if (threadIdx.x == 0) shared.barriers.init(), shared.table.may_leave_range = 0;
  __syncthreads();
  sync_cluster();
  if (warp >= kConsumerThreads / kWarp) {
    shrink_registers<24>();
    if (warp == kConsumerThreads / kWarp && elect_one()) produce(launch, pipeline);
  } else {
    grow_registers<240>();
    shared.table.fill(launch.problem.rotation, threadIdx.x);
    sync_named_barrier<kConsumerThreads>(kTableFilled);
    consume<kDType>(launch, pipeline, shared, warp);
  }
}

}  // namespace jax_rope::projection
