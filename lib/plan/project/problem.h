// Jobs with a matmul, as the fused projection's kernels take them: x times each weight, plus its bias, normalised and
// rotated. Fields with no comment are as in `Job`.
#pragma once

#include "plan/fields.h"

namespace jax_rope::projection {

constexpr int kMaxProjections = 4;  // q, k, v and a gate.
constexpr int kMaxAxes = 4;
constexpr int kElementBytes = 2;

// Of 16-bit values, row-major. It is absent if it has no data.
struct Matrix {
  char* data = nullptr;
  int32_t width = 0;
  int64_t row_bytes = 0;
};

// Maps a result's columns to those of a buffer that may hold q, k and v together: in runs of `run`, `stride` apart.
struct ColumnMap {
  int32_t run = 1, stride = 1;

  JAX_ROPE_INLINE int32_t operator[](uint32_t column) const { return column / run * stride + column % run; }
};

// A matrix for each head. Its rows run along the channels or, if the problem is `k_major`, along the hidden width.
struct Weight {
  char* data;
  int64_t row_bytes, head_bytes;
  int32_t heads;  // From the job's first to its last, counting any others between them.
  ColumnMap columns;
};

// A bias or a norm's weight, in float32 or in x's dtype. It is absent if it has no data.
struct ChannelArray {
  const char* data = nullptr;
  bool is_float32 = false, per_head = false;
};

struct ChannelNorm {
  bool present = false, centered = false, after_rope = false;
  float eps = 0, weight_offset = 0;
  ChannelArray weight, bias;
};

// One job: q, k, v or a gate.
struct Projection {
  Weight weight;
  Matrix saved;  // It starts at the job's first column, and ends after its last.
  ChannelArray bias;
  ColumnMap columns;  // Of `saved` and `bias`.
  ChannelNorm norm;
  bool rotates;
  float multiplier;
  int32_t width;  // Of all its heads.
  View target;
};

// An int32 or a float32 for each token, and each position axis. With no data, its strides give the value itself.
struct TokenValues {
  const int32_t* data = nullptr;
  int32_t axis_stride = 0, outer_stride = 0, inner_stride = 0;
  bool is_float = false;
};

// In float32 or in x's dtype. They are absent if they have no data.
struct Tables {
  const char *cos = nullptr, *sin = nullptr;
  int32_t row_bytes = 0;
  int32_t length = 1;  // How many rows the positions choose among. Without a lookup, all positions are 0.
  bool is_float32 = false, per_channel = false;
};

struct Rotation {
  int32_t start, dim, pair_distance = 1;
  float scale;
  const float* frequencies;
  Tables tables;
  const int32_t* axes;
  int32_t axis_count = 1;
  TokenValues positions, offset;
  TokenValues first_row;  // Of the frequencies or the tables, where sequences or tokens have their own.
  bool needs_float64;     // Whether positions have fractions, or frequencies differ between tokens.
};

struct Problem {
  DType dtype;
  Matrix x;  // Its width is the hidden width.
  int32_t tokens, inner_tokens, head_dim;
  int32_t count;
  Projection projections[kMaxProjections];
  Rotation rotation;
  bool k_major;     // Whether the hidden width is the weights' last dimension.
  bool head_major;  // Whether some result is not a matrix with a row for each token, as in "bhsd".

  JAX_ROPE_INLINE Token token(uint32_t number) const {
    const uint32_t count = inner_tokens;
    return {{static_cast<int32_t>(number % count), static_cast<int32_t>(number / count)}};
  }
};

// What only the split-K kernel takes.
struct Decoding {
  ChannelNorm input_norm;
  CacheWrite caches[kMaxProjections];
};

struct Step {
  Problem problem;
  Decoding decoding;
  Fields fields;  // Of all its jobs.
};

// Jobs that share x form a step. Throws on one that the kernels do not accept, as no other kernel has a matmul.
std::vector<Step> read_steps(const std::vector<Job>& jobs);

}  // namespace jax_rope::projection
