// The fused projection's kernel for few tokens, whose time is that of reading the weights. `SplitK` in
// `plan/project/plan.h` says how a cluster divides the work.
//
// Half of a block's warps load and multiply, while the others get ready for the epilogue. A lone warp takes several
// cycles for an instruction, so what counts is how few come before the first load and after the last.
#pragma once

#include "cuda/projection/inbox.cuh"
#include "cuda/projection/launch.h"
#include "cuda/projection/prepared_epilogue.cuh"
#include "cuda/projection/weight_tile.cuh"

namespace jax_rope::projection {

template <DType kDType, int kHeadDim, int kSlabs>
class SplitKBlock {
 public:
  static constexpr int kConsumerThreads = kSlabs * kWarpgroup, kThreads = 2 * kConsumerThreads;

  // The stages follow it, each with x and then the weight, and then the inbox.
  struct Shared {
    alignas(16) char input_weights[SplitK::kMaxStages][kTileK * sizeof(float)];
    Mbarrier x_full[SplitK::kMaxStages], weight_full[SplitK::kMaxStages], empty[SplitK::kMaxStages], inbox_full;
  };
  static_assert(sizeof(Shared) <= SplitK::kFixedBytes);

  __device__ __forceinline__ SplitKBlock(const SplitKLaunch& launch, char* bytes)
      : launch_(launch), plan_(launch.plan), shared_(*reinterpret_cast<Shared*>(bytes)), bytes_(bytes) {}

  __device__ __forceinline__ void run() {
    if (warp_ == kWeightWarp) {
      start_loading(shared_.weight_full, WeightLoader(*this));
    } else if (warp_ == kXWarp) {
      start_loading(shared_.x_full, [&](int32_t stage, int32_t k) { load_x(stage, k); });
    } else {
      if (warp_ == 0) init_barriers(shared_.empty, kConsumerWarps);
      if (warp_ == 1 && lane_id() == 0) inbox().init(tokens_);
      announce_barriers();
    }
    if (warp_ >= kConsumerWarps) {
      finish_own_tokens();
    } else {
      wait_for_cluster();
      plan_.problem.k_major ? multiply_and_send<true>() : multiply_and_send<false>();
    }
  }

 private:
  static constexpr int kColumns = SplitK::columns(kHeadDim), kPanels = kColumns / kPanelColumns;
  static constexpr int kWarps = kThreads / kWarpSize, kConsumerWarps = kWarps / 2, kRowBytes = kTileK * kElementBytes;
  // Starting a TMA load takes about 100 cycles, so two warps share that work: the last to get tokens.
  static constexpr int kWeightWarp = kConsumerWarps - 1, kXWarp = kConsumerWarps - 2;
  static constexpr uint32_t kWeighed = 1;  // A named barrier.
  using Sums = Fragment<AccumulatorLayout, kColumns, kColumns>;

  __device__ __forceinline__ const Projection& projection() const { return plan_.problem.projections[number_]; }
  __device__ __forceinline__ const ChannelNorm& input_norm() const { return plan_.decoding.input_norm; }
  __device__ __forceinline__ int32_t k_step() const { return plan_.splits * kTileK; }

  __device__ __forceinline__ char* x_in(int32_t stage) const {
    return bytes_ + SplitK::kFixedBytes + stage * (plan_.rows + kColumns) * kRowBytes;
  }

  __device__ __forceinline__ WeightPanel* weight_in(int32_t stage) const {
    return reinterpret_cast<WeightPanel*>(x_in(stage) + plan_.rows * kRowBytes);
  }

  __device__ __forceinline__ Inbox<kColumns> inbox() const {
    return {plan_, rank_, x_in(plan_.stages), shared_.inbox_full};
  }

  struct WeightLoader {
    const SplitKBlock& block;
    PanelSource<kHeadDim> sources[kPanels];

    __device__ __forceinline__ explicit WeightLoader(const SplitKBlock& block) : block(block) {
      unrolled<kPanels>([&](int i) {
        sources[i] = PanelSource<kHeadDim>::of(block.projection(), block.column_ + i * kPanelColumns);
      });
    }

