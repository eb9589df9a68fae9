// How a kernel finds an operand's values for a token and a head. A token is an index over all the dimensions that are
// neither heads nor channels: batch, sequence and those of `vmap`.
#pragma once

#include "math/numbers.h"

namespace jax_rope {

constexpr int kTokenDims = 4;

// Index 0 varies fastest.
struct Token {
  int32_t index[kTokenDims];
};

template <class Integer>
JAX_ROPE_INLINE Token unravel_token(Integer number, const int32_t (&extent)[kTokenDims]) {
  Token token;
  for (int d = 0; d < kTokenDims; ++d) {
    token.index[d] = static_cast<int32_t>(number % extent[d]);
    number /= extent[d];
  }
  return token;
}

// Heads come in equal groups, such as the q heads of one KV head. `number` counts across the groups.
struct Head {
  uint32_t number = 0, group = 0;
};

// Strides are in bytes, and 0 where it broadcasts. A view with no data is absent, or only counts tokens by `offset`.
struct View {
  char* data = nullptr;
  int64_t stride[kTokenDims] = {};
  int64_t head_stride = 0, group_gap = 0;  // Heads are evenly spaced, but for a further gap before each new group.
  DType dtype = DType::kF32;

  JAX_ROPE_INLINE explicit operator bool() const { return data != nullptr; }

  JAX_ROPE_INLINE int64_t offset(const Token& token) const {
    int64_t sum = 0;
    for (int d = 0; d < kTokenDims; ++d) sum += static_cast<uint32_t>(token.index[d]) * stride[d];
    return sum;
  }

  JAX_ROPE_INLINE bool varies_by_head() const { return head_stride || group_gap; }
  JAX_ROPE_INLINE int64_t head_offset(Head head) const { return head.number * head_stride + head.group * group_gap; }
  JAX_ROPE_INLINE char* at(const Token& token) const { return data + offset(token); }
  JAX_ROPE_INLINE char* at(const Token& token, Head head) const { return at(token) + head_offset(head); }

  // For a view of one integer for each token. An absent one reads as 0.
  JAX_ROPE_INLINE int64_t integer(const Token& token) const {
    return data ? decode_integer(load_bits(at(token), dtype), dtype) : 0;
  }
};

}  // namespace jax_rope
