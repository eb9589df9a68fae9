// The RMS norm of x, in the split-K kernel. Its weight multiplies x in shared memory, on the way to the tensor cores.
// Its scale needs all of a token's squares, so it waits for the epilogue.
#pragma once

#include "cuda/projection/fragment.cuh"

namespace jax_rope::projection {

// What a block tells a token's owner about its part of x.
struct alignas(8) InputShare {
  float squares;
  float unit;  // What its sums must be multiplied by.
};

// The part of one of a block's first `kThreads` threads. Eight adjacent ones take a token's k-tile, a vector each.
template <DType kDType, int kThreads>
class InputNorm {
  using Layout = TokenLayout<8, 1>;
  static constexpr int kValues = kTileK / Layout::kLanes, kRowsAtOnce = kThreads / Layout::kLanes;
  static constexpr int kRows = kSlabRows * Layout::kLanes / kWarpgroup;
  static constexpr bool kNeedsUnits = kDType == DType::kF16;
  using Vector = float[kValues];

 public:
  __device__ __forceinline__ InputNorm(const ChannelNorm& norm, int32_t hidden, int32_t tokens)
      : norm_(norm), hidden_(hidden), tokens_(tokens) {}

  // Before the norm's scale, x times the weight may overflow or underflow float16. So there a first pass over the
  // block's k-tiles gives each token a unit that puts its largest value near the top of the range. That is a power of
  // two, which rounds nothing.
  __device__ __forceinline__ void choose_units(const Matrix& x, int32_t first_token, int32_t first_k, int32_t k_step) {
#pragma unroll 2
    for (int32_t vector = first_k / kValues + vector_; kNeedsUnits && vector < hidden_ / kValues;
         vector += k_step / kValues) {
      Vector weights, values;
      read_weights(norm_.weight.data, vector, weights);
      unrolled<kRows>([&](int row) {
        if (token(row) >= tokens_) return;
        widen(__ldg(reinterpret_cast<const uint4*>(x.data + (first_token + token(row)) * x.row_bytes) + vector),
              values);
        unrolled<kValues>([&](int i) { units_[row] = fmaxf(units_[row], fabsf(values[i] * weights[i])); });
      });
    }
    for (float& unit : units_) {
      const float largest = Layout::reduce(unit, [](float a, float b) { return fmaxf(a, b); });
      unit = fmaxf(bit_cast<float>(bit_cast<uint32_t>(largest) & kFloatInfinity) * 0x1p-14f, 0x1p-100f);
    }
  }

  // For the k-tile from `k` on. The rows are taken together, so that their latencies overlap.
  template <int kCount = kRows>
  __device__ __forceinline__ void weigh(char* x_tile, const char* weight_tile, int32_t k) {
    if constexpr (kCount > 1) {
      if (tokens_ <= kCount / 2 * kRowsAtOnce) return weigh<kCount / 2>(x_tile, weight_tile, k);
    }
    if (token(0) >= tokens_ || k + vector_ * kValues >= hidden_) return;
    uint4 *own = reinterpret_cast<uint4*>(x_tile) + threadIdx.x, vectors[kCount] = {};
    unrolled<kCount>([&](int row) {
      if (token(row) < tokens_) vectors[row] = own[row * kThreads];
    });
    Vector weights, values;
    read_weights(weight_tile, vector_, weights);
    unrolled<kCount>([&](int row) {
      widen(vectors[row], values);
      const float factor =
          kNeedsUnits ? bit_cast<float>(2 * bit_cast<uint32_t>(1.f) - bit_cast<uint32_t>(units_[row])) : 1;
      float sides[2] = {};
      unrolled<kValues>([&](int i) {
        sides[i % 2] += values[i] * values[i];
        values[i] = values[i] * weights[i] * factor;
      });
      squares_[row] += sides[0] + sides[1];
      const auto pair = [&](int i) { return round_pair<kDType>(values[2 * i], values[2 * i + 1]); };
      vectors[row] = {pair(0), pair(1), pair(2), pair(3)};
    });
    unrolled<kCount>([&](int row) {
      if (token(row) < tokens_) own[row * kThreads] = vectors[row];
    });
  }

  // Calls `body(token, share)` in one thread for each token.
  template <class Body>
  __device__ __forceinline__ void for_shares(const Body& body) const {
    unrolled<kRows>([&](int row) {
      if (row * kRowsAtOnce >= tokens_) return;
      const InputShare share{Layout::sum(squares_[row]), kNeedsUnits ? units_[row] : 1};
      if (token(row) < tokens_ && Layout::lane() == 0) body(token(row), share);
    });
  }

 private:
  __device__ __forceinline__ static int32_t token(int row) { return threadIdx.x / Layout::kLanes + row * kRowsAtOnce; }

  __device__ __forceinline__ static void widen(uint4 bits, Vector& values) {
    const float2 pairs[] = {widen_pair<kDType>(bits.x), widen_pair<kDType>(bits.y), widen_pair<kDType>(bits.z),
                            widen_pair<kDType>(bits.w)};
    memcpy(values, pairs, sizeof(pairs));
  }

  // From global or shared memory.
  __device__ __forceinline__ void read_weights(const char* array, int32_t vector, Vector& weights) const {
    const uint4* vectors = reinterpret_cast<const uint4*>(array);
    if (!norm_.weight.data) return unrolled<kValues>([&](int i) { weights[i] = 1; });
    if (norm_.weight.is_float32) {
      const uint4 both[] = {vectors[2 * vector], vectors[2 * vector + 1]};
      memcpy(weights, both, sizeof(both));
    } else {
      widen(vectors[vector], weights);
    }
    for (float& weight : weights) weight += norm_.weight_offset;
  }

  const ChannelNorm& norm_;
  const int32_t hidden_, tokens_;
  const int32_t vector_ = Layout::lane() ^ token(0) % 8;  // Among a k-tile's, under TMA's 128-byte swizzle.
  float squares_[kRows] = {}, units_[kRows] = {};
};

}  // namespace jax_rope::projection