    __device__ __forceinline__ void operator()(int32_t stage, int32_t k) const {
      const CUtensorMap& weight = block.launch_.inputs.weights[block.number_];
      Mbarrier& full = block.shared_.weight_full[stage];
      full.arrive_expecting(kPanels * sizeof(WeightPanel));
      unrolled<kPanels>([&](int i) {
        sources[i].template load<false>(block.weight_in(stage)[i], weight, block.plan_.problem.k_major, k, full);
      });
    }
  };

  __device__ __forceinline__ void load_x(int32_t stage, int32_t k) const {
    Mbarrier& full = shared_.x_full[stage];
    const ChannelArray& input_weight = input_norm().weight;
    const int32_t size = input_weight.is_float32 ? sizeof(float) : kElementBytes;
    const int32_t bytes = input_weight.data ? size * max(0, minimum(kTileK, plan_.problem.x.width - k)) : 0;
    full.arrive_expecting(plan_.rows * kRowBytes + bytes);
    if (bytes) bulk_load(shared_.input_weights[stage], input_weight.data + int64_t{k} * size, bytes, full);
    tma_load<false>(x_in(stage), launch_.inputs.x, full, k, first_token_);
  }

  // A lane for each would compile to a loop, whose addresses racecheck misreads.
  __device__ __forceinline__ static void init_barriers(Mbarrier* barriers, uint32_t arrivals) {
    if (elect_one()) unrolled<SplitK::kMaxStages>([&](int stage) { barriers[stage].init(arrivals); });
  }

  __device__ __forceinline__ static void announce_barriers() {
    fence_mbarrier_init();
    __syncwarp();
    arrive_in_cluster();
  }

  template <class Load>
  __device__ __forceinline__ void start_loading(Mbarrier* barriers, const Load& load) const {
    init_barriers(barriers, 1);
    announce_barriers();
    if (elect_one()) {
#pragma unroll 1
      for (int32_t stage = 0, k = first_k_; stage < plan_.stages && k < plan_.k_end; ++stage, k += k_step())
        load(stage, k);
    }
    __syncwarp();
  }

  // A position in the ring of stages.
  struct Cursor {
    int32_t k;
    uint32_t stage = 0, parity = 0;
  };

  __device__ __forceinline__ void advance(Cursor& at) const {
    at.k += k_step();
    if (++at.stage == plan_.stages) at.stage = 0, at.parity ^= 1;
  }

  template <bool kKMajor>
  __device__ __forceinline__ void multiply_and_send() {
    const WeightLoader load_weight(*this);
    InputNorm<kDType, kConsumerThreads> norm(input_norm(), plan_.problem.x.width, tokens_);
    if (input_norm().present) norm.choose_units(plan_.problem.x, first_token_, first_k_, k_step());

    typename Sums::Values accumulators;
    const auto multiply = [&](const Cursor& at, bool accumulate) {
      shared_.x_full[at.stage].wait(at.parity);
      if (input_norm().present) {
        norm.weigh(x_in(at.stage), shared_.input_weights[at.stage], at.k);
        fence_proxy_async();
        sync_named_barrier<kConsumerThreads>(kWeighed);
      }
      // Rows past the tokens read whatever follows, and their sums are dropped.
      const char* slab = x_in(at.stage) + warp_ * kWarpSize / kWarpgroup % kSlabs * kSlabRows * kRowBytes;
      const uint64_t x = matrix_descriptor(shared_address(slab), 0);
      shared_.weight_full[at.stage].wait(at.parity);
      wgmma_fence();
      unrolled<kTileK / kWgmmaK>([&](int i) {
        wgmma<kDType, kKMajor>(accumulators, advance_descriptor(x, i * kWgmmaK * kElementBytes),
                               weight_descriptor<kKMajor>(weight_in(at.stage), i * kWgmmaK), accumulate || i > 0);
      });
      wgmma_commit();
    };
    Cursor previous{first_k_}, at = previous;
    multiply(at, false);
#pragma unroll 1
    for (advance(at); at.k < plan_.k_end; previous = at, advance(at)) {
      multiply(at, true);
      const int32_t next_k = previous.k + plan_.stages * k_step();
      if (next_k >= plan_.k_end) continue;
      wgmma_wait<1>();
      if (lane_id() == 0) shared_.empty[previous.stage].arrive();
      if (warp_ < kXWarp) continue;
      shared_.empty[previous.stage].wait(previous.parity);
      if (elect_one()) warp_ == kXWarp ? load_x(previous.stage, next_k) : load_weight(previous.stage, next_k);
      __syncwarp();
    }

    const Inbox<kColumns> to = inbox();
    if (input_norm().present)
      norm.for_shares([&](int32_t token, InputShare share) { to.send(to.route_of(token), share); });
    const auto token = [&](int row) { return warp_ * kWarpRows + Sums::token(row); };
    typename Inbox<kColumns>::Route routes[] = {to.route_of(token(0)), to.route_of(token(1))};
    for (auto& route : routes) pin(route.message), pin(route.barrier);
    wgmma_wait<0>();
    fence_registers(accumulators);
    unrolled<Sums::kRows>([&](int row) {
      if (token(row) < tokens_) to.send(routes[row], Sums(accumulators), row);
    });
  }

