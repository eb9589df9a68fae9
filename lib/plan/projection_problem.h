// What the fused projection computes: x times each projection's weight, plus its bias, normalised and rotated.
#pragma once

#include "math/numbers.h"

namespace jax_rope::projection {

constexpr int kMaxProjections = 4;  // q, k, v and a gate.
constexpr int kMaxAxes = 4;

// A bias or a norm's weight, in float32 or in x's dtype. It is absent if it has no data.
struct Vector {
  const char* data = nullptr;
  bool is_float32 = false;
};

// Where a projection's columns lie among those of its weight: from `first`, in runs of `run` that start `stride` apart.
struct Columns {
  int32_t first, run, stride;

  JAX_ROPE_INLINE int32_t operator[](uint32_t column) const { return first + column / run * stride + column % run; }
};

// [tokens, width]
struct Output {
  char* data = nullptr;
  int32_t width = 0;
};

struct Norm {
  bool present = false, weight_per_head = false;
  float eps = 0, weight_offset = 0;
  Vector weight;
};

struct Projection {
  const char* weight;  // [hidden, weight_width]
  int32_t weight_width;
  Columns columns;  // Of `weight`, `bias` and `saved`.
  Vector bias;
  Norm norm;
  bool rotates;
  float multiplier;
  Output result;
  Output saved;         // If present, it gets the values before the norm.
  int32_t saved_shift;  // Added to the columns there.
};

// One int32 for each token, and each position axis. Token t is at t / inner_tokens and t % inner_tokens.
struct TokenValues {
  const int32_t* data = nullptr;
  int32_t axis_stride = 0, outer_stride = 0, inner_stride = 0;
};

struct Rotation {
  int32_t start, dim;         // The span is `dim` channels from `start`.
  int32_t pair_distance = 1;  // From a channel to its partner.
  float scale;
  const float* frequencies;
  const int32_t* axes;  // For each pair, or null.
  int32_t axis_count = 1, inner_tokens;
  TokenValues positions;  // With no data, its strides give the position itself.
  TokenValues offset;
};

struct Problem {
  DType dtype;
  const char* x;  // [tokens, hidden]
  int32_t tokens, hidden, head_dim;
  int32_t count;
  Projection projections[kMaxProjections];
  Rotation rotation;
};

}  // namespace jax_rope::projection
