// The fused projection's kernel for few tokens, whose time is that of reading the weights. `SplitK` in
// `plan/project/plan.h` says how a cluster divides the work.
#pragma once

#include "cuda/projection/direct_store.cuh"
#include "cuda/projection/epilogue.cuh"
#include "cuda/projection/input_norm.cuh"
#include "cuda/projection/launch.h"
#include "cuda/projection/weight_tile.cuh"

namespace jax_rope::projection {

constexpr int kSplitKThreads = kConsumers * kWarpgroup;

template <DType kDType, int kHeadDim>
class SplitKBlock {
  static constexpr int kColumns = SplitK::columns(kHeadDim), kPanels = kColumns / kPanelColumns;
  static constexpr int kMessageFloats = SplitK::message_floats(kHeadDim), kWarpTokens = SplitK::kWarpTokens;
  static constexpr int kWarps = kSplitKThreads / kWarpSize, kGroupWarps = kWarpgroup / kWarpSize;
  // The last warp of the first warpgroup has no tokens to prepare, unless there are more than 48.
  static constexpr int kProducerWarp = kGroupWarps - 1;
  using Accumulators = float[kColumns / 2];
  // Few tokens are spread over many lanes, as the epilogue's latency adds to the kernel's time.
  using Values = Fragment<TokenLayout<kWarpSize / kWarpTokens, 1>, kColumns, kHeadDim>;

 public:
  // The stages and then the inbox follow it.
  struct Shared {
    PairTable<kHeadDim> table;
    InputWeightTile input_weights[SplitK::kMaxStages];
    typename Values::Scratch scratch[kWarps];
    Mbarrier full[SplitK::kMaxStages], empty[SplitK::kMaxStages], table_filled, inbox_full;
  };
  static_assert(sizeof(Shared) <= SplitK::kFixedSharedBytes);

  __device__ __forceinline__ SplitKBlock(const SplitKLaunch& launch, char* bytes)
      : launch_(launch), plan_(launch.plan), shared_(*reinterpret_cast<Shared*>(bytes)), bytes_(bytes) {}

  __device__ __forceinline__ void run() {
    if (warp_ == kProducerWarp && elect_one()) init();
    __syncwarp();
    arrive_in_cluster();
    if (warp_ == kProducerWarp) {
      arrive_at_named_barrier<kSplitKThreads>(kInitialised);
      if (elect_one()) {
        for (int32_t stage = 0; stage < plan_.stages; ++stage) load(stage, first_k() + stage * k_step());
      }
      __syncwarp();
    } else {
      if (!(plan_.knobs & 1)) prefetch_operands();
      sync_named_barrier<kSplitKThreads>(kInitialised);
    }
    if (warp_ >= kGroupWarps) {
      shared_.table.fill(plan_.problem.rotation, threadIdx.x - kWarpgroup);
      shared_.table_filled.arrive();
    }
    wait_for_cluster();  // The other blocks' barriers are ready.
    const bool multiplies = warp_ / kGroupWarps * kSlabRows < tokens_;
    if (multiplies) plan_.problem.k_major ? multiply_and_send<true>() : multiply_and_send<false>();
    finish_own_tokens(!multiplies && !(plan_.knobs & 2));
  }

 private:
  static constexpr uint32_t kInitialised = 1;

  __device__ __forceinline__ int32_t first_k() const { return rank_ * kTileK; }
  __device__ __forceinline__ int32_t k_step() const { return plan_.splits * kTileK; }
  __device__ __forceinline__ int32_t k_end() const { return count_k_tiles(plan_.problem) * kTileK; }
  __device__ __forceinline__ const Projection& projection() const { return plan_.problem.projections[number_]; }

  __device__ __forceinline__ WeightPanel* weight_in(int32_t stage) const {
    return reinterpret_cast<WeightPanel*>(bytes_ + SplitK::kFixedSharedBytes + stage * plan_.stage_bytes());
  }

