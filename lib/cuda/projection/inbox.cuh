// How the blocks of the split-K kernel add up their sums. They take turns at owning a warp's worth of tokens, and each
// sends a message about every token to its owner's shared memory.
#pragma once

#include "cuda/projection/fragment.cuh"
#include "cuda/projection/input_norm.cuh"
#include "math/norm_math.h"

namespace jax_rope::projection {

template <int kColumns>
class Inbox {
  static constexpr int kWarpTokens = SplitK::kWarpTokens;

 public:
  struct alignas(64) Message {
    // A lane sends its values of two stripes together, so within each 16 columns the sums are in the lanes' order.
    float sums[kColumns];
    InputShare input;
  };
  static_assert(sizeof(Message) == SplitK::message_bytes(kColumns));

  __device__ __forceinline__ static uint32_t place_of(uint32_t column) {
    return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
  }

  // Each token that a block owns has a slot, with a message from each block. Tokens count from the tile's first.
  __device__ __forceinline__ Inbox(const SplitKPlan& plan, int32_t rank, char* slots, Mbarrier& full)
      : plan_(plan), rank_(rank), slots_(slots), full_(full) {}

  __device__ __forceinline__ void init(int32_t tokens) const {
    const int32_t turns = turn_of(tokens), rest = tokens - (turns * plan_.splits + rank_) * kWarpTokens;
    const int32_t owned = turns * kWarpTokens + max(0, minimum(kWarpTokens, rest));
    const int32_t bytes = sizeof(Message::sums) + (plan_.decoding.input_norm.present ? sizeof(InputShare) : 0);
    full_.init(1);
    full_.arrive_expecting(owned * plan_.splits * bytes);
  }

  // The first of the tokens that this block owns at a turn.
  __device__ __forceinline__ int32_t own_token(int32_t turn) const {
    return (turn * plan_.splits + rank_) * kWarpTokens;
  }

  // Where this block's message about a token goes, and the barrier that counts its bytes.
  struct Route {
    uint32_t message, barrier;
  };

  __device__ __forceinline__ Route route_of(uint32_t token) const {
    const uint32_t owner = token / kWarpTokens - turn_of(token) * plan_.splits;
    return {address_in(owner, slot_of(token) + rank_), address_in(owner, &full_)};
  }

  template <class Sums>
  __device__ __forceinline__ static void send(Route route, const Sums& sums, int row) {
    unrolled<Sums::kHeadStripes / 2>([&](int i) {
      const float4 values{sums(0, 2 * i, row, 0), sums(0, 2 * i, row, 1), sums(0, 2 * i + 1, row, 0),
                          sums(0, 2 * i + 1, row, 1)};
      store_async(route.message + (Sums::kLanes * i + Sums::lane()) * sizeof(values), values, route.barrier);
    });
  }

  __device__ __forceinline__ static void send(Route route, InputShare share) {
    store_async(route.message + offsetof(Message, input), bit_cast<uint64_t>(share), route.barrier);
  }

  // Waits for all messages, and adds up a token's sums at `places`, in the blocks' order. Returns the input norm's
  // scale.
  template <int kCount>
  __device__ __forceinline__ float receive(uint32_t token, const uint32_t (&places)[kCount],
                                           float (&sums)[kCount]) const {
    const ChannelNorm& norm = plan_.decoding.input_norm;
    const Message* own = slot_of(token);
    float squares = 0, inverse_width = 1.f / plan_.problem.x.width;
    pin(inverse_width);
    const float* values[kCount];
    unrolled<kCount>([&](int i) { values[i] = own->sums + places[i], sums[i] = 0; });
    full_.wait(0);
#pragma unroll
    for (int rank = 0; rank < SplitK::kMaxSplits; ++rank) {
      if (rank >= SplitK::kMinSplits && rank == plan_.splits) break;
      const InputShare share = norm.present ? own[rank].input : InputShare{0, 1};
      unrolled<kCount>([&](int i) { sums[i] += values[i][rank * sizeof(Message) / sizeof(float)] * share.unit; });
      squares += share.squares;
    }
    return select(norm.present, Normaliser<float>({0, 0, squares * inverse_width}, norm.eps).normalised(1.f), 1);
  }

 private:
  __device__ __forceinline__ uint32_t turn_of(uint32_t token) const {
    return token / kWarpTokens * plan_.splits_inverse >> 16;
  }
  __device__ __forceinline__ Message* slot_of(uint32_t token) const {
    return reinterpret_cast<Message*>(slots_ + (turn_of(token) * kWarpTokens + token % kWarpTokens) * plan_.slot_bytes);
  }

  const SplitKPlan& plan_;
  const int32_t rank_;
  char* const slots_;
  Mbarrier& full_;
};

}  // namespace jax_rope::projection
