// Every operand and option of a `Job`, each declared once. The FFI readers and the planners all go by these tables.
//
// The CPU kernels and the general CUDA kernel handle every field but the matmul's. Each faster kernel lists those that
// it accepts, so a new field never reaches one that would ignore it.
#pragma once

#include <initializer_list>

#include "plan/job.h"

// clang-format off

// Parameters: operands that broadcast against the source, with size 1 wherever they do not vary.
//  field         member of `Job`       section and attribute      dtypes       size of the last dimension
#define JAX_ROPE_PARAMETERS(X)                                                                      \
  X(kPositions,   angles.positions,     "rotation", "positions",   kNumbers,    1)                  \
  X(kOffset,      angles.offset,        "rotation", "offset",      kNumbers,    1)                  \
  X(kFrequencies, angles.frequencies,   "rotation", "frequencies", kF32OrF64,   job.angles.columns) \
  X(kCos,         angles.cos,           "rotation", "cos",         kFloats,     job.angles.columns) \
  X(kSin,         angles.sin,           "rotation", "sin",         kFloats,     job.angles.columns) \
  X(kColumnCos,   angles.column_cos,    "rotation", "column_cos",  kFloats,     job.angles.columns) \
  X(kColumnSin,   angles.column_sin,    "rotation", "column_sin",  kFloats,     job.angles.columns) \
  X(kWeight,      norm.weight,          "norm",     "weight",      kFloats,     job.norm.width)     \
  X(kBias,        norm.bias,            "norm",     "bias",        kFloats,     job.norm.width)     \
  X(kNormMoments, norm.moments,         "norm",     "moments",     kF32OrF64,   kMoments)           \
  X(kMultiplier,  multiplier.per_token, "slice",    "multiplier",  kFloats,     1)                  \
  X(kCacheIndex,  cache.index,          "cache",    "index",       kIntegers,   1)                  \
  X(kCacheLayer,  cache.layer,          "cache",    "layer",       kIntegers,   1)                  \
  X(kCacheScale,  cache.scale,          "cache",    "fixed_scale", kFloat32,    1)

// Views with rules of their own, which `ffi/slice_reader.cc` attaches one by one.
#define JAX_ROPE_OTHER_VIEWS(X)               \
  X(kSource,        source)                   \
  X(kTarget,        target)                   \
  X(kMatmulWeight,  matmul.weight)            \
  X(kMatmulBias,    matmul.bias)              \
  X(kSavedProduct,  matmul.saved)             \
  X(kInputWeight,   matmul.input_norm.weight) \
  X(kNormInput,     backward.input)           \
  X(kWeightSums,    backward.weight_sums)     \
  X(kBiasSums,      backward.bias_sums)       \
  X(kSequenceIndex, angles.sequence_index)    \
  X(kCacheStep,     cache.step)

// Single values. An attribute that is left out keeps the member's default. One with no name is set by its section.
#define JAX_ROPE_OPTIONS(X)                                                                    \
  X(kScale,              angles.scale,                    "rotation",   "scale")               \
  X(kTransposed,         angles.transposed,               "rotation",   "transposed")          \
  X(kPerChannel,         angles.per_channel,              "rotation",   "per_channel")         \
  X(kLookup,             angles.lookup,                   "rotation",   "lookup")              \
  X(kHoldsAngles,        angles.holds_angles,             "rotation",   "holds_angles")        \
  X(kHoldsCosThenSin,    angles.holds_cos_then_sin,       "rotation",   "holds_cos_then_sin")  \
  X(kGridWidth,          angles.grid_width,               "rotation",   "grid_width")          \
  X(kNormWidth,          norm.width,                      "norm",       "width")               \
  X(kWeightOffset,       norm.weight_offset,              "norm",       "weight_offset")       \
  X(kNormCentered,       norm.centered,                   "norm",       "centered")            \
  X(kNormAllHeads,       norm.all_heads,                  "norm",       "all_heads")           \
  X(kNormAfterRope,      norm.after_rope,                 "norm",       "after_rope")          \
  X(kInputNorm,          matmul.input_norm.width,         "",           "")                    \
  X(kInputWeightOffset,  matmul.input_norm.weight_offset, "input_norm", "weight_offset")       \
  X(kConstantMultiplier, multiplier.constant,             "slice",      "constant_multiplier")

#define JAX_ROPE_VIEWS(X) JAX_ROPE_PARAMETERS(X) JAX_ROPE_OTHER_VIEWS(X)

namespace jax_rope {

#define X(field, ...) field,
enum Field { JAX_ROPE_VIEWS(X) JAX_ROPE_OPTIONS(X) };
#undef X

#define X(field, member, ...) #member,
inline constexpr const char* kFieldNames[] = {JAX_ROPE_VIEWS(X) JAX_ROPE_OPTIONS(X)};
#undef X

// The views are the first fields.
#define X(field, ...) field,
inline constexpr Field kViews[] = {JAX_ROPE_VIEWS(X)};
#undef X

// clang-format on

using Fields = uint64_t;  // A bit for each.

constexpr Fields set_of(std::initializer_list<Field> fields) {
  Fields set = 0;
  for (const Field field : fields) set |= Fields{1} << field;
  return set;
}

constexpr bool contains(Fields set, Field field) { return set >> field & 1; }

constexpr Fields kAngleViews =
    set_of({kPositions, kOffset, kSequenceIndex, kFrequencies, kCos, kSin, kColumnCos, kColumnSin});

template <class JobOrConstJob>
auto& view_of(JobOrConstJob& job, Field field) {
  switch (field) {
#define X(field, member, ...) \
  case field:                 \
    return job.member;
    JAX_ROPE_VIEWS(X)
#undef X
    default:
      __builtin_unreachable();
  }
}

// The views that have data, and the options that are not at their defaults.
inline Fields fields_in(const Job& job) {
  static const Job defaults;
  Fields set = 0;
#define X(field, member, ...) set |= Fields{static_cast<bool>(job.member)} << field;
  JAX_ROPE_VIEWS(X)
#undef X
#define X(field, member, ...) set |= Fields{job.member != defaults.member} << field;
  JAX_ROPE_OPTIONS(X)
#undef X
  return set;
}

}  // namespace jax_rope