  __device__ __forceinline__ char* x_in(int32_t stage) const {
    return reinterpret_cast<char*>(weight_in(stage) + kPanels);
  }

  // The blocks take turns at owning `kWarpTokens` tokens. These map a tile's token to its owner, and to its messages.
  __device__ __forceinline__ uint32_t owner_of(uint32_t token) const { return token / kWarpTokens % plan_.splits; }

  __device__ __forceinline__ float* messages_of(uint32_t token) const {
    const uint32_t slot = token / kWarpTokens / plan_.splits * kWarpTokens + token % kWarpTokens;
    return reinterpret_cast<float*>(weight_in(plan_.stages)) + slot * plan_.splits * kMessageFloats;
  }

  __device__ __forceinline__ void init() {
    prefetch_tensor_map(launch_.inputs.weights[number_]);
    prefetch_tensor_map(launch_.inputs.x);
    const int32_t readers = ceil_div(tokens_, kSlabRows) * kGroupWarps;
    for (int stage = 0; stage < SplitK::kMaxStages; ++stage) {
      shared_.full[stage].init(1);
      shared_.empty[stage].init(readers);
    }
    shared_.table_filled.init(kWarpgroup);
    shared_.inbox_full.init(1);
    shared_.table.start(plan_.problem.rotation);
    fence_mbarrier_init();
  }

  // Once the weights are streaming, a miss takes several times as long.
  __device__ __forceinline__ void prefetch_operands() const {
    const Projection& own = projection();
    const Rotation& rotation = plan_.problem.rotation;
    const CacheWrite& cache = plan_.decoding.caches[number_];
    const auto channels = [&](const ChannelArray& array, int32_t first) {
      const int32_t size = array.is_float32 ? sizeof(float) : kElementBytes, byte = lane_id() * kLineBytes;
      if (array.data && byte < kHeadDim * size) prefetch_to_l2(array.data + (array.per_head ? first * size : 0) + byte);
    };
    const auto start_of = [](const void* data) {
      if (data) prefetch_to_l2(data);
    };
    if (warp_ == 0) channels(own.norm.weight, column_), channels(own.norm.bias, column_);
    if (warp_ == 1) start_of(rotation.positions.data), start_of(rotation.offset.data);
    if (warp_ == 2) start_of(cache.index.data), start_of(cache.layer.data);
    if (warp_ == 4) channels(own.bias, own.columns[column_]);
  }

  __device__ __forceinline__ void load(int32_t stage, int32_t k) const {
    if (k >= k_end()) return;
    Mbarrier& full = shared_.full[stage];
    const ChannelArray& input_weight = plan_.decoding.input_norm.weight;
    const int32_t size = input_weight.is_float32 ? sizeof(float) : kElementBytes;
    const int32_t weight_bytes = input_weight.data ? size * max(0, minimum(kTileK, plan_.problem.x.width - k)) : 0;
    full.arrive_expecting(plan_.stage_bytes() + weight_bytes);
    unrolled<kPanels>([&](int panel) {
      sources_[panel].template load<false>(weight_in(stage)[panel], launch_.inputs.weights[number_], plan_.problem.k_major, k, full);
    });
    tma_load<false>(x_in(stage), launch_.inputs.x, full, k, first_token_);
    if (weight_bytes) bulk_load(&shared_.input_weights[stage], input_weight.data + int64_t{k} * size, weight_bytes, full);
  }