  // The warps take turns at the block's tokens.
  __device__ __forceinline__ void finish_own_tokens() const {
    using Epilogue = PreparedEpilogue<kDType, kHeadDim>;
    constexpr int kCount = Epilogue::kHeads * Epilogue::kHeadValues;
    constexpr int kMaxTurns = kSlabs * kSlabRows / SplitK::kMinSplits / SplitK::kWarpTokens / kConsumerWarps;
    const Inbox<kColumns> from = inbox();
    const auto first_token = [&](int turn) { return from.own_token(warp_ - kConsumerWarps + turn * kConsumerWarps); };
    if (first_token(0) >= tokens_) return;
    const Epilogue epilogue(plan_, number_, column_);
    uint32_t places[kCount];
    unrolled<kCount>([&](int i) {
      places[i] = from.place_of(i / Epilogue::kHeadValues * kHeadDim + epilogue.channels[i % Epilogue::kHeadValues]);
    });
    // The last to be prepared is the first turn's, which stays in registers. The others wait in local memory.
    typename Epilogue::Tokens current, later[kMaxTurns];
    int turns = 1;
    while (first_token(turns) < tokens_) ++turns;
#pragma unroll 1
    for (int turn = turns - 1; turn >= 0; --turn) {
      current = epilogue.prepare(first_token_ + first_token(turn));
      if (turn) later[turn] = current;
    }
    wait_for_cluster();
#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
      float values[kCount];
      const float scale =
          from.receive(minimum(first_token(turn) + Epilogue::Values::token(0), tokens_ - 1), places, values);
      epilogue.finish(current, values, scale);
      if (turn + 1 < turns) current = later[turn + 1];
    }
  }

  const SplitKLaunch& launch_;
  const SplitKPlan& plan_;
  Shared& shared_;
  char* const bytes_;
  const int warp_ = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells the compiler that the lanes agree on it.
  const int32_t rank_ = blockIdx.x, first_k_ = rank_ * kTileK, first_token_ = blockIdx.z * plan_.rows;
  const int32_t tokens_ = minimum(plan_.rows, plan_.problem.tokens - first_token_);
  const int32_t number_ = plan_.columns.projection_of(blockIdx.y);
  const int32_t column_ = (blockIdx.y - plan_.columns.first[number_]) * kColumns;
};

template <DType kDType, int kHeadDim, int kSlabs>
__global__ void __launch_bounds__(SplitKBlock<kDType, kHeadDim, kSlabs>::kThreads,
                                  SplitK::blocks_that_fit(kHeadDim, kSlabs))
    split_k_kernel(const __grid_constant__ SplitKLaunch launch) {
  extern __shared__ __align__(1024) char bytes[];
  SplitKBlock<kDType, kHeadDim, kSlabs>(launch, bytes).run();
}

}  // namespace jax_rope::projection
