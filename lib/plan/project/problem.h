// Jobs with a matmul, as the fused projection's kernel takes them: x times each weight, plus its bias, normalised and
// rotated. Fields with no comment are as in `Job`.
#pragma once

#include "math/numbers.h"

namespace jax_rope::projection {

constexpr int kMaxProjections = 4;  // q, k, v and a gate.
constexpr int kMaxAxes = 4;

// Of 16-bit values, row-major. It is absent if it has no data.
struct Matrix {
  char* data = nullptr;
  int32_t width = 0;
  int64_t row_bytes = 0;
};

// A bias or a norm's weight, in float32 or in x's dtype. It is absent if it has no data.
struct ChannelArray {
  const char* data = nullptr;
  bool is_float32 = false;
};

// Maps a result's columns to a weight's, which may hold q, k and v together: in runs of `run`, `stride` apart.
struct ColumnMap {
  int32_t run, stride;

  JAX_ROPE_INLINE int32_t operator[](uint32_t column) const { return column / run * stride + column % run; }
};

struct RmsNorm {
  bool present = false, weight_per_head = false;
  float eps = 0, weight_offset = 0;
  ChannelArray weight;
};

// One job: q, k, v or a gate.
struct Projection {
  Matrix weight, saved;  // Each starts at the job's first column, and ends after its last.
  ChannelArray bias;
  ColumnMap columns;  // Of `weight`, `saved` and `bias`.
  RmsNorm norm;
  bool rotates;
  float multiplier;
  Matrix result;
};

// One int32 for each token, and each position axis. Token t is at t / inner_tokens and t % inner_tokens.
struct TokenValues {
  const int32_t* data = nullptr;
  int32_t axis_stride = 0, outer_stride = 0, inner_stride = 0;
};

struct Rotation {
  int32_t start, dim, pair_distance = 1;
  float scale;
  const float* frequencies;
  const int32_t* axes;
  int32_t axis_count = 1, inner_tokens;
  TokenValues positions;  // With no data, its strides give the position itself.
  TokenValues offset;
};

struct Problem {
  DType dtype;
  Matrix x;  // Its width is the hidden width.
  int32_t tokens, head_dim;
  int32_t count;
  Projection projections[kMaxProjections];
  Rotation rotation;
};

}  // namespace jax_rope::projection