  template <bool kKMajor>
  __device__ __forceinline__ void multiply_and_send() {
    const ChannelNorm& input_norm = plan_.decoding.input_norm;
    const bool has_tokens = warp_ * kWarpRows < tokens_;
    InputNorm<kDType> norm(input_norm.present);
    Accumulators accumulators = {};
    uint32_t stage = 0, parity = 0, previous = 0, previous_parity = 0;
#pragma unroll 1
    for (int32_t k = first_k(); k < k_end(); k += k_step()) {
      shared_.full[stage].wait(parity);
      XFragment x = {};
      if (has_tokens) {
        read_x(stage, x);
        if (input_norm.present) norm.apply(input_norm, shared_.input_weights[stage], plan_.problem.x.width - k, x, accumulators);
      }
      fence_registers(accumulators);
      wgmma_fence();
      unrolled<kTileK / kWgmmaK>([&](int i) {
        const uint32_t a[] = {x[2 * i][0], x[2 * i][1], x[2 * i + 1][0], x[2 * i + 1][1]};
        wgmma<kDType, kKMajor>(accumulators, a, weight_descriptor<kKMajor>(weight_in(stage), i * kWgmmaK));
      });
      wgmma_commit();
      // It refills the stage before this one, which the other warps have left by now.
      const int32_t next_k = k + (plan_.stages - 1) * k_step();
      if (warp_ == kProducerWarp && k != first_k() && next_k < k_end()) {
        shared_.empty[previous].wait(previous_parity);
        if (elect_one()) load(previous, next_k);
        __syncwarp();
      }
      wgmma_wait<0>();
      fence_registers(accumulators);
      __syncwarp();
      if (lane_id() == 0) shared_.empty[stage].arrive();
      previous = stage, previous_parity = parity;
      if (++stage == plan_.stages) stage = 0, parity ^= 1;
    }
    if (has_tokens) send(accumulators, norm);
  }

  __device__ __forceinline__ void read_x(int32_t stage, XFragment& x) const {
    const int row = warp_ * kWarpRows + lane_id() % kWarpRows;
    const uint4* own = reinterpret_cast<const uint4*>(x_in(stage) + row * kTileK * kElementBytes);
    unrolled<kTileK / kWgmmaK>([&](int i) {
      const uint4 read = ldmatrix(own + ((2 * i + lane_id() / kWarpRows) ^ row % 8));  // TMA's 128-byte swizzle.
      x[2 * i][0] = read.x, x[2 * i][1] = read.y, x[2 * i + 1][0] = read.z, x[2 * i + 1][1] = read.w;
    });
  }

  // A lane sends its values of two stripes together, so within each 16 columns a message has them in the lanes' order.
  __device__ __forceinline__ void send(Accumulators& accumulators, const InputNorm<kDType>& norm) const {
    const Fragment<AccumulatorLayout, kColumns, kColumns> sums(accumulators);
    unrolled<sums.kRows>([&](int row) {
      const float squares = norm.sum_of_squares(row), unit = norm.unit(row);
      const int32_t token = warp_ * kWarpRows + sums.token(row);
      if (token >= tokens_) return;
      const uint32_t message = address_in(owner_of(token), messages_of(token) + rank_ * kMessageFloats);
      const uint32_t barrier = address_in(owner_of(token), &shared_.inbox_full);
      unrolled<sums.kHeadStripes / 2>([&](int i) {
        const auto value = [&](int stripe, int side) { return sums(0, 2 * i + stripe, row, side) * unit; };
        const float4 values{value(0, 0), value(0, 1), value(1, 0), value(1, 1)};
        store_async(message + (sums.kLanes * i + sums.lane()) * sizeof(values), values, barrier);
      });
      if (sums.lane() == 0) store_async(message + kColumns * sizeof(float), bit_cast<uint32_t>(squares), barrier);
    });
  }

  // Adds up the first `count` messages for a token, and applies the input norm's scale.
  __device__ __forceinline__ void receive(const float* messages, int32_t count, const Values& fragment) const {
    const int lane = Values::lane(), first = lane / 8 * 16 + lane % 4 * 4 + lane / 4 % 2 * 2;
    float squares = 0;
#pragma unroll 2
    for (const float* message = messages; message < messages + count * kMessageFloats; message += kMessageFloats) {
      unrolled<kColumns / Values::kStripe>([&](int stripe) {
        const float2 sums = *reinterpret_cast<const float2*>(message + Values::kStripe * stripe + first);
        fragment.values[2 * stripe] += sums.x, fragment.values[2 * stripe + 1] += sums.y;
      });
      squares += message[kColumns];
    }
    const ChannelNorm& norm = plan_.decoding.input_norm;
    if (!norm.present) return;
    const float mean = __fdividef(squares, plan_.problem.x.width);
    const float scale = Normaliser<float>({0, 0, mean}, norm.eps).normalised(1.f);
    for (float& value : fragment.values) value *= scale;
  }

