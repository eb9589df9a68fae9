// The persistent kernel's main loop. The producer fills a ring buffer of stages by TMA, each with one k-tile of x and
// of the weight, and the consumers multiply out of it.
#pragma once

#include "cuda/projection/launch.h"
#include "cuda/projection/weight_tile.cuh"

namespace jax_rope::projection {

template <class Tiling>
struct Ring {
  static constexpr int kPanels = Tiling::kColumns / kPanelColumns;

  struct Stage {
    uint16_t x[Tiling::kSlabs][kSlabRows][kTileK];
    WeightPanel weight[kPanels];
  };

  Stage stages[Tiling::kStages];
};

template <class Tiling>
struct RingBarriers {
  Mbarrier full[Tiling::kStages], empty[Tiling::kStages];

  // Either block writes into both, so a stage is empty once every warp that reads it, in both, has said so.
  __device__ __forceinline__ void init() {
    constexpr int kReaders = kClusterBlocks * (Tiling::kPingPong ? 1 : kConsumers) * kWarpgroup / kWarpSize;
    for (int stage = 0; stage < Tiling::kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(kReaders);
    }
  }
};

// The producer's or a consumer's position in the ring.
template <class Tiling>
struct Pipeline {
  using Stage = typename Ring<Tiling>::Stage;
  static constexpr int kPanels = Ring<Tiling>::kPanels;

  Ring<Tiling>& ring;
  RingBarriers<Tiling>& barriers;
  const int32_t k_tiles;  // In each tile.
  const bool k_major;
  uint32_t index = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++index == Tiling::kStages) index = 0, parity ^= 1;
  }

  __device__ __forceinline__ void skip_tile() {
    parity ^= (index + k_tiles) / Tiling::kStages % 2;
    index = (index + k_tiles) % Tiling::kStages;
  }

  // Each block loads half of the operand that they share, and multicasts it to both. It calls `before_last_k_tile`
  // once.
  template <int kHeadDim, class Callback>
  __device__ __forceinline__ void load_tile(const PersistentLaunch& launch, const BlockTile& tile, int rank,
                                            const Callback& before_last_k_tile) {
    constexpr int kOwnPanels = Tiling::kPingPong ? kPanels : kPanels / kClusterBlocks;
    const int first_panel = Tiling::kPingPong ? 0 : rank * kOwnPanels;
    const int first_row = Tiling::kPingPong ? rank * kSlabRows / kClusterBlocks : 0;
    PanelSource<kHeadDim> sources[kOwnPanels];
#pragma unroll
    for (int i = 0; i < kOwnPanels; ++i) {
      sources[i] = PanelSource<kHeadDim>::of(launch.plan.problem.projections[tile.projection],
                                             tile.column + (first_panel + i) * kPanelColumns);
    }
#pragma unroll 1
    for (int32_t k = 0; k < k_tiles * kTileK; k += kTileK, advance()) {
      Stage& stage = ring.stages[index];
      Mbarrier& full = barriers.full[index];
      if (k + kTileK == k_tiles * kTileK) before_last_k_tile();
      barriers.empty[index].wait(parity ^ 1);
      full.arrive_expecting(tile.slabs * sizeof(stage.x[0]) + sizeof(stage.weight));
#pragma unroll
      for (int i = 0; i < kOwnPanels; ++i) {
        sources[i].template load<!Tiling::kPingPong>(stage.weight[first_panel + i],
                                                     launch.inputs.weights[tile.projection], k_major, k, full);
      }
#pragma unroll
      for (int slab = 0; slab < Tiling::kSlabs; ++slab) {
        const int32_t token = tile.token + slab * kSlabRows + first_row;
        if (slab < tile.slabs) tma_load<Tiling::kPingPong>(stage.x[slab][first_row], launch.inputs.x, full, k, token);
      }
    }
  }

  // A block's barriers must outlive the other block's arrivals at them, so its producer waits for the last ones.
  __device__ __forceinline__ void wait_until_empty() {
#pragma unroll 1
    for (int stage = 0; stage < Tiling::kStages; ++stage, advance()) barriers.empty[index].wait(parity ^ 1);
  }

  // Multiplies `slabs` slabs of a tile, from `first_slab`. While the tensor cores work, it calls `after_k_tile` for
  // each k-tile but the first, and `issued` once the last wgmma has been issued.
  template <DType kDType, int kSlabs = Tiling::kWarpgroupSlabs, bool kKMajor = false, class Accumulators,
            class Callback, class Issued>
  __device__ __forceinline__ void multiply_tile(Accumulators& accumulators, int first_slab, int slabs,
                                                const Callback& after_k_tile, const Issued& issued) {
    // A branch between the instructions would serialise them, so each case has a loop of its own.
    if constexpr (kSlabs > (Tiling::kPingPong ? 1 : 0) && !kKMajor) {
      if (slabs < kSlabs)
        return multiply_tile<kDType, kSlabs - 1>(accumulators, first_slab, slabs, after_k_tile, issued);
    }
    if constexpr (kSlabs && !kKMajor) {
      if (k_major) return multiply_tile<kDType, kSlabs, true>(accumulators, first_slab, kSlabs, after_k_tile, issued);
    }
    barriers.full[index].wait(parity);
    multiply_stage<kDType, kSlabs, kKMajor>(accumulators, ring.stages[index], first_slab, false);
    uint32_t previous = index;
    advance();
#pragma unroll 1
    for (int32_t k_tile = 1; k_tile < k_tiles; ++k_tile, previous = index, advance()) {
      barriers.full[index].wait(parity);
      multiply_stage<kDType, kSlabs, kKMajor>(accumulators, ring.stages[index], first_slab, true);
      wgmma_wait<1>();
      release(previous);
      after_k_tile(k_tile);
    }
    issued();
    wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) fence_registers(accumulators[slab]);
    // Left undefined, the other slabs would keep their registers all the way from the tile before.
#pragma unroll
    for (int slab = kSlabs; slab < Tiling::kWarpgroupSlabs; ++slab) {
#pragma unroll
      for (float& value : accumulators[slab]) value = 0;
    }
  }

 private:
  template <DType kDType, int kSlabs, bool kKMajor, class Accumulators>
  __device__ __forceinline__ static void multiply_stage(Accumulators& accumulators, Stage& stage, int first_slab,
                                                        bool accumulate) {
    const uint64_t x = matrix_descriptor(shared_address(stage.x[first_slab]), 0);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kTileK; k += kWgmmaK) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        wgmma<kDType, kKMajor>(accumulators[slab],
                               advance_descriptor(x, slab * sizeof(stage.x[0]) + k * sizeof(uint16_t)),
                               weight_descriptor<kKMajor>(stage.weight, k), accumulate || k > 0);
      }
    }
    wgmma_commit();
  }

  __device__ __forceinline__ void release(uint32_t stage) {
    const uint32_t lane = threadIdx.x % kWarpSize;
    if (lane < kClusterBlocks) barriers.empty[stage].arrive_in(lane);
  }
};

}  // namespace jax_rope::projection