  // A warp that has nothing to multiply first rehearses on zeros. That brings the epilogue's code and operands into
  // the caches while the weights stream in. Those are the second warpgroup's, so they take the first tokens.
  __device__ __forceinline__ void finish_own_tokens(bool rehearses) {
    const Problem& problem = plan_.problem;
    const int32_t turn_tokens = kWarpTokens * plan_.splits, own_first = kWarpTokens * rank_;
    if (warp_ == kGroupWarps && elect_one()) {
      const int32_t last_turn = max(0, minimum(kWarpTokens, tokens_ % turn_tokens - own_first));
      const int32_t owned = tokens_ / turn_tokens * kWarpTokens + last_turn;
      shared_.inbox_full.arrive_expecting(owned * plan_.splits * (kColumns + 1) * sizeof(float));
    }
    __syncwarp();
    shared_.table_filled.wait(0);
    int32_t first = own_first + (warp_ + kGroupWarps) % kWarps * turn_tokens;
#pragma unroll 1
    for (; first < tokens_; first += rehearses ? 0 : kWarps * turn_tokens, rehearses = false) {
      const int32_t token = first_token_ + first;
      const auto positions = Positions<Values>::template read<true>(problem, token, shared_.table);
      const DirectDestination<kDType, Values> destination(plan_, number_, column_, token + Values::token(0), !rehearses,
                                                          shared_.scratch[warp_]);
      const float* messages = messages_of(minimum(first + Values::token(0), tokens_ - 1));
      if (!rehearses) shared_.inbox_full.wait(0);
      typename Values::Values values = {};
      const HeadSteps<kDType, Values> heads{Values(values), projection(), column_};
      receive(messages, rehearses ? 0 : plan_.splits, heads.fragment);
      run_epilogue<true>(heads, problem, shared_.table, token, positions, destination);
    }
  }

  struct Sources {
    PanelSource<kHeadDim> panels[kPanels];
    __device__ __forceinline__ const PanelSource<kHeadDim>& operator[](int panel) const { return panels[panel]; }
  };

  __device__ __forceinline__ Sources find_sources() const {
    Sources sources;
    unrolled<kPanels>([&](int i) { sources.panels[i] = PanelSource<kHeadDim>::of(projection(), column_ + i * kPanelColumns); });
    return sources;
  }

  const SplitKLaunch& launch_;
  const SplitKPlan& plan_;
  Shared& shared_;
  char* const bytes_;
  const int warp_ = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);  // Tells the compiler that the lanes agree on it.
  const int32_t rank_ = rank_in_cluster(), first_token_ = cluster_index() * plan_.rows;
  const int32_t tokens_ = minimum(plan_.rows, plan_.problem.tokens - first_token_);
  const int32_t number_ = plan_.columns.projection_of(blockIdx.y);
  const int32_t column_ = (blockIdx.y - plan_.columns.first[number_]) * kColumns;
  const Sources sources_ = find_sources();
};

template <DType kDType, int kHeadDim>
__global__ void __launch_bounds__(kSplitKThreads, SplitK::columns(kHeadDim) == 128 ? 2 : 1)
    split_k_kernel(const __grid_constant__ SplitKLaunch launch) {
  extern __shared__ __align__(1024) char bytes[];
  SplitKBlock<kDType, kHeadDim>(launch, bytes).run();
}

}  // namespace jax_rope::projection
